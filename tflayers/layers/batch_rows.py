"""Layers that merge an axis into the batch, and take it out again.

By the alone rule each sequence keeps its own rows, so such an axis stays in the template. It is marked by `in_batch`,
and axis descriptions pass over it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float, own_axis, with_batch
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerFinder, LayerRef
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.kernels.reshaping import overlap_add, windows_of
from tflayers.layers.reinterpret import relabel, relabel_template
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import batch_parts
from tflayers.tensor.dim import in_batch, out_of_batch, owned_dim


def with_rows(x: Data, old: Sequence[Dim], rows: Dim) -> Data:
    """`x` without the axes `old`, and with `rows` as the last part of its batch."""
    parts = without(batch_parts(x), *old)
    return x.with_dims([batch_dim, *parts, in_batch(rows), *without(x.dims, batch_dim, *parts, *old)])


def _last_part(x: Data) -> Dim:
    if not batch_parts(x):
        raise Error(f"no axis of the source {x.name!r} {x} was merged into the batch. Use flatten_batch first.")
    return batch_parts(x)[-1]


class _InBatch(Builtin):
    stream_obstacle = "a stream has no rows of a batch. Remove it: most layers treat each frame by itself anyway."


class FlattenBatchLayer(_InBatch, name="flatten_batch"):
    """Makes each frame a [row of the batch](networks.md#the-batch-axis)."""

    axis: Axes = option("The axis to merge into the batch.", default="T")
    batch_major: bool = option("No effect: each sequence keeps its own rows.", default=True, recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        return with_rows(x, [dim], dim)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = own_axis(x.data, self.axis)
        return relabel(ctx, ctx.layout.batched(x), {dim: in_batch(dim)})


class UnflattenBatchLayer(_InBatch, name="unflatten_batch"):
    """Undoes `flatten_batch`."""

    def _pair(self, x: Data, inputs: Mapping[LayerRef, Data]) -> dict[Dim, Dim]:
        return {_last_part(x): out_of_batch(_last_part(x))}

    def infer(self, ctx: InferContext, x: Data) -> Data:
        pair = self._pair(x, ctx.inputs)
        out = relabel_template(ctx, x, pair)
        return out.with_dims(out.dims, time_dim=next((dim for dim in pair.values() if dim.is_dynamic()), None))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return relabel(ctx, x, self._pair(x.data, {ref: one.data for ref, one in ctx.inputs.items()}))


class SplitBatchTimeLayer(UnflattenBatchLayer, name="split_batch_time"):
    """Undoes a `merge_dims` of the batch and time."""

    base: LayerRef = option("A layer with the time axis that was merged.")

    def _pair(self, x: Data, inputs: Mapping[LayerRef, Data]) -> dict[Dim, Dim]:
        with in_option("base"):
            time = find_axis(inputs[self.base], "T")
        return {_last_part(x): time}


class TimeChunkingLayer(_InBatch, name="time_chunking"):
    """Cuts each sequence into chunks, which become [rows of the batch](networks.md#the-batch-axis).

    The chunk is the new time axis. The last chunk is the first that reaches the sequence's end, and is filled with
    zeros.
    """

    chunk_size: PositiveInt = option("The frames in a chunk.")
    chunk_step: PositiveInt = option("The frames from one chunk's start to the next one's.")
    axis: Axes = option("The axis to cut.", default="T")

    def chunks_of(self, dim: Dim) -> Dim:
        return (dim - self.chunk_size).ceildiv_right(self.chunk_step) + 1

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim, chunk = own_axis(x, self.axis), ctx.new_dim(self.chunk_size, "chunk")
        ctx.rename_to_out_dim(chunk)
        ctx.sub_output("source", x)
        out = with_rows(x, [dim], self.chunks_of(dim))
        return out.with_dims([chunk, *out.dims], time_dim=chunk)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, chunk = own_axis(x.data, self.axis), owned_dim(self.chunk_size, ctx.path, "chunk")
        ctx.sub_values["source"] = x
        rows = in_batch(self.chunks_of(dim))
        return windows_of(ctx.layout, ctx.layout.batched(x), dim, rows, chunk, self.chunk_step, 0)


class TimeUnchunkingLayer(_InBatch, name="time_unchunking"):
    """Undoes `time_chunking`. Where chunks overlap, a frame gets their mean."""

    chunking_layer: str = option("The `time_chunking` layer.")

    def with_named_layers(self, find: LayerFinder) -> Layer:
        if not isinstance(chunking := find(self.chunking_layer, False), TimeChunkingLayer):
            raise Error(f"option 'chunking_layer': {self.chunking_layer!r} is no time_chunking layer")
        return _Unchunking(chunking=chunking, frames=LayerRef(f"{self.chunking_layer}/source"))


class _Unchunking(_InBatch):
    chunking: TimeChunkingLayer = option("The layer that it undoes.")
    frames: LayerRef = option("That layer's source.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        dim, chunk = own_axis(ctx.input(self.frames), self.chunking.axis), find_axis(x, "T")
        if _last_part(x) != in_batch(self.chunking.chunks_of(dim)) or chunk.dimension != self.chunking.chunk_size:
            raise Error(f"the source {x.name!r} {x} does not have the chunks of the 'chunking_layer'")
        return with_batch(x.with_dims(without(swapped(x.dims, chunk, dim), _last_part(x)), time_dim=dim))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        axes = _last_part(x.data), find_axis(x.data, "T"), find_axis(ctx.out, "T")
        return overlap_add(ctx.layout, x, *axes, self.chunking.chunk_step, 0, mean=True)
