"""Times inference at real size beside transformers, ONNX Runtime and CTranslate2, in float32 and in int8.

    python -m tools.benchmark_pretrained an4 [--recordings 40] [--only conformer whisper wav2vec2 fine-tuning]

It needs the extras `pretrained` and `onnx`, and the packages torch, transformers and ctranslate2. Each engine takes one
recording at a time, with a thread for each core. For wav2vec2-base and whisper-tiny it goes from samples to text,
greedily. For the Conformer it goes from features to probabilities, with the same random weights as the others. The
engines take turns, so that a busy moment slows all alike.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tflayers
from tflayers.datasets.audio.audio_io import read_segment
from tflayers.datasets.base import Array
from tflayers.datasets.text.normalization import normalized_words
from tflayers.lazy import core_count
from tflayers.metrics import error_rate
from tflayers.pretrained.cache import model_path
from tools.benchmark.machine import describe
from tools.benchmark.networks import extern_data_of, network_of
from tools.benchmark.parameters import make_weights
from tools.benchmark.workload import Workload, batch_of

WAV2VEC2, WHISPER, RATE = "facebook/wav2vec2-base-960h", "openai/whisper-tiny", 16000
_TURN, _BATCH = 8, 8  # recordings
_CONFORMER_FRAMES = (300, 1000)
_INT8 = ", int8"  # ends the name of such an engine
_IDLE_SECONDS = 0.3  # after which the last engine's threads have stopped spinning

Engines = dict[str, Callable[[Any], Any]]


class Recording(NamedTuple):
    samples: Array
    text: str


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    result: Any


def recordings_of(corpus: Path, part: str, count: int) -> list[Recording]:
    """Spread over all speakers."""
    rows = [line.split(" ", 1) for line in (corpus / part / "text").read_text().splitlines()]
    chosen = (rows[index] for index in np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int))
    return [Recording(read_segment(str(corpus / "flac" / f"{tag}.flac")), text) for tag, text in chosen]


class Store(NamedTuple):
    """The folder with the prepared models."""

    folder: Path
    keeps_ours: bool

    def theirs(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            write(draft := self.folder / f"draft-{name}")
            draft.rename(path)
        return path

    def ours(self, name: str, make: Callable[[], Any], **options: Any) -> dict[str, Any]:
        kinds = {"frozen": (".pb", None), "ONNX": (".onnx", None), f"ONNX{_INT8}": ("-int8.onnx", "int8")}
        make, models = functools.cache(make), {}
        for kind, (ending, quantize) in kinds.items():
            if not ((path := self.folder / f"{name}-tflayers{ending}").exists() and self.keeps_ours):
                make().export(path, quantize=quantize, **options)
            models[f"tflayers, {kind}"] = tflayers.load(path)
        return models

    def sessions(self, name: str, make: Callable[[], Any], example: Array) -> dict[str, Callable[[Array], Any]]:
        """ONNX Runtime on PyTorch's export for one sequence, which so has no masks, and on its usual quantisation."""
        import onnxruntime
        import torch
        from onnxruntime.quantization import quantize_dynamic

        def export(path: Path) -> None:
            inputs = (torch.from_numpy(example),)
            torch.onnx.export(make(), inputs, path, input_names=["x"], dynamic_axes={"x": {1: "T"}}, dynamo=False)

        def engine(path: Path) -> Callable[[Array], Any]:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = core_count()
            session = onnxruntime.InferenceSession(path, options)
            return lambda x: session.run(None, {"x": x})[0]

        plain = self.theirs(f"{name}.onnx", export)
        recipe: dict[str, Any] = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
        small = self.theirs(f"{name}-int8.onnx", functools.partial(quantize_dynamic, plain, **recipe))
        assert small.stat().st_size < plain.stat().st_size / 2, "the peer's weights were not quantised"
        return {"ONNX Runtime": engine(plain), f"ONNX Runtime{_INT8}": engine(small)}


def conformer_engines(store: Store) -> Engines:
    import torch

    from tools.benchmark.with_torch import Model

    workload = Workload.named("large")
    weights = make_weights(workload)

    class Module(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._model = Model(workload, weights, 0)
            for number, tensor in enumerate(self._model.tensors):  # so that the quantiser finds them
                self.register_buffer(f"weights{number}", tensor.requires_grad_(False))

        def forward(self, x: Any) -> Any:
            return self._model.logits(x, None).softmax(-1)

    def make() -> Any:
        net = tflayers.compile(network_of(workload), extern_data_of(workload))
        net.set_params(weights)
        return net

    example = batch_of(_CONFORMER_FRAMES[:1]).features
    engines = {
        label: functools.partial(lambda model, x: model.run([{"data": x[0]}])[0]["output"], model)
        for label, model in store.ours("conformer", make).items()
    } | store.sessions("conformer", Module, example)
    wanted = engines["ONNX Runtime"](example)[0]
    for label, engine in engines.items():
        np.testing.assert_allclose(np.squeeze(engine(example)), wanted, atol=0.1 if _INT8 in label else 1e-4)
    return dict(engines)


def our_engines(store: Store, name: str, extra: Mapping[str, Any], **options: Any) -> Engines:
    def text(model: Any, samples: Array) -> str:
        return str(model.text(model.run([{"data": samples[:, None], **extra}], ["output"])[0]["output"]))

    models = store.ours(name.partition("/")[2], lambda: tflayers.load(name), search=True, **options)
    return {label: functools.partial(text, model) for label, model in models.items()}


def wav2vec2_engines(store: Store) -> Engines:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(WAV2VEC2)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2).eval()

    def text(logits: Callable[[Array], Any], samples: Array) -> str:
        with torch.inference_mode():
            inputs = processor(samples, sampling_rate=RATE, return_tensors="np").input_values
            return str(processor.decode(logits(inputs)[0].argmax(-1)))

    peers: Engines = {"transformers": lambda x: model(torch.from_numpy(x)).logits.numpy()}
    peers |= store.sessions("wav2vec2", lambda: model, np.zeros((1, RATE), np.float32))
    ours = our_engines(store, WAV2VEC2, {}, greedy=True)
    return ours | {label: functools.partial(text, logits) for label, logits in peers.items()}


def whisper_engines(store: Store) -> Engines:
    """All are told that the language is English."""
    import ctranslate2
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    converter = ctranslate2.converters.TransformersConverter(WHISPER)
    folder = store.theirs("whisper-ct2", lambda path: converter.convert(str(path), force=True))
    names = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = processor.tokenizer.convert_tokens_to_ids(names)

    def text(search: Callable[[Array], Any], samples: Array) -> str:
        with torch.inference_mode():
            features = processor(samples, sampling_rate=RATE, return_tensors="np").input_features
            return str(processor.decode(search(np.ascontiguousarray(features)), skip_special_tokens=True))

    def translated(kind: str) -> Callable[[Array], Any]:
        peer = ctranslate2.models.Whisper(str(folder), compute_type=kind, intra_threads=core_count())
        return lambda x: peer.generate(ctranslate2.StorageView.from_array(x), [prompt], beam_size=1)[0].sequences_ids[0]

    peers: Engines = {
        "transformers": lambda x: model.generate(torch.from_numpy(x), language="en", task="transcribe")[0],
        "CTranslate2": translated("float32"),
        f"CTranslate2{_INT8}": translated("int8"),
    }
    ours = our_engines(store, WHISPER, {"prompt": prompt[1:]})
    return ours | {label: functools.partial(text, search) for label, search in peers.items()}


def training_engines(store: Store) -> Engines:
    """A step of Adam on wav2vec2 with frozen convolutions. Both have the same dropout, and mask and skip nothing."""
    import torch
    import transformers

    (tuning := store.folder / "tuning.py").write_text('freeze = ["features"]\n')
    net: Any = tflayers.load([model_path(WAV2VEC2), str(tuning)])
    trainer = tflayers.Trainer(net, optimizer={"class": "adam"}, learning_rate=1e-5)
    processor = transformers.AutoProcessor.from_pretrained(WAV2VEC2)
    off = dict.fromkeys(
        ("layerdrop", "mask_time_prob", "activation_dropout", "feat_proj_dropout", "final_dropout"), 0.0
    )
    model = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2, **off).train()
    model.freeze_feature_encoder()
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-5, fused=True)

    def ours(batch: Sequence[Recording]) -> None:
        trainer.step([{"data": x[:, None], "classes": processor.tokenizer(text).input_ids} for x, text in batch])

    def theirs(batch: Sequence[Recording]) -> None:
        inputs = processor([one.samples for one in batch], sampling_rate=RATE, padding=True, return_tensors="pt")
        labels = processor.tokenizer([one.text for one in batch], padding=True, return_tensors="pt")
        model(
            inputs.input_values, labels=labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"tflayers": ours, "PyTorch": theirs}


def in_turns(engines: Engines, inputs: Sequence[Any], turn: int) -> dict[str, list[Timing]]:
    """After an untimed call of each on the first input."""
    timings: dict[str, list[Timing]] = {name: [] for name in engines}
    for engine in engines.values():
        engine(inputs[0])
    for first in range(0, len(inputs), turn):
        for name, engine in engines.items():
            time.sleep(_IDLE_SECONDS)
            for one in inputs[first : first + turn]:
                start, cpu_start = time.perf_counter(), time.process_time()
                result = engine(one)
                timings[name].append(Timing(time.perf_counter() - start, time.process_time() - cpu_start, result))
    return timings


def print_table(
    title: str, timings: Mapping[str, Sequence[Timing]], audio: float, texts: Sequence[str] | None = None
) -> None:
    """`audio` is the mean seconds of a call's input. Without `texts`, all inputs are alike, and the median counts."""
    average = np.mean if texts else np.median
    seconds = {name: float(average([one.seconds for one in own])) for name, own in timings.items()}
    print(f"\n{title}\n\n| Engine | ms a call | CPU ms | Times real time | Against the fastest peer | Word errors |")
    print("|---" * 6 + "|")
    for name, own in timings.items():
        alike = (other for other in seconds if not other.startswith("tflayers") and (_INT8 in other) == (_INT8 in name))
        errors = ""
        if texts and own[0].result is not None:
            found, said = (list(map(normalized_words, side)) for side in ([one.result for one in own], texts))
            errors = f"{error_rate(found, said):.1%}"
        times = (f"{1000 * x:.1f}" for x in (seconds[name], average([one.cpu_seconds for one in own])))
        ratios = f"{audio / seconds[name]:.1f}", f"{min(map(seconds.__getitem__, alike)) / seconds[name]:.2f}"
        print(f"| {' | '.join([name, *times, *ratios, errors])} |", flush=True)


def measure(part: str, engines: Engines, corpus: Path, count: int) -> None:
    if part == "conformer":
        for frames in _CONFORMER_FRAMES:
            timings = in_turns(engines, [batch_of([frames]).features] * 2 * count, _TURN)
            print_table(f"conformer: one recording of {frames // 100} s", timings, frames / 100)
        return
    recordings = recordings_of(corpus, "train" if part == "fine-tuning" else "test", count)
    inputs: list[Any] = [one.samples for one in recordings]
    audio = sum(map(len, inputs)) / RATE
    if part == "fine-tuning":  # recordings of like length share a batch, which spares PyTorch most padding
        recordings.sort(key=lambda one: len(one.samples))
        inputs = [recordings[first : first + _BATCH] for first in range(0, len(recordings), _BATCH)]
    timings = in_turns(engines, inputs, 1 if part == "fine-tuning" else _TURN)
    title = f"{part}: {len(recordings)} recordings, {audio:.0f} s"
    print_table(title, timings, audio / len(inputs), [one.text for one in recordings])


def main() -> None:
    parts = {"conformer": conformer_engines, "whisper": whisper_engines, "wav2vec2": wav2vec2_engines}
    parts["fine-tuning"] = training_engines
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="AN4, with the folders train, test and flac")
    parser.add_argument("--recordings", type=int, default=40, metavar="N", help="for each engine (default: 40)")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--folder", type=Path, help="keeps the peers' prepared models there, for later runs")
    parser.add_argument("--keep-exports", action="store_true", help="with --folder: reuses those of tflayers too")
    args = parser.parse_args()

    import torch
    import transformers

    torch.set_num_threads(core_count())
    transformers.logging.set_verbosity_error()
    print(describe())
    for part in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := args.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
            measure(part, parts[part](Store(folder, args.keep_exports)), args.corpus, args.recordings)


if __name__ == "__main__":
    main()
