"""What `tflayers average` does: joins several epochs' parameters into one checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.history import History
from tflayers.checkpoints.io import STEP, open_checkpoint, save_arrays, shapes_of
from tflayers.checkpoints.record import check_record, read_record
from tflayers.config.loading import Config
from tflayers.errors import Error, listing

DEFAULT_COUNT = 4
_EPOCHS = "tflayers/averaged_epochs"


def epochs_to_average(config: Config, history: History, best: int | None, given: Sequence[int] | None) -> list[int]:
    """`given`, or else the best by dev score among the epochs that have the best one's parameters."""
    if not history.epochs and config.settings.load:
        raise Error(f"{config.path} has one set of weights and no trained epochs, so there is nothing to average.")
    history.choose(None)
    epochs = sorted({history.choose(epoch) for epoch in given}) if given else history.best_epochs()
    if not epochs:
        raise Error(f"no epoch has a dev score. Name some of {listing(history.epochs)} with --epochs.")
    shapes = config.stage(epochs[0]).plan.params
    alike = [epoch for epoch in epochs if config.stage(epoch).plan.params == shapes]
    if given and alike != epochs:
        other = next(epoch for epoch in epochs if epoch not in alike)
        raise Error(f"the networks of the epochs {epochs[0]} and {other} have different parameters. Leave one out.")
    if best is not None and best > len(alike):
        raise Error(f"--best is {best}, but the only scored checkpoints are of the epochs {listing(sorted(alike))}.")
    return epochs if given else sorted(alike[: best or DEFAULT_COUNT])


def average(config: Config, history: History, epochs: Sequence[int], prefix: str) -> None:
    """Whole numbers, such as the step, are the newest epoch's. The optimizer's state is left out."""
    records = [read_record(history.checkpoint(epoch)) for epoch in epochs]
    data = data_of_config(stage := config.stage(epochs[-1]))
    for epoch, record in zip(epochs, records, strict=True):
        if record:
            check_record(history.checkpoint(epoch), record, config.stage(epoch), data)
    newest = open_checkpoint(history.checkpoint(epochs[-1]), stage)
    # RETURNN saves only what training needs.
    shapes = {name: one for name, one in shapes_of(stage).items() if name in stage.plan.params or name in newest.shapes}
    factors = stage.plan.low_rank_factors  # they are merged as they are read: a mean of products is no product of means
    shapes = {name: one for name, one in shapes.items() if name not in factors}
    result = newest.read_matching(shapes)
    sums = {name: array.astype(np.float64) for name, array in result.items() if array.dtype.kind == "f"}
    for epoch in epochs[:-1]:
        arrays = open_checkpoint(history.checkpoint(epoch), stage).read_matching(shapes)
        for name in sums:
            sums[name] += arrays[name]
    result |= {name: np.asarray(total / len(epochs), result[name].dtype) for name, total in sums.items()}
    result |= {STEP: newest.read(STEP)} if STEP in newest.shapes else {}
    save_arrays(prefix, result | {_EPOCHS: np.array(epochs, np.int64)}, records[-1])
