"""Compares two systems' results for a case, and shrinks a case that differs."""

from __future__ import annotations

import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflayers import Error
from tflayers.compiler.plan import Plan
from tflayers.runtime.batch import Array
from tflayers.tensor.data import batch_parts
from tools.compare_with_returnn import with_tflayers
from tools.compare_with_returnn.case import Case, Output, Result, Spec, mapped, strings

SAME, PEER_REFUSES, WE_REFUSE = "same", "RETURNN refuses", "tflayers refuses"
_TOLERANCE = 2e-3


class Verdict(NamedTuple):
    kind: str  # one of the three above, or what differs
    detail: str = ""
    layer: str | None = None

    @property
    def is_difference(self) -> bool:
        return self.kind not in (SAME, PEER_REFUSES, WE_REFUSE)


def compare(case: Case, peer: Callable[[Case], Result]) -> Verdict:
    try:
        theirs = peer(case)
    except Exception as error:
        return Verdict(PEER_REFUSES, _cause(error))
    try:
        plan = case.plan()
        ours = with_tflayers.run(case, plan)
    except Error as error:
        return Verdict(WE_REFUSE, _cause(error))
    except Exception as error:
        return Verdict("crash", _cause(error))
    return next(_differences(case, plan, ours, theirs), Verdict(SAME))


def _cause(error: Exception) -> str:
    text = re.sub(r"(?s)^.*?Node: '[^\n]*\n", "", getattr(error, "message", "") or str(error))
    if not text:
        text = f"in {[*traceback.walk_tb(error.__traceback__)][-1][0].f_code.co_qualname}"
    return f"{type(error).__name__}: {text.strip().partition(chr(10))[0]}"[:300]


def _differences(case: Case, plan: Plan, ours: Result, theirs: Result) -> Iterator[Verdict]:
    layers = [plan.nodes[index].layer for index in plan.needed(plan.ports[name] for name in case.layers)]
    is_random = any(layer.is_random(training=case.mode == "train") for layer in layers if layer)
    is_random |= case.mode == "train" and bool(re.search("dropout|zoneout", str(case.layers)))
    if _as_loaded(ours.params) != _as_loaded(theirs.params):
        only = [sorted(a.items() - b.items()) for a, b in itertools.permutations([ours.params, theirs.params])]
        yield Verdict("parameters", "{} in tflayers, {} in RETURNN".format(*only))
    for name, output in ours.outputs.items():
        is_merged = bool(batch_parts(plan.template(plan.ports[name])))
        if kind := _output_difference(output, theirs.outputs[name], is_random=is_random, is_merged=is_merged):
            yield Verdict(
                kind, f"{_described(output)} in tflayers, {_described(theirs.outputs[name])} in RETURNN", name
            )
    results = [np.array(theirs.loss), *(one.values for one in theirs.outputs.values())]
    if is_random or not all(np.isfinite(one).all() for one in results):
        return
    if not _close(np.array(ours.loss), np.array(theirs.loss)):
        yield Verdict("loss", f"{ours.loss} in tflayers, {theirs.loss} in RETURNN")
    for name in sorted({*ours.gradients, *theirs.gradients}):
        a, b = np.broadcast_arrays(*(np.ravel(one.gradients.get(name, 0.0)) for one in (ours, theirs)))
        if np.isfinite(b).all() and not _close(a, b):
            yield Verdict("gradient", f"of {name}: {_excerpt(a, a != b)} in tflayers, {_excerpt(b, a != b)} in RETURNN")


def _as_loaded(params: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """A batch norm in a loop loads with or without an axis for the loop's time."""
    return {
        name: (math.prod(shape),) if re.search("/rec/.*/batch_norm/", name) else shape for name, shape in params.items()
    }


def _output_difference(ours: Output, theirs: Output, *, is_random: bool, is_merged: bool) -> str | None:
    a, b = ours.values, theirs.values
    if is_merged:  # RETURNN has one axis for the batch and what was merged into it
        if a.size != b.size:
            return "shape"
        return None if is_random or _close(np.sort(a, None), np.sort(b, None)) else "values"
    orders = [order for order in itertools.permutations(range(a.ndim)) if a.transpose(order).shape == b.shape]
    if not orders:
        return "shape"
    if not (orders := [order for order in orders if is_random or _close(a.transpose(order), b)]):
        return "values"
    if (a.dtype, ours.classes) != (b.dtype, theirs.classes):
        return "type"
    feature = theirs.feature_axis  # where either has none, no layer can read the features
    if feature is not None and ours.feature_axis not in (None, *(order[feature] for order in orders)):
        return "feature axis"
    has_moved_batch = None not in (ours.batch_axis, theirs.batch_axis) and ours.batch_axis != theirs.batch_axis
    return "order" if has_moved_batch or tuple(range(a.ndim)) not in orders else None


def _close(ours: Array, theirs: Array) -> bool:
    known = np.isfinite(theirs)
    a, b = ours[known].astype(complex), theirs[known].astype(complex)
    scale = min(np.abs(b).max(initial=1), 100)
    return bool(np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE * scale / 10))


def _described(output: Output) -> str:
    marks = {output.time_axis: "T", output.feature_axis: "F"}
    axes = [f"{marks.get(axis, '')}{size}" for axis, size in enumerate(output.values.shape)]
    if output.batch_axis is not None:
        axes.insert(output.batch_axis, "B")
    classes = f" of {output.classes} classes" if output.classes else ""
    return f"[{', '.join(axes)}] {output.values.dtype}{classes} {_excerpt(output.values)}"


def _excerpt(array: Array, where: Any = ...) -> str:
    return np.array2string(array[where].ravel(), precision=3, threshold=6, max_line_width=200)


def shrunk(case: Case, verdict: Verdict, peer: Callable[[Case], Result]) -> tuple[Case, Verdict]:
    """A smaller case with the same kind of difference. Each removal is tried once."""
    tried: set[object] = set()
    while True:
        for step, smaller in _smaller(case):
            if step not in tried and _infers(smaller):
                tried.add(step)
                if (found := compare(smaller, peer)).kind == verdict.kind:
                    case, verdict = smaller, found
                    break
        else:
            return case, verdict


def _infers(case: Case) -> bool:
    try:
        case.plan()
    except Error:
        return False
    return True


def _smaller(case: Case) -> Iterator[tuple[object, Case]]:
    for name in reversed(case.layers) if len(case.layers) > 1 and case.mode != "search" else ():
        source = next(strings(case.layers[name].get("from")), "data")
        rest = {other: spec for other, spec in case.layers.items() if other != name}
        yield name, replace(case, layers=mapped(lambda one, new={name: source}: new.get(one, one), rest))  # type: ignore[misc]
    for path, layers in _without_one(case.layers):
        yield path, replace(case, layers=layers)
    if case.mode == "train":
        yield "mode", replace(case, mode="eval")


def _without_one(spec: Spec, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Spec]]:
    """Each way to remove an option at any depth, apart from those that hold the network together."""
    for key, value in spec.items():
        if path and key not in ("class", "from", "first", "output", "end", "back_prop", "use_sample", "force_sample"):
            yield (*path, key), {other: one for other, one in spec.items() if other != key}
        if isinstance(value, dict) and key not in ("embed", "first", "end"):
            yield from ((step, spec | {key: smaller}) for step, smaller in _without_one(value, (*path, key)))
