"""Which epochs a model has on disk, and how each scored. No TensorFlow."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Self

from tflayers.checkpoints.learning_rate_file import EpochEntry, format_learning_rates, read_learning_rate_file
from tflayers.checkpoints.score_names import Scores, find_key, in_returnn_spelling, with_exp, with_losses_as_scores
from tflayers.config.loading import Config
from tflayers.errors import Error, listing
from tflayers.files import TORCH_SUFFIX, write_text

FORMAT_VERSION = 1
_EPOCH = r"(?:pretrain\.)?(\d{3}|[1-9]\d{3,8})"


def checkpoint_prefix(name: str | os.PathLike[str]) -> str:
    """Users also name a checkpoint by one of its files. One of PyTorch is a single file, and keeps its ending."""
    if os.path.isfile(f"{(name := os.fspath(name))}.index"):
        return name
    if os.path.isfile(name + TORCH_SUFFIX):
        return name + TORCH_SUFFIX
    return re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name)


def epoch_in(prefix: str) -> int:
    """The epoch at the end of a checkpoint's name, or 0 if it has none."""
    return int(match[1]) if (match := re.search(rf"\.{_EPOCH}$", prefix.removesuffix(TORCH_SUFFIX))) else 0


class History:
    """The scores live in `<model>.scores.json`. None stands for one that is not finite.

    `changes` says by epoch what that one began with: another setting `learning_rate`, or a changed `model`.
    """

    def __init__(self, model: str, config: Config | None = None) -> None:
        self.model, self._config = model, config
        self.path = f"{model}.scores.json"
        self._prefixes = _found_checkpoints(model)
        self._lr_file = os.fspath(config.settings.learning_rate_file or "") if config else ""
        if config and config.settings.load:
            prefix = checkpoint_prefix(config.settings.load)
            if (epoch := epoch_in(prefix)) > max(self._prefixes, default=0):
                self._prefixes[epoch] = prefix
        self.epochs = sorted(self._prefixes)
        entries = read_learning_rate_file(self._lr_file) if self._lr_file else {}
        self.planned_learning_rates = {
            epoch: entry.rate for epoch, entry in entries.items() if entry.rate is not None and not entry.scores
        }
        own_scores, changes = self._read()
        self.all_scores = _joined(own_scores, entries)
        # Scores beyond the last checkpoint are of a run that did not get to save.
        self.scores = {epoch: scores for epoch, scores in self.all_scores.items() if epoch <= self.last_epoch}
        self.changes = {epoch: change for epoch, change in changes.items() if epoch <= self.last_epoch + 1}

    @classmethod
    def of(cls, config: Config) -> Self:
        """Also knows the settings `learning_rate_file`, `load` and `calculate_exp_loss`, and pretraining."""
        return cls(config.model, config)

    @property
    def last_epoch(self) -> int:
        return max(self.epochs, default=0)

    def checkpoint(self, epoch: int) -> str:
        """Where the epoch is, or will be."""
        if epoch in self._prefixes:
            return self._prefixes[epoch]
        return f"{self.model}{'.pretrain' * self._is_pretraining(epoch)}.{epoch:03}"

    def _is_pretraining(self, epoch: int) -> bool:
        return self._config is not None and self._config.is_pretraining(epoch)

    def ranked(self, key: str) -> list[int]:
        """The epochs on disk that have this score, the best first. Of equals, the later is better."""
        found = {epoch: self.scores.get(epoch, {}).get(key) for epoch in self.epochs}
        finite = {epoch: score for epoch, score in found.items() if score is not None}
        return sorted(finite, key=lambda epoch: (finite[epoch], -epoch))

    def best_epochs(self) -> list[int]:
        """The scored epochs on disk by dev score. Those of pretraining count only while there are no others.

        Those before a change of the model never count, because their scores are another model's.
        """
        changed = [epoch for epoch, change in self.changes.items() if change.get("model")]
        first = max((epoch for epoch in changed if epoch <= self.last_epoch), default=0)
        current = [epoch for epoch in self.epochs if epoch >= first]
        final = [epoch for epoch in current if not self._is_pretraining(epoch)] or current
        scored = [one for epoch in final if find_key(one := self.scores.get(epoch, {}), "dev_score")]
        # With several losses RETURNN records no sum, so epochs are compared by a score that they all have.
        common = set.intersection(*map(set, scored)) if scored else set()
        key = find_key(common, "dev_score") or "dev_score"
        return [epoch for epoch in self.ranked(key) if epoch in final]

    def choose(self, epoch: int | None) -> int:
        """`epoch` if it exists. For None, the best by dev score, or the last if none was scored."""
        if not self.epochs:
            raise Error(f"there is no checkpoint {self.model}.NNN. Run tf-train first, in this folder.")
        if epoch is not None and epoch not in self.epochs:
            raise Error(
                f"there is no checkpoint of epoch {epoch} at {self.model}. The epochs are {listing(self.epochs)}."
            )
        return epoch or next(iter(self.best_epochs()), self.last_epoch)

    def record(self, epoch: int, scores: Mapping[str, float]) -> None:
        if self._config:
            scores = with_exp(self._config.stage(epoch), scores)
        self.scores[epoch] = self.scores.get(epoch, {}) | as_json(scores)
        self.save()

    def save(self) -> None:
        changes = {epoch: change for epoch, change in self.changes.items() if change}
        stored = {"format_version": FORMAT_VERSION, "epochs": self.scores, "changes": changes}
        write_text(self.path, json.dumps(stored, indent=1))

    def note_change(self, **what: float) -> None:
        """Notes a change that the next epoch begins with. It is stored with that epoch's scores."""
        self.changes.setdefault(self.last_epoch + 1, {}).update(what)

    def save_learning_rate_file(self) -> None:
        """Adds the recorded epochs to RETURNN's file, if the config names one. All else in it stays."""
        if not self._lr_file:
            return
        entries = read_learning_rate_file(self._lr_file)
        for epoch, scores in self.scores.items():
            values = {key: math.nan if one is None else one for key, one in in_returnn_spelling(scores).items()}
            if (entry := entries.get(epoch)) and _is_same_run(scores, entry):
                values |= entry.values
            entries[epoch] = EpochEntry(scores.get("learning_rate"), values)
        write_text(os.path.realpath(self._lr_file), format_learning_rates(entries))

    def _read(self) -> tuple[dict[int, dict[str, float | None]], dict[int, dict[str, float]]]:
        try:
            with open(self.path, "rb") as file:
                stored = json.load(file)
            if stored["format_version"] > FORMAT_VERSION:
                raise Error(
                    f"{self.path} has format version {stored['format_version']}, from a newer tflayers. Upgrade."
                )
            scores, changes = (
                {
                    int(epoch): {name: None if value is None else value + 0 for name, value in values.items()}
                    for epoch, values in table.items()
                }
                for table in (stored["epochs"], stored.get("changes", {}))
            )
            return scores, {epoch: {key: x or 0 for key, x in change.items()} for epoch, change in changes.items()}
        except FileNotFoundError:
            return {}, {}
        except OSError as error:
            raise Error(f"{self.path} cannot be read: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Error(
                f"{self.path} is damaged ({error}). Mend it, or rename it to go on without the earlier scores. "
                "Their checkpoints then stay, but are not chosen as the best, and the learning-rate control restarts."
            ) from None


def _found_checkpoints(model: str) -> dict[int, str]:
    folder, name = os.path.split(model)
    try:
        files = os.listdir(folder or ".")
    except FileNotFoundError:
        files = []
    except OSError as error:
        raise Error(f"the folder of the model {model} cannot be read: {error.strerror}") from None
    # Backwards, so that an epoch that is there under both names gets its plain one, and not PyTorch's.
    pattern = rf"{re.escape(name)}\.{_EPOCH}(\.index|{re.escape(TORCH_SUFFIX)})"
    matches = (re.fullmatch(pattern, file) for file in sorted(files, reverse=True))
    return {int(match[1]): model.removesuffix(name) + match[0].removesuffix(".index") for match in matches if match}


def _is_same_run(scores: Scores, entry: EpochEntry) -> bool:
    """False for an entry that is left from an earlier try of that epoch."""
    theirs = as_json(entry.scores)
    return all(scores[key] == theirs[key] for key in scores.keys() & theirs.keys() if key.startswith("train_score"))


def _joined(
    own: Mapping[int, dict[str, float | None]], entries: Mapping[int, EpochEntry]
) -> dict[int, dict[str, float | None]]:
    """Where both tell of the same run, RETURNN's file wins, because users edit it."""
    joined = dict(own)
    for epoch, entry in entries.items():
        if entry.scores and _is_same_run(own.get(epoch, {}), entry):
            rate = {} if entry.rate is None else {"learning_rate": entry.rate}
            joined[epoch] = own.get(epoch, {}) | as_json(rate | with_losses_as_scores(entry.scores))
    return dict(sorted(joined.items()))


def as_json(scores: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has neither NaN nor NumPy's numbers."""
    plain = {name: int(one) if isinstance(one, numbers.Integral) else float(one) for name, one in scores.items()}
    return {name: value if math.isfinite(value) else None for name, value in plain.items()}
