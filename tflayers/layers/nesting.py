"""Layers that hold other layers. The compiler lays those out beside the rest, under longer paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_same_dtype
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.branching import cond
from tflayers.lazy import tf
from tflayers.options import Options, option
from tflayers.tensor import Data
from tflayers.tensor.matching import match_dims


class LoadOnInit(Options):
    """Where a subnetwork's parameters start from."""

    unsupported = ("ignore_missing", "ignore_params", "ignore_params_prefixes", "var_name_mapping", "load_if_prefix")

    filename: str | PathLike[str] = option("A checkpoint's prefix.")
    params_prefix: str = option("What stands before each parameter's name in that checkpoint.", default="")


class SubnetworkLayer(Builtin, name="subnetwork"):
    """A network as a layer. Its layers see the source as `data`, and the layers around it as `base:<name>`."""

    layout = "own"

    subnetwork: Mapping[str, Any] = option("The network. Its `output` is this layer's; others are `<layer>/<name>`.")
    concat_sources: bool = option("If False, the sources are `data:0`, `data:1`, ... instead of one.", default=True)
    load_on_init: str | PathLike[str] | LoadOnInit | None = option(
        'A checkpoint with its first parameters, or a dict with "filename" and "params_prefix".', default=None
    )

    def build(self, ctx: BuildContext, output: Value) -> Value:
        return output


@dataclass(frozen=True)
class Branch(LayerRef):
    """Stands for a layer dict that only runs when its owner asks for it."""


class CondLayer(Builtin, name="cond"):
    """Runs one of two layers. Both own their parameters, under this layer's name."""

    takes = "none"
    layout = "own"

    condition: LayerRef = option("A layer that gives one bool for the whole batch.")
    true_layer: LayerRef = option("A layer's dict or name.")
    false_layer: LayerRef = option("A layer's dict or name.")

    def infer(self, ctx: InferContext) -> Data:
        condition, yes, no = map(ctx.input, (self.condition, self.true_layer, self.false_layer))
        if condition.dims or condition.dtype != "bool":
            raise Error(f"option 'condition': {condition.name!r} {condition} must be one bool. For more, use switch.")
        need_same_dtype([yes, no])
        if not len(match_dims(no, yes)) == len(no.dims) == len(yes.dims):
            raise Error(f"both branches must have the same axes, but 'true_layer' is {yes} and 'false_layer' is {no}")
        return yes

    def build(self, ctx: BuildContext) -> Value:
        order = ctx.order_for([], ctx.out)

        def run(ref: LayerRef) -> tf.Tensor:
            return ctx.aligned(ctx.geo.padded(ctx.build_branch(ref)), ctx.out, order)

        condition = ctx.input(self.condition).tensor
        return ctx.value(cond(ctx.trace, condition, lambda: run(self.true_layer), lambda: run(self.false_layer)), order)
