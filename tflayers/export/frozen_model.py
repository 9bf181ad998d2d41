"""Runs an export on unpadded sequences, by the description that it carries."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tflayers.config.settings.decoding import DecodingOptions, decoding_changes
from tflayers.errors import Error, located, show, suggest
from tflayers.export.batch_splitting import GraphCost
from tflayers.export.description import Endpoint, spelled
from tflayers.export.formats import LoadedExport, load
from tflayers.export.formats.base import FailedCheck, SplittableExport, reading
from tflayers.export.speech import ExportRecognizer
from tflayers.export.traced_graph import SINGLE_PREFIX
from tflayers.inference.fusion import LastDecoder
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.inference.transcription.transcriber import Audio, transcribe_audio
from tflayers.options import convert_option
from tflayers.runtime.batch import Array, Batch, Seq, batches_of, unpadded


def load_frozen(path: str | os.PathLike[str]) -> FrozenModel:
    """Loads what `tflayers export` wrote, in any format."""
    path = os.fspath(convert_option("path", path, str | os.PathLike[str], "argument"))
    loaded = load(path)
    with reading(path):
        if (kind := loaded.description.get("kind", "network")) not in ("network", "search"):
            raise Error(f"{path} takes no whole sequences: it is of the kind {show(kind)}. Use load_streaming.")
        return FrozenModel(loaded)


class FrozenModel:
    """An exported network. `tflayers.load_frozen` makes one."""

    def __init__(self, loaded: LoadedExport) -> None:
        self._loaded = loaded
        self._inputs, outputs = (
            [Endpoint.from_json(x) for x in self.description[side]] for side in ("inputs", "outputs")
        )
        self.inputs = [one.signature for one in self._inputs]
        self._outputs = {output.signature.name: output for output in outputs}
        self._work = GraphCost(**self.description["work"]) if "work" in self.description else None
        self._splits_frames = self.description.get("split_frames", False)
        self._recognizer = LastDecoder[Recognizer]()

    @property
    def description(self) -> Mapping[str, Any]:
        """What `tflayers inspect --json` prints."""
        return self._loaded.description

    def text(self, labels: Iterable[int], output: str | None = None) -> str:
        """Spells an output's labels as `tflayers search` does."""
        return spelled(self.description, labels, output)

    def run(self, seqs: Iterable[Seq], outputs: Sequence[str] | None = None) -> list[dict[str, Array]]:
        """As `Network.run`. By default it gives every layer that was exported."""
        names = list(self._outputs) if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._outputs:
                raise Error(f"the layer {show(name)} was not exported. {suggest(name, self._outputs)}")
        return [one for batch in batches_of(self.inputs, seqs) for one in self.run_batch(batch, names)]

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
        """As `Network.transcribe`."""
        changes = decoding_changes(decoding)
        return transcribe_audio(self.recognizer(layer, changes), audio, sample_rate, window, language, translate)

    def recognizer(self, layer: str | None, decoding: Mapping[str, Any]) -> Recognizer:
        def make() -> Recognizer:
            with reading("the export"):
                return ExportRecognizer(self.description, self.run, layer, decoding).for_its_model()

        return self._recognizer.get(layer, decoding, DecodingOptions(), make)

    def run_batch(
        self, batch: Batch, names: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[dict[str, Array]]:
        if self.description.get("batch_size") != 1:
            return self._run(batch.arrays, names, seed, batch.size)
        results = []
        for row in range(batch.size):
            with located(batch.name_of(row)):
                results += self._run([array[row : row + 1] for array in batch.arrays], names, seed, 1)
        return results

    def _run(
        self, arrays: Sequence[Array], names: Sequence[str], seed: tuple[int, int] | None, size: int
    ) -> list[dict[str, Array]]:
        if not size:
            return []
        outputs = [self._outputs[name] for name in names]
        feeds = dict(zip(_nodes(self._inputs), arrays, strict=True))
        least = self.description.get("single") if size == 1 else None
        if is_single := bool(least and all(feeds[node][0] >= n for node, n in least.items() if node in feeds)):
            outputs = [replace(one, nodes=tuple(SINGLE_PREFIX + node for node in one.nodes)) for one in outputs]
        loaded, signatures = self._loaded, [output.signature for output in outputs]
        if isinstance(loaded, SplittableExport) and self._work and loaded.cores > 1:
            lengths = self._lengths(feeds, size)
            if is_single and self._splits_frames and (count := self._work.stretches(lengths[0], loaded.cores)) > 1:
                return unpadded(signatures, loaded.run_in_stretches(feeds, _nodes(outputs), count), size)
            if parts := self._work.parts(lengths, loaded.cores):
                with contextlib.suppress(FailedCheck):  # it names a row of a part; the whole batch names the right one
                    return _run_in_parts(loaded, feeds, outputs, parts)
        return unpadded(signatures, loaded.run(feeds, _nodes(outputs), seed), size)

    def _lengths(self, feeds: Mapping[str, Array], size: int) -> list[int]:
        """Each sequence's longest axis."""
        lengths = [[1] * size, *(feeds[node].tolist() for one in self._inputs for node in one.nodes[1:])]
        return list(map(max, zip(*lengths, strict=True)))


def _run_in_parts(
    loaded: SplittableExport, feeds: Mapping[str, Array], outputs: Sequence[Endpoint], parts: Sequence[list[int]]
) -> list[dict[str, Array]]:
    split = [{node: array[rows] for node, array in feeds.items()} for rows in parts]
    signatures, by_row = [output.signature for output in outputs], dict[int, dict[str, Array]]()
    for rows, results in zip(parts, loaded.run_parts(split, _nodes(outputs)), strict=True):
        by_row |= dict(zip(rows, unpadded(signatures, results, len(rows)), strict=True))
    return [by_row[row] for row in range(len(by_row))]


def _nodes(endpoints: Iterable[Endpoint]) -> list[str]:
    return [node for endpoint in endpoints for node in endpoint.nodes]
