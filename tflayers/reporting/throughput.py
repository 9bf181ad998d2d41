"""How fast training runs, and what slows it. These figures are shown and logged, but are no scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tflayers.runtime.batch import Batch, Signature

_SPELLINGS = {
    "frames_per_second": "{:,.0f} frames/s",
    "audio_seconds_per_second": "{:,.1f} audio s/s",
    "gradient_norm": "gradient norm {:.3g}",
    "padding_share": "{:.0%} padding",
    "waiting_share": "{:.0%} waiting for data",
}


@dataclass
class Throughput:
    """Sums over steps."""

    frames: int = 0
    padded_frames: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0
    norms: float = 0.0
    updates: int = 0
    audio_seconds: float = 0.0

    def add(self, other: Throughput) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    def values(self) -> dict[str, float]:
        if not self.seconds:
            return {}
        return {
            "frames_per_second": self.frames / self.seconds,
            **({"audio_seconds_per_second": self.audio_seconds / self.seconds} if self.audio_seconds else {}),
            **({"gradient_norm": self.norms / self.updates} if self.updates else {}),
            "padding_share": 1 - self.frames / self.padded_frames if self.padded_frames else 0.0,
            "waiting_share": min(self.seconds_waiting / self.seconds, 1.0),
        }


def format_throughput(values: Mapping[str, float]) -> str:
    return ", ".join(spelling.format(values[name]) for name, spelling in _SPELLINGS.items() if name in values)


def count_audio_seconds(
    inputs: Sequence[Signature], batches: Iterable[Batch], frame_seconds: Mapping[str, float]
) -> float:
    """Without padding. Of several inputs that are audio, "data" or else the first counts."""
    key = "data" if "data" in frame_seconds else next(iter(frame_seconds), None)
    return 0.0 if key is None else count_frames(inputs, batches, key)[0] * frame_seconds[key]


def count_frames(inputs: Sequence[Signature], batches: Iterable[Batch], key: str = "data") -> tuple[int, int]:
    """The real and the padded frames of `key`, or else of the first input that has a time axis."""
    starts, start = {}, 0
    for signature in inputs:
        if signature.dynamic_axes:
            starts[signature.name] = start + 1
        start += 1 + len(signature.dynamic_axes)
    at = starts.get(key, next(iter(starts.values()), None))
    real = padded = 0
    for batch in batches:
        lengths = [1] * batch.size if at is None else batch.arrays[at].tolist()
        real, padded = real + sum(lengths), padded + len(lengths) * max(lengths, default=0)
    return real, padded
