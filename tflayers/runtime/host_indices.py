"""Computes on the host what follows from a batch's lengths, labels and seed alone.

TensorFlow runs some integer ops in a GPU's memory and others in the host's, and needs all shapes and seeds on the host.
Left to itself, it sends the indices back and forth, and the host waits for the GPU each time that they come back.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from tflayers.lazy import tf

HOST = "/device:CPU:0"

_KNOWN_AT_ONCE = frozenset({"Const", "Shape", "ShapeN", "Size", "Rank"})  # a shape does not wait for the values
_SHAPE_ARITHMETIC = frozenset(
    "AddV2 BroadcastGradientArgs ConcatV2 Fill FloorDiv FloorMod Identity Maximum Minimum Mul Pack Range Reshape Slice "
    "StridedSlice Sub Unpack".split()
)
"""For int32, their GPU kernels work in the host's memory. Moving them would only add messages between the devices."""


def indices_on_host(fed: Iterable[tf.Tensor]) -> AbstractContextManager[None]:
    """Places the ops that are added to the current graph. `fed` are its inputs that lie on the host.

    An op that is given a device keeps it, as a sum over the replicas must. The bodies of loops and conds are left
    alone too: one that spans two devices must keep them in step.
    """
    graph = tf.compat.v1.get_default_graph()
    known = {tensor.name for tensor in fed if _is_index(tensor)}

    def is_known(tensor: tf.Tensor) -> bool:
        return tensor.name in known or (tensor.op.type in _KNOWN_AT_ONCE and _is_index(tensor))

    def device_of(op: tf.Operation) -> str:
        follows = op.graph is graph and op.inputs and op.outputs and all(map(is_known, op.inputs))
        if op.device or not follows or not all(map(_is_index, op.outputs)) or _is_left_to_the_gpu(op):
            return str(op.device)
        known.update(output.name for output in op.outputs)
        return "" if _is_shape_arithmetic(op) else HOST

    scope: AbstractContextManager[None] = graph.device(device_of)
    return scope


def _is_index(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_integer or tensor.dtype.is_bool)


def _is_left_to_the_gpu(op: tf.Operation) -> bool:
    """What grows with the product of two lengths: a transducer's cells, which count in int64, and attention's masks."""
    result = op.outputs[0]
    is_count_of_cells = op.type == "Range" and result.dtype == tf.int64
    return bool(is_count_of_cells or (op.type.startswith("Logical") and (result.shape.rank or 0) > 2))


def _is_shape_arithmetic(op: tf.Operation) -> bool:
    return op.type in _SHAPE_ARITHMETIC and all(x.dtype == tf.int32 and x.shape.is_fully_defined() for x in op.outputs)
