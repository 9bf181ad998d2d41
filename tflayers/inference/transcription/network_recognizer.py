"""Recognises with a config's network, by the search that `tflayers search` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tflayers.config.loading import Config
from tflayers.datasets.base import Array
from tflayers.datasets.description import DataDescription
from tflayers.decoding.scorer import Seqs
from tflayers.decoding.search import TransducerSearch, ctc_beside, frame_log_probs, frame_objective
from tflayers.errors import Error
from tflayers.inference.fusion import Fusion
from tflayers.inference.transcription.audio_input import AudioInput
from tflayers.inference.transcription.fixed_window import FixedWindow, FixedWindowRecognizer
from tflayers.inference.transcription.joining import TimedLabel
from tflayers.inference.transcription.recognizer import Recognizer, best_of
from tflayers.runtime.batch import make_batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures


def recognizer_of(
    config: Config, data: DataDescription, fusion: Fusion, load: Callable[[], CompiledNetwork]
) -> Recognizer:
    """`load` is called at the first use, so that errors show before TensorFlow loads."""
    plain = NetworkRecognizer(config, data, fusion, load := functools.cache(load))
    if (model := FixedWindow.of(fusion.plan, fusion.layer)) is None:
        return plain
    search, layer, details = fusion.search(), fusion.layer, list(model.details.values())
    inputs, key = input_signatures(fusion.plan, search.ports), search.target_key(config.settings.target)

    def decode(seqs: Seqs) -> list[dict[str, Array]]:
        if not search.is_stepwise:
            return load().run(seqs, [layer, *details], search=True)
        # A search outside the graph gives only labels, so the decoder reads the best ones once more.
        found = search.run(load(), make_batch(inputs, seqs), seqs)
        labels = [np.array(best_of(beam).labels, np.int32) for beam in found]
        forced = [{**seq, key: own} for seq, own in zip(seqs, labels, strict=True)]
        results = load().run(forced, details) if details else [{}] * len(seqs)
        return [{layer: own, **one} for own, one in zip(labels, results, strict=True)]

    return FixedWindowRecognizer(model, layer, plain.audio, plain.spelling, decode, load)


def batch_seconds_of(config: Config, data: DataDescription, key: str) -> float:
    frames, shift = config.settings.batch_size_dev, data.frame_seconds.get(key)
    if isinstance(frames, int) and frames > 0 and shift:
        return min(Recognizer.batch_seconds, frames * shift)
    return Recognizer.batch_seconds


class NetworkRecognizer(Recognizer):
    def __init__(
        self, config: Config, data: DataDescription, fusion: Fusion, load: Callable[[], CompiledNetwork]
    ) -> None:
        self._plan, self._search, self._load = fusion.plan, fusion.search(), load
        plan, layer = fusion.plan, fusion.layer
        self._inputs = input_signatures(plan, self._search.ports)
        self.audio = AudioInput.of_config(config, data, [one.name for one in self._inputs if one.default is None])
        if (key := self._search.target_key(config.settings.target)) not in data.spellings:
            raise Error(f"the model has no names for the labels of {key!r}. Give that key of extern_data a 'vocab'.")
        self.spelling, self.end_label = data.spellings[key], self._search.end_label
        self.batch_seconds = batch_seconds_of(config, data, self.audio.key)
        self._ctc = frame_objective(plan, layer) or ctc_beside(plan, layer)
        frames = self._ctc.ports[0] if self._ctc else None
        frames = self._search.port if isinstance(self._search, TransducerSearch) else frames
        self._times = self.audio.frame_times(plan, frames) if frames else None
        if frames is None:
            self.lacks_times = f"times come from a layer with the loss 'ctc' on {key!r}, and the network has none"
        elif self._times is None:
            self.lacks_times = f"the frames of the layer {plan.nodes[frames.node].path!r} are not evenly spaced in time"

    def prepare(self) -> None:
        self._load()

    def recognize(self, seqs: Seqs) -> list[list[TimedLabel]]:
        net, batch, search, ctc = self._load(), make_batch(self._inputs, seqs), self._search, self._ctc
        if isinstance(search, TransducerSearch) and self._times:
            return [self.timed(best_of(found), self._times) for found in search.run(net, batch, seqs)]
        if ctc is None or self._times is None:
            return [list(map(TimedLabel, self.best_labels(found))) for found in search.run(net, batch, seqs)]
        assert ctc.loss.topology is not None
        port, blank = ctc.ports[0], ctc.loss.topology.blank
        encoded = search.encode(net, batch)
        if (arrays := search.ctc_scores(encoded)) is None:
            program = net.program(("posteriors", ctc.path), self._plan, [port], lambda lowering: lowering.result(port))
            arrays = program(make_batch(program.inputs, seqs), net.next_seed())
        return [
            self.aligned(self.best_labels(found), frame_log_probs(ctc, scores[:length]), blank, self._times)
            for found, scores, length in zip(search.read(encoded, seqs), *arrays, strict=True)
        ]
