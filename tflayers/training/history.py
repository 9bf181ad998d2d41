"""Which epochs a model has on disk, and how each scored. No TensorFlow."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping

from tflayers.errors import Error, listing
from tflayers.files import commit, scratch_prefix

FORMAT_VERSION = 1


class History:
    """The scores live in `<model>.scores.json`."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.path = f"{model}.scores.json"
        folder, name = os.path.split(model)
        try:
            files = os.listdir(folder or ".")
        except FileNotFoundError:
            files = []
        except OSError as error:
            raise Error(f"the folder of the model {model} cannot be read: {error.strerror}") from None
        matches = (re.fullmatch(rf"{re.escape(name)}\.(\d{{3}}|[1-9]\d{{3,}})\.index", file) for file in files)
        self.epochs = sorted(int(match[1]) for match in matches if match)
        # Scores beyond the last checkpoint are of a run that did not get to save.
        self.scores = {epoch: scores for epoch, scores in self._read().items() if epoch <= self.last_epoch}

    @property
    def last_epoch(self) -> int:
        return max(self.epochs, default=0)

    def checkpoint(self, epoch: int) -> str:
        return f"{self.model}.{epoch:03}"

    def choose(self, epoch: int | None) -> int:
        """`epoch` if it exists. For None, the best by dev score, or the last if none was scored."""
        if not self.epochs:
            raise Error(f"there is no checkpoint {self.model}.NNN. Run tf-train first, in this folder.")
        if epoch is not None and epoch not in self.epochs:
            raise Error(
                f"there is no checkpoint of epoch {epoch} at {self.model}. The epochs are {listing(self.epochs)}."
            )
        scored = {one: self.scores.get(one, {}).get("dev_score") for one in reversed(self.epochs)}
        finite = {one: score for one, score in scored.items() if score is not None}
        return epoch or min(finite, key=finite.__getitem__, default=self.last_epoch)

    def record(self, epoch: int, scores: Mapping[str, float]) -> None:
        self.scores[epoch] = self.scores.get(epoch, {}) | as_json(scores)
        with scratch_prefix(self.path) as scratch:
            with open(scratch, "w", encoding="utf-8") as file:
                json.dump({"format_version": FORMAT_VERSION, "epochs": self.scores}, file, indent=1)
            commit(scratch, self.path)

    def _read(self) -> dict[int, dict[str, float | None]]:
        try:
            with open(self.path, "rb") as file:
                stored = json.load(file)
            if stored["format_version"] > FORMAT_VERSION:
                raise Error(
                    f"{self.path} has format version {stored['format_version']}, from a newer tflayers. Upgrade."
                )
            return {
                int(epoch): {name: value and value + 0 for name, value in scores.items()}
                for epoch, scores in stored["epochs"].items()
            }
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Error(
                f"{self.path} is damaged ({error}). Remove it: only the record of earlier scores is lost."
            ) from None


def as_json(scores: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}
