"""The transducer's loss as a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.errors import show
from tflayers.frontend.core.dims import has_ragged_lengths
from tflayers.frontend.core.errors import placed, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, need_float, need_int, own_axis_of, template, with_feature
from tflayers.frontend.ops.losses import classes_and_blank
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss
from tflayers.tensor import Dim, batch_dim


def transducer_loss(
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int = -1,
    one_label_per_frame: bool = False,
    max_labels_per_frame: int = 10,
    blank_penalty: float = 0.0,
    delay_penalty: float = 0.0,
    delay_warmup_steps: int = 2000,
    prune_range: int | None = None,
    simple_logits: Sequence[Tensor] | None = None,
    simple_scale: float = 0.5,
    simple_smoothing: float = 0.25,
    prune_warmup_steps: int = 2000,
) -> Tensor:
    """Each sequence's [transducer](transducers.md) loss, or 0 where no path spells its target.

    `logits` has the batch, `input_spatial_dim`, the classes, and a dim that is one longer than `targets_spatial_dim`.
    For `prune_range`, `simple_logits` is a pair: logits for each frame, and logits for each position. The other options
    are those of the loss `transducer`.
    """
    x, labels = need_float(logits, "logits"), need_int(targets, "targets")
    time = own_axis_of(x, input_spatial_dim, "input_spatial_dim")
    places = own_axis_of(labels, targets_spatial_dim, "targets_spatial_dim")
    if len(x.dims) != 4 or batch_dim not in x.dims or labels.dims_set != {batch_dim, places}:
        raise user_error(
            f"the logits {x} must have the batch, time, label positions and classes, and the targets {labels} the "
            "batch and their own dim. Add the encoder and the predictor with rf.combine_bc, or use rf.Transducer."
        )
    static = [dim for dim in x.remaining_dims([batch_dim, time]) if dim.is_static()]
    classes, _ = classes_and_blank(with_feature(x, *static) if len(static) == 1 else x, time, blank_index)
    axes = LatticeAxes(time, *x.remaining_dims([batch_dim, time, classes]))
    if any(map(has_ragged_lengths, (*axes, places))) or x.dtype != "float32":
        raise user_error(f"the logits {x} must be float32, and their lengths may vary only along the batch")
    with placed():
        loss = TransducerLoss(
            blank_index=blank_index,
            one_label_per_frame=one_label_per_frame,
            max_labels_per_frame=max_labels_per_frame,
            blank_penalty=blank_penalty,
            delay_penalty=delay_penalty,
            delay_warmup_steps=delay_warmup_steps,
            prune_range=prune_range,
            simple_scale=simple_scale,
            simple_smoothing=simple_smoothing,
            prune_warmup_steps=prune_warmup_steps,
        )
    simple = _simple_pair(simple_logits, axes, classes) if prune_range else []
    if not prune_range and simple_logits is not None:
        raise user_error("'simple_logits' has no effect without 'prune_range'. Give that too, such as 5.")
    out = template([batch_dim], "float32")
    return out.holding(backend().transducer_loss(with_feature(x, classes), axes, labels, loss, simple, out))


def _simple_pair(given: object, axes: LatticeAxes, classes: Dim) -> list[Tensor]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise user_error(
            f"'prune_range' needs 'simple_logits', a pair of linear projections of the encoder and the predictor to "
            f"{classes!r}, not {show(given)}"
        )
    for x, dim in zip(given, axes, strict=True):
        if need_float(x, "simple_logits").dims_set != {batch_dim, dim, classes} or x.dtype != "float32":
            raise user_error(f"'simple_logits': {x} must be float32, and have the batch, {dim!r} and {classes!r}")
    return [with_feature(x, classes) for x in given]
