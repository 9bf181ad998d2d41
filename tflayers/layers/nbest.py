"""The end of a search that a user wrote with ordinary layers or modules."""

from __future__ import annotations

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_int
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import in_fixed_order


class NBestLayer(Builtin, name="nbest"):
    """Returns the best hypothesis of a search that you wrote yourself, and lets `tflayers search` list all of them.

    The source holds the hypotheses' labels, with a static beam axis and a time axis. The sub-layers `labels`, `lengths`
    and `scores` hold the whole beam.
    """

    input_format = "logical"

    scores: LayerRef = option("Each hypothesis's score, on the beam axis. -inf marks one that does not exist.")
    lengths: LayerRef | None = option("Each hypothesis's length. By default that of the time axis.", default=None)

    def _axes(self, x: Data, scores: Data) -> tuple[Dim, Dim]:
        """The beam and the time."""
        beam, axes = without(scores.dims, batch_dim), without(x.dims, batch_dim)
        if len(beam) != 1 or not beam[0].is_static() or scores.dtype != "float32":
            raise Error(f"option 'scores': {scores.name!r} {scores} must hold a float for each place of a static beam")
        if not x.sparse or len(axes) != 2 or beam[0] not in axes:
            raise Error(f"the source {x.name!r} {x} must hold class indices on the beam {beam[0]} and a time axis")
        return beam[0], without(axes, *beam)[0]

    def infer(self, ctx: InferContext, x: Data) -> Data:
        beam, time = self._axes(x, ctx.input(self.scores))
        if self.lengths is not None:
            need_int(lengths := ctx.input(self.lengths), "lengths")
            if without(lengths.dims, batch_dim) != (beam,):
                raise Error(f"option 'lengths': {lengths.name!r} {lengths} must have the beam {beam} as its only axis")
        ctx.sub_output("labels", in_fixed_order(Data(x.name, [batch_dim, beam, time], sparse_dim=x.sparse_dim)))
        ctx.sub_output("lengths", Data(x.name, [batch_dim, beam], "int32"))
        ctx.sub_output("scores", Data(x.name, [batch_dim, beam]))
        return Data(x.name, [batch_dim, ctx.new_dim(None, "best")], sparse_dim=x.sparse_dim)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        beam, time = self._axes(x.data, ctx.input(self.scores).data)
        x = ctx.layout.batched(x).arranged([batch_dim, beam, time])
        labels = tf.cast(x.tensor, tf.int32)
        scores = ctx.layout.batched(ctx.input(self.scores)).starting_with(batch_dim)
        lengths = tf.tile(ctx.lengths(time)[:, None], [1, beam.dimension])
        if self.lengths is not None:
            given = ctx.layout.batched(ctx.input(self.lengths)).starting_with(batch_dim).tensor
            lengths = tf.minimum(tf.maximum(tf.cast(given, tf.int32), 0), lengths)
        ctx.sub_values.update(labels=ctx.value(labels, x.dims), lengths=scores.like(lengths), scores=scores)
        best = tf.argmax(scores.tensor, 1, output_type=tf.int32)
        ctx.set_lengths(ctx.out.dims[1], tf.gather(lengths, best, batch_dims=1))
        return tf.gather(nonempty(labels, 2), best, batch_dims=1)[:, : ctx.layout.width(ctx.out.dims[1])]
