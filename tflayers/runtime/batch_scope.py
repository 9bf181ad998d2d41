"""`BatchScope`: built values whose batch axis means one thing, and the building of a node among them.

A row of the outermost scope is a sequence. Inside a loop it is a step or a hypothesis of one. Layers never know: by the
alone rule, they give each row what it gives alone.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tflayers.compiler.blocks import members_of
from tflayers.compiler.dependencies import Dependencies, given_refs
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.errors import Error, located
from tflayers.layers.containers import Branch
from tflayers.layers.core.build_context import BuildContext, Check, Grid, Sharing, Trace
from tflayers.layers.core.layer import Layer, LayerRef, State, is_builtin
from tflayers.layers.core.shape_check import fitted
from tflayers.layers.core.value import Value, is_huge, packable_dim, without
from tflayers.layers.formula.random_ops import seeded_random_ops
from tflayers.layers.kernels.low_rank import terms_of
from tflayers.lazy import tf
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import outer_order, spell
from tflayers.tensor.dim import plain
from tflayers.users_code import run_users_code


def scope_name(index: int, node: Node) -> str:
    """A node's name scope. Users' names may hold anything, so the index is what identifies it."""
    return f"n{index}_{re.sub(r'[^A-Za-z0-9_.]', '_', node.path)[:60]}"


@contextmanager
def building(index: int, node: Node) -> Iterator[None]:
    with located(node.place), tf.name_scope(scope_name(index, node)):
        yield


LoopRunner = Callable[["BatchScope", int, Sequence[int]], object]
"""`runtime.loops.run.run_loop`. It is passed in, because a loop builds its steps in scopes of its own."""


class BatchScope:
    """`fetch` gives the values that were built elsewhere, in this scope's rows."""

    def __init__(
        self, plan: Plan, trace: Trace, run_loop: LoopRunner, fetch: Callable[[Port], Value] | None = None
    ) -> None:
        updated = (terms_of(trace.params[name]) for name in plan.low_rank if name in trace.params)
        assert all(updated), "the parameters must come from parameter_tensors"
        self.plan, self.trace, self.layout = plan, trace, trace.layout
        self.values: dict[Port, Value] = {}
        self._run_loop, self._fetch = run_loop, fetch

    def value(self, port: Port) -> Value:
        if port in self.values or self._fetch is None:
            return self.values[port]
        fetch = self._fetch
        return self.layout.once(("fetched", self, port), lambda: fetch(port))

    def within(self, trace: Trace, fetch: Callable[[Port], Value]) -> BatchScope:
        return BatchScope(self.plan, trace, self._run_loop, fetch)

    def for_rows(self, owner: tf.Tensor, grid: Grid) -> BatchScope:
        """A scope with any number of rows for each of this one's. `owner` says whose each is."""
        sharing = Sharing(owner, grid)

        def fetch(port: Port) -> Value:
            x = self.value(port)
            if batch_dim not in x.dims:
                return x
            x = self.layout.masked(self.layout.padded(x)).starting_with(batch_dim)
            rows = x.like(tf.gather(x.tensor, owner), fill=x.fill)
            sharing.originals[rows.tensor.ref()] = x.tensor
            return rows

        return self.within(replace(self.trace, layout=self.layout.for_rows(owner), checks=[], sharing=sharing), fetch)

    def adopt_checks(self, inner: BatchScope, owner: tf.Tensor) -> None:
        """A sequence fails a check if one of its rows does."""
        for check in inner.trace.checks:
            worst = [tf.where(check.holds, tf.int32.min, values) for values in (0, *check.values)]
            failed, *values = (tf.math.unsorted_segment_max(one, owner, self.layout.batch_size) for one in worst)
            self.trace.checks.append(Check(failed < 0, check.parts, tuple(values)))
        inner.trace.checks.clear()

    def context(
        self, node: Node, *, packed: bool = False, inputs: Mapping[LayerRef, Value] | None = None
    ) -> BuildContext:
        def run_branch(name: str) -> dict[LayerRef, Value]:
            results = {ref: port for ref, port in node.refs.items() if isinstance(ref, Branch) and ref.name == name}
            members = members_of(self.plan, f"{node.path}/{name}", (port.node for port in results.values()))
            for index in members:
                self.build(index, members)
            return {ref: self.value(port) for ref, port in results.items()}

        return BuildContext(
            self.trace,
            node.path,
            node.place,
            node.out,
            run_branch,
            lambda ref: self.plan.template(node.refs[ref]),
            packed,
            inputs or {},
            {**node.params, **dict.fromkeys(node.derived_params, "")},
            node.new_dims,
            node.param_dropout,
            node.param_noise,
        )

    def build(self, index: int, among: Sequence[int] = (), state: State | None = None) -> State:
        """Builds a node. With `state` it takes one step, and returns the next state.

        `among` lists the nodes that this scope builds, so that a loop runs once for all its results among them.
        """
        node = self.plan.nodes[index]
        if node.result_of is not None:
            self._run_loop(self, index, among)
            state = {}
        else:
            with building(index, node):
                inputs = {ref: self.value(port) for ref, port in node.refs.items() if not isinstance(ref, Branch)}
                values, state = self.apply(node, [self.value(port) for port in node.sources], inputs, state)
            self.values |= {Port(index, part): value for part, value in values.items()}
        if index in self.trace.watched:
            # Layers read past the op that gave a value, such as a reshape. A gradient would miss those paths.
            own = {port: x for port, x in self.values.items() if port.node == index}
            self.values |= {port: replace(x, tensor=tf.identity(x.tensor)) for port, x in own.items()}
        return state

    def outputs(self, index: int, reads: Dependencies) -> dict[Port, Value]:
        """Builds a node that gets only the values in `reads`. The caller locates its errors and keeps the results."""
        node, values = self.plan.nodes[index], {port: self.value(port) for port in reads.ports}  # not within a branch
        if node.result_of is not None:
            self.build(index, [index])
            return {Port(index): self.value(Port(index))}
        inputs = {ref: values[port] for ref, port in given_refs(node, reads).items()}
        results, _ = self.apply(node, list(map(self.value, node.sources)), inputs)
        return {Port(index, part): x for part, x in results.items()}

    def apply(
        self,
        node: Node,
        sources: list[Value],
        inputs: Mapping[LayerRef, Value],
        state: State | None = None,
        *,
        resumed: bool = False,
    ) -> tuple[dict[str | None, Value], State]:
        """The node's output (under None) and sub-outputs, each checked against its template."""
        layer = node.layer
        assert layer is not None
        packed = layer.input_format != "own" and _should_pack(node, layer, sources, list(inputs.values()))

        def prepared(x: Value) -> Value:
            if layer.input_format != "own":
                x = self.layout.packed(x) if packed else self.layout.padded(x)
            return self.layout.masked(x).arranged(x.data.dims) if layer.input_format == "logical" else x

        ctx = self.context(node, packed=packed, inputs={ref: prepared(x) for ref, x in inputs.items()})
        sources = list(map(prepared, sources))

        method = "build" if state is None else "resume" if resumed else "step"

        def run() -> tuple[object, State]:
            return (layer.build(ctx, *sources), {}) if state is None else getattr(layer, method)(ctx, state, *sources)

        trusted = is_builtin(type(layer))
        with nullcontext() if trusted else seeded_random_ops(ctx):
            result, new_state = run() if trusted else run_users_code(f"{method}()", run)
        if unset := [dim for dim in node.new_dims if not self.layout.has_lengths(dim)]:
            raise Error(f"build() must call ctx.set_lengths for the dim {unset[0].name!r}")
        values: dict[str | None, Value] = {None: _checked(ctx, result, node.out, trusted)}
        values |= {part: _checked(ctx, ctx.sub_values[part], data, trusted) for part, data in node.parts.items()}
        return values, new_state

    def result(self, x: Value, *, zero_padded: bool) -> list[tf.Tensor]:
        """A value as it leaves the graph: its tensor, and the lengths of its dynamic axes."""
        x = self.layout.batched(self.layout.padded(x))
        order = (batch_dim, *without(outer_order(x.data), batch_dim))
        tensor = (self.layout.masked(x) if zero_padded else x).arranged(order).tensor
        return [tensor, *(self.layout.lengths(dim) for dim in order if dim.is_dynamic())]


def _should_pack(node: Node, layer: Layer, sources: list[Value], others: list[Value]) -> bool:
    values, dim = [*sources, *others], packable_dim(node.out.dims)
    if dim is None or not (layer.prefers_packed or any(x.packed for x in values)):
        return False
    along = layer.reads_along(*(x.data for x in sources))
    if along is None or any(not other.is_static() for other in along):
        return False
    varying = [x.data for x in values if not all(other.is_static() for other in x.dims)]
    if layer.input_format == "logical" and any(
        data.dims[:2] != (batch_dim, data.time_dim) for data in (*varying, node.out)
    ):
        return False
    return bool(varying) and all(plain(packable_dim(data.dims) or batch_dim) == plain(dim) for data in varying)


def _checked(ctx: BuildContext, result: object, template: Data, trusted: bool) -> Value:
    ctx = replace(ctx, out=template) if template is not ctx.out else ctx
    if not isinstance(result, Value):
        result = ctx.value(run_users_code("reading the result", lambda: tf.convert_to_tensor(result)), template.dims)
    if set(result.dims) != set(template.dims):
        raise Error(f"the result has the axes {spell(result.dims)}, but the template is {template}")
    ctx = replace(ctx, packed=result.packed) if result.packed != ctx.packed else ctx
    x = replace(result, tensor=fitted(ctx, result.tensor, result.dims, stretch=not trusted), data=template)
    return ctx.guarded(x) if not trusted or (x.fill is not None and is_huge(x.fill)) else x
