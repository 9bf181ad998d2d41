"""How a model gets its input from samples, and when its output's frames are. No TensorFlow."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.config.loading import Config
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.audio.log_mel import mono
from tflayers.datasets.audio.recordings import RecordingOptions
from tflayers.datasets.base import Array, Dataset
from tflayers.datasets.chunking import Chunker, Chunking
from tflayers.datasets.description import KNOWN_POST_PROCESSES, POST_PROCESS, DataDescription
from tflayers.datasets.factory import open_dataset, parsed_options, resolved
from tflayers.errors import Error, listing
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import evaluate, leaves

_LONG = 2**40  # input frames, beside which the lengths' rounding and padding vanish
_FUNCTIONS = ("pre_process", POST_PROCESS)


class FrameTimes(NamedTuple):
    """Frame n of an output starts at `offset + n * shift` seconds."""

    shift: float
    offset: float


def _held_out_corpus(config: Config) -> RecordingOptions | None:
    """The options of the first dataset that is not for training, if that is one of recordings."""
    for name in sorted(config.datasets.keys() - {"train"}, key=lambda name: (name != "dev", name))[:1]:
        with contextlib.suppress(Error):  # the data need not be on this machine
            if isinstance(options := parsed_options(resolved(config.datasets[name])), RecordingOptions):
                return options
    return None


def audio_functions(config: Config) -> dict[str, Any]:
    """Those that search would apply."""
    audio = corpus.audio if (corpus := _held_out_corpus(config)) else None
    return {one: vars(audio)[one] for one in _FUNCTIONS if audio and vars(audio)[one]}


def with_audio(config: Config, data: DataDescription) -> DataDescription:
    """For weights that came without a record or a training set, a held-out corpus tells the features and the labels."""
    if not data.rates and (corpus := _held_out_corpus(config)):
        with contextlib.suppress(Error):
            return corpus.description() | data
    return data


def float_samples(samples: Array) -> Array:
    """Those that a user gives."""
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise Error(f"the samples are {samples.dtype}. Give floats with full scale at 1, or int16.")
    return mono(samples) / np.float32(2**15) if samples.dtype == np.int16 else mono(samples)


def raw_audio(rate: int) -> dict[str, Any]:
    """The option `audio` that leaves the samples as they are."""
    return {"features": "raw", "sample_rate": rate, "peak_normalization": False}


def dev_recordings(config: Config, rate: int, count: int) -> list[Array]:
    """The samples of the first few, if `dev` is a corpus of recordings."""
    options = resolved(config.datasets["dev"])
    if not isinstance(parsed_options(options), RecordingOptions):
        return []
    corpus = open_dataset({**options, "audio": raw_audio(rate)})
    assert isinstance(corpus, Dataset)
    return [corpus.read(index, ["data"])["data"][:, 0] for index in range(min(count, len(corpus)))]


class AudioInput:
    """The one key of `keys` that a model reads, with the features that `data` records for it."""

    def __init__(
        self, data: DataDescription, keys: Collection[str], context_window: Mapping[str, int], **functions: Any
    ) -> None:
        if not (known := [key for key in keys if key in data.audio]):
            raise Error(
                "the model does not say how its input is computed from audio. It must be trained on a dataset with "
                "the option 'audio', such as an AudioDataset."
            )
        self.key, settings = known[0], dict(data.audio[known[0]])
        if others := [key for key in keys if key != self.key]:
            raise Error(f"the model also reads {listing(others)}, which a recording does not give")
        own = settings.pop(POST_PROCESS, None)
        if None not in settings.pop(KNOWN_POST_PROCESSES, [own]) and POST_PROCESS not in functions:
            raise Error(
                f"the model's features need the function {POST_PROCESS!r}, which only its config has. Transcribe with "
                "the config, whose 'dev' must have that function in its option 'audio'."
            )
        if "sample_rate" not in settings:
            raise Error("the model does not say its sample rate. Add 'sample_rate' to its datasets' option 'audio'.")
        if any(isinstance(value, str) and value != "per_seq" for name, value in settings.items() if "norm_" in name):
            raise Error("the model's record is damaged: it names a file in place of its normalisation statistics")
        settings["with_delta"] = 2 if settings.get("with_delta") == 2 else bool(settings.get("with_delta"))
        self._features = Features(AudioOptions(**settings | functions))
        self.rate, self._step = data.rates[self.key], data.frame_seconds[self.key]
        self.has_functions = bool(functions)
        self.context = context_window.get(self.key, 1)
        self._chunker = Chunker([self.key], Chunking(), 0, context_window)

    @classmethod
    def of_config(cls, config: Config, data: DataDescription, keys: Collection[str]) -> AudioInput:
        context, functions = config.settings.context_window, audio_functions(config)
        return cls(data, keys, context if isinstance(context, Mapping) else {"data": context or 1}, **functions)

    def __call__(self, samples: Array, name: str) -> dict[str, Array]:
        return self._chunker.piece({self.key: self._features(samples, self.rate, name, (0, 1))}, 0)

    def frame_times(self, plan: Plan, port: Port) -> FrameTimes | None:
        """From the expression of the output's time dim. None unless that follows from the input's length alone."""
        (time, *_), found = dynamic_dims(plan.nodes[plan.inputs[self.key]].out), dynamic_dims(plan.template(port))
        if len(found) != 1 or leaves(dim := next(iter(found))) != [time]:
            return None

        def frames(length: int) -> int:
            return int(evaluate(dim, {time: length + self.context - 1}))

        if (gained := frames(2 * _LONG) - frames(_LONG)) <= 0:
            return None
        stride = Fraction(_LONG, gained).limit_denominator(10_000)
        # Windows without padding need more input than their strides add up to. Half of that lies before each frame.
        needed = bisect.bisect_left(range(_LONG + 1), frames(_LONG), key=frames)
        excess = max(needed - frames(_LONG) * stride, Fraction(0))
        return FrameTimes(float(stride) * self._step, float(excess / 2) * self._step)
