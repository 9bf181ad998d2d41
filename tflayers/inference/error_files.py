"""Writes the aligned errors of a search: as text beside its output, and beside the checkpoints for the report."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from tflayers.checkpoints.history import History
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.errors import Error
from tflayers.files import write_text
from tflayers.metrics import edit_alignment
from tflayers.reporting.display import Display
from tflayers.reporting.word_errors import AlignedUtterance, WordErrors, errors_path
from tflayers.training.protected_files import refuse_overwriting


class ErrorFiles:
    """`output` is the file of hypotheses."""

    def __init__(self, chosen: SelectedCheckpoint, dataset: str, output: str) -> None:
        self._chosen, self._dataset, self._output = chosen, dataset, output
        self.path = f"{output}.errors.txt"
        refuse_overwriting(chosen.config, self.path, chosen.checkpoint)

    def write(self, words: Mapping[int, tuple[str, Sequence[str], Sequence[str]]]) -> None:
        """`words` has each utterance's tag, hypothesis and reference, by its place in the dataset."""
        ordered = (words[position] for position in sorted(words))
        utterances = [AlignedUtterance(tag, edit_alignment(found, wanted)) for tag, found, wanted in ordered]
        errors = WordErrors(self._dataset, f"{self._chosen} into {os.path.basename(self._output)}", utterances)
        write_text(self.path, errors.to_text())
        config = self._chosen.config
        if config.settings.model and History(config.model).epochs:  # a saved model's folder stays as it is
            try:
                write_text(errors_path(config.model, self._dataset), errors.to_json())
            except Error as error:  # the run may be someone else's
                Display().warn(f"the report will not show these errors, because {error}")
