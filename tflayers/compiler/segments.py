"""Segments: runs of consecutive nodes, of which the rest of the network reads only one value with a batch axis.

The runtime traces a segment as a function. So the copies of an encoder's block can share one trace, and the backward
pass can compute a segment's activations again instead of keeping them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Loop, Node, Objective, Plan, Port
from tflayers.layers.containers import Branch, SubnetworkLayer
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import LayerRef
from tflayers.options import Options
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.dim import is_by_user, is_in_batch, names_of, plain, unaliased

_LONGEST = 400  # nodes in one segment
_RECURRENT_WORK = 10  # a loop over time takes as long to trace as that many other nodes
_LEAST_SAVED = 60  # less work than this does not pay for making the functions


@dataclass(frozen=True)
class PlanSegment:
    nodes: tuple[int, ...]
    inputs: tuple[Port, ...]
    params: tuple[str, ...]
    outputs: tuple[Port, ...]
    structure: Hashable  # equal for segments that build the same ops from like inputs and parameters


class SegmentFinder:
    """`members` are the nodes to build, in order, and `outputs` what is read of them afterwards.

    The members in `excluded` join no segment, and what they read is kept for later.
    """

    def __init__(
        self, plan: Plan, members: Sequence[int], outputs: Iterable[Port], excluded: Collection[int] = ()
    ) -> None:
        self._plan = plan
        # Variables and constants stay outside, wherever the order has put them.
        self._order = [index for index in members if plan.nodes[index].ports or plan.nodes[index].result_of]
        self._fits = [index not in excluded and _fits(plan, plan.nodes[index]) for index in self._order]
        if gradient_layer(plan, outputs := list(outputs)):
            self._fits = [False] * len(self._order)
        kept = kept_ports(plan, outputs)
        self._last_reader: dict[int, dict[str | None, float]] = {index: {} for index in self._order}
        readers = [(math.inf, port) for port in kept]
        for index, node in enumerate(plan.nodes):
            reader = index if index in self._last_reader and index not in excluded else math.inf
            readers += [(reader, port) for port in (*node.ports, *map(Port, node.after))]
        # Such as batch norm's statistics. They are small, and so do not count among a segment's outputs.
        self._unbatched = {port for _, port in readers if batch_dim not in plan.template(port).dims} - set(kept)
        for reader, port in sorted(readers, key=lambda pair: pair[0]):
            self._last_reader.get(port.node, {})[port.part] = reader

    def leave_out(self, segments: Iterable[PlanSegment]) -> None:
        taken = {index for segment in segments for index in segment.nodes}
        self._fits = [fits and index not in taken for index, fits in zip(self._order, self._fits, strict=True)]

    def take_repeats(self) -> list[PlanSegment]:
        """The segments that have enough copies."""
        # A recurrent layer is worth a function by itself, wherever its copies are.
        recurrent = (at for at in range(len(self._order)) if self._work(at, 1) > 1 and 1 in self._sizes(at))
        found, kinds = self._take_copies(recurrent, 1), dict[Hashable, int]()
        looks = [
            kinds.setdefault(segment_of(self._plan, [index], ()).structure if fits else index, len(kinds))
            for index, fits in zip(self._order, self._fits, strict=True)
        ]
        start = 0
        while start < len(looks):
            period, count = self._longest_run(looks, start)
            run = self._take_copies(range(start, start + count * period, period), period)
            found += run
            start += count * period if run else 1
        return found

    def take_rest(self) -> list[PlanSegment]:
        """Segments for the other nodes. Of n nodes each has about the root of n, so that the fewest values are kept."""
        wanted, found, start = math.sqrt(self._work(0, len(self._order))), list[PlanSegment](), 0
        while start < len(self._order):
            size = 0
            for longer in self._sizes(start):
                if self._work(start, size) >= wanted or (longer > 1 and self._work(start, longer) > 4 * wanted):
                    break
                size = longer
            found += [self._at(start, size)] if self._work(start, size) > 1 else []
            start += max(size, 1)
        return found

    def _take_copies(self, starts: Iterable[int], size: int) -> list[PlanSegment]:
        """Of the segments that begin there, those for which sharing a trace pays."""
        segments, found = {at: self._at(at, size) for at in starts}, []
        copies = Counter(segment.structure for segment in segments.values())
        for at, segment in segments.items():
            if (copies[segment.structure] - 1) * self._work(at, size) >= _LEAST_SAVED:
                found.append(segment)
                self._fits[at : at + size] = [False] * size
        return found

    def _longest_run(self, looks: Sequence[int], start: int) -> tuple[int, int]:
        """The size and the number of the like segments that begin there."""
        period, count = 1, 0
        for size in self._sizes(start):
            copies = 1
            while looks[start + copies * size : start + (copies + 1) * size] == looks[start : start + size]:
                if size not in self._sizes(start + copies * size):
                    break
                copies += 1
            if copies > 1 and copies * size >= count * period + size:  # a clear gain, or the shorter one stays
                period, count = size, copies
        return period, count

    def _sizes(self, start: int) -> Iterator[int]:
        """Those of the segments that begin there."""
        readers: list[float] = []
        for at in range(start, min(start + _LONGEST, len(self._order))):
            if not self._fits[at] or math.inf in readers:
                return
            index = self._order[at]
            readers = [reader for reader in readers if reader > index]
            readers += [last for part, last in self._last_reader[index].items() if (index, part) not in self._unbatched]
            if len(readers) <= 1:
                yield at + 1 - start

    def _work(self, start: int, size: int) -> int:
        layers = (self._plan.nodes[index].layer for index in self._order[start : start + size])
        return sum(_RECURRENT_WORK if layer and layer.recurrent_direction() else 1 for layer in layers)

    def _at(self, start: int, size: int) -> PlanSegment:
        nodes = self._order[start : start + size]
        read = ((index, *pair) for index in nodes for pair in self._last_reader[index].items())
        return segment_of(self._plan, nodes, [Port(index, part) for index, part, last in read if last > nodes[-1]])


def gradient_layer(plan: Plan, ports: Iterable[Port]) -> Node | None:
    """One that those need. It must see all ops on its way, so there can be no segments."""
    nodes = (plan.nodes[index] for index in plan.needed(ports))
    return next((node for node in nodes if node.layer and node.layer.gradient_source()), None)


def kept_ports(plan: Plan, outputs: Iterable[Port]) -> list[Port]:
    """What is read by something other than a node."""
    readers: list[Objective | Loop] = [*plan.objectives, *plan.loops.values()]
    return [*outputs, *(port for reader in readers for port in reader.ports)]


def _fits(plan: Plan, node: Node) -> bool:
    if node.new_dims or node.result_of or any(isinstance(ref, Branch) for ref in node.refs):
        return False
    if node.beam or any(plan.nodes[port.node].beam for port in node.ports):  # hypotheses have a scope of their own
        return False
    return node.layer is not None and node.layer.is_self_contained()


def segment_of(plan: Plan, indices: Sequence[int], outputs: Sequence[Port]) -> PlanSegment:
    """Its structure numbers the dims, the inputs and the parameters in the order in which they appear."""
    dims, inputs, params = dict[Dim, int](), dict[Port, int](), dict[str, int]()
    position = {index: at for at, index in enumerate(indices)}

    def wire(port: Port) -> Hashable:
        if port.node in position:
            return position[port.node], port.part
        return inputs.setdefault(port, len(inputs)), neutral(plan.template(port), None)

    def neutral(value: object, node: Node | None) -> object:
        if isinstance(value, Dim):
            lengths = plain(unaliased(value)), plan.gaps.get(plain(value), 0)
            return dims.setdefault(value, len(dims)), lengths, is_in_batch(value), is_by_user(value)
        if isinstance(value, Data):
            return neutral([value.dims, value.dtype, value.feature_dim, value.sparse_dim, value.time_dim], node)
        if isinstance(value, LayerRef) and node and value in node.refs:
            return type(value), list(node.refs).index(value)
        if isinstance(value, Initializer | SubnetworkLayer):  # the latter only passes its inner output on
            return type(value)
        if isinstance(value, str) and "stag" in value.lower() and node:  # it may pick an axis by its name
            return value, *(names_of(dim) for port in node.ports for dim in plan.template(port).dims)
        if isinstance(value, Options):
            return type(value), neutral([vars(value)[name] for name in value.fields], node)
        if isinstance(value, Mapping):
            return dict, neutral(list(value.items()), node)
        if isinstance(value, list | tuple):
            return tuple(neutral(item, node) for item in value)
        return type(value), value if isinstance(value, Hashable) else id(value)

    def described(node: Node) -> Hashable:
        own = [(name, params.setdefault(stored, len(params))) for name, stored in node.params.items()]
        shapes = [plan.params.get(stored) for stored in node.params.values()]
        changes = [node.param_dropout, node.param_noise, node.derived_params]
        return tuple(map(wire, node.ports)), neutral([node.layer, node.out, node.parts, own, shapes, changes], node)

    structure = tuple(described(plan.nodes[index]) for index in indices), tuple(map(wire, outputs))
    return PlanSegment(tuple(indices), tuple(inputs), tuple(params), tuple(outputs), structure)
