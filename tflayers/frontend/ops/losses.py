"""Losses as tensors, to be marked with `mark_as_loss`, and the best labels of CTC and of a beam."""

from __future__ import annotations

from typing import Literal

from tflayers.frontend.core.dims import has_ragged_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    axis_of,
    feature_of,
    is_int,
    need_float,
    need_int,
    need_tensor,
    own_axis_of,
    static_size,
    template,
    with_dims,
    with_feature,
)
from tflayers.frontend.ops.concat import stack
from tflayers.frontend.ops.elementwise import safe_log, where
from tflayers.frontend.ops.gather import gather, sparse_to_dense
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import size_tensor
from tflayers.frontend.ops.reduce import log_softmax, reduce_argmax, reduce_sum
from tflayers.frontend.ops.reshape import renamed, resized, set_sparse_dim
from tflayers.frontend.ops.scatter import masked_select
from tflayers.frontend.ops.slicing import shift_right
from tflayers.options import Offset, Share
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import owned_dim


def _is_implied(dim: Dim) -> bool:
    """Whether it is the time of a key in extern_data that names no Dims. Each batch then shows whether it fits."""
    return dim == owned_dim(None, dim.name.removesuffix(":time"), "time")


def cross_entropy(*, estimated: Tensor, target: Tensor, axis: Dim, estimated_type: str) -> Tensor:
    """Against class indices or distributions over `axis`. `estimated_type` is "logits", "log-probs" or "probs"."""
    x, target = need_float(estimated, "estimated"), need_tensor(target, "target")
    kind = checked("estimated_type", estimated_type, Literal["logits", "log-probs", "probs"])
    extra = [dim for dim in target.remaining_dims(x.dims) if dim.is_dynamic()]
    frames = [dim for dim in x.remaining_dims([axis, *target.dims]) if dim.is_dynamic()]
    if len(extra) == len(frames) == 1 and _is_implied(extra[0]):
        target = renamed(target, extra[0], frames[0])
    elif extra and frames:
        raise user_error(
            f"the target {target} has {extra[0]!r}, which {x} has not. Both need the same Dim for the frames."
        )
    own_axis_of(x, axis)
    log_probs = log_softmax(x, axis=axis) if kind == "logits" else safe_log(x) if kind == "probs" else x
    if not is_int(target.dtype) or axis in target.dims:
        axis_of(target, axis)
        return -reduce_sum(target * where(target == 0, 0.0, log_probs), axis=axis)  # 0 * -inf counts as 0
    if target.sparse_dim is not None and (target.sparse_dim.dimension or 0) > (axis.dimension or 2**31):
        raise user_error(f"the target has the classes {target.sparse_dim!r}, but 'axis' is {axis!r}")
    return -gather(log_probs, indices=target, axis=axis)


def label_smoothing(prob: Tensor, smoothing: Operand, *, axis: Dim | None = None) -> Tensor:
    """Moves that much probability from each class to the others, evenly. Class indices become distributions."""
    share = smoothing if isinstance(smoothing, Tensor) else checked("smoothing", smoothing, Share)
    is_sparse = is_int(need_tensor(prob, "prob").dtype)
    axis = axis or (prob.sparse_dim if is_sparse else feature_of(prob))
    floor = share / max(static_size(axis, "axis") - 1, 1)
    if is_sparse:
        return sparse_to_dense(prob, label_value=1.0 - share, other_value=floor, axis=axis)
    return with_feature(prob * (1 - share - floor) + floor, axis_of(prob, axis))


def smooth_one_hot(source: Tensor, *, label_prob: Operand) -> Tensor:
    """`label_prob` for each index's class. The other classes share the rest."""
    return label_smoothing(need_int(source, "source"), 1 - label_prob)


def classes_and_blank(logits: Tensor, time: Dim, blank_index: int) -> tuple[Dim, int]:
    """The classes' dim, and the blank among them."""
    others = logits.remaining_dims([batch_dim, time])
    classes = others[0] if len(others) == 1 else feature_of(logits)
    count = static_size(classes, "logits")
    if not -count <= checked("blank_index", blank_index, Offset) < count or count < 2:
        raise user_error(f"'blank_index' is {blank_index}, but the logits have {count} classes")
    return classes, blank_index % count


@returnn_arguments("max_approx use_native_op label_loop")
def ctc_loss(
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    logits_normalized: bool = False,
) -> Tensor:
    """Each sequence's CTC loss, or 0 where its target cannot fit. Normalised logits get the same result as others."""
    x, labels = need_float(logits, "logits"), need_int(targets, "targets")
    time = own_axis_of(x, input_spatial_dim, "input_spatial_dim")
    places = own_axis_of(labels, targets_spatial_dim, "targets_spatial_dim")
    classes, _ = classes_and_blank(x, time, blank_index)
    checked("logits_normalized", logits_normalized, bool)
    if extra := [*x.remaining_dims([batch_dim, time, classes]), *labels.remaining_dims([batch_dim, places])]:
        losses = []
        for index in range(static_size(extra[0], "logits")):
            (one, frames), (own, count) = _at(x, time, extra[0], index), _at(labels, places, extra[0], index)
            dims = {"input_spatial_dim": frames, "targets_spatial_dim": count}
            losses.append(ctc_loss(logits=with_feature(one, classes), targets=own, blank_index=blank_index, **dims))  # type: ignore[arg-type]
        return stack(losses, out_dim=extra[0])[0]
    if has_ragged_lengths(time) or has_ragged_lengths(places) or x.dtype != "float32":
        raise user_error(f"the logits {x} must be float32, and have every dim that their lengths vary along")
    out = template([batch_dim] if batch_dim in (*x.dims, *labels.dims) else [], "float32")
    x, labels = (with_dims(one, out.dims) for one in (x, labels))
    return out.holding(backend().ctc_loss(x, classes, labels, blank_index, out))


def _at(x: Tensor, dim: Dim, axis: Dim, index: int | Tensor) -> tuple[Tensor, Dim]:
    """One position of `axis`, and `dim` with the lengths that it has there."""
    x = gather(x, indices=index, axis=axis) if axis in x.dims else x
    if axis not in (lengths := size_tensor(dim)).dims:
        return x, dim
    return resized(x, dim, own := new_dim(gather(lengths, indices=index, axis=axis), dim.name)), own


def ctc_greedy_decode(
    logits: Tensor,
    *,
    in_spatial_dim: Dim,
    blank_index: int,
    out_spatial_dim: Dim | None = None,
    target_dim: Dim | None = None,
    wb_target_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """The best class of each frame, without repeats and blanks, and the labels' dim.

    `target_dim` is their classes, and `wb_target_dim` those of the logits: by default their features.
    """
    time = own_axis_of(need_float(logits, "logits"), in_spatial_dim, "in_spatial_dim")
    logits = logits if wb_target_dim is None else with_feature(logits, axis_of(logits, wb_target_dim, "wb_target_dim"))
    classes, blank = classes_and_blank(logits, time, blank_index)
    best = reduce_argmax(logits, axis=classes)
    is_new = (best != blank) & (best != shift_right(best, axis=time, pad_value=blank))
    labels, dim = masked_select(best, mask=is_new, dims=[time], out_dim=out_spatial_dim)
    return set_sparse_dim(labels, target_dim or classes), dim


def best_hypothesis(labels: Tensor, scores: Tensor) -> Tensor:
    """Of the label sequences along the dim of `scores`, the one with the highest."""
    beam = need_float(scores, "scores").remaining_dims(batch_dim)
    axes = need_int(labels, "labels").remaining_dims(batch_dim)
    if len(beam) != 1 or not beam[0].is_static():
        raise user_error(f"the scores {scores} must have one static dim beside the batch: the beam")
    if len(axes) != 2 or beam[0] not in axes:
        raise user_error(f"the labels {labels} must have the beam {beam[0]!r} and a time dim")
    if labels.sparse_dim is None:
        raise user_error(f"the labels {labels} have no classes. Give them with rf.set_sparse_dim.")
    (time,) = labels.remaining_dims([batch_dim, *beam])
    return _at(labels, time, beam[0], reduce_argmax(scores, axis=beam[0]))[0]
