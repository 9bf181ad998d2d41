"""Times wav2vec2-base and whisper-tiny beside transformers, ONNX Runtime and CTranslate2, all in float32.

    python -m tools.benchmark_pretrained ../shared/an4 [--recordings 40] [--only whisper wav2vec2 fine-tuning]

It needs the extras `pretrained` and `onnx`, and the packages torch, transformers and ctranslate2. Each engine goes from
samples to text, greedily and one recording at a time. The engines take turns, so that a busy moment slows all alike.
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

WAV2VEC2, WHISPER, RATE = "facebook/wav2vec2-base-960h", "openai/whisper-tiny", 16000
_TURN, _BATCH = 8, 8  # recordings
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


def our_engines(name: str, scratch: Path, extra: Mapping[str, Any], **options: Any) -> Engines:
    net: Any = tflayers.load(name)

    def text(model: Any, samples: Array) -> str:
        return str(model.text(model.run([{"data": samples[:, None], **extra}], ["output"])[0]["output"]))

    engines: Engines = {}
    for label, ending in (("tflayers, frozen", ".pb"), ("tflayers, ONNX", ".onnx")):
        net.export(path := scratch / f"ours{ending}", search=True, **options)
        engines[label] = functools.partial(text, tflayers.load(path))
    return engines


def wav2vec2_engines(scratch: Path) -> Engines:
    import onnxruntime
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(WAV2VEC2)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2).eval()
    path = scratch / "theirs.onnx"
    torch.onnx.export(
        model, (torch.zeros(1, RATE),), path, input_names=["x"], dynamic_axes={"x": {1: "T"}}, dynamo=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(path, options)

    def text(logits: Callable[[Array], Any], samples: Array) -> str:
        with torch.inference_mode():
            inputs = processor(samples, sampling_rate=RATE, return_tensors="np").input_values
            return str(processor.decode(logits(inputs)[0].argmax(-1)))

    return our_engines(WAV2VEC2, scratch, {}, greedy=True) | {
        "transformers": functools.partial(text, lambda x: model(torch.from_numpy(x)).logits.numpy()),
        "ONNX Runtime": functools.partial(text, lambda x: session.run(None, {"x": x})[0]),
    }


def whisper_engines(scratch: Path) -> Engines:
    """All are told that the language is English."""
    import ctranslate2
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    folder = ctranslate2.converters.TransformersConverter(WHISPER).convert(str(scratch / "ct2"))
    peer = ctranslate2.models.Whisper(folder, compute_type="float32", intra_threads=core_count())
    names = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = processor.tokenizer.convert_tokens_to_ids(names)

    def text(search: Callable[[Array], Any], samples: Array) -> str:
        with torch.inference_mode():
            features = processor(samples, sampling_rate=RATE, return_tensors="np").input_features
            return str(processor.decode(search(np.ascontiguousarray(features)), skip_special_tokens=True))

    def eager(features: Array) -> Any:
        return model.generate(torch.from_numpy(features), language="en", task="transcribe")[0]

    def translated(features: Array) -> Any:
        return peer.generate(ctranslate2.StorageView.from_array(features), [prompt], beam_size=1)[0].sequences_ids[0]

    peers: Engines = {
        "transformers": functools.partial(text, eager),
        "CTranslate2": functools.partial(text, translated),
    }
    return our_engines(WHISPER, scratch, {"prompt": prompt[1:]}) | peers


def training_engines(scratch: Path) -> Engines:
    """A step of Adam on wav2vec2 with frozen convolutions. Both have the same dropout, and mask and skip nothing."""
    import torch
    import transformers

    (tuning := scratch / "tuning.py").write_text('freeze = ["features"]\n')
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


def print_table(title: str, timings: Mapping[str, Sequence[Timing]], recordings: Sequence[Recording]) -> None:
    audio = sum(len(one.samples) for one in recordings) / RATE
    print(f"\n{title}: {len(recordings)} recordings, {audio:.0f} s\n")
    print("| Engine | Seconds a call | CPU seconds | Times real time | Normalised word errors |\n|---|---|---|---|---|")
    for name, own in timings.items():
        seconds, cpu_seconds, results = zip(*own, strict=True)
        errors = ""
        if results[0] is not None:
            said = [normalized_words(one.text) for one in recordings]
            errors = f"{error_rate(list(map(normalized_words, results)), said):.1%}"
        cells = name, f"{np.mean(seconds):.3f}", f"{np.mean(cpu_seconds):.3f}", f"{audio / sum(seconds):.1f}", errors
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {"whisper": whisper_engines, "wav2vec2": wav2vec2_engines, "fine-tuning": training_engines}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="AN4, with the folders train, test and flac")
    parser.add_argument("--recordings", type=int, default=40, metavar="N", help="for each engine (default: 40)")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    args = parser.parse_args()

    import torch
    import transformers

    torch.set_num_threads(core_count())
    transformers.logging.set_verbosity_error()
    print(describe())
    for part in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            engines = parts[part](Path(scratch))
            if part == "fine-tuning":  # recordings of like length share a batch, which spares PyTorch most padding
                recordings = sorted(recordings_of(args.corpus, "train", args.recordings), key=lambda one: len(one[0]))
                batches = [recordings[first : first + _BATCH] for first in range(0, len(recordings), _BATCH)]
                timings = in_turns(engines, batches, 1)
            else:
                recordings = recordings_of(args.corpus, "test", args.recordings)
                timings = in_turns(engines, [one.samples for one in recordings], _TURN)
        print_table(part, timings, recordings)


if __name__ == "__main__":
    main()
