"""The transducer's loss by its definition: a sum over each of the paths."""

import itertools

import numpy as np


def log_softmax(x):
    x = np.asarray(x, np.float64)
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def over_all_paths(logits, labels, *, blank_index=-1, one_label_per_frame=False, delay_penalty=0.0):
    """The loss and its gradient, for `logits` [frames, positions, classes]. A path is the frame of each label."""
    frames, scores, totals, taken = len(logits), log_softmax(logits), [], []
    choose = itertools.combinations if one_label_per_frame else itertools.combinations_with_replacement
    for times in choose(range(frames), len(labels)):
        arcs = np.zeros(scores.shape, bool)
        for position, (frame, label) in enumerate(zip(times, labels, strict=True)):
            arcs[frame, position, label] = True
        for frame in range(frames):
            arcs[frame, sum(time <= frame for time in times), blank_index] = not (
                one_label_per_frame and frame in times
            )
        totals.append(scores[arcs].sum() - delay_penalty * sum(time - (frames - 1) / 2 for time in times))
        taken.append(arcs)
    if not totals:
        return 0.0, np.zeros(scores.shape)
    total = np.logaddexp.reduce(totals)
    shares = np.tensordot(np.exp(np.array(totals) - total), taken, 1)
    return -total, np.exp(scores) * shares.sum(-1, keepdims=True) - shares
