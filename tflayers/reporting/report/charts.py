"""Line charts as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tflayers.reporting.report.markup import Markup, tag

Points: TypeAlias = Sequence[tuple[float, float | None]]
"""In the order of x. None leaves a gap."""

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 250, 56, 18, 12, 38
_MOST_DOTS = 60
_COLOURS = 6  # of the style sheet
_HUGE = 1e150  # differences of smaller values stay finite


def spell(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: list[float]
    warp: Callable[[float], float] = float

    def share(self, value: float) -> float:
        return (self.warp(value) - self.warp(self.low)) / (self.warp(self.high) - self.warp(self.low))


def _linear(low: float, high: float, *, whole: bool) -> _Axis:
    if high - low <= max(abs(high) * 1e-4, 1 / _HUGE):
        margin = max(abs(high) * 1e-3, 1) if whole else max(abs(high) / 10, 1 / _HUGE) if high else 1
        low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6), whole)
    if not whole:
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    return _Axis(low, high, [n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)])


def _value_axis(low: float, high: float) -> _Axis:
    """Logarithmic where one wild value would flatten all others."""
    if low < 1 / _HUGE or high < 50 * low:
        return _linear(low, high, whole=False)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    return _Axis(10.0**first, 10.0**last, [10.0**power for power in powers], math.log10)


def _tick(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < size * 1000:
            return f"{value / size:.6g}{letter}"
    return f"{value:.6g}"


def line_chart(
    title: str, unit: str, series: Mapping[str, Points], colours: Mapping[str, int], *, marked: float | None = None
) -> Markup:
    """`unit` names the x axis, and `marked` is the best place on it. A series that is not in `colours` is grey."""
    values = [_bounded(y) for points in series.values() for _, y in points if y is not None]
    if not values:
        return tag("figure", tag("figcaption", tag("b", title)), tag("p", "No value is finite.", class_="quiet"))
    places = [x for points in series.values() for x, _ in points]
    across, up = _linear(min(places), max(places), whole=True), _value_axis(min(values), max(values))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def at_x(x: float) -> float:
        return _LEFT + across.share(x) * (right - _LEFT)

    def at_y(y: float) -> float:
        return bottom - up.share(_bounded(y)) * (bottom - _TOP)

    parts = [tag("text", unit, x=(_LEFT + right) / 2, y=_HEIGHT - 4, text_anchor="middle")]
    for tick in up.ticks:
        parts.append(tag("line", x1=_LEFT, x2=right, y1=at_y(tick), y2=at_y(tick), class_="grid"))
        parts.append(tag("text", _tick(tick), x=_LEFT - 7, y=at_y(tick) + 4, text_anchor="end"))
    parts += [tag("text", _tick(x), x=at_x(x), y=bottom + 17, text_anchor="middle") for x in across.ticks]
    if marked is not None and across.low <= marked <= across.high:
        parts.append(tag("line", x1=at_x(marked), x2=at_x(marked), y1=_TOP, y2=bottom, class_="best"))
    legend = []
    for name, points in series.items():
        path, dots, colour = [], [], f"c{colours[name] % _COLOURS}" if name in colours else "grey"
        for index, (x, y) in enumerate(points):
            if y is not None:
                joined = index > 0 and points[index - 1][1] is not None
                path.append(f"{'L' if joined else 'M'}{at_x(x):.1f} {at_y(y):.1f}{'' if joined else 'h0'}")
                note = tag("title", f"{name}, {unit} {x:,.0f}: {spell(y)}")
                dots.append(tag("circle", note, cx=at_x(x), cy=at_y(y), r=3))
        style = f"series {colour}{' dense' * (len(points) > _MOST_DOTS)}"
        parts.append(tag("g", tag("path", d="".join(path)), dots, class_=style))
        legend.append(tag("span", tag("i", class_=colour), name))
    scale = [] if up.warp is float else [tag("span", "log scale")]
    caption = tag("figcaption", tag("b", title), legend if list(series) != [title] else [], scale)
    return tag("figure", caption, tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title))


def _bounded(value: float) -> float:
    return max(-_HUGE, min(value, _HUGE))


class Thinned:
    """A curve of any length as at most 200 means, in constant memory."""

    _MOST = 200

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []
        self._size = 1

    def add(self, x: float, y: float) -> None:
        if self._sums and (last := self._sums[-1])[2] < self._size:
            self._sums[-1] = last[0] + x, last[1] + _bounded(y), last[2] + 1
            return
        if len(self._sums) == self._MOST:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._size *= 2
        self._sums.append((x, _bounded(y), 1))

    def points(self) -> Points:
        return [(x / count, y / count) for x, y, count in self._sums]
