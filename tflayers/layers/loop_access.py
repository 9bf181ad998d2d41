"""Layers that read a loop's steps: from inside, the frames of an outer value or the steps so far, and from outside."""

from __future__ import annotations

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity, LayerRef, State
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.gather import gather_along
from tflayers.layers.loop import StepOf
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import dynamic_dims, row_order
from tflayers.tensor.dim import leaves, single_step_dim


class RecUnstackLayer(StepOf, name="rec_unstack"):
    """In a loop: the current frame of a `base:` layer. If nothing else gives the loop its steps, these frames do."""

    axis: Axes | None = option(  # type: ignore[assignment]
        "The axis of the frames. By default the loop's `axis`, or else time.", default=None
    )
    declare_rec_time: bool = option("No effect: the lengths must agree anyway.", default=False, recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if not ctx.in_loop:
            raise Error("it belongs in the unit of a rec layer. To take one frame, use gather.")
        return super().infer(ctx, x)


class CumConcatLayer(Builtin, name="cum_concat"):
    """In a loop: the source's values of all steps so far, on a new axis that grows by one in each step.

    With `dot` and `softmax_over_spatial` over that axis, it gives causal self-attention.
    """

    out_spatial_dim: Dim = option("A new dynamic Dim for that axis. Several of these layers may share it.")
    axis: Dim | None = option("Must be `single_step_dim`, the loop's steps.", default=None, recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        new = self.out_spatial_dim
        if not ctx.in_loop or self.axis not in (None, single_step_dim):
            raise Error("it belongs in the unit of a rec layer, and its 'axis' is that loop's steps")
        if leaves(new) != [new] or new in x.dims or not ctx.known_dims.get(new, "layer").startswith("layer"):
            raise Error(f"option 'out_spatial_dim': {new!r} has its lengths already. Give a new Dim(None).")
        ctx.keeps_state(hoistable=False)
        ctx.declared.new_dims.append(new)
        return x.with_dims([batch_dim, new, *without(x.dims, batch_dim)], time_dim=None if dynamic_dims(x) else new)

    def _order(self, out: Data) -> tuple[Dim, ...]:
        return (batch_dim, self.out_spatial_dim, *without(row_order(out), batch_dim, self.out_spatial_dim))

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        rest = self._order(ctx.out)[2:]
        empty = tf.zeros([ctx.layout.batch_size, 0, *ctx.layout.shape(rest, False)], x.dtype)
        return {"steps": tf.ensure_shape(empty, [None, 0, *(dim.dimension for dim in rest)])}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        order = self._order(ctx.out)
        steps = tf.concat([state["steps"], ctx.layout.batched(x).spread_over(order)], 1)
        ctx.set_lengths(self.out_spatial_dim, tf.fill([ctx.layout.batch_size], tf.shape(steps)[1]))
        return ctx.value(steps, order), {"steps": steps}


class GetRecAccumulatedLayer(Identity, name="get_rec_accumulated"):
    """A layer of the loop in `from`, over all steps. It is the same as a `copy` of `<loop>/<sub_layer>`."""

    sub_layer: str = option("The layer's name in the unit.")

    def source_part(self) -> str:
        return self.sub_layer


class RecLastOutputLayer(Builtin, name="rec_last_output"):
    """A layer of a loop at each sequence's last step. A sequence without steps gives zeros."""

    takes = "none"
    stream_obstacle = "the last step is known only once the sequence has ended. Stream all steps."

    rec_layer: str = option("The loop.")
    sub_layer_name: str = option("The layer's name in its unit.")

    def further_refs(self) -> list[LayerRef]:
        return [LayerRef(f"{self.rec_layer}/{self.sub_layer_name}")]

    def infer(self, ctx: InferContext) -> Data:
        (x,) = ctx.inputs.values()
        return x.with_dims(without(x.dims, find_axis(x, "T")))

    def build(self, ctx: BuildContext) -> Value:
        (x,) = ctx.inputs.values()
        steps = find_axis(x.data, "T")
        return gather_along(ctx.layout, x, steps, Value(ctx.lengths(steps) - 1, x.data, (batch_dim,)))
