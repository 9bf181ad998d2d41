"""From what a user asks for to a verified export, for `tflayers export` and `Network.export`."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import numpy as np

from tflayers.checkpoints.record import ModelRecord
from tflayers.compiler.build_plan import warn_all
from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming.plan import plan_stream
from tflayers.compiler.transducer import transducers_of
from tflayers.config.loading import Config
from tflayers.datasets.description import DataDescription
from tflayers.decoding.search import with_decoded_labels
from tflayers.errors import Error
from tflayers.export import verification
from tflayers.export.comparison import Arrays
from tflayers.export.description import Names
from tflayers.export.formats import FORMATS, Format, FormatName
from tflayers.export.freezing import ExportRequest
from tflayers.export.quantization import Quantization
from tflayers.export.quantized_check import ScoredLayer, check_deviation, check_error_rate
from tflayers.export.speech import describe_speech
from tflayers.export.streaming import export_search_step, export_step
from tflayers.inference.outputs import main_output, output_layers, searched_layer
from tflayers.inference.transcription.audio_input import dev_recordings, with_audio
from tflayers.inference.transcription.fixed_window import FixedWindow
from tflayers.inference.transcription.live import SpeechStep
from tflayers.layers.losses.transducer import TransducerLabels
from tflayers.options import NonNegative, Options, option
from tflayers.runtime.batch import Batch, make_batch, unpadded
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures
from tflayers.runtime.streaming.step_graph import SAMPLES, StepGraph
from tflayers.training.data_loader import DataLoader

_COMPARED_SEQUENCES = 8
_TOLERANCE = 0.5  # percentage points


class ExportOptions(Options):
    format: FormatName | None = option("By default that of the path's ending, or else frozen.", default=None)
    layers: str | tuple[str, ...] | None = option("The layers to give. By default `output`.", default=None)
    search: bool = option("Exports the whole search.", default=False)
    greedy: bool = option("With `search`, CTC takes the best path.", default=False)
    streaming: bool = option("Exports one step of a stream.", default=False)
    names: Names = option("How the tensors are called.", default="tflayers")
    quantize: Literal["int8"] | None = option("Stores the weights in 8 bits, and multiplies in those.", default=None)
    keep_float: str | tuple[str, ...] | None = option("With `quantize`, layers that stay in float32.", default=None)
    tolerance: NonNegative | None = option("With `quantize`, the points that the error rate may rise.", default=None)


def format_by_ending(path: str) -> FormatName | None:
    ending = os.path.splitext(path)[1].lower()
    return next((cast(FormatName, name) for name, one in FORMATS.items() if one.suffix == ending), None)


def checked_format(path: str, options: ExportOptions) -> Format:
    """Finds the errors that need no model."""
    by_ending = format_by_ending(path) if os.path.splitext(path)[1] else None
    form = FORMATS[options.format or by_ending or "frozen"]
    if options.streaming and options.search and options.names == "returnn":
        raise Error("RETURNN has no names for the tensors of a step with its search. Leave out --names.")
    if options.streaming and form.name == "litert":
        raise Error("--streaming has no lowering for LiteRT. Use --format frozen, saved-model or onnx.")
    if options.greedy and not options.search:
        raise Error("--greedy is a kind of search. Give --search too.")
    if options.quantize and not form.target.converted:
        raise Error(
            f"--quantize is for ONNX and LiteRT, not for the format {form.name!r}. Write model.onnx or model.tflite."
        )
    if options.quantize and options.streaming:
        raise Error("with --quantize, a stream's results would depend on its chunks. Give --streaming or --quantize.")
    if not options.quantize and (options.keep_float or options.tolerance is not None):
        raise Error(f"{'--keep-float' if options.keep_float else '--tolerance'} is for --quantize int8. Give that too.")
    form.check_installed()
    form.check_place(path)
    return form


class _Exported(NamedTuple):
    layers: list[str]
    searches: bool
    normalizes: bool = False  # whether the model writes capitals and punctuation of its own


def _exported(config: Config, options: ExportOptions) -> _Exported:
    """A model that would need the transcript without its search is by default exported with it, and with its times."""
    if given := [options.layers] if isinstance(options.layers, str) and options.layers else options.layers:
        return _Exported(list(dict.fromkeys(given)), options.search)
    if not options.streaming:
        plan, layer = config.search_plan, searched_layer(config)
        if layer in plan.ports and (window := FixedWindow.of(plan, layer)):
            return _Exported(list(dict.fromkeys([layer, *window.details.values()])), True, normalizes=True)
        if layer in transducers_of(plan) and (options.search or layer in output_layers(config)):
            return _Exported([layer, *(f"{layer}/{name}" for name in TransducerLabels.details)], True)
    return _Exported([searched_layer(config) if options.search else main_output(config)], options.search)


class Exporter:
    """Making one finds the errors that need no TensorFlow. `config` then has the plans to export."""

    def __init__(self, config: Config, data: DataDescription, path: str, options: ExportOptions) -> None:
        self._format, self._path, self._options = checked_format(path, options), path, options
        layers, search, self._normalizes = _exported(config, options)
        self.searches, plan = search, config.search_plan if search else config.plan
        step = _search_step(plan, layers) if options.streaming and search else None
        if search:
            plan = with_decoded_labels(plan, layers, greedy=options.greedy or options.streaming)
            config = replace(config, search_plan=plan)
        ports = [plan.port(name) for name in layers]
        sizes = (math.prod(plan.params[name]) for name in plan.params_of(plan.needed(ports)))
        self._format.check_size(4 * sum(sizes))
        if options.streaming and not step:
            if transducers := [name for name in layers if name in transducers_of(plan)]:
                raise Error(
                    f"the transducer {transducers[0]!r} streams only with its search. Give --search too, or name its "
                    "encoder with --layer."
                )
            plan_stream(plan, layers)
        self.config = config
        self.samples: Batch | None = None
        self._scored = ScoredLayer.first_of(plan, layers) if options.quantize else None
        self._dev: DataLoader | None = None
        if "dev" in config.datasets:
            try:
                also = [self._scored.key] if self._scored else []
                loader = DataLoader(config, "dev", ports, data, search=search, also=also)
                self.samples, data = loader.sample(_COMPARED_SEQUENCES), loader.dataset.description() | data
                self._dev = loader
            except Error as error:  # an export must not need the data
                warn_all([f"comparing on random sequences, because of {error}"])
        data = with_audio(config, data)
        labels = {key: spelling.labels for key, spelling in data.spellings.items()}
        record = ModelRecord.of(config, data).to_json()
        speech = None if options.streaming else describe_speech(config, data, plan, layers, search=search)
        self._request = ExportRequest(layers, search, options.names, labels, record, speech)
        self._speech = None
        if step and step.stream.inputs.keys() & data.audio.keys():
            self._speech = own = SpeechStep(config, data, layers[0])
            self._request = replace(self._request, speech=own.times._asdict(), features=own.features)
            recordings = dev_recordings(config, own.audio.rate, _COMPARED_SEQUENCES) if self.samples else []
            self.samples = make_batch([SAMPLES], [{SAMPLES.name: one} for one in recordings]) if recordings else None
        if options.quantize:
            kept = [options.keep_float] if isinstance(options.keep_float, str) else options.keep_float or ()
            self._request = replace(self._request, quantization=Quantization.of(plan, ports, kept))

    def write(self, net: CompiledNetwork) -> str:
        """Returns a sentence on how the export compares with `net`."""
        if self._options.quantize:
            return self._write_quantized(net)
        difference = self._write_exact(net)
        return (
            f"Loaded again, it equals the trained network on {'dev' if self.samples else 'random'} sequences "
            f"(largest difference {difference:.1e})."
        )

    def _write_quantized(self, net: CompiledNetwork) -> str:
        rates, tolerance = None, _TOLERANCE if self._options.tolerance is None else self._options.tolerance
        with verification.on_trial(net, self._request, self._format, self._path, self.samples) as trial:
            if self._scored and self._dev:
                rates = check_error_rate(trial, self._scored, self._dev, tolerance, normalize=self._normalizes)
            if rates is None and self._options.tolerance is not None:
                raise Error("--tolerance needs an error rate. Give the config a dev set with labels, or leave it out.")
            if rates is None:
                warn_all(["the int8 export's error rate is unknown. Give the config a dev set with labels."])
            # In a search, one other label changes all that follows.
            scored = self._scored.name if rates and self._scored else None
            others = [] if self.searches else [name for name in self._request.layers if name != scored]
            deviation = check_deviation(trial, others) if others or not rates else None
            return rates or deviation or "It runs."

    def _write_exact(self, net: CompiledNetwork) -> float:
        """Returns the largest difference between the export and `net`."""
        if self._options.streaming and self.searches:
            speech = self._speech
            features = functools.partial(speech.audio, name="a recording") if speech else None
            return export_search_step(net, self._request, self._format, self._path, self._step_inputs(), features)
        write = export_step if self._options.streaming else verification.export
        return write(net, self._request, self._format, self._path, self.samples)

    def _step_inputs(self) -> Arrays:
        plan = self.config.search_plan
        ports = [plan.port(self._request.layers[0])]
        inputs = [SAMPLES] if self._speech else input_signatures(plan, ports)
        if self._speech and not self.samples:
            rng, times = np.random.default_rng(0), self._speech.times
            sizes = (times.first_samples + n * times.sample_rate // 3 for n in (1, 7))
            return [{SAMPLES.name: rng.uniform(-0.5, 0.5, size).astype(np.float32)} for size in sizes]
        batch = self.samples or make_batch(inputs, verification.random_sequences(plan, ports))
        return unpadded(inputs, batch.arrays, batch.size)


def _search_step(plan: Plan, layers: Sequence[str]) -> StepGraph:
    if len(layers) > 1:
        raise Error("a step has the search of one layer. Give --layer once.")
    return StepGraph.searching(plan, layers[0])
