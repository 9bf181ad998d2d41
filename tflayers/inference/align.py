"""What `tflayers align` does: writes the best CTC path of each sequence's target to an HDF file."""

from __future__ import annotations

import numpy as np

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.compiler.plan import Objective, Plan
from tflayers.decoding.alignment import best_path
from tflayers.decoding.search import frame_log_probs
from tflayers.errors import Error, listing, located, show
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Array
from tflayers.training.data_loader import DataLoader

BLANK_NAME = "<blank>"


def ctc_objective(plan: Plan, layer: str | None) -> Objective:
    by_layer = {one.path: one for one in plan.objectives if one.loss.topology}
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
                results = (_unpadded(*result) for result in program(batch, net.next_seed()))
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
    topology = objective.loss.topology
    assert topology is not None
    if np.isnan(scores).any() or np.isposinf(scores).any():
        return "the network's output is not finite"
    if (blank := topology.blank % scores.shape[1]) in target:
        raise Error(f"the target holds the blank, class {blank}")
    if topology.collapses_target:
        target = target[np.diff(target, prepend=-1) != 0]
    log_probs = frame_log_probs(objective, scores, normalise=topology.normalises)
    found = best_path(log_probs, target, blank, merge_repeated=topology.merges_repeats)
    return found or f"its target is infeasible: {len(target)} labels do not fit {len(scores)} frames"
