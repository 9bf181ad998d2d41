"""The options that every layer class takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from tflayers.layers.activation import NoiseShape
from tflayers.layers.norm import BatchNormLayer
from tflayers.layers.out_type import OutType
from tflayers.options import NonNegative, Options, PositiveInt, Rate, option
from tflayers.tensor import Dim
from tflayers.tensor.axes import Axes


class ReuseOne(Options):
    unsupported = ("custom",)

    reuse_layer: str = option("The layer that owns the parameter.")


class Reuse(Options):
    unsupported = ("custom", "layer_output")

    reuse_layer: str | None = option("The layer that owns all of the parameters.", default=None)
    map: Mapping[str, str | ReuseOne | None] | None = option("An owner for each parameter, or None.", default=None)
    auto_create_missing: bool = option("Lets the layer own what `map` or the other layer lacks.", default=False)


class InputOptions(Options):
    """For layers that join their sources into one."""

    dropout: Rate | None = option("The share of the source's values set to zero in training.", default=0.0)
    dropout_noise_shape: NoiseShape | None = option(
        'By default one mask over the features serves the whole batch. `{"*": None}` draws for every value; '
        "an axis with None varies, and one with 1 does not.",
        default=None,
    )
    dropout_axis: Axes | None = option(
        "The axes along which the mask varies, instead of `dropout_noise_shape`.", default=None
    )
    dropout_on_forward: bool = option("Drops outside training too.", default=False)
    in_dim: Dim | None = option("The source's axis to treat as the features.", default=None)


class CommonOptions(Options):
    """For every layer."""

    unsupported = (
        "copy_output_loss_from_source_idx",
        "custom_param_importer",
        "darc1",
        "debug_print_layer_output",
        "param_dropout",
        "param_dropout_min_ndim",
        "param_variational_noise",
        "spatial_smoothing",
        "state",
        "updater_opts",
    )

    n_out: PositiveInt | None = option(
        "The number of output features. Checked where the layer cannot choose.", default=None
    )
    out_dim: Dim | None = option("Your own Dim for the features, or for the axis that the layer makes.", default=None)
    out_type: OutType | Callable[..., Any] | None = option(
        "The output's `dim`, `shape`, `dtype`, `sparse` and so on. `eval` follows it; elsewhere it is checked.",
        default=None,
    )
    out_shape: Collection[Dim] | None = option("The output's Dims, in any order. Checked.", default=None)
    size_target: str | None = option("A data key whose time dim and lengths the output takes.", default=None)
    lengths_from: tuple[str, ...] = option(
        "Layers that give the lengths of dynamic Dims which other options name, but no source has.", default=()
    )
    batch_norm: bool | BatchNormLayer = option("Batch norm after the activation: True, or its options.", default=False)
    loss: str | None = option("One of the [losses](#losses).", default=None)
    loss_opts: Mapping[str, Any] | None = option("The loss's options.", default=None)
    loss_scale: float = option("Multiplies the loss.", default=1.0)
    target: str | tuple[str] | None = option('A data key, or `"layer:<name>"`. By default "classes".', default=None)
    only_on_eval: bool = option("Reports the loss, but does not train on it.", default=False)
    loss_only_on_non_search: bool = option("Leaves the loss out of the search plan.", default=False)
    only_on_search: bool = option("Makes the layer an output of the search plan alone.", default=False)
    is_output_layer: bool | None = option("Keeps the layer though no output or loss needs it.", default=None)
    register_as_extern_data: str | None = option("Lets other layers use this one as that data key.", default=None)
    trainable: bool = option("If False, gradients pass through, but the parameters get none.", default=True)
    L2: NonNegative | None = option(
        "Adds this times the squares of the layer's own parameters, once a batch.", default=None
    )
    reuse_params: str | Reuse | None = option(
        'A layer whose parameters to share, or `{"map": {"W": {"reuse_layer": "a"}, "b": None}}`.', default=None
    )
    control_dependencies_on_output: Callable[..., Any] | None = option(
        "Takes `layer`, whose `output.placeholder` is the result, and returns ops to run with it.", default=None
    )
    name_scope: str | None = option(
        "Stands for the layer's name in its parameters' names, and for the `rec` that follows it.", default=None
    )
    param_device: Literal["CPU", "GPU"] | None = option("Where the parameters live.", default=None)
    initial_output: bool | float | str | None = option(
        'In a loop, what `prev:` gives at the first step: a number (by default 0), a layer, or "var" for the parameter '
        "`init_<layer>_var`. A `cumsum` starts from it, also outside a loop.",
        default=None,
    )
    collocate_with: str | tuple[str, ...] | None = option(
        "No effect: the compiler decides what to hoist.", default=None
    )
