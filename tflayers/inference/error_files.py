"""Writes the aligned errors of a search: as text beside its output, and beside the checkpoints for the report."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tflayers.checkpoints.history import History
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.datasets.base import Example
from tflayers.errors import Error
from tflayers.files import write_text
from tflayers.metrics import edit_alignment
from tflayers.reporting.display import Display
from tflayers.reporting.word_errors import AlignedUtterance, WordErrors, errors_path
from tflayers.training.error_rates import LOST
from tflayers.training.protected_files import refuse_overwriting


class ErrorFiles:
    """`output` is the file of hypotheses."""

    def __init__(self, chosen: SelectedCheckpoint, dataset: str, output: str) -> None:
        self._chosen, self._dataset, self._output = chosen, dataset, output
        self.path = f"{output}.errors.txt"
        refuse_overwriting(chosen.config, self.path, chosen.checkpoint)
        self._utterances: dict[int, AlignedUtterance] = {}

    def add(self, record: Example, hypothesis: Sequence[str], reference: Sequence[str]) -> None:
        reference = [word.replace(LOST, "\N{REPLACEMENT CHARACTER}") for word in reference]
        self._utterances[record.position] = AlignedUtterance(record.tag, edit_alignment(hypothesis, reference))

    def write(self) -> None:
        """Writes nothing for a dataset without references."""
        if not (utterances := [self._utterances[position] for position in sorted(self._utterances)]):
            return
        errors = WordErrors(self._dataset, f"{self._chosen} into {os.path.basename(self._output)}", utterances)
        write_text(self.path, errors.to_text())
        Display().say(f"Wrote the aligned errors to {self.path}.")
        config = self._chosen.config
        if config.settings.model and History(config.model).epochs:  # a saved model's folder stays as it is
            try:
                write_text(errors_path(config.model, self._dataset), errors.to_json())
            except Error as error:  # the run may be someone else's
                Display().warn(f"the report will not show these errors, because {error}")
