"""What `tflayers align` does: writes the best CTC path of each sequence's target to an HDF file."""

from __future__ import annotations

import math

import numpy as np

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.compiler.plan import Objective, Plan
from tflayers.errors import Error, listing, located, show
from tflayers.layers.losses.ctc import Ctc, CtcOpts
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Array
from tflayers.training.data_loader import DataLoader

BLANK_NAME = "<blank>"


def best_path(log_probs: Array, labels: Array, *, merge_repeated: bool = True) -> tuple[Array, float] | None:
    """The likeliest class of each frame among the paths that spell `labels`, and that path's log-probability.

    `log_probs` is (time, classes), and the blank is the last class. None means that there is no such path.
    """
    blank = log_probs.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank, np.int32)
    states[1::2] = labels
    if not len(log_probs):
        return None if len(labels) else (states[:0], 0.0)
    # What it costs to stay in a state, to come from the one before, and to skip the blank before it.
    moves = np.zeros((3, len(states)))
    moves[2, ::2] = -math.inf
    if merge_repeated:
        moves[2, 3::2][labels[1:] == labels[:-1]] = -math.inf
    else:
        moves[0, 1::2] = -math.inf
    scores = np.full(len(states) + 2, -math.inf)  # two states that are never reached come first
    scores[2:4] = log_probs[0, states[:2]]
    taken = np.zeros((len(log_probs), len(states)), np.int8)
    for frame in range(1, len(log_probs)):
        candidates = np.stack([scores[2:], scores[1:-1], scores[:-2]]) + moves
        taken[frame] = candidates.argmax(axis=0)
        scores[2:] = candidates.max(axis=0) + log_probs[frame, states]
    state = len(states) - 1 - int(scores[-2] > scores[-1])
    if not math.isfinite(score := float(scores[state + 2])):
        return None
    path = np.empty(len(log_probs), np.int32)
    for frame in reversed(range(len(log_probs))):
        path[frame] = states[state]
        state -= int(taken[frame, state])
    return path, score


def ctc_objective(plan: Plan, layer: str | None) -> Objective:
    by_layer = {one.path: one for one in plan.objectives if isinstance(one.loss, Ctc)}
    if not by_layer:
        raise Error("there is nothing to align: no layer has the loss 'ctc'.")
    name = layer or (next(iter(by_layer)) if len(by_layer) == 1 else "output")
    if name not in by_layer:
        problem = f"the layer {show(name)} has no loss 'ctc'" if layer else "several layers have the loss 'ctc'"
        raise Error(f"{problem}. Choose from {listing(by_layer)} with --layer.")
    return by_layer[name]


def align_to_hdf(chosen: SelectedCheckpoint, dataset: str, layer: str | None, path: str, display: Display) -> int:
    """Returns the number of sequences written. Those without a path are left out, with a warning."""
    from tflayers.datasets import SimpleHDFWriter  # here, because h5py is slow to import

    config = chosen.config
    plan, objective = config.plan, ctc_objective(config.plan, layer)
    ports = objective.ports[:2]  # the scores and the target
    reader = DataLoader(config, dataset, ports, chosen.data)
    classes = plan.template(ports[0]).dim or 0
    names = spelling.labels if (spelling := reader.spelling_of(plan.targets.get(objective.path) or "")) else []
    labels = [*names, BLANK_NAME][:classes] if len(names) in (classes - 1, classes) else None
    written = 0
    with SimpleHDFWriter(path, classes, labels, ndim=1, extra_type={"score": (None, 1, "float32")}) as writer:
        net = load_network(config, chosen.checkpoint)
        program = net.program(("align", objective.path), plan, ports, lambda lowering: [*map(lowering.result, ports)])
        with (whole := reader.whole_pass(display, in_file_order=True)) as batches:
            for batch, records in batches:
                results = (_unpadded(*result) for result in program(batch, net.noise_seed()))
                for record, scores, target in zip(records, *results, strict=True):
                    with located(record.origin):
                        found = _aligned(objective, scores, target)
                    if isinstance(found, str):
                        display.warn(f"{record.origin}: left out, because {found}")
                    else:
                        writer.insert_batch(found[0][None], [len(scores)], [record.tag], {"score": [found[1]]})
                        written += 1
    if written < whole.count:
        display.warn(f"{whole.count - written:,} of {whole.count:,} sequences have no alignment, and are not in {path}")
    return written


def _unpadded(padded: Array, lengths: Array | None = None) -> list[Array]:
    return list(padded) if lengths is None else [row[:length] for row, length in zip(padded, lengths, strict=True)]


def _aligned(objective: Objective, scores: Array, target: Array) -> tuple[Array, float] | str:
    """The path and its score as the loss counts it, or else why there is none."""
    loss = objective.loss
    assert isinstance(loss, Ctc)
    opts = loss.ctc_opts or CtcOpts()
    if np.isnan(scores).any() or np.isposinf(scores).any():
        return "the network's output is not finite"
    if (target >= scores.shape[1] - 1).any():
        raise Error(f"the target holds the blank, class {scores.shape[1] - 1}")
    scores = scores.astype(np.float64)
    if objective.logits is None and not loss.output_in_log_space:
        scores = np.log(np.maximum(scores, 1e-20))
    if opts.logits_normalize:
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    if loss.target_collapse_repeated or opts.preprocess_collapse_repeated:
        target = target[np.diff(target, prepend=-1) != 0]
    found = best_path(scores, target, merge_repeated=loss.merges_repeats)
    return found or f"its target is infeasible: {len(target)} labels do not fit {len(scores)} frames"
