"""The optimisation `filled_axes`: one more sequence for a batch that is too short to leave each layer a frame.

Convolutions refuse an empty axis. Without this, a converted graph copies its frames to pad them before such layers, and
again to cut them afterwards. By the alone rule, the further sequence changes no result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Plan, Port
from tflayers.export.batch_splitting import is_independent
from tflayers.export.description import Endpoint, least_length
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.data import dynamic_dims, outer_order
from tflayers.tensor.dim import evaluate, leaves, plain

_LONGEST, _ENDLESS = 1024, 2**20  # frames. An axis that needs a longer sequence than the first may stay empty.


@dataclass(frozen=True)
class FilledAxes:
    dims: frozenset[Dim]  # for each, some sequence then has a frame
    lengths: Mapping[str, int]  # those of the further sequence, by the input that holds them

    @staticmethod
    def of(plan: Plan, ports: Sequence[Port], inputs: Sequence[Endpoint]) -> FilledAxes | None:
        nodes, fed = [plan.nodes[index] for index in plan.needed(ports)], dict[str, Dim]()
        for one in inputs:
            order = outer_order(plan.nodes[plan.inputs[one.signature.name]].out)
            fed |= zip(one.nodes[1:], (plain(dim) for dim in order if dim.is_dynamic()), strict=True)
        loops = (plan.loops[node.loop] for node in nodes if node.loop)
        may_never_end = any(loop.limit is None and loop.frames_time is None for loop in loops)  # on made-up data
        is_random = any(node.layer and node.layer.is_random(training=False) is True for node in nodes)
        if may_never_end or is_random or not is_independent(nodes) or any(leaves(dim) != [dim] for dim in fed.values()):
            return None
        least, filled = dict.fromkeys(fed.values(), 1), set()
        for dim in {plain(dim) for node in nodes for dim in dynamic_dims(node.out)}:
            leaf, *others = leaves(dim)
            if leaf in least and not others and all(evaluate(dim, {leaf: n}) for n in (_LONGEST, _ENDLESS)):
                least[leaf] = max(least[leaf], least_length([dim], leaf))
                filled.add(dim)
        return FilledAxes(frozenset(filled), {node: least[dim] for node, dim in fed.items()}) if filled else None

    def added(
        self, inputs: Sequence[Endpoint], feeds: Mapping[str, tf.Tensor], size: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The inputs with the further sequence if it is needed, and their batch size."""
        missing = [least - tf.reduce_max(tf.pad(feeds[node], [[0, 1]])) for node, least in self.lengths.items()]
        count, tensors = tf.cast(tf.reduce_max(missing) > 0, tf.int32), []
        for one in inputs:
            values, *nodes = one.nodes
            x, amounts = feeds[values], [[0, count], *([0, 0] for _ in one.signature.shape)]
            for axis, node in zip(one.signature.dynamic_axes, nodes, strict=True):
                amounts[1 + axis][1] = tf.maximum(self.lengths[node] - tf.shape(x)[1 + axis], 0)
            tensors.append(tf.ensure_shape(tf.pad(x, amounts), [None, *one.signature.shape]))
            tensors += [tf.pad(feeds[node], [[0, count]], constant_values=self.lengths[node]) for node in nodes]
        return tensors, size + count


def without_added(output: Endpoint, result: Sequence[tf.Tensor], size: tf.Tensor) -> list[tf.Tensor]:
    """An output and its lengths, for the first `size` sequences."""
    values, lengths = result[0], [one[:size] for one in result[1:]]
    widths = iter(tf.reduce_max(tf.pad(one, [[0, 1]])) for one in lengths)
    return [
        values[(slice(size), *(slice(None if n is not None else next(widths)) for n in output.signature.shape))],
        *lengths,
    ]
