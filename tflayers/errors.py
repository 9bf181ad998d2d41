"""The one error that users see, and helpers for wording it."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

__all__ = ["Error", "NetworkWarning"]

_MAX_LISTED = 100

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 8


class Error(Exception):
    """A mistake in a network, a config or a data file. The message names the place, the cause and the likely fix."""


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


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any `Error` raised inside."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise
