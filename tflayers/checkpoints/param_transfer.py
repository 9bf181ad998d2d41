"""Takes the parameters of one stage of pretraining into the next."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.runtime.batch import Array

Blocks = Mapping[int, list[int]]
"""For some axes of a parameter, the sizes of the blocks that lie along it."""


def carried_over(
    old: Mapping[str, Array], new: Mapping[str, Array], mode: str, *, plans: tuple[Plan, Plan] | None = None
) -> dict[str, Array]:
    """The next stage's parameters: `new`, its first values, with what `mode` takes from `old`.

    With both stages' `plans`, "subset" keeps each gate of a cell and each joined source in its own place.
    """
    result = dict(new)
    old_blocks, new_blocks = map(_blocks, plans) if plans and mode == "subset" else ({}, {})
    for name in () if mode == "reset" else new.keys() & old.keys():
        before, after = old[name], new[name]
        if before.shape == after.shape:
            result[name] = before
        elif mode == "subset" and before.ndim == after.ndim:
            layouts = old_blocks.get(name, {}), new_blocks.get(name, {})
            axes = [
                _shared(sizes, [layout.get(axis, []) for layout in layouts])
                for axis, sizes in enumerate(zip(before.shape, after.shape, strict=True))
            ]
            result[name] = after.copy()
            result[name][np.ix_(*(to for _, to in axes))] = before[np.ix_(*(start for start, _ in axes))]
    return result


def _shared(sizes: tuple[int, int], blocks: list[list[int]]) -> tuple[list[int], list[int]]:
    """The indices along one axis that are copied: those in the old parameter, and their places in the new."""
    if len(blocks[0]) != len(blocks[1]) or tuple(map(sum, blocks)) != sizes:
        blocks = [[size] for size in sizes]
    lengths = list(map(min, *blocks))
    old, new = (
        [
            start + offset
            for start, length in zip(itertools.accumulate(one, initial=0), lengths, strict=False)
            for offset in range(length)
        ]
        for one in blocks
    )
    return old, new


def _blocks(plan: Plan) -> dict[str, Blocks]:
    result: dict[str, Blocks] = {}
    for node in plan.nodes:
        for own, name in node.params.items():
            if name in plan.params and name not in result and node.layer is not None:
                inputs = _joined_sizes(plan, node.sources[0]) if node.sources else []
                result[name] = node.layer.param_blocks(own, plan.params[name], inputs, node.out)
    return result


def _joined_sizes(plan: Plan, port: Port) -> list[int]:
    """The widths of the layers whose features lie side by side at `port`."""
    sizes, todo = [], [port]
    while todo:
        port = todo.pop()
        node, data = plan.nodes[port.node], plan.template(port)
        keeps_features = len(node.sources) == 1 and plan.template(node.sources[0]).feature_dim == data.feature_dim
        if port.part is None and not data.sparse and (keeps_features or (node.layer and node.layer.joins_features)):
            todo += reversed(node.sources)
        else:
            sizes.append(data.dim or 0)
    return sizes
