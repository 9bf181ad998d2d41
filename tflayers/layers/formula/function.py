"""A formula as a function of tensors. It is traced once, so the graph that is analysed is the one that runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.shape_check import fitted
from tflayers.layers.core.value import Value
from tflayers.layers.formula.analysis import analyse, nodes_of
from tflayers.layers.formula.axes import BATCH, Findings, Size, Tracked
from tflayers.layers.formula.probe import mixes_in_trials
from tflayers.layers.kernels.per_sequence import in_other_batch, on_each_sequence, on_real_frames
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import plain
from tflayers.tensor.matching import match_dims

_CHOICE = (
    "If it means to mix sequences, as mixup does, set 'mixes_sequences' to True: it then gets the whole padded batch. "
    "To run it on each sequence by itself, set that to False."
)


class FormulaFunction:
    """`run` gives the result in the output's axis order, from a context and the sources in their own."""

    def __init__(
        self, ctx: BuildContext, sources: Sequence[Data], run: Callable[[BuildContext, Sequence[Value]], tf.Tensor]
    ) -> None:
        self._ctx, self._sources = ctx, sources
        self._dims = list(dict.fromkeys(plain(dim) for data in (*sources, ctx.out) for dim in dynamic_dims(data)))
        scope = tf.get_current_name_scope()

        def formula(*tensors: tf.Tensor) -> tf.Tensor:
            *given, size, seed = tensors
            lengths = dict(zip(self._dims, given[len(sources) :], strict=True))
            inner = in_other_batch(ctx, size, lengths, seed=seed, step=None)
            with tf.name_scope(scope.rpartition("/")[2]):  # which tells messages the layer
                result = run(inner, [Value(x, data, data.dims) for x, data in zip(given, sources, strict=False)])
            fitted(inner, result, ctx.out.dims, stretch=False)  # for the errors that show already
            return result

        self._specs = [tf.TensorSpec([dim.dimension for dim in data.dims], data.dtype) for data in sources]
        self._specs += [tf.TensorSpec([None], tf.int32) for _ in self._dims]
        self._specs += [tf.TensorSpec([], tf.int32), tf.TensorSpec([2], tf.int64)]
        self._function = tf.function(formula, autograph=False).get_concrete_function(*self._specs)
        # An export keeps whatever the call is given: a key that nothing reads, or the seed as a sign of randomness.
        self._is_read = [bool(x.consumers()) for x in self._function.inputs[: len(self._specs)]]
        self._lengths_read = list(itertools.compress(self._dims, self._is_read[len(sources) :]))

    def on_whole_batch(self, sources: Sequence[Value]) -> Value:
        """Runs the formula once on the padded batch, with zeros in the padding."""
        ctx = self._ctx
        return ctx.guarded(self._stretched(ctx, [ctx.layout.masked(x) for x in self._read(sources)]))

    def by_the_alone_rule(self, sources: Sequence[Value], *, check_mixing: bool) -> Value:
        """Runs the formula in the cheapest way that gives each sequence the result it gets alone."""
        ctx, read, graph_def = self._ctx, self._read(sources), self._function.graph.as_graph_def(add_shapes=True)
        found = self._findings(graph_def)
        if check_mixing:
            self._refuse_mixing(found, graph_def)
        if ctx.layout.target.converted and tf.get_static_value(ctx.layout.batch_size) == 1:
            return self._stretched(ctx, read)
        if not found.keeps_sequences_apart or (found.reads_time and self._dims):
            in_groups = found.keeps_sequences_apart and not found.is_random
            return on_each_sequence(
                ctx, read, self._stretched, self._lengths_read, in_groups=in_groups, seeded=self._is_read[-1]
            )
        if dynamic_dims(ctx.out) and (ctx.trace.differentiating or found.may_fail_on_padding):
            return on_real_frames(ctx, [x.like(x.tensor, self._named(x.data, x.dims)) for x in read], self._on_frames)
        return self.on_whole_batch(sources)

    def _read(self, sources: Sequence[Value]) -> list[Value]:
        return list(itertools.compress(sources, self._is_read))

    def _named(self, source: Data, dims: Sequence[Dim]) -> list[Dim]:
        """A source's dims, of which the dynamic ones go by the output's names."""
        pairs = match_dims(source, self._ctx.out)
        return [pairs.get(dim, dim) if dim.is_dynamic() else dim for dim in dims]

    def _findings(self, graph_def: tf.compat.v1.GraphDef) -> Findings:
        out, named = self._ctx.out, [self._named(data, data.dims) for data in self._sources]
        given = [Tracked(tuple(Size.of(dim.dimension or dim) for dim in dims), batch_dim in dims) for dims in named]
        given += [Tracked((BATCH,)) for _ in self._dims]
        given += [Tracked((), content=np.array(BATCH, object)), Tracked((Size.of(2),))]
        inputs = {x.op.name: tracked for x, tracked in zip(self._function.inputs, given, strict=False)}
        found = analyse(graph_def, inputs, self._function.outputs[0].name, out.dims)
        read = [dim for dims in itertools.compress(named, self._is_read) for dim in dims]
        found.reads_time |= bool(self._lengths_read) or any(dim.is_dynamic() and dim not in out.dims for dim in read)
        return found

    def _refuse_mixing(self, found: Findings, graph_def: tf.compat.v1.GraphDef) -> None:
        if found.mixing_op:
            raise Error(f"its op {found.mixing_op} works along the batch axis. {_CHOICE}")
        if not found.unclear_op:
            return
        # A trial would leave its made-up values in the user's variables.
        assigns = any(node.op.startswith(("Assign", "ResourceScatter")) for node in nodes_of(graph_def))
        seeded = self._is_read[-1]
        mixes = None if assigns else mixes_in_trials(self._tried, self._sources, self._ctx.out, seeded=seeded)
        if mixes:
            raise Error(f"on a trial batch, the result for one sequence changes with the values of others. {_CHOICE}")
        if mixes is None:
            raise Error(f"neither its op {found.unclear_op} nor a trial shows whether it mixes sequences. {_CHOICE}")

    def _tried(
        self, arrays: Sequence[NDArray[Any]], length: Callable[[Dim], int], rows: int, seed: tuple[int, int]
    ) -> NDArray[Any]:
        values = [*arrays, *([length(dim)] * rows for dim in self._dims), rows, seed]
        return np.asarray(
            self._function(*(tf.constant(x, spec.dtype) for x, spec in zip(values, self._specs, strict=True)))
        )

    def _called(self, ctx: BuildContext, read: Sequence[tf.Tensor]) -> tf.Tensor:
        seed = ctx.trace.seed
        if self._is_read[-1] and ctx.trace.step is not None:
            seed += tf.cast(ctx.trace.step, tf.int64) * [1, 0]
        last = itertools.compress([ctx.layout.batch_size, seed], self._is_read[-2:])
        given = iter([*read, *map(ctx.lengths, self._lengths_read), *last])
        pairs = zip(self._specs, self._is_read, strict=True)
        return self._function(*(next(given) if is_read else _unread(spec) for spec, is_read in pairs))

    def _stretched(self, ctx: BuildContext, read: Sequence[Value]) -> Value:
        result = self._called(ctx, [x.arranged(x.data.dims).tensor for x in read])
        return ctx.value(fitted(ctx, result, ctx.out.dims, stretch=True), ctx.out.dims)

    def _on_frames(self, ctx: BuildContext, read: Sequence[Value]) -> Value:
        result = self._called(ctx, [x.arranged(self._named(x.data, x.data.dims)).tensor for x in read])
        return ctx.value(fitted(ctx, result, ctx.out.dims, stretch=False), ctx.out.dims)


def _unread(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)
