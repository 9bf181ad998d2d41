"""Errors that name the user's own file and line, and the function that was called there."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from tflayers import errors
from tflayers.errors import Error
from tflayers.options import convert_option

_F = TypeVar("_F", bound=Callable[..., Any])
_NOT_THE_USERS = (os.path.dirname(errors.__file__) + os.sep, contextlib.__file__)


class UserError(Error):
    """An `Error` whose message starts with its place."""


class UserTypeError(UserError, TypeError):
    pass


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_call() -> tuple[str, str]:
    """The innermost line of the user's own code, and what of ours it called."""
    called = ""
    for frame in callers():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}", called
        called = frame.f_code.co_qualname.partition(".<locals>")[0]
        owner, _, method = called.rpartition(".")
        if owner.startswith("_") and "self" in frame.f_locals:  # a private base stands for the class that was used
            ours = (one for one in type(frame.f_locals["self"]).__mro__ if one.__module__.startswith("tflayers."))
            called = f"{next((one.__name__ for one in ours), owner)}.{method}"
        called = called.removesuffix(".__call__").removesuffix(".__init__")
    return "the model", called


def named(function: _F, name: str) -> _F:
    """Renames a generated function, and its code object too, because error messages take the name from there."""
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function.__name__ = function.__qualname__ = name
    return function


def user_error(message: object, kind: type[UserError] = UserError) -> UserError:
    place, called = user_call()
    return kind(f"{place}: {called}: {message}" if called[:1].isalpha() else f"{place}: {message}")


@contextlib.contextmanager
def placed() -> Iterator[None]:
    """Adds the user's file and line to an `Error` from code that the frontend shares with the layers."""
    try:
        yield
    except UserError:
        raise
    except Error as error:
        raise user_error(error) from None


def checked(name: str, value: Any, kind: Any) -> Any:
    """An argument, checked and converted as a layer's option is."""
    with placed():
        return convert_option(name, value, kind, "argument")
