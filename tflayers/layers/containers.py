"""Layers that hold other layers. The compiler lays those out beside the rest, under longer paths."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_same_dtype, with_batch
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.cond import cond
from tflayers.lazy import tf
from tflayers.options import Options, option
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import row_order
from tflayers.tensor.matching import match_dims

Spec = dict[str, Any]


class LoadOnInit(Options):
    """Where a subnetwork's parameters start from."""

    unsupported = ("ignore_missing", "ignore_params", "ignore_params_prefixes", "var_name_mapping", "load_if_prefix")

    filename: str | PathLike[str] = option("A checkpoint's prefix.")
    params_prefix: str = option("What stands before each parameter's name in that checkpoint.", default="")


class SubnetworkLayer(Identity, name="subnetwork"):
    """A network as a layer. Its layers see the source as `data`, and the layers around it as `base:<name>`."""

    nested_layers = "subnetwork"

    subnetwork: Mapping[str, Any] = option("The network. Its `output` is this layer's; others are `<layer>/<name>`.")
    concat_sources: bool = option(
        "If False, the sources are `data:0`, `data:1`, ..., and `data` is the first.", default=True
    )
    load_on_init: str | PathLike[str] | LoadOnInit | None = option(
        'A checkpoint with its initial parameters, or a dict with "filename" and "params_prefix".', default=None
    )

    @classmethod
    def inner_network(cls, spec: Mapping[str, Any]) -> object:
        return spec.get("subnetwork")

    def initial_checkpoint(self) -> tuple[str, str] | None:
        if isinstance(load := self.load_on_init, LoadOnInit):
            return os.fspath(load.filename), load.params_prefix
        return None if load is None else (os.fspath(load), "")


class Composite(Identity):
    """A subnetwork that its class writes from the options."""

    nested_layers = "subnetwork"

    def network(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @classmethod
    def inner_network(cls, spec: Mapping[str, Any]) -> object:
        try:
            layer = cls(**{name: spec[name] for name in cls.fields if name in spec})
        except Error:  # parsing reports it, together with the entry's other errors
            return None
        return layer.network()


def chain(layers: dict[str, Spec]) -> dict[str, Spec]:
    """A network in which each layer reads the one before."""
    layers = layers | {"output": {"class": "copy"}}
    return {name: {**layers[name], "from": last} for name, last in zip(layers, ["data", *layers], strict=False)}


def dropout_spec(rate: float) -> Spec:
    """Dropout of single values, at every behavior_version."""
    return {"class": "dropout", **({"dropout": rate, "dropout_noise_shape": {"*": None}} if rate else {})}


@dataclass(frozen=True)
class Branch(LayerRef):
    """Stands for a layer dict that only runs when its owner asks for it, or for a `member` of that subnetwork."""

    member: str | None = None


class CondLayer(Builtin, name="cond"):
    """Runs one of two layers. Both own their parameters, under this layer's name.

    If each sequence has its own condition, both layers run, so both must have finite gradients on every sequence.
    """

    stream_obstacle = "its condition is not known before the stream runs. Use switch."
    takes = "none"
    input_format = "own"
    nested_layers = "branches"

    condition: LayerRef = option("The name or dict of a layer with one bool for the whole batch, or for each sequence.")
    true_layer: LayerRef = option("A layer's dict or name.")
    false_layer: LayerRef = option("A layer's dict or name.")
    results: tuple[str, ...] = option(
        "If both branches are subnetworks: further layers that both have, to read as `<layer>/<name>`. By default "
        "those with `is_output_layer` in both.",
        default=(),
    )

    @classmethod
    def implied_options(cls, name: str, spec: Mapping[str, Any]) -> Mapping[str, Any]:
        yes, no = (_output_layers(spec.get(branch)) for branch in ("true_layer", "false_layer"))
        both = [name for name in yes if name in no]
        return {"results": both} if both and "results" not in spec else {}

    def further_refs(self) -> Collection[LayerRef]:
        branches = [ref for ref in (self.true_layer, self.false_layer) if isinstance(ref, Branch)]
        if self.results and len(branches) < 2:
            raise Error("option 'results' needs the dict of a subnetwork in 'true_layer' and in 'false_layer'")
        return [Branch(ref.name, name) for ref in branches for name in self.results]

    def _refs(self, branch: LayerRef) -> list[LayerRef]:
        return [branch, *(Branch(branch.name, name) for name in self.results)]

    def _templates(self, template: Callable[[LayerRef], Data]) -> list[Data]:
        found = []
        for yes, no in zip(
            *(map(template, self._refs(ref)) for ref in (self.true_layer, self.false_layer)), strict=True
        ):
            need_same_dtype([yes, no])
            if not len(match_dims(with_batch(no), with_batch(yes))) == len(no.shape) + 1 == len(yes.shape) + 1:
                raise Error(
                    f"both branches must have the same axes, but 'true_layer' is {yes} and 'false_layer' is {no}"
                )
            found.append(with_batch(yes) if batch_dim in (*no.dims, *template(self.condition).dims) else yes)
        return found

    def infer(self, ctx: InferContext) -> Data:
        condition = ctx.input(self.condition)
        if condition.shape or condition.dtype != "bool":
            raise Error(f"option 'condition': {condition.name!r} {condition} must be one bool. For more, use switch.")
        out, *others = self._templates(ctx.input)
        for name, data in zip(self.results, others, strict=True):
            ctx.sub_output(name, data)
        return out

    def side_taken(self, truth: Callable[[LayerRef], bool | None]) -> list[LayerRef] | None:
        holds = truth(self.condition)
        return None if holds is None else self._refs(self.true_layer if holds else self.false_layer)

    def build(self, ctx: BuildContext) -> Value:
        templates, condition = self._templates(ctx.template), ctx.input(self.condition).tensor

        def run(branch: LayerRef) -> list[Value]:
            values = ctx.run_branch(branch.name) if isinstance(branch, Branch) else ctx.inputs
            return [
                _as_template(ctx, values[ref], data) for ref, data in zip(self._refs(branch), templates, strict=True)
            ]

        if condition.shape.rank:
            results = _selected(ctx, condition, lambda: run(self.true_layer), lambda: run(self.false_layer))
        elif (known := tf.get_static_value(condition)) is not None:  # such as the train flag: values may stay packed
            results = run(self.true_layer if known else self.false_layer)
        else:
            orders = list(map(row_order, templates))

            def tensors(branch: LayerRef) -> list[tf.Tensor]:
                return [
                    ctx.layout.padded(x).arranged(order).tensor for x, order in zip(run(branch), orders, strict=True)
                ]

            chosen = cond(ctx.trace, condition, lambda: tensors(self.true_layer), lambda: tensors(self.false_layer))
            results = list(map(Value, chosen, templates, orders))
        ctx.sub_values.update(zip(self.results, results[1:], strict=True))
        return results[0]


def _output_layers(spec: object) -> list[str]:
    network = spec.get("subnetwork") if isinstance(spec, Mapping) else None
    layers = network.items() if isinstance(network, Mapping) else ()
    return [
        name for name, one in layers if isinstance(one, Mapping) and one.get("is_output_layer") and name != "output"
    ]


def _selected(ctx: BuildContext, condition: tf.Tensor, *branches: Callable[[], list[Value]]) -> list[Value]:
    """Each sequence's results from the branch that its own condition takes. Only that branch's checks apply to it."""
    sides, checks = [], ctx.trace.checks
    for branch, is_taken in zip(branches, (condition, ~condition), strict=True):
        before, updates = len(checks), dict(ctx.trace.updates)
        sides.append([ctx.layout.padded(x).arranged(row_order(x.data)) for x in branch()])
        checks[before:] = [replace(check, holds=check.holds | ~is_taken) for check in checks[before:]]
        if any(updates.get(name) is not value for name, value in ctx.trace.updates.items()):
            raise Error("a branch cannot change a parameter if each sequence has its own 'condition'. Use layer_norm.")
    return [
        yes.like(tf.where(yes.like(condition, [batch_dim]).spread_over(yes.dims), yes.tensor, no.tensor))
        for yes, no in zip(*sides, strict=True)
    ]


class ChosenBranch(Builtin):
    """What an export has for a `cond` or `switch` that is decided. Its sources are the output, then each part."""

    takes = "each"
    input_format = "own"

    parts: Mapping[str, Data] = option("The templates of the sub-layers.")

    def is_identity(self) -> bool:
        return True

    def reach(self, ctx: ReachContext, *sources: Data) -> Reach:
        return Reach(constant_parts=True)

    def build(self, ctx: BuildContext, output: Value, *others: Value) -> Value:
        for (name, template), x in zip(self.parts.items(), others, strict=True):
            ctx.sub_values[name] = _as_template(ctx, x, template)
        return _as_template(ctx, output, ctx.out)


def _as_template(ctx: BuildContext, x: Value, template: Data) -> Value:
    pairs = match_dims(x.data, template)
    x = Value(x.tensor, template, tuple(pairs[dim] for dim in x.dims), x.packed, x.fill)
    return ctx.layout.batched(x) if batch_dim in template.dims else x
