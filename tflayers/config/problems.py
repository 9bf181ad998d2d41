"""Collects what is wrong with a config, so that one message can list it all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tflayers.errors import Error

_MAX_LISTED = 100


class ErrorList:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.echo: str | None = None  # a message that holds this only repeats an earlier problem
        self._cause: BaseException | None = None

    def add(self, *texts: str) -> None:
        self.errors += [text for text in dict.fromkeys(texts) if self._is_new(text)]

    def take(self, other: ErrorList) -> None:
        self._cause = self._cause or other._cause
        self.add(*other.errors)

    def _is_new(self, text: str) -> bool:
        return text not in self.errors and not (self.echo and self.echo in text)

    @contextmanager
    def collecting(self, place: str = "") -> Iterator[None]:
        """An `Error` ends the block. Each of its lines is a problem."""
        try:
            yield
        except Error as error:
            self._cause = self._cause or error.__cause__
            self.add(*(f"{place}: {line}" if place else line for line in str(error).splitlines()))

    def raise_any(self) -> None:
        if len(self.errors) == 1:
            raise Error(self.errors[0]) from self._cause
        if self.errors:
            rest = [f"and {len(self.errors) - _MAX_LISTED:,} more"] * (len(self.errors) > _MAX_LISTED)
            lines = [f"{len(self.errors):,} problems:", *self.errors[:_MAX_LISTED], *rest]
            raise Error("\n  - ".join(lines)) from self._cause
