"""The setting `cleanup_old_models`."""

from __future__ import annotations

import os
import re

from tflayers.checkpoints.history import History
from tflayers.checkpoints.io import remove_checkpoint
from tflayers.checkpoints.preloading import checkpoints_read_by
from tflayers.checkpoints.score_names import find_key
from tflayers.config.loading import Config
from tflayers.config.settings.schedule import Cleanup
from tflayers.errors import located
from tflayers.runtime.checkpoint_reader import is_torch

# Up to the first number's epoch, every n-th epoch stays, and so do the doubles of the last number.
_MILESTONES = ((10, 4, 1), (50, 20, 5), (100, 40, 10), (None, 80, 20))


def kept_epochs(options: Cleanup, history: History) -> set[int]:
    epochs = sorted(history.epochs)
    kept = {history.last_epoch, history.choose(None), *epochs[max(len(epochs) - options.keep_last_n, 0) :]}
    keep = _milestones(history.last_epoch) if options.keep is None else options.keep
    kept.update(epoch for epoch in epochs if epoch in keep)
    keys = {key for scores in history.scores.values() for key in scores if re.search("_(score|error|loss)", key)}
    for key in keys:
        ranked = history.ranked(key)
        values = {epoch: history.scores[epoch][key] or 0.0 for epoch in ranked}
        kept.update(ranked[: options.keep_best_n])
        if len(set(values.values())) > 1:  # of equals, we prefer the later and RETURNN the earlier
            kept.update(sorted(sorted(ranked), key=values.__getitem__)[: options.keep_best_n])
    return kept | set(history.best_epochs()[: options.keep_best_n]) | _unscored(history)


def _milestones(last: int) -> set[int]:
    """The epochs that `_MILESTONES` keeps, including those that a later rule will want once the run is longer."""
    rules = [(step, first) for until, step, first in _MILESTONES if until is None or last <= until]
    doubles = {first * 2**power for _, first in rules for power in range(last.bit_length())}
    return doubles.union(*(range(step, last + 1, step) for step, _ in rules))


def _unscored(history: History) -> set[int]:
    """The epochs without a score. They are kept, because any of them might be the best."""
    name = "dev_score" if any(find_key(scores, "dev_score") for scores in history.scores.values()) else "train_score"
    return {epoch for epoch in history.epochs if not find_key(history.scores.get(epoch, {}), name)}


def remove_old_checkpoints(config: Config, history: History) -> list[int]:
    """Returns the epochs removed. Their scores stay, and so do the files of PyTorch, which we cannot write again."""
    options = config.settings.cleanup_old_models
    if options is False or not history.epochs:
        return []
    kept = kept_epochs(Cleanup() if options is True else options, history)
    removed = []
    for epoch in sorted(set(history.epochs) - kept):
        if not is_torch(prefix := history.checkpoint(epoch)) and not is_read_by(config, prefix):
            with located("setting 'cleanup_old_models'"):
                remove_checkpoint(prefix)
            history.epochs.remove(epoch)
            removed.append(epoch)
    return removed


def is_read_by(config: Config, prefix: str) -> bool:
    sources = {os.path.realpath(f"{source}.index") for source in checkpoints_read_by(config)}
    return os.path.realpath(f"{prefix}.index") in sources
