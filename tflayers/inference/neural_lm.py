"""Opens a language model that was trained or imported, and matches its labels with those of a search."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import select_checkpoint
from tflayers.config.loading import load_config
from tflayers.datasets.base import Example
from tflayers.datasets.description import splitting_difference
from tflayers.datasets.text.spelling import Spelling, space_among
from tflayers.datasets.text.vocabulary import Tokenizer
from tflayers.decoding.neural_lm import FORBIDDEN, SILENT, NeuralLmScorer, NextLabel, TextRescorer
from tflayers.decoding.prediction import find_prediction
from tflayers.decoding.scorer import Scorer
from tflayers.errors import Error, listing
from tflayers.training.data_loader import DataLoader

_ENDS = ("</s>", "<eos>", "<EOS>", "[END]", "[EOS]", "<end>", "<sos/eos>", "<|endoftext|>")
_NO_TEXT = (*_ENDS, "<s>", "<bos>", "<sos>", "[START]", "<pad>", "[PAD]", "<blank>", "<blk>")
_SAMPLES, _MAX_LISTED = 50, 10


class LanguageModel:
    """A config or a model folder, at its best epoch. Only `scorer` needs TensorFlow."""

    def __init__(self, path: str) -> None:
        config = load_config(path)
        with config.active():
            self.chosen = chosen = select_checkpoint(config)
        self._prediction = prediction = find_prediction(chosen.config.plan)
        if (spelling := chosen.data.spellings.get(prediction.key)) is None:
            raise Error(
                f"the labels of its key {prediction.key!r} have no names, so they cannot be matched with the acoustic "
                "model's. Give that key a 'vocab' in extern_data."
            )
        self._spelling = spelling
        if prediction.delayed and prediction.delayed not in chosen.data.starts:
            starts = {prediction.delayed: self._start_in_data(prediction.delayed)}
            self.chosen = replace(chosen, data=replace(chosen.data, starts=starts))

    def scorer(self, spelling: Spelling, classes: int, end: int) -> Scorer:
        """For a search whose labels are `spelling`'s. The class `end` scores the end of the sentence."""
        own, config = self._spelling, self.chosen.config
        if isinstance(own.vocabulary, Tokenizer) and list(own.labels) != list(spelling.labels):
            return self._rescorer(own.vocabulary, spelling, classes, end)
        columns = self._matched(spelling, classes, end)
        with config.active():
            model = self._model()
            own_end = self._end_label() if model.added_end is None else model.added_end
            if model.extra < 0 and not own.prefix:
                raise Error("it does not predict a text's first label, and its vocabulary puts no label before a text.")
            # CTC may have learnt to give an end label. The sentence still ends only once.
            columns[np.isin(columns, [own_end, *own.prefix])] = SILENT
            columns[end] = own_end
            return NeuralLmScorer(model, columns, own.prefix)

    def _rescorer(self, tokenizer: Tokenizer, spelling: Spelling, classes: int, end: int) -> TextRescorer:
        """A model that has only capitals says nothing of the case, and text in capitals is rare."""
        has_case = any(name != name.upper() for name in spelling.labels if name[:1] + name[-1:] not in ("<>", "[]"))

        def tokens_of(labels: Sequence[int]) -> list[int]:
            text = " ".join(spelling.text(label for label in labels if label != end).split())
            return tokenizer.get_seq(text if has_case else text.lower())

        with self.chosen.config.active():
            return TextRescorer(self._model(), classes, tokens_of)

    def _model(self) -> NextLabel:
        start = self.chosen.data.starts.get(self._prediction.delayed or "", 0)
        return NextLabel(load_network(self.chosen.config, self.chosen.checkpoint), self._prediction, start)

    def _matched(self, spelling: Spelling, classes: int, end: int) -> np.ndarray:
        """Its label for each class of the search."""
        own, columns, missing = self._spelling, np.full(classes, FORBIDDEN), []
        same = list(own.labels) == list(spelling.labels)  # then even names that repeat are matched
        for label, name in enumerate(spelling.labels[:classes]):
            if label == end or (label in (*spelling.prefix, *spelling.postfix) and name != spelling.space):
                columns[label] = SILENT
            elif name in own.ids:
                columns[label] = label if same else own.ids[name]
            elif name == spelling.space and (space := space_among([own.space or ""])):
                columns[label] = own.ids[space]
            elif label == spelling.unknown:
                columns[label] = FORBIDDEN if own.unknown is None else own.unknown
            elif name in _NO_TEXT:
                columns[label] = SILENT
            else:
                missing.append(name)
        fix = "Train it with the acoustic model's vocabulary."
        if missing:
            lacked = f"{len(missing):,} of the acoustic model's {len(spelling.labels):,} labels"
            raise Error(f"its vocabulary lacks {lacked}: {_some(missing)}. It has {_some(own.labels)}. {fix}")
        if text := splitting_difference(spelling, own):
            raise Error(f"its vocabulary has {text}. {fix}")
        return columns

    def _end_label(self) -> int:
        own, key = self._spelling, self._prediction.key
        if len(own.postfix) == 1:
            return own.postfix[0]
        if texts := [one.arrays[key].tolist() for one in self._samples([key])]:
            ends = {text[-1] if text and text[-1] not in text[:-1] else -1 for text in texts}
        else:  # a model folder
            ends = {own.ids[name] for name in _ENDS if name in own.ids and own.is_guessed}
        if len(ends) != 1 or -1 in ends:
            raise Error(
                "its texts do not end in one end label, so it cannot score the end of a sentence. Give its vocabulary "
                "a label such as '</s>' as 'seq_postfix', and train it again."
            )
        return int(ends.pop())

    def _start_in_data(self, delayed: str) -> int:
        key = self._prediction.key
        pairs = [(one.arrays[key].tolist(), one.arrays[delayed].tolist()) for one in self._samples([key, delayed])]
        starts = {later[0] if later and later[1:] == text[:-1] else -1 for text, later in pairs if text}
        if len(starts) != 1 or -1 in starts:
            raise Error(
                f"it predicts {key!r} from {delayed!r}, and no dataset of its config shows that {delayed!r} is the "
                "same text after one start label, as the key 'delayed' of LmDataset is."
            )
        return int(starts.pop())

    def _samples(self, keys: Sequence[str]) -> list[Example]:
        """From a dataset that is still there. The training set is tried last, because it takes longest to open."""
        config, ports = self.chosen.config, [self._prediction.port, self._prediction.target]
        for name in sorted(config.datasets, key=lambda name: name == "train"):
            with contextlib.suppress(Error), config.active():
                return list(DataLoader(config, name, ports, self.chosen.data).sample_records(_SAMPLES, keys))
        return []


def _some(names: Sequence[str]) -> str:
    return listing(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED)
