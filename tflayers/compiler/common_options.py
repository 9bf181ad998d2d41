"""The options that every layer class takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from tflayers.errors import Error
from tflayers.layers.activation import NoiseShape
from tflayers.layers.norm import BatchNormLayer
from tflayers.layers.out_type import OutType
from tflayers.options import Count, NonNegative, Options, PositiveInt, Rate, option
from tflayers.tensor import Dim
from tflayers.tensor.axes import Axes


class ReuseOne(Options):
    reuse_layer: str | None = option("The layer that owns the parameter, or all of them.", default=None)
    custom: Callable[..., Any] | None = option("Computes the parameter from `reuse_layer.params`.", default=None)
    layer_output: str | None = option("A layer whose output is used as the parameter.", default=None)
    shape: tuple[Dim, ...] | None = option("The Dims of `layer_output`, in the parameter's order.", default=None)
    auto_create_missing: bool = option("Lets the layer own what `map` or the other layer lacks.", default=False)

    @property
    def derives(self) -> bool:
        """Whether the parameter is computed, and not merely shared."""
        if self.layer_output and (self.custom or self.reuse_layer):
            raise Error("option 'reuse_params': 'layer_output' excludes 'custom' and 'reuse_layer'. Remove one.")
        if self.shape is not None and not self.layer_output:
            raise Error("option 'reuse_params': 'shape' describes 'layer_output'. Give that, or remove 'shape'.")
        return bool(self.custom or self.layer_output)


class Reuse(ReuseOne):
    map: Mapping[str, str | ReuseOne | None] | None = option("An owner for each parameter, or None.", default=None)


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
    mask: Literal["dropout", "unity"] | None = option("No effect: `dropout` alone decides.", default=None)
    in_dim: Dim | None = option("The source's axis to treat as the features.", default=None)


class CommonOptions(Options):
    """For every layer."""

    unsupported = (
        "copy_output_loss_from_source_idx",
        "custom_param_importer",
        "darc1",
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
    loss_scale: float | None = option("Multiplies the loss. None means 1.", default=1.0)
    target: str | tuple[str, ...] | None = option(
        'The loss\'s target: a data key, or `"layer:<name>"`. By default "classes". A loop may list several, and so '
        "may a choice with several sources.",
        default=None,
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
        "A data key under which other layers read this layer's output, even if `extern_data` has that key.",
        default=None,
    )
    trainable: bool = option(
        "If False, its parameters get no gradient, but gradients pass through it. Unlike [`freeze`]"
        "(fine-tuning.md#freezing), it leaves a batch norm updating its statistics.",
        default=True,
    )
    L2: NonNegative | None = option(
        "L2 regularisation: adds this factor times the sum of the layer's squared parameters to each batch's loss.",
        default=None,
    )
    param_variational_noise: NonNegative | None = option(
        "Weight noise: in training, adds Gaussian noise with this standard deviation to the layer's parameters.",
        default=None,
    )
    param_dropout: Rate | None = option(
        "Dropout on the layer's parameters in training. All sequences and all steps of a loop share one mask.",
        default=None,
    )
    param_dropout_min_ndim: Count | None = option(
        "Limits `param_dropout` to parameters with at least that many axes. With 2, the biases are spared.",
        default=None,
    )
    reuse_params: str | Reuse | None = option(
        'Shares parameters. Name a layer to share all of its parameters, or choose for each one, as in `{"map": '
        '{"W": {"reuse_layer": "a"}, "b": None}}`. See [Sharing parameters](networks.md#sharing-parameters).',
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
    recompute_scope: str | None = option(
        "Any name. Training does not keep the activations of the layers that share it, but [computes them again]"
        "(frontend.md#gradient-checkpointing) for the gradients.",
        default=None,
    )
    initial_output: bool | float | str | None = option(
        'In a loop, the value of `prev:<layer>` in the first step: a number (by default 0), a layer, or "var" for a '
        "trained parameter `init_<layer>_var`. A `cumsum` starts from it, also outside a loop.",
        default=None,
    )
    need_last: bool = option("No effect: `rec_last_output` can read any layer of a loop.", default=False)
    encapsulate: bool = option("No effect: the compiler lays all subnetworks out flat.", default=False)
    debug_print_layer_output: bool | None = option("Prints the output, as the class `print` does.", default=None)
    collocate_with: str | tuple[str, ...] | None = option(
        "No effect: the compiler decides which layers to move out of a loop.", default=None
    )

    @property
    def loss_factor(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target or ()
