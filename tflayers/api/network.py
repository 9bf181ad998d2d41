"""The public `Network`, and `compile`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal, cast

from tflayers.api.model_folder import save_model
from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.io import load_network, network_of
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.compiler.build_plan import make_plans, warn_all
from tflayers.compiler.plan import Node, Plan
from tflayers.config.loading import Config, config_from_settings
from tflayers.config.pretraining import copied
from tflayers.config.settings.decoding import decoding_changes
from tflayers.datasets.description import DataDescription
from tflayers.decoding.decoder import Decoder, Hypothesis
from tflayers.decoding.scorer import Scorers
from tflayers.decoding.search import make_search
from tflayers.errors import Error
from tflayers.export.description import Names
from tflayers.export.exporter import Exporter, ExportOptions, format_by_ending
from tflayers.export.formats import FormatName
from tflayers.inference.fusion import Fusion, LastDecoder
from tflayers.inference.outputs import searched_layer
from tflayers.inference.transcription.audio_input import audio_functions, with_audio
from tflayers.inference.transcription.live import DEFAULT_PAUSE, SpeechStep, WordStream
from tflayers.inference.transcription.network_recognizer import recognizer_of
from tflayers.inference.transcription.transcriber import Audio, transcribe_audio
from tflayers.layers.core.target import Optimization
from tflayers.options import Seed, convert_option
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Seq, check_sequences, make_batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import Program, input_signatures
from tflayers.runtime.streaming.stream import Stream
from tflayers.training.protected_files import refuse_overwriting
from tflayers.training.validation import score_dataset, scoring_loader


def compile(
    network: Mapping[str, Any],
    extern_data: Mapping[str, Any],
    *,
    behavior_version: int = 24,
    random_seed: int = 1,
    disabled_optimizations: Sequence[Optimization] = (),
) -> Network:
    """Checks a network dict, and returns a `Network` with random initial parameters."""
    plan, search_plan = make_plans(network, extern_data, behavior_version)
    warn_all(plan.warnings)
    disabled = convert_option("disabled_optimizations", disabled_optimizations, tuple[Optimization, ...])
    net = Network(plan, search_plan, convert_option("random_seed", random_seed, Seed), disabled=disabled)
    given = {"network": network, "extern_data": extern_data, "behavior_version": behavior_version}
    net.describe_by(copied(given | {"random_seed": random_seed, "disabled_optimizations": disabled}, 1))
    if "output" in plan.layers and any(_may_fail_when_traced(plan, node) for node in plan.nodes):
        net.forward_program(["output"], search=False)
    return net


def _may_fail_when_traced(plan: Plan, node: Node) -> bool:
    """As a user's own code may, or a state under a mask. Other networks are traced when they are first run."""
    if node.mask is not None and node.keeps_state:
        return True
    return node.layer is not None and not node.layer.is_checked_by_infer(*map(plan.template, node.sources))


def load_selected(selected: SelectedCheckpoint) -> Network:
    with selected.config.active():
        net = cast(Network, load_network(selected.config, selected.checkpoint, Network))
    net.describe_by(selected.config, selected.data)
    return net


class Network(CompiledNetwork):
    """A network with its parameters. `tflayers.compile`, `tflayers.load` and `Run.load` make one."""

    _source: Config | Mapping[str, Any] = MappingProxyType({})
    _data: DataDescription | None = None

    def describe_by(self, source: Config | Mapping[str, Any], data: DataDescription | None = None) -> None:
        """Settings become a config only once one is needed, because that infers the network again."""
        self._source, self._data = source, data

    def _described(self) -> tuple[Config, DataDescription]:
        if not isinstance(self._source, Config):
            self._source = replace(config_from_settings(self._source), plan=self.plan, search_plan=self.search_plan)
        self._data = self._data or data_of_config(self._source)
        return self._source, self._data

    def _with_audio(self) -> tuple[Config, DataDescription]:
        config, data = self._described()
        with config.active():
            return config, with_audio(config, data)

    def program(self, *arguments: Any, **modes: Any) -> Program:
        with self._active():
            return super().program(*arguments, **modes)

    def stream(self, outputs: str | Sequence[str] = "output") -> Stream:
        """Starts one sequence that arrives in chunks. For one name it gives arrays, and for a list dicts by name."""
        with self._active():
            return super().stream(outputs)

    def _active(self) -> AbstractContextManager[None]:
        """A config's functions run when they are first traced, and may import from RETURNN then."""
        return self._source.active() if isinstance(self._source, Config) else nullcontext()

    def evaluate(self, data: Any, *, search: bool = False) -> dict[str, float]:
        """The `score` and the `error` on `(X, y)`, or on anything else that a config may give as a dataset.

        With `search`, it scores the results of search, as `tflayers eval --search` does.
        """
        config, expected = self._described()
        with config.active():
            loader = scoring_loader(replace(config, datasets={"data": data}), "data", expected, search=search)
            scores = score_dataset(self, loader, Display())
        return {name.removeprefix("data_"): value for name, value in scores.items()}

    def transcribe(
        self,
        audio: Audio | Iterable[Audio],
        *,
        sample_rate: int | None = None,
        decoding: Mapping[str, Any] | None = None,
        window: float | None = None,
        language: str | None = None,
        translate: bool = False,
        layer: str | None = None,
    ) -> Any:
        """The `Transcript` of a recording of any length, or for a list of recordings a list of them.

        A recording is a file's path, or an array of samples at `sample_rate`. `decoding` is as for `search`. `window`
        is the most seconds that are decoded at once. `language` and `translate` are for multilingual models.
        """
        config, data = self._with_audio()
        with config.active():
            fusion = self.fusion(layer or searched_layer(config), decoding_changes(decoding))
            recognizer = recognizer_of(config, data, fusion, lambda: self)
            return transcribe_audio(recognizer, audio, sample_rate, window, language, translate)

    def stream_words(
        self,
        *,
        sample_rate: int | None = None,
        pause: float = DEFAULT_PAUSE,
        reset: bool = True,
        layer: str | None = None,
    ) -> WordStream:
        """Starts one recording whose samples arrive in chunks, by default at the model's own `sample_rate`.

        The search is greedy. `pause` seconds without a label end a word, and with `reset` the search then starts anew.
        """
        config, data = self._with_audio()
        with config.active():
            step = SpeechStep(config, data, layer or searched_layer(config))
            return step.words(self, sample_rate=sample_rate, pause=pause, reset=reset)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a model folder, which `tflayers.load` and every command take. It can be moved."""
        config, data = self._with_audio()
        save_model(self, config, data, _path(folder))
        with config.active():
            if data.audio and "pre_process" in audio_functions(config):
                warn_all(["a model folder does not keep the function 'pre_process', so it transcribes without that."])

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        format: FormatName | None = None,
        layers: str | Sequence[str] | None = None,
        search: bool = False,
        greedy: bool = False,
        streaming: bool = False,
        names: Names = "tflayers",
        quantize: Literal["int8"] | None = None,
        keep_float: str | Sequence[str] | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Writes a model for inference, once it has been loaded again and compared with this one.

        The format follows from the ending .pb, .onnx or .tflite, and a path without one is a SavedModel's folder. The
        other arguments are the options of `tflayers export`.
        """
        path, (config, data) = _path(path), self._described()
        if format is None and (format := format_by_ending(path)) is None:
            raise Error(f"{path} does not end in .pb, .onnx or .tflite. Change that, or give format=.")
        given: dict[str, Any] = {"search": search, "greedy": greedy, "streaming": streaming, "names": names}
        given |= {"layers": layers, "quantize": quantize, "keep_float": keep_float, "tolerance": tolerance}
        options = ExportOptions(format=format, **given)
        with config.active():
            refuse_overwriting(config, path)
            exporter = Exporter(config, data, path, options)
            verdict = exporter.write(network_of(exporter.config, self.param_views()) if exporter.searches else self)
        if quantize:
            Display().say(f"Exported {path} in {quantize}. {verdict}")

    def search(
        self,
        seqs: Iterable[Seq],
        layer: str = "output",
        *,
        beam_size: int | None = None,
        scorers: Scorers = (),
        decoder: Decoder | None = None,
        decoding: Mapping[str, Any] | None = None,
    ) -> list[list[Hypothesis]]:
        """For each sequence, its hypotheses from the best down.

        `scorers` holds pairs of a `Scorer`, such as a language model, and its weight. `decoder` replaces the usual
        beam search. `decoding` overrides options of the config's setting of that name, as in `{"lm": "lm.arpa"}`.
        """
        changes = decoding_changes(decoding)
        search = make_search(self.search_plan, layer, beam_size, scorers, decoder)
        if "beam" in changes and (beam_size or decoder):
            raise Error("'decoding' has a 'beam', so give neither 'beam_size' nor 'decoder'.")
        if changes or (isinstance(self._source, Config) and self._source.settings.decoding.given()):
            search = self.fusion(layer, changes).search({"beam": beam_size} if beam_size else {}, scorers, decoder)
        seqs = check_sequences(seqs)
        return search.run(self, make_batch(input_signatures(self.search_plan, search.ports), seqs), seqs)

    @functools.cached_property
    def _fusion(self) -> LastDecoder[Fusion]:
        return LastDecoder()

    def fusion(self, layer: str, changes: Mapping[str, Any]) -> Fusion:
        defaults = self._described()[0].settings.decoding
        return self._fusion.get(layer, changes, defaults, lambda: Fusion(*self._with_audio(), layer, changes))


def _path(given: object) -> str:
    path: str = os.fspath(convert_option("path", given, str | os.PathLike[str], "argument"))
    return path
