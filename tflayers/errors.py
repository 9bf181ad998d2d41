"""The one error that users see, a collector for several, and helpers for wording them."""

from __future__ import annotations

import difflib
import importlib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

__all__ = ["Error", "NetworkWarning"]

_MAX_LISTED = 100


class _Brief(reprlib.Repr):
    def repr_ndarray(self, array: Any, level: int) -> str:
        text = self.repr_instance(array, level)
        return f"<array of shape {array.shape}>" if "\n" in text else text


_brief = _Brief()
_brief.maxstring = _brief.maxother = 100
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 8


class Error(Exception):
    """An error in a network, a config or a data file. The message names the place, the cause and the likely fix.

    `places` lists where it happened, outermost first, such as `("layer 'conv' (conv)", "option 'padding'")`.
    `option` is the name of the option at fault, if it is known. If several errors were found at once, `parts` has each.
    """

    places: tuple[str, ...] = ()
    option: str | None = None
    _parts: tuple[Error, ...] = ()
    _is_follow_up = False

    def __init__(self, *args: object, option: str | None = None, value: object = None) -> None:
        """`value` is the user's value that the message complains of."""
        super().__init__(*args)
        self.option, self._is_follow_up = option, Placeholder.SHOWN in show(value)

    @property
    def parts(self) -> tuple[Error, ...]:
        return self._parts or (self,)

    def at(self, place: str, option: str | None = None) -> Self:
        """Puts `place` in front, in each part too."""
        errors: list[Error] = [self, *self._parts]
        for error in errors:
            error.args, error.places = (f"{place}: {error}",), (place, *error.places)
            error.option = option or error.option
        return self


class Placeholder:
    """Stands in for a value that could not be made, so that checking can go on. That error is reported already."""

    SHOWN = "<refused import>"

    def __repr__(self) -> str:
        return self.SHOWN


class ErrorList:
    """Collects errors, each once, so that one message can list them all."""

    def __init__(self) -> None:
        self.errors: dict[str, Error] = {}  # by their messages

    def add(self, *errors: Error | str) -> None:
        for error in errors:
            for part in Error(error).parts if isinstance(error, str) else error.parts:
                self.errors.setdefault(str(part), part)

    def take(self, other: ErrorList) -> None:
        self.add(*other.errors.values())

    @contextmanager
    def collecting(self, place: str | None = None) -> Iterator[None]:
        """An `Error` ends the block, and is added."""
        try:
            yield
        except Error as error:
            self.add(error.at(place) if place else error)

    def raise_any(self) -> None:
        """Errors about a `Placeholder` only repeat another one, so they are left out."""
        errors = [error for error in self.errors.values() if not error._is_follow_up] or [*self.errors.values()]
        if len(errors) == 1:
            raise errors[0]
        if errors:
            rest = [f"and {len(errors) - _MAX_LISTED:,} more"] * (len(errors) > _MAX_LISTED)
            whole = Error("\n  - ".join([f"{len(errors):,} problems:", *map(str, errors[:_MAX_LISTED]), *rest]))
            whole._parts = tuple(errors)
            raise whole from next((error.__cause__ for error in errors if error.__cause__), None)


class NetworkWarning(UserWarning):
    """Something in a network or a config that is probably not meant, but does not stop the work."""


def show(value: object) -> str:
    """A user's value as it appears in a message: its repr, cut to a readable size."""
    return _brief.repr(value)


def closest(name: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `name` most likely misspells."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).lower()[:200], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def listing(choices: Iterable[object]) -> str:
    """The choices, quoted and joined by commas."""
    shown = [show(choice) for choice in choices]
    rest = f" and {len(shown) - _MAX_LISTED} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + rest


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence to follow "unknown NAME.": the near miss if there is one, else all the choices."""
    choices = list(choices)
    if (match := closest(name, choices)) is not None:
        return f"Did you mean {match!r}?"
    return f"Choose from {listing(sorted(choices))}." if choices else "There are none to choose from."


def import_extra(module: str, extra: str) -> Any:
    """A package that only one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f'this needs the package {module}. In a clone, run: pip install ".[{extra}]"') from None


@contextmanager
def located(place: str, option: str | None = None) -> Iterator[None]:
    """Puts `place` in front of any `Error` raised inside."""
    try:
        yield
    except Error as error:
        error.at(place, option)
        raise


def in_option(name: str) -> AbstractContextManager[None]:
    """Blames that option for any `Error` raised inside."""
    return located(f"option {name!r}", name)
