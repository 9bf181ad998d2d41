"""Finds the stretches of a network that are copies of each other, such as the blocks of an encoder."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tflayers.compiler.network_description import describe_network
from tflayers.compiler.plan import Plan
from tflayers.layers.core.layer import LAYERS
from tflayers.reporting.layer_graph import Edge, enclosing_layer, params_by_layer

_LONGEST_PERIOD = 100
_FEWEST_LAYERS = 4  # in all copies together; fewer are easier to read unfolded
_READ_NO_VALUES = ("constant", "length", "range_in_axis", "run_state")


class RepeatFinder:
    """Two layers are alike if their class, options, dims and parameter shapes are. Dropout rates may differ.

    A layer that depends on neither data nor parameters, such as a positional encoding, is a constant here. The frontend
    computes it once, in the first block that needs it. So it is compared as part of each layer that reads it.
    """

    def __init__(self, plan: Plan, layers: Sequence[str], edges: Iterable[Edge]) -> None:
        sources = defaultdict(list)
        for edge in edges:
            sources[edge.reader].append(edge.source)
        described, with_params, kinds = _descriptions(plan, layers), params_by_layer(plan), dict[object, int]()
        self._constants: set[str] = set()
        self._kind: dict[str, int] = {}  # equal for layers that are alike
        self._sources: dict[str, list[str]] = {}
        for layer in layers:
            constants = tuple(self._kind[one] if one in self._constants else None for one in sources[layer])
            self._kind[layer] = kinds.setdefault((described[layer], constants), len(kinds))
            self._sources[layer] = [one for one in sources[layer] if one not in self._constants]
            from_constants = bool(constants) and None not in constants and layer not in with_params
            if from_constants or plan.classes.get(layer) in _READ_NO_VALUES:
                self._constants.add(layer)

    def compared(self, layers: Iterable[str]) -> list[str]:
        """Those of a copy's layers that have a counterpart, at the same index, in every other copy."""
        known = [layer for layer in layers if layer in self._kind]  # which sub-outputs are not
        return [layer for layer in known if layer not in self._constants] or known

    def runs(self, names: Sequence[str], members: Sequence[Sequence[str]]) -> list[tuple[int, int]]:
        """Divides a list of modules or layers, each with a name and its member layers, into runs of copies.

        A run is (modules in one copy, number of copies), and (1, 1) is a module that does not repeat. The names in
        two copies may differ in their numbers only.
        """
        compared = list(map(self.compared, members))
        looks = [
            hash((re.sub(r"_?\d+", "", name), *map(self._kind.get, own)))
            for name, own in zip(names, compared, strict=True)
        ]
        layers = list(itertools.chain.from_iterable(compared))
        index_of = {layer: index for index, layer in enumerate(layers)}
        reads = [[index_of.get(source) for source in self._sources[layer]] for layer in layers]
        offsets = list(itertools.accumulate(map(len, compared), initial=0))

        def count_copies(start: int, period: int) -> int:
            count, size = 1, offsets[start + period] - offsets[start]
            while looks[start : start + period] == looks[start + count * period : start + (count + 1) * period]:
                if not _wired_alike(reads, offsets[start] + (count - 1) * size, size, is_first=count == 1):
                    break
                count += 1
            return count if count * size >= _FEWEST_LAYERS else 1

        runs, start = [], 0
        while start < len(names):
            best, left = (1, 1), len(names) - start
            for period in range(1, min(left // 2, _LONGEST_PERIOD) + 1):
                is_multiple = best[1] > 1 and period % best[0] == 0 and 2 * period <= best[0] * best[1]
                count = 1 if is_multiple or looks[start] != looks[start + period] else count_copies(start, period)
                if count == 1 or period * count <= best[0] * best[1]:
                    continue
                # Two runs of blocks are easier to read one by one than as a repeat of a repeat.
                copy = slice(start, start + period)
                if count > 2 or len(self.runs(names[copy], members[copy])) == period:
                    best = period, count
            runs.append(best)
            start += best[0] * best[1]
        return runs


def _wired_alike(reads: Sequence[Sequence[int | None]], start: int, size: int, *, is_first: bool) -> bool:
    """Whether the `size` layers from `start` read each other, and the copy before them, as the next `size` do."""
    earliest = 0 if is_first else -size

    def relative(index: int, origin: int) -> list[int | None]:
        offsets = (None if source is None else source - origin for source in reads[origin + index])
        return [offset if offset is not None and earliest <= offset < size else None for offset in offsets]

    return all(relative(index, start) == relative(index, start + size) for index in range(size))


def _descriptions(plan: Plan, layers: Sequence[str]) -> dict[str, str]:
    """All that must be equal in layers that are alike, as text."""
    # A dim may be named after its block, so the numbers within names are left out.
    facts: dict[str, list[object]] = {
        layer: [plan.classes.get(layer, layer), re.sub(r"(?<=[A-Za-z_.])\d+", "", str(plan.layers[layer]))]
        for layer in layers
    }
    for node in describe_network(plan, layers)["nodes"]:
        if node["class"] in LAYERS and (layer := enclosing_layer(node["name"], facts)):
            sub_outputs = {role: [value[1:] for value in values] for role, values in node["inputs"].items()}
            facts[layer] += [node["class"], node["options"], sub_outputs]
    for name, parameter in plan.parameters.items():
        if layer := enclosing_layer(parameter.layer, facts):
            facts[layer] += [plan.params[name], parameter.trainable]
    for objective in plan.objectives:
        if layer := enclosing_layer(objective.path, facts):
            facts[layer].append(objective.loss.class_name)
    return {layer: repr(own) for layer, own in facts.items()}
