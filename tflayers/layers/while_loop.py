"""A loop with explicit state. Unlike `rec` it never hoists, so it nests, and its axes may grow."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tflayers.errors import Error, located
from tflayers.layers.containers import Branch
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import own_axis, with_batch
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.kernels.loop_checks import LoopChecks
from tflayers.layers.kernels.step_stack import invariant, step_array
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.dim import leaves

BODY = "body"
# Above any number of steps, so that each step of each of two nested loops draws its own noise.
_STEPS_APART = 2**24

Growth = tuple[Dim, Dim, Dim, Dim]


class Carried(Builtin):
    """What the body of a `while_loop` reads as `data:<key>`. Its source gives the template, and the loop the value."""

    key: str = option("Its name in `state` or in `frames`.")
    growing: Mapping[str, tuple[Growth, ...]] | None = option("The loop's.", default=None)
    axis: Dim | None = option("For a frame: the loop's.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.axis is not None:
            return with_batch(x.with_dims(without(x.dims, own_axis(x, self.axis))))
        growths = (self.growing or {}).get(self.key, ())
        ctx.declared.new_dims += [during for _, during, _, _ in growths]
        return _grown(x, growths, 1)


def _grown(first: Data, growths: Iterable[Growth], stage: int) -> Data:
    return with_batch(first.replacing({own_axis(first, growth[0]): growth[stage] for growth in growths}))


def _order(data: Data) -> tuple[Dim, ...]:
    return batch_dim, *without(data.dims, batch_dim)


class WhileLoopLayer(Builtin, name="while_loop"):
    """Runs a network again and again, until every sequence has ended. The output is each one's number of steps.

    The body reads each key of `state` and `frames` as `data:<key>`, and the layers around it as `base:<name>`. Its
    `output` says whether a sequence takes a further step. The sub-layer `<key>` is a state after the batch's last
    step: to hold an ended sequence's state, use a `switch`. The sub-layer of a `stacked` layer has all its steps.
    """

    takes = "none"

    condition: LayerRef = option("Whether a sequence takes the first step.")
    body: Mapping[str, Any] = option("The network of one step.")
    state: Mapping[str, tuple[str, str]] = option(
        "For each key, a layer with its first value, and a layer of the body with its next.", default={}
    )
    frames: Mapping[str, LayerRef] = option("For each key, a layer that is read one frame a step.", default={})
    stacked: tuple[str, ...] = option("Layers of the body to collect.", default=())
    axis: Dim = option("The steps. With `frames`, the loop ends where they do. A new Dim gets the numbers of steps.")
    growing: Mapping[str, tuple[Growth, ...]] = option(
        "For a key of `state`, each axis whose length changes, as four Dims: "
        "that of the first value, a new one for the body, that of the next value, and a new one for the result.",
        default={},
    )

    def further_refs(self) -> Collection[LayerRef]:
        members = [*(later for _, later in self.state.values()), *self.stacked]
        return [Branch(BODY), *(Branch(BODY, name) for name in members), *(LayerRef(a) for a, _ in self.state.values())]

    def _growths(self) -> list[Growth]:
        return list(dict.fromkeys(growth for growths in self.growing.values() for growth in growths))

    def infer(self, ctx: InferContext) -> Data:
        if ctx.in_loop:
            raise Error("it cannot be inside a rec layer. Make that a while_loop too.")
        if twice := [name for name in (*self.frames, *self.stacked) if name in self.state]:
            raise Error(f"{twice[0]!r} is a key of 'state', so it cannot be in 'frames' or 'stacked' too. Rename it.")
        if unknown := [key for key in self.growing if key not in self.state]:
            raise Error(f"option 'growing': {unknown[0]!r} is no key of 'state'")
        for go in map(ctx.input, (self.condition, Branch(BODY))):
            if go.dtype != "bool" or go.shape:
                raise Error(f"{go.name!r} {go} must be one bool for each sequence. Use compare, and reduce.")
        for key, (first, later) in self.state.items():
            growths, start, got = self.growing.get(key, ()), ctx.input(LayerRef(first)), ctx.input(Branch(BODY, later))
            with located(f"state {key!r}"):
                wanted = _grown(start, growths, 2)
                if set(_order(got)) != set(wanted.dims) or got.dtype != wanted.dtype:
                    raise Error(f"its next value must be {wanted}, with the same Dims, but {got.name!r} is {got}")
                ctx.sub_output(key, _grown(start, growths, 3))
        ctx.declared.new_dims += [last for *_, last in self._growths()]
        if self.axis.is_dynamic() and leaves(self.axis) == [self.axis] and self.axis not in ctx.known_dims:
            ctx.declared.new_dims.append(self.axis)
        for name in self.stacked:
            y = ctx.input(Branch(BODY, name))
            if any(during in leaves(dim) for dim in y.dims for _, during, _, _ in self._growths()):
                raise Error(f"option 'stacked': {y.name!r} {y} has an axis that changes from step to step")
            ctx.sub_output(name, y.with_dims([batch_dim, self.axis, *without(y.dims, batch_dim)], time_dim=self.axis))
        return Data(ctx.path, [batch_dim], "int32")

    def reach(self, ctx: ReachContext) -> Reach:
        return Reach.everything("its steps may read any frame. Use a rec layer, or in a module rf.LSTM.")

    def build(self, ctx: BuildContext) -> tf.Tensor:
        layout, trace, growths, faults = ctx.layout, ctx.trace, self._growths(), LoopChecks()
        starts = {key: ctx.input(LayerRef(first)) for key, (first, _) in self.state.items()}
        steps = ctx.lengths(self.axis) if self.axis not in ctx.new_dims else None
        frames = {key: self._by_step(ctx, ctx.input(ref)) for key, ref in self.frames.items()}
        stacked = [ctx.template(Branch(BODY, name)) for name in self.stacked]

        def order(key: str, stage: int) -> tuple[Dim, ...]:
            return _order(_grown(starts[key].data, self.growing.get(key, ()), stage))

        def carried(x: Value, dims: Sequence[Dim]) -> tf.Tensor:
            return layout.batched(layout.padded(x)).arranged(dims).tensor

        def body(step: tf.Tensor, live: tf.Tensor, count: tf.Tensor, *rest: Any) -> list[Any]:
            state, lengths, arrays, failed = rest
            outside = trace.checks, trace.updates, trace.step
            trace.checks, trace.updates, trace.step = [], {}, _nested_step(trace.step, step)
            try:
                with layout.branch():
                    for growth, length in zip(growths, lengths, strict=True):
                        layout.set_lengths(growth[1], length)
                    given = {key: (tensor, order(key, 1)) for key, tensor in zip(starts, state, strict=True)}
                    given |= {key: (array.read(step), dims) for key, (array, dims) in frames.items()}
                    values = ctx.run_branch(BODY, given)
                    state = [carried(values[Branch(BODY, self.state[key][1])], order(key, 2)) for key in starts]
                    lengths = [layout.lengths(growth[2]) for growth in growths]
                    written = [
                        carried(values[Branch(BODY, name)], _order(y))
                        for name, y in zip(self.stacked, stacked, strict=True)
                    ]
                    going = live & carried(values[Branch(BODY)], [batch_dim])
                if trace.updates:
                    raise Error("no layer of its body can keep statistics. Carry them in 'state'.")
                failed = faults.after_step(failed, trace.checks, live)
            finally:
                trace.checks, trace.updates, trace.step = outside
            arrays = [array.write(step + 1, tensor) for array, tensor in zip(arrays, written, strict=True)]
            going = going if steps is None else going & (step + 1 < steps)
            return [step + 1, going, count + tf.cast(live, tf.int32), state, lengths, arrays, failed]

        live = carried(ctx.input(self.condition), [batch_dim])
        arrays = [_collector(ctx, y) for y in stacked]
        start = [
            tf.constant(0),
            live if steps is None else live & (steps > 0),
            tf.zeros([layout.batch_size], tf.int32),
            [carried(x, order(key, 0)) for key, x in starts.items()],
            [layout.lengths(growth[0]) for growth in growths],
            arrays,
            faults.start(layout.batch_size),
        ]
        row, shapes = tf.TensorShape([None]), [tf.TensorShape([dim.dimension for dim in order(k, 1)]) for k in starts]
        invariants = [tf.TensorShape([]), row, row, shapes, [row] * len(growths), list(map(invariant, arrays))]
        _, _, count, state, lengths, arrays, failed = tf.while_loop(
            lambda step, live, *_: tf.reduce_any(live), body, start, [*invariants, tf.TensorShape([None, None])]
        )
        trace.checks += faults.as_checks(failed)
        for growth, length in zip(growths, lengths, strict=True):
            ctx.set_lengths(growth[3], length)
        for (key, x), tensor in zip(starts.items(), state, strict=True):
            ctx.sub_values[key] = Value(tensor, x.data, order(key, 3))
        if steps is None:
            ctx.set_lengths(self.axis, count)
        for name, y, array in zip(self.stacked, stacked, arrays, strict=True):
            tensor = array.stack()[1:]
            if steps is not None:  # the body may have ended every sequence before its frames did
                tensor = nonempty(tensor, 0, self.axis.dimension) if self.axis.dimension else tensor
                ctx.require(tf.equal(count, steps), "it took ", count, " steps, but its axis has ", steps, "")
                missing = layout.width(self.axis) - tf.shape(tensor)[0]
                tensor = tf.pad(tensor, [[0, missing], *[[0, 0]] * len(_order(y))])
            ctx.sub_values[name] = Value(tensor, y, (self.axis, *_order(y)))
        return count

    def _by_step(self, ctx: BuildContext, x: Value) -> tuple[tf.TensorArray, tuple[Dim, ...]]:
        """A sequence that has ended reads a real frame again, which is as harmless to the gradients as that frame."""
        layout, axis = ctx.layout, own_axis(x.data, self.axis)
        x = layout.leading(x, axis)
        lengths, first = layout.lengths(axis), layout.frames(axis, False).starts
        longest = tf.argmax(nonempty(lengths, 0), output_type=tf.int32) * layout.width(axis)
        cells = tf.where(lengths > 0, first + tf.minimum(tf.range(layout.width(axis))[:, None], lengths - 1), longest)
        rows, columns, *rest = sizes(x.tensor)
        tensor, dims = tf.gather(tf.reshape(x.tensor, [rows * columns, *rest]), cells), without(x.dims, axis)
        array = step_array(layout, tensor.dtype, tf.convert_to_tensor(layout.width(axis)), dims)
        return array.unstack(tensor), dims


def _collector(ctx: BuildContext, y: Data) -> tf.TensorArray:
    """It starts with a step of zeros, because an empty array cannot be stacked."""
    order = _order(y)
    array = step_array(ctx.layout, y.dtype, 1, order)
    return array.write(0, ctx.filled_out(tf.zeros([], y.dtype), order))


def _nested_step(outer: tf.Tensor | None, step: tf.Tensor) -> tf.Tensor:
    step = tf.cast(step, tf.int64)
    return step if outer is None else tf.cast(outer, tf.int64) * _STEPS_APART + step
