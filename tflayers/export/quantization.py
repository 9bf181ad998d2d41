"""Which weights of an export become int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Plan, Port
from tflayers.errors import Error, show, suggest

LEAST_QUANTIZED = 1024  # values. Fewer would save next to nothing.
THIN = 32  # inputs. A layer with no more, such as a convolution on samples, would get no faster in int8.


@dataclass(frozen=True)
class Quantization:
    in_float: frozenset[int]  # the nodes of the plan that keep their weights

    @staticmethod
    def of(plan: Plan, ports: Sequence[Port], keep_float: Sequence[str] = ()) -> Quantization:
        """`keep_float` names layers, or the subnetworks and modules that hold them."""
        paths, kept = {index: plan.nodes[index].path for index in plan.needed(ports)}, set()
        for name in keep_float:
            inside = tuple(name + separator for separator in "/.")
            if not (own := {index for index, path in paths.items() if path == name or path.startswith(inside)}):
                raise Error(f"--keep-float: the export has no layer {show(name)}. {suggest(name, set(paths.values()))}")
            kept |= own
        return Quantization(frozenset(kept))
