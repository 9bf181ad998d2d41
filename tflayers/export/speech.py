"""What an export says for transcribing, and the recognizer that reads it. ONNX and LiteRT need no TensorFlow for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.labels import labels_key
from tflayers.compiler.plan import Plan, Port
from tflayers.config.loading import Config
from tflayers.config.settings.decoding import DecodingOptions, flag
from tflayers.datasets.description import DataDescription
from tflayers.decoding.ctc import CtcBeamSearch
from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.scorer import Array, Seqs, log_softmax
from tflayers.decoding.search import gives_labels
from tflayers.errors import Error, listing, show
from tflayers.export.description import Endpoint, blank_of
from tflayers.inference.fusion import weighted_scorers
from tflayers.inference.transcription.audio_input import AudioInput, FrameTimes
from tflayers.inference.transcription.fixed_window import FixedWindow, FixedWindowRecognizer
from tflayers.inference.transcription.joining import TimedLabel
from tflayers.inference.transcription.network_recognizer import batch_seconds_of
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.layers.activation import ActivationLayer
from tflayers.layers.linear import Weighted
from tflayers.layers.losses.transducer import TransducerLabels
from tflayers.layers.masking import SoftmaxOverSpatialLayer
from tflayers.layers.reinterpret import ReinterpretDataLayer
from tflayers.layers.reshape import TransposeLayer

_IN_LOG_SPACE = {"softmax": False, "exp": False, "log_softmax": True, "log": True, "safe_log": True}
_LEAST_PROBABILITY = 1e-45  # that of float32


def describe_speech(
    config: Config, data: DataDescription, plan: Plan, layers: Sequence[str], *, search: bool
) -> dict[str, Any] | None:
    """The description's entry "speech", for a network that reads audio."""
    inputs = {key: x for key, x in plan.needed_inputs(map(plan.port, layers)).items() if key not in plan.defaults}
    if not inputs.keys() & data.audio.keys():
        return None
    try:
        if len(inputs) > 1 and plan.loops and not search:
            raise Error("its decoder reads the transcript. Export it with --search, or its CTC layer with --layer.")
        audio = AudioInput.of_config(config, data, inputs)
        if audio.has_functions:
            raise Error("its features need a function of the config. Transcribe with the config.")
        outputs = {name: entry for name in layers if (entry := _output_entry(plan, plan.port(name), audio, data))}
        if not outputs:
            raise Error(
                f"{listing(layers)} gives neither labels with names nor CTC's logits, softmax or log-softmax. Export "
                "the layer that has the loss 'ctc' with --layer, or export with --search."
            )
    except Error as error:
        return {"refusal": str(error)}
    for name, entry in outputs.items() if search else ():
        node, parts = plan.nodes[plan.port(name).node], [f"{name}/{part}" for part in TransducerLabels.details]
        is_timed = isinstance(node.layer, TransducerLabels) and set(parts) <= set(layers)
        if is_timed and (times := audio.frame_times(plan, node.sources[0])):
            entry |= {"frame_shift": times.shift, "frame_offset": times.offset, "label_details": parts}
        if window := FixedWindow.of(plan, name):
            details = {role: layer for role, layer in window.details.items() if layer in layers}
            entry["fixed_window"] = vars(window) | {"details": details}
    return {"outputs": outputs, "batch_seconds": batch_seconds_of(config, data, audio.key)}


def _output_entry(plan: Plan, port: Port, audio: AudioInput, data: DataDescription) -> dict[str, Any] | None:
    if labels_key(plan, port) not in data.spellings:
        return None
    if gives_labels(plan, port):
        return {"holds": "labels"} if _is_decoded(plan, port) else None
    merges = all(one.loss.topology.merges_repeats for one in plan.objectives if one.loss.topology)
    if blank_of(plan, plan.template(port)) is None or not merges or (is_log := _in_log_space(plan, port)) is None:
        return None
    times = audio.frame_times(plan, port)
    timing = {"frame_shift": times.shift, "frame_offset": times.offset} if times else {}
    return {"holds": "logits" if is_log else "probabilities", **timing}


def _is_decoded(plan: Plan, port: Port) -> bool:
    """A class for each frame, as an argmax gives, still has its blanks and repeats."""
    frames = {dim for one in plan.objectives if one.loss.topology for dim in plan.template(one.output).dims}
    return not any(dim.is_dynamic() and dim in frames for dim in plan.template(port).dims)


def _in_log_space(plan: Plan, port: Port) -> bool | None:
    node = plan.nodes[(port := plan.origin(port)).node]
    for one in plan.objectives:
        if one.loss.topology and port == plan.origin(one.ports[0]):
            return one.logits is not None or one.loss.topology.in_log_space
    if isinstance(node.layer, TransposeLayer | ReinterpretDataLayer):
        return _in_log_space(plan, node.sources[0])
    if isinstance(node.layer, SoftmaxOverSpatialLayer):
        return node.layer.log_space
    if isinstance(node.layer, ActivationLayer) and node.layer.activation:
        return _IN_LOG_SPACE.get(node.layer.activation.text)
    return True if isinstance(node.layer, Weighted) else None


class ExportRecognizer(Recognizer):
    """`run` is that of a `FrozenModel`."""

    def __init__(
        self,
        description: Mapping[str, Any],
        run: Callable[[Seqs, Sequence[str]], list[dict[str, Array]]],
        layer: str | None,
        decoding: Mapping[str, Any],
    ) -> None:
        if (speech := description.get("speech")) is None:
            raise Error(
                "the export does not say how to transcribe with it. If its network was trained on a dataset with the "
                "option 'audio', export it again."
            )
        if "refusal" in speech:
            raise Error(f"the export cannot transcribe: {speech['refusal']}")
        self._run, self._layer, record = run, layer or next(iter(speech["outputs"])), description["record"]
        if (entry := speech["outputs"].get(self._layer)) is None:
            raise Error(f"the export cannot transcribe with {show(layer)}. Choose from {listing(speech['outputs'])}.")
        output = next(Endpoint.from_json(one) for one in description["outputs"] if one["name"] == self._layer)
        data = DataDescription.from_json(record)
        keys = [one["name"] for one in description["inputs"] if one.get("default") is None]
        self.audio = AudioInput(data, keys, record["context_window"])
        self.spelling, self.end_label = data.spellings[output.vocabulary or ""], output.end_label
        self.batch_seconds = speech.get("batch_seconds", self.batch_seconds)
        self._window = FixedWindow(**entry["fixed_window"]) if "fixed_window" in entry else None
        self._holds, self._blank = entry["holds"], output.blank or 0
        self._least_frames = max(description.get("least_lengths", {}).values(), default=0)
        self._times = FrameTimes(entry["frame_shift"], entry["frame_offset"]) if "frame_shift" in entry else None
        self._details = entry.get("label_details", [])  # a transducer's outputs for the frames and probabilities
        options = DecodingOptions().overridden(decoding)
        if self._holds == "labels":
            if not self._details:
                self.lacks_times = "an export with --search gives only labels. Export the CTC layer without --search"
            if given := list(options.given()):
                fix = "Transcribe" if self._details else "Export the CTC layer without --search, or transcribe"
                raise Error(
                    f"the export has its search built in, so {flag(given[0])} cannot change it. {fix} with the config."
                )
            return
        if self._times is None:
            self.lacks_times = f"the frames of the layer {self._layer!r} are not evenly spaced in time"
        self._scorers = weighted_scorers(options, self.spelling, output.signature.shape[-1] or 0, self._blank)
        self._decoder = CtcBeamSearch(**{"beam_size": options.beam} if options.beam else {})

    def for_its_model(self) -> Recognizer:
        """Itself, unless the model has a fixed window."""
        if self._window is None:
            return self
        layers = [self._layer, *self._window.details.values()]
        return FixedWindowRecognizer(
            self._window, self._layer, self.audio, self.spelling, lambda seqs: self._run(seqs, layers)
        )

    def recognize(self, seqs: Seqs) -> list[list[TimedLabel]]:
        rows = [row for row, seq in enumerate(seqs) if len(seq[self.audio.key]) >= self._least_frames]
        found = dict(zip(rows, self._recognized([seqs[row] for row in rows]) if rows else [], strict=True))
        return [found.get(row, []) for row in range(len(seqs))]

    def _recognized(self, seqs: Seqs) -> list[list[TimedLabel]]:
        results = self._run(seqs, [self._layer, *self._details])
        if self._details and self._times:
            rows = ([one[name].tolist() for name in (self._layer, *self._details)] for one in results)
            return [self.timed(Hypothesis(labels, None, False, (), *rest), self._times) for labels, *rest in rows]
        outputs = [one[self._layer] for one in results]
        if self._holds == "labels":
            return [list(map(TimedLabel, self.best_labels([Hypothesis(one.tolist(), None)]))) for one in outputs]
        log_probs = list(map(self._log_probs, outputs))
        beams = self._decoder.decode([{"log_probs": one, "blank": self._blank} for one in log_probs], self._scorers)
        return [
            self.aligned(labels, own, self._blank, self._times) if self._times else list(map(TimedLabel, labels))
            for labels, own in zip(map(self.best_labels, beams), log_probs, strict=True)
        ]

    def _log_probs(self, output: Array) -> Array:
        scores = output.astype(np.float64)
        return log_softmax(np.log(np.maximum(scores, _LEAST_PROBABILITY)) if self._holds == "probabilities" else scores)
