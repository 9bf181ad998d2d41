"""Runs users' own code inside the compiler, and checks what it returns."""

from __future__ import annotations

import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tflayers import errors
from tflayers.errors import Error

_T = TypeVar("_T")

_NOT_THE_USERS = (
    os.path.dirname(errors.__file__) + os.sep,
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    "<",
)


def is_users_file(path: str) -> bool:
    """Whether it belongs neither to tflayers, nor to Python or an installed package."""
    return not path.startswith(_NOT_THE_USERS) and not {"site-packages", "dist-packages"} & {*path.split(os.sep)}


def describe_failure(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own files that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    # TensorFlow appends a dump of the graph node.
    text = " ".join(str(error).partition(" for '{{node")[0].split())[:600]
    return f"{type(error).__name__}: {text}{where}"


def run_users_code(what: str, function: Callable[[], _T]) -> _T:
    try:
        return function()
    except Error:
        raise
    except Exception as error:
        raise Error(f"{what} failed with {describe_failure(error)}") from error


def accepted_keywords(function: Callable[..., Any], offered: Mapping[str, _T]) -> dict[str, _T]:
    """Those of `offered` that the function has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}
