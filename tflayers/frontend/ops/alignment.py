"""Aligns two sequences: the edit distance, and the best CTC path with its durations."""

from __future__ import annotations

import math

from tflayers.frontend.core.dims import batched_for, has_ragged_lengths, is_unset
from tflayers.frontend.core.errors import checked
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, need_float, need_int, own_axis_of, static_size, template, with_dims
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, maximum, minimum, stop_gradient, where
from tflayers.frontend.ops.gather import gather, take
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.loops import scan
from tflayers.frontend.ops.losses import classes_and_blank
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, size_of, size_tensor
from tflayers.frontend.ops.reduce import cumsum, reduce_min, reduce_sum
from tflayers.frontend.ops.reshape import renamed, replace_dim, resized, set_sparse_dim
from tflayers.frontend.ops.scatter import scattered
from tflayers.frontend.ops.slicing import reverse_sequence, shift_right
from tflayers.options import Offset
from tflayers.tensor import Dim

_FAR = 2**30  # beyond every distance, with room to add to it


def edit_distance(a: Tensor, a_spatial_dim: Dim, b: Tensor, b_spatial_dim: Dim, *, dtype: str = "int32") -> Tensor:
    """The least number of insertions, deletions and substitutions that turn the labels `a` into `b`."""
    time = own_axis_of(need_int(a, "a"), a_spatial_dim, "a_spatial_dim")
    places = own_axis_of(need_int(b, "b"), b_spatial_dim, "b_spatial_dim")
    a, b = batched_for(a, [time]), batched_for(b, [places])
    out = template(dict.fromkeys([*a.remaining_dims(time), *b.remaining_dims(places)]), "int32")
    is_ragged = has_ragged_lengths(time) or has_ragged_lengths(places)
    if not is_ragged and (raw := backend().fused("edit_distance", a, time, b, places, out)) is not None:
        return cast(out.holding(raw), dtype)
    prefix = range_over_dim(prefixes := (places + 1).alias("prefixes"))
    last_labels = take(b, places, prefix - 1, 0)
    earlier, others = replace_dim(prefix, in_dim=prefixes)
    skipped = combine_bc(prefix, "sub", earlier)

    def step(label: Tensor, row: Tensor) -> tuple[None, Tensor]:
        """`row` holds the distances from the labels of `a` so far to each prefix of `b`."""
        replaced = shift_right(row, axis=prefixes, pad_value=_FAR) + compare_bc(last_labels, "not_equal", label)
        direct = renamed(minimum(replaced, row + 1), prefixes, others)
        return None, reduce_min(combine_bc(direct, "add", where(skipped < 0, _FAR, skipped)), axis=others)

    _, row, _ = scan(spatial_dim=time, xs=a, initial=with_dims(prefix, out.dims), body=step)
    distance = cast(gather(row, indices=size_of(places), axis=prefixes), dtype).copy()
    distance.sparse_dim = None
    return distance


def ctc_best_path(
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    logits_normalized: bool = False,
    label_loop: bool = True,
) -> Tensor:
    """The class of each frame on the most probable path that gives the targets. Without such a path, all are blank.

    Without `label_loop`, each label takes one frame. Normalised logits get the same result as others.
    """
    time = own_axis_of(need_float(logits, "logits"), input_spatial_dim, "input_spatial_dim")
    places = own_axis_of(need_int(targets, "targets"), targets_spatial_dim, "targets_spatial_dim")
    (classes, blank), loops = classes_and_blank(logits, time, blank_index), checked("label_loop", label_loop, bool)
    number = range_over_dim(states := (places * 2 + 1).alias("states"))  # a blank before and after each label
    is_label = number % 2 == 1
    labels = mask_ragged(where(is_label, take(targets, places, number // 2, blank), blank), [states], blank)
    may_stay = ~is_label | loops
    may_skip = is_label & ((labels != shift_right(labels, axis=states, pad_value=blank, amount=2)) | (not loops))

    def forward(frame: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        one, two = (shift_right(scores, axis=states, pad_value=-math.inf, amount=n) for n in (1, 2))
        none, two = where(may_stay, scores, -math.inf), where(may_skip, two, -math.inf)
        best = maximum(none, one, two)
        return where(best == none, 0, where(best == one, 1, 2)), best + gather(frame, indices=labels, axis=classes)

    def backward(moved: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return state, state - gather(moved, indices=state, axis=states, clip_to_valid=True)

    outer = [*logits.remaining_dims([time, classes]), *targets.remaining_dims(places)]
    first = batched_for(with_dims(where(number == 0, 0.0, -math.inf), outer), [time, places])
    moves, scores, _ = scan(spatial_dim=time, xs=stop_gradient(logits), initial=first, body=forward)
    last = size_tensor(states) - 1
    on_blank, on_label = (take(scores, states, end, -math.inf) for end in (last, last - 1))
    end = last - (on_label > on_blank)
    visited, _, _ = scan(spatial_dim=time, xs=reverse_sequence(moves, axis=time), initial=end, body=backward)
    path = gather(labels, indices=reverse_sequence(visited, axis=time), axis=states, clip_to_valid=True)
    return set_sparse_dim(where(maximum(on_blank, on_label) > -math.inf, cast(path, "int32"), blank), classes)


def _blank_of(path: Tensor, blank_index: int) -> int:
    """A negative index counts from the last class, as in `ctc_best_path`."""
    if checked("blank_index", blank_index, Offset) >= 0 or path.sparse_dim is None:
        return blank_index
    return blank_index + static_size(path.sparse_dim, "path")


def _durations(
    states: Tensor, time: Dim, count: Tensor, per_label: int, labels: Dim | None, given: Dim | None, check: bool
) -> tuple[Tensor, Dim]:
    """The frames in each state. There are `per_label` states for each of `count` labels, and one more."""
    own = new_dim(count * per_label + 1, "states")
    y = scattered(convert_to_tensor(1), states, [time], own, "sum", drop=True)
    for new in filter(None, [labels and labels * per_label + 1, given]):
        y, own = (renamed if check or is_unset(new) else resized)(y, own, new), new
    return y, own


@returnn_arguments("stop_on_failed_check")
def ctc_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
) -> tuple[Tensor, Dim]:
    """For N labels, the frames of the 2N + 1 runs of blanks and labels in turn, and their dim."""
    time = own_axis_of(need_int(path, "path"), path_spatial_dim, "path_spatial_dim")
    is_label = path != (blank := _blank_of(path, blank_index))
    starts = is_label & (path != shift_right(path, axis=time, pad_value=blank))
    states, count = 2 * cumsum(starts, spatial_dim=time) - is_label, reduce_sum(starts, axis=time)
    return _durations(states, time, count, 2, targets_spatial_dim, out_spatial_dim, check_dims)


@returnn_arguments("stop_on_failed_check")
def ctc_no_label_loop_blank_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
) -> tuple[Tensor, Dim]:
    """For N labels of one frame each, the frames of the N + 1 runs of blanks, and their dim."""
    time = own_axis_of(need_int(path, "path"), path_spatial_dim, "path_spatial_dim")
    is_label = path != _blank_of(path, blank_index)
    states, count = where(is_label, -1, cumsum(is_label, spatial_dim=time)), reduce_sum(is_label, axis=time)
    return _durations(states, time, count, 1, targets_spatial_dim, out_spatial_dim, check_dims)
