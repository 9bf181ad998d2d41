"""Builds a plan's nodes into the graph that is being traced. It owns lengths, layouts and the template check."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tflayers.compiler.plan import Node, Objective, Plan, Port
from tflayers.errors import Error, located
from tflayers.layers.core.build_context import BuildContext, Trace
from tflayers.layers.core.fitting import fitted
from tflayers.layers.core.layer import Layer, LayerRef, is_builtin
from tflayers.layers.core.value import Value, is_huge, packable_dim, without
from tflayers.layers.losses import Prediction, Score
from tflayers.layers.nesting import Branch
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import outer_order, spell
from tflayers.tensor.dim import plain
from tflayers.users_code import run_users_code


def scope_name(index: int, node: Node) -> str:
    """A node's name scope. Users' names may hold anything, so the index is what identifies it."""
    return f"n{index}_{re.sub(r'[^A-Za-z0-9_.]', '_', node.path)[:60]}"


class Lowering:
    """One graph. `feeds` holds, for each key that is needed, its tensor and the lengths of its dynamic axes."""

    def __init__(
        self, plan: Plan, trace: Trace, feeds: Mapping[str, Sequence[tf.Tensor]], *, zero_padded: bool
    ) -> None:
        self.plan, self.trace, self.geo = plan, trace, trace.geo
        self._feeds, self._zero_padded = feeds, zero_padded
        self._values: dict[Port, Value] = {}
        self._branches: dict[str | None, list[int]] = {}

    def build(self, ports: Iterable[Port]) -> None:
        for index in self.plan.needed(ports):
            self._branches.setdefault(self.plan.nodes[index].branch, []).append(index)
        self._build_branch(None)

    def result(self, port: Port, *, zero_padded: bool = False) -> list[tf.Tensor]:
        """A built value as it leaves the graph: its tensor, and the lengths of its dynamic axes."""
        x = self.geo.batched(self.geo.padded(self._values[port]))
        order = (batch_dim, *without(outer_order(x.data), batch_dim))
        tensor = (self.geo.masked(x) if zero_padded else x).arranged(order).tensor
        return [tensor, *(self.geo.lengths(dim) for dim in order if dim.is_dynamic())]

    def score(self, objective: Objective) -> Score:
        value = self._values[objective.logits or objective.output]
        ctx = BuildContext(self.trace, objective.path, objective.place, value.data, self._no_branch)
        prediction = Prediction(value, objective.logits is not None, objective.normalised)
        with tf.name_scope(f"{scope_name(objective.output.node, self.plan.nodes[objective.output.node])}_loss"):
            return objective.loss.build(ctx, prediction, objective.target and self._values[objective.target])

    def _build_branch(self, branch: str | None) -> None:
        for index in self._branches.get(branch, []):
            node = self.plan.nodes[index]
            with located(node.place), tf.name_scope(scope_name(index, node)):
                if node.layer is None:
                    self._values[Port(index)] = self._input(node)
                else:
                    self._layer(index, node, node.layer)

    def _no_branch(self, ref: LayerRef) -> Value:
        raise Error(f"{ref.name!r} is no branch of this layer")

    def _input(self, node: Node) -> Value:
        tensor, *all_lengths = self._feeds[node.path]
        order = outer_order(node.out)
        ctx = BuildContext(self.trace, node.path, node.place, node.out, self._no_branch)
        # An axis whose lengths another key has given goes by a stand-in until both are compared.
        fed: dict[Dim, Dim] = {}
        for dim, lengths in zip((dim for dim in order if dim.is_dynamic()), all_lengths, strict=True):
            gives_lengths = dim in node.new_dims and not self.geo.has_lengths(dim)
            fed[dim] = dim if gives_lengths else Dim(name=dim.name)
            self.geo.set_lengths(fed[dim], lengths)
        dims = tuple(fed.get(dim, dim) for dim in order)
        if not self._zero_padded:  # a caller of the frozen graph may pad wider than needed
            tensor = tensor[tuple(slice(self.geo.width(dim) if dim.is_dynamic() else None) for dim in dims)]
        x = Value(tensor, node.out, dims, fill=0 if self._zero_padded else None)
        for dim, own in fed.items():
            if own != dim:
                have, want = self.geo.lengths(own), self.geo.lengths(dim)
                shared = f" frames, but the Dim {dim.name!r} that it shares with {ctx.origins(dim)} has "
                ctx.require(tf.equal(have, want), "it has ", have, shared, want, "")
                x = self.geo.remap(x, own, dim)
        return x

    def _layer(self, index: int, node: Node, layer: Layer) -> None:
        sources = [self._values[port] for port in node.sources]
        inputs = {ref: self._values[port] for ref, port in node.refs.items() if not isinstance(ref, Branch)}
        packed = layer.layout != "own" and self._should_pack(node, layer, sources, list(inputs.values()))

        def prepared(x: Value) -> Value:
            if layer.layout != "own":
                x = self.geo.packed(x) if packed else self.geo.padded(x)
            return self.geo.masked(x).arranged(x.data.dims) if layer.layout == "logical" else x

        def build_branch(ref: LayerRef) -> Value:
            if isinstance(ref, Branch):
                self._build_branch(f"{node.path}/{ref.name}")
            return self._values[node.refs[ref]]

        inputs = {ref: prepared(x) for ref, x in inputs.items()}
        ctx = BuildContext(
            self.trace, node.path, node.place, node.out, build_branch, packed, inputs, node.params, node.new_dims
        )
        sources = list(map(prepared, sources))
        trusted = is_builtin(type(layer))
        result = (
            layer.build(ctx, *sources) if trusted else run_users_code("build()", lambda: layer.build(ctx, *sources))
        )
        if unset := [dim for dim in node.new_dims if not self.geo.has_lengths(dim)]:
            raise Error(f"build() must call ctx.set_lengths for the dim {unset[0].name!r}")
        self._values[Port(index)] = self._checked(ctx, result, node.out, trusted)
        for part, template in node.parts.items():
            self._values[Port(index, part)] = self._checked(ctx, ctx.sub_values[part], template, trusted)

    def _should_pack(self, node: Node, layer: Layer, sources: list[Value], others: list[Value]) -> bool:
        values, dim = [*sources, *others], packable_dim(node.out.dims)
        if dim is None or not (layer.prefers_packed or any(x.packed for x in values)):
            return False
        along = layer.reads_along(*(x.data for x in sources))
        if along is None or any(not other.is_static() for other in along):
            return False
        varying = [x.data for x in values if not all(other.is_static() for other in x.dims)]
        if layer.layout == "logical" and any(
            data.dims[:2] != (batch_dim, data.time_dim) for data in (*varying, node.out)
        ):
            return False
        return bool(varying) and all(plain(packable_dim(data.dims) or batch_dim) == plain(dim) for data in varying)

    def _checked(self, ctx: BuildContext, result: object, template: Data, trusted: bool) -> Value:
        ctx = replace(ctx, out=template) if template is not ctx.out else ctx
        if not isinstance(result, Value):
            result = ctx.value(
                run_users_code("reading the result", lambda: tf.convert_to_tensor(result)), template.dims
            )
        if set(result.dims) != set(template.dims):
            raise Error(f"the result has the axes {spell(result.dims)}, but the template is {template}")
        ctx = replace(ctx, packed=result.packed) if result.packed != ctx.packed else ctx
        x = Value(
            fitted(ctx, result.tensor, result.dims, stretch=not trusted),
            template,
            result.dims,
            result.packed,
            result.fill,
        )
        return ctx.guarded(x) if not trusted or (x.fill is not None and is_huge(x.fill)) else x
