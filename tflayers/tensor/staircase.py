"""The normal form of "a length, then any run of + - * // with constants"."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple


class Staircase(NamedTuple):
    """The function x -> max(least, height * ((slope * x + phase) // run) + offset).

    Two staircases that agree for every x >= 0 are equal once normalised, which is why dims can be compared by value.
    """

    slope: int = 1
    phase: int = 0
    run: int = 1
    height: int = 1
    offset: int = 0
    least: int = 0

    def unclamped(self, x: Any) -> Any:
        # Neutral steps are skipped because on tensors each one is an op.
        x = x if self.slope == 1 else x * self.slope
        x = x if self.phase == 0 else x + self.phase
        x = x if self.run == 1 else x // self.run
        x = x if self.height == 1 else x * self.height
        return x if self.offset == 0 else x + self.offset

    def __call__(self, x: Any, maximum: Callable[[Any, Any], Any] = max) -> Any:
        return maximum(self.unclamped(x), self.least) if self.offset < self.least else self.unclamped(x)

    def normalised(self, least_x: int) -> Staircase:
        """The same function, with coprime slope and run, 0 <= phase < run, and `least` its value at `least_x`."""
        common = gcd(self.slope, self.run)
        slope, run = self.slope // common, self.run // common
        carry, phase = divmod(self.phase // common, run)
        height, offset = self.height, self.offset + self.height * carry
        if run == 1:
            slope, height = 1, height * slope
        result = Staircase(slope, phase, run, height, offset, self.least)
        return result._replace(least=result(least_x))

    def plus(self, n: int) -> Staircase:
        return self._replace(offset=self.offset + n, least=max(0, self.least + n))

    def times(self, n: int) -> Staircase:
        return self._replace(height=self.height * n, offset=self.offset * n, least=self.least * n)

    def floordiv(self, n: int) -> list[Staircase]:
        """The quotient as staircases to apply in turn: one, or two where the divisions do not nest."""
        common = gcd(self.height, n)
        height, offset, divisor, least = self.height // common, self.offset // common, n // common, self.least // n
        if divisor == 1:
            return [self._replace(height=height, offset=offset, least=least)]
        if height == 1:
            return [Staircase(self.slope, self.phase + offset * self.run, self.run * divisor, least=least)]
        return [Staircase(self.slope, self.phase, self.run), Staircase(height, offset, divisor, least=least)]

    def spell(self, x: str) -> str:
        """The formula, with `x` for the argument. A clamp at 0 goes without saying."""
        text = x if self.slope == 1 else f"{self.slope}*{x}"
        phase, offset = self.phase, self.offset
        if self.run > 1:
            if self.height == 1:
                phase, offset = phase + offset * self.run, 0
            if phase == 0:
                text = f"{text}//{self.run}"
            else:
                shift = phase - (self.run - 1)
                text = f"ceil({f'({text}{shift:+})' if shift else text}/{self.run})"
        text = text if self.height == 1 else f"{self.height}*{f'({text})' if '//' in text else text}"
        text = f"{text}{offset:+}" if offset else text
        return f"max({self.least},{text})" if self.least > max(0, self.offset) else text
