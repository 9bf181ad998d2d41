import itertools

import numpy as np

from tests.layers.case import Case

EXTERN_DATA = {"data": {"dim": 3}, "labels": {"dim": 2, "sparse": True}}
LENGTHS = (5, 0, 2, 4, 1, 3)


def spells(path, labels, automaton, blank):
    if automaton == "hmm":
        return sum(np.repeat(labels, n).tolist() == list(path) for n in _durations(len(path), len(labels)))
    merged = [label for label, _ in itertools.groupby(path)] if automaton == "ctc" else path
    return [label for label in merged if label != blank] == list(labels)


def _durations(frames, labels):
    return [np.array(n, int) for n in itertools.product(range(1, frames + 1), repeat=labels) if sum(n) == frames]


def all_paths(scores, labels, automaton, blank=2):
    """Each path's classes and its score. One that spells the labels in two ways is listed twice."""
    paths = itertools.product(range(scores.shape[1]), repeat=len(scores))
    found = [list(path) for path in paths for _ in range(spells(path, labels, automaton, blank))]
    return found, np.array([scores[np.arange(len(path)), np.array(path, int)].sum() for path in found])


def soft_alignment(scores, labels, automaton, blank=2):
    paths, totals = all_paths(scores, labels, automaton, blank)
    shares = np.exp(totals - np.logaddexp.reduce(totals))
    one_hot = np.eye(scores.shape[1])
    return sum((one_hot[np.array(p, int)] * share for p, share in zip(paths, shares, strict=True)), 0 * scores)


def best_path(scores, labels, automaton, blank=2):
    paths, totals = all_paths(scores, labels, automaton, blank)
    return np.array(paths[totals.argmax()], int)


CASES = [
    Case(
        "ctc",
        {"class": "fast_bw", "from": "x", "align_target": "ctc", "align_target_key": "layer:labels", "am_scale": 0.5},
        lambda seq, p: soft_alignment(0.5 * seq["data"], seq["labels"], "ctc"),
        extern_data=EXTERN_DATA,
        lengths=LENGTHS,
        streams=False,
    ),
    Case(
        "ctc",
        {"class": "forced_align", "from": "x", "align_target": "labels", "topology": "ctc", "input_type": "logits"},
        lambda seq, p: best_path(seq["data"], seq["labels"], "ctc"),
        extern_data=EXTERN_DATA,
        lengths=LENGTHS,
        prepare=lambda seq: seq | {"labels": seq["labels"][: (len(seq["data"]) + 1) // 2]},
        streams=False,
    ),
]
