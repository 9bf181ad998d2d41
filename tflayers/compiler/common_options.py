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

    dropout: Rate | None = option("The dropout rate, applied to the layer's input in training.", default=0.0)
    dropout_noise_shape: NoiseShape | None = option(
        "The dropout mask's shape. By default all frames and sequences of a batch share one mask over the features. "
        '`{"*": None}` drops each value independently, as Keras does. The mask varies along an axis with None, and '
        "is shared along an axis with 1.",
        default=None,
    )
    dropout_axis: Axes | None = option(
        "The axes along which the dropout mask varies. An alternative to `dropout_noise_shape`.", default=None
    )
    dropout_on_forward: bool = option("Applies the dropout outside training too.", default=False)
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
        "The number of output features, like Keras's `units`. If it follows from the source, it is only checked.",
        default=None,
    )
    out_dim: Dim | None = option(
        "A Dim of your own for the output's feature axis, or for the new axis that the layer makes.", default=None
    )
    out_type: OutType | Callable[..., Any] | None = option(
        "Declares the output's `dim`, `shape`, `dtype`, `sparse` and so on. Only `eval` needs this. For other "
        "layers it is checked against the real output.",
        default=None,
    )
    out_shape: Collection[Dim] | None = option(
        "The Dims that you expect the output to have, in any order. A difference is an error.", default=None
    )
    size_target: str | None = option("A data key. The output takes that key's time dim and lengths.", default=None)
    lengths_from: tuple[str, ...] = option(
        "Layers to take lengths from, if another option names a dynamic Dim that none of the sources has.", default=()
    )
    batch_norm: bool | BatchNormLayer = option(
        "Adds a batch norm after the activation. Give True, or a dict of that layer's options.", default=False
    )
    loss: str | None = option("One of the [losses](#losses).", default=None)
    loss_opts: Mapping[str, Any] | None = option("The loss's options.", default=None)
    loss_scale: float = option("Multiplies the loss.", default=1.0)
    target: str | tuple[str] | None = option(
        'The loss\'s target: a data key, or `"layer:<name>"`. By default "classes".', default=None
    )
    only_on_eval: bool = option("Reports the loss, but does not train on it.", default=False)
    loss_only_on_non_search: bool = option("Does not compute the loss during search.", default=False)
    only_on_search: bool = option(
        "Keeps the layer and its loss during search. Outside search, it is built only if another layer reads it.",
        default=False,
    )
    is_output_layer: bool | None = option(
        "Keeps the layer in the network even if no output or loss needs it.", default=None
    )
    register_as_extern_data: str | None = option(
        "A new data key, under which other layers can read this layer's output.", default=None
    )
    trainable: bool = option(
        "If False, the layer is [frozen](fine-tuning.md#freezing). Gradients still pass through it.", default=True
    )
    L2: NonNegative | None = option(
        "L2 regularisation: adds this factor times the sum of the layer's squared parameters to each batch's loss.",
        default=None,
    )
    reuse_params: str | Reuse | None = option(
        'Shares parameters. Name a layer to share all of its parameters, or choose for each one, as in `{"map": '
        '{"W": {"reuse_layer": "a"}, "b": None}}`.',
        default=None,
    )
    control_dependencies_on_output: Callable[..., Any] | None = option(
        "A function that returns TensorFlow ops to run along with the layer. It gets the layer's result as "
        "`layer.output.placeholder`.",
        default=None,
    )
    name_scope: str | None = option(
        "The prefix of the parameters' names. It replaces the layer's name, and the `rec` that would follow that.",
        default=None,
    )
    param_device: Literal["CPU", "GPU"] | None = option("The device that stores the parameters.", default=None)
    initial_output: bool | float | str | None = option(
        'In a loop, the value of `prev:<layer>` in the first step: a number (by default 0), a layer, or "var" for a '
        "trained parameter `init_<layer>_var`. A `cumsum` starts from it, also outside a loop.",
        default=None,
    )
    collocate_with: str | tuple[str, ...] | None = option(
        "No effect: the compiler decides which layers to move out of a loop.", default=None
    )
