"""How a frozen graph shares the cores.

TensorFlow splits each op among its threads, which for small ops costs more than it saves. By the alone rule the batch
can be split instead: each core takes some sequences through the whole graph, and waits for no other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Node, Plan, Port
from tflayers.layers.core.value import without
from tflayers.tensor import batch_dim
from tflayers.tensor.dim import evaluate, leaves

# In multiply-adds. Threads within an op pay off once the mean matrix multiplication is large, and cost nothing once it
# is huge.
_LARGE_PRODUCT, _HUGE_PRODUCT, _LEAST_PART = 8e6, 3e8, 2e7
_LEAST_STRETCHED = 3e6  # the mean matrix multiplication from which stretches pay
_LONGEST_STRETCHED = 512  # frames. Parts of attention may run on the joined frames, and grow with their square.
_MOST_IMBALANCE, _MOST_STRETCHES = 1.3, 4
_DEEP = 20  # matrix multiplications
_FRAMES = 960  # any length that strides divide


@dataclass(frozen=True)
class GraphCost:
    """What an export says of its matrix multiplications. It is an estimate, on which only the speed depends."""

    independent: bool  # whether no sequence can change another's result
    per_frame: int  # multiply-adds for each frame of the input
    products: int  # how many run once
    step_products: float  # and how many in the steps of loops, for each frame of the input
    lanes: int  # the cores that one part keeps busy: two for the directions of recurrent layers
    per_sequence: int = 0  # multiply-adds that do not depend on the length, as in an encoder with a fixed window
    weights: int = 0  # of the matrix multiplications that run once

    @staticmethod
    def of(plan: Plan, ports: Sequence[Port]) -> GraphCost:
        nodes = [plan.nodes[index] for index in plan.needed(ports)]
        weighted = [(node, size * _uses(node)) for node in nodes if (size := _weights(plan, node))]
        outside = [(node, work) for node, work in weighted if node.loop is None]
        fixed = sum(work for node, work in outside if not _varies(node))
        # A decoder takes about as many steps as its encoder gives frames, and not as many as the input has samples.
        steps = min(
            (min(_uses(node) / _FRAMES, 1) * _varies(node) for node, _ in outside if node.out.time_dim), default=1
        )
        per_frame = sum(work / _FRAMES for node, work in outside if _varies(node))
        in_loops = [work / _FRAMES if _varies(node) else work for node, work in weighted if node.loop is not None]
        recurrent = sum(bool(_direction(node)) for node, _ in outside)
        directions = set(filter(None, map(_direction, nodes)))
        return GraphCost(
            independent=is_independent(nodes),
            per_frame=round(per_frame + steps * sum(in_loops)),
            products=len(outside) - recurrent,
            step_products=recurrent + steps * len(in_loops),
            lanes=1 if any(node.loop is not None for node in nodes) else max(len(directions), 1),
            per_sequence=fixed,
            weights=sum(_weights(plan, node) for node, _ in outside),
        )

    @property
    def is_deep(self) -> bool:
        """Whether many ops run once each, so that those for masks and packing add up."""
        return self.products >= _DEEP and not self.step_products and self.per_frame > 0

    def parts(self, lengths: Sequence[int], cores: int) -> list[list[int]] | None:
        """The rows for each thread, whose ops then use no other. None if the ops should share all threads."""
        works, cores = [self.per_frame * length + self.per_sequence for length in lengths], -(-cores // self.lanes)
        count = max(min(cores, len(lengths), int(sum(works) / _LEAST_PART)), 1) if self.independent else 1
        loads, parts = [0] * count, [list[int]() for _ in range(count)]
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            parts[lightest := loads.index(min(loads))].append(row)
            loads[lightest] += works[row] + 1
        largest = _HUGE_PRODUCT if max(loads) * cores <= _MOST_IMBALANCE * sum(loads) else _LARGE_PRODUCT
        return parts if sum(works) <= largest * (self.products + self.step_products * max(lengths)) else None

    def stretches(self, length: int, cores: int) -> int:
        """The threads that should each take a stretch of a single sequence's frames."""
        work = self.per_frame * length + self.per_sequence
        mean, most = work / self.products, min(cores, _MOST_STRETCHES)
        pays = mean >= _LEAST_STRETCHED and work <= _LONGEST_STRETCHED * self.weights
        return most if pays and (most == cores or mean <= _LARGE_PRODUCT) else 1


def is_independent(nodes: Sequence[Node]) -> bool:
    """Whether no sequence can change another's result."""
    return all(node.layer is None or node.layer.mixes_batch(node.out) is False for node in nodes)


def _weights(plan: Plan, node: Node) -> int:
    """The size of the matrices that it multiplies by, be they its own or other layers."""
    if not node.sources or plan.template(node.sources[0]).sparse:
        return 0
    shapes = [plan.params[name] for name in node.params.values()]
    if _direction(node) or (node.layer and node.layer.foldable_weights()):
        given = (plan.template(port).dims for port in node.refs.values())
        shapes += [tuple(dim.dimension or 0 for dim in dims) for dims in given]
    return sum(math.prod(shape) for shape in shapes if sum(size > 1 for size in shape) > 1)


def _uses(node: Node) -> int:
    """How many vectors it multiplies, if the input has `_FRAMES` frames."""
    dims = without(node.out.dims, batch_dim, node.out.feature_dim)
    return math.prod(evaluate(dim, dict.fromkeys(leaves(dim), _FRAMES)) for dim in dims)


def _varies(node: Node) -> bool:
    return any(dim.is_dynamic() for dim in node.out.dims)


def _direction(node: Node) -> int | None:
    return node.layer.recurrent_direction() if node.layer else None
