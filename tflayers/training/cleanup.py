"""The setting `cleanup_old_models`."""

from __future__ import annotations

import os
import re

from tflayers.config.loading import Config
from tflayers.config.schedule_settings import Cleanup
from tflayers.errors import Error
from tflayers.training.history import History
from tflayers.training.preloading import checkpoints_read_by


def kept_epochs(options: Cleanup, history: History) -> set[int]:
    epochs = sorted(history.epochs)
    kept = {history.last_epoch, history.choose(None), *epochs[max(len(epochs) - options.keep_last_n, 0) :]}
    if options.keep is None:
        kept.update(_milestones(history.last_epoch))
    else:
        kept.update(epoch for epoch in epochs if epoch in options.keep)
    keys = {key for scores in history.scores.values() for key in scores if re.search("_(score|error|loss)", key)}
    for key in keys:
        if not key.startswith("train_") or all(other.startswith("train_") for other in keys):
            kept.update(history.ranked(key)[: options.keep_best_n])
    return kept


def _milestones(last: int) -> list[int]:
    first = 1 if last <= 10 else 5 if last <= 50 else 10 if last <= 100 else 20
    step = 4 if last <= 10 else 4 * first
    return [first, 2 * first, *range(step, last + 1, step)]


def remove_old_checkpoints(config: Config, history: History) -> list[int]:
    """Returns the epochs removed. Their scores stay."""
    options = config.settings.cleanup_old_models
    if options is False or not history.epochs:
        return []
    kept = kept_epochs(Cleanup() if options is True else options, history)
    sources = {os.path.realpath(f"{prefix}.index") for prefix in checkpoints_read_by(config)}
    removed = []
    for epoch in sorted(set(history.epochs) - kept):
        prefix = history.checkpoint(epoch)
        if os.path.realpath(f"{prefix}.index") not in sources:
            _remove(prefix)
            history.epochs.remove(epoch)
            removed.append(epoch)
    return removed


def _remove(prefix: str) -> None:
    folder, name = os.path.split(prefix)
    own = re.compile(rf"{re.escape(name)}\.(index|meta|data-\d{{5}}-of-\d{{5}})")
    try:
        # The index goes first: without it the checkpoint is gone, and not damaged.
        for file in sorted(filter(own.fullmatch, os.listdir(folder or ".")), key=lambda file: file != f"{name}.index"):
            os.remove(os.path.join(folder, file))
    except OSError as error:
        raise Error(f"setting 'cleanup_old_models': {prefix} cannot be removed: {error.strerror}") from None
