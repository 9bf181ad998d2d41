import itertools

import numpy as np
from rapidfuzz.distance import Levenshtein

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, other_time, time
from tflayers import Dim, batch_dim


def _top(x, k):
    return (np.argsort(np.argsort(-x.ravel(), kind="stable")) < k).reshape(x.shape)


def _by_rank(x, seq, p):
    labels, probs = seq["classes"], np.exp(x) / np.exp(x).sum(1, keepdims=True)
    larger = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(2)
    return (
        np.sort(x, 0),
        np.argsort(-labels, kind="stable"),
        np.searchsorted(np.sort(labels), seq["labels"]),
        np.searchsorted(np.sort(labels), labels, "right"),
        (np.sort(x, 0)[:, None] < seq["other"][:, :1]).sum(0),
        _top(labels, 3),
        _top(x, len(x)),
        larger <= 0.6,
        (larger + probs <= 0.6) | (larger == 0),
        np.tile(labels[:, None], 3),
        np.argsort(-x, 1)[:, :2],
    )


@case(_by_rank)
def sorting_and_choosing_by_rank(m, x, data):
    labels, probs, noisy = data["classes"], rf.softmax(x, axis=feat), {"log_probs": x, "noise_scale": 0.0}
    (rising, _, ranks), (sorted_labels, _, places) = rf.sort(x, axis=time), rf.sort(labels, axis=time)
    return (
        rising,
        rf.sort(labels, axis=time, descending=True)[1],
        rf.search_sorted(sorted_labels, data["labels"], axis=places),
        rf.search_sorted(sorted_labels, labels, axis=places, side="right", out_dtype="int64"),
        rf.search_sorted(rising, rf.gather(data["other"], indices=0, axis=feat), axis=ranks),
        rf.top_k_mask(labels, axis=time, k=3),
        rf.top_k_mask(x, axis=[time, feat], k=time.get_size_tensor()),
        rf.top_p_mask(probs, axis=feat, p=0.6),
        rf.top_p_mask(probs, axis=feat, p=0.6, one_more=False),
        rf.random_choice_with_replacement([batch_dim, time, Dim(3)], probs=rf.one_hot(labels), axis=classes),
        rf.random_choice_without_replacement(**noisy, axis=feat, num_samples_dim=Dim(2)),
    )


def _distances(x, seq, p):
    a, b = seq["classes"].tolist(), seq["labels"].tolist()
    return Levenshtein.distance(a, b), [Levenshtein.distance(a[: len(a) // n], b) for n in (1, 2, 3)]


@case(_distances)
def edit_distances(m, x, data):
    own = Dim(rf.combine_bc(time.get_size_tensor(), "//", rf.range_over_dim(Dim(3, name="beam")) + 1))
    hypotheses = rf.replace_dim_v2(data["classes"], in_dim=time, out_dim=own)
    return (
        rf.edit_distance(data["classes"], time, data["labels"], other_time),
        rf.edit_distance(hypotheses, own, data["labels"], other_time, dtype="float32"),
    )


def _best_path(x, labels, loops):
    """Tries every way to share the frames among the runs of blanks and labels. The blank is 3."""
    runs, best, best_score = np.insert(labels, range(len(labels) + 1), 3), np.full(len(x), 3), -np.inf
    for cuts in itertools.combinations_with_replacement(range(len(x) + 1), len(runs) - 1):
        path = runs.repeat(np.diff([0, *cuts, len(x)]))
        spelled = path[(path != 3) & ((np.diff(path, prepend=3) != 0) | (not loops))]
        if spelled.tolist() == labels.tolist() and (score := x[np.arange(len(x)), path].sum()) > best_score:
            best, best_score = path, score
    return best


def _paths(x, seq, p):
    path, single = (_best_path(x, seq["labels"][:2] % 2, loops) for loops in (True, False))
    durations = [0]
    for label, run in itertools.groupby(path):
        frames = len(list(run))
        durations += [frames, 0] if label != 3 else [durations.pop() + frames]
    return path, single, durations, np.diff([-1, *np.flatnonzero(single != 3), len(x)]) - 1


@case(_paths)
def best_ctc_paths_and_their_durations(m, x, data):
    labels, places = rf.slice(data["labels"] % 2, axis=other_time, end=2)
    given = {"logits": x, "targets": labels, "input_spatial_dim": time, "targets_spatial_dim": places, "blank_index": 3}
    path, single = rf.ctc_best_path(**given), rf.ctc_best_path(**given, label_loop=False)
    return (
        path,
        single,
        rf.ctc_durations_from_path(path=path, path_spatial_dim=time, blank_index=3)[0],
        rf.ctc_no_label_loop_blank_durations_from_path(path=single, path_spatial_dim=time, blank_index=3)[0],
    )


def _repeats(x, seq, p):
    counts, (kept, extra) = seq["classes"], (seq["classes"] > 0, np.maximum(seq["classes"] - 1, 0))
    limited = kept + extra * (int(1.5 * len(x)) - kept.sum()) // max(extra.sum(), 1)
    limited = limited if counts.sum() > int(1.5 * len(x)) else counts
    return x.repeat(counts, 0), limited, x.repeat(limited, 0)


@case(_repeats)
def repeating_frames(m, x, data):
    counts = data["classes"]
    return (
        rf.repeat(x, in_spatial_dim=time, repeats=counts)[0],
        rf.limit_repeats(counts, in_spatial_dim=time, max_len_factor=1.5),
        rf.repeat(x, in_spatial_dim=time, repeats=counts, max_len_factor=1.5, out_spatial_dim=Dim())[0],
    )


@case(lambda x, seq, p: (x * 2, np.stack([x, -x], 1), -x, x[::-1], x))
def tensor_arrays(m, x, data):
    frames, length = rf.TensorArray.unstack(x, axis=time), time.get_size_tensor()
    _, doubled = rf.while_loop(
        lambda state: state[0] < length,
        lambda state: (state[0] + 1, state[1].push_back(frames[state[0]] * 2)),
        (0, rf.TensorArray(x.copy_template_excluding_time_dim())),
    )
    both = rf.TensorArray(x).push_back(x).push_back(-x)
    steps, _, _ = rf.scan(spatial_dim=time, xs=x, body=lambda frame, _: (frame, None), return_tensor_arrays=True)
    backwards = steps[rf.combine_bc(length - 1, "-", rf.range_over_dim(time))]
    return doubled.stack(axis=time), both.stack(axis=Dim(2)), both[-1], backwards, frames.stack(axis=Dim())
