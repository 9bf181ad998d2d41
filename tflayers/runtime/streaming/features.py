"""A dataset's audio features as ops of a stream's step, so that the step takes samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.datasets.audio.features import DECIBEL_FLOOR, features_obstacle
from tflayers.datasets.audio.log_mel import ENERGY_FLOOR, hann_window, in_samples, slaney_filters
from tflayers.errors import Error
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.lazy import tf
from tflayers.runtime.streaming.state import Slot


class ChunkFeatures:
    """`settings` are those of the model record. The results are the dataset's, apart from rounding to float32."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if obstacle := features_obstacle(settings):
            raise Error(f"the audio features cannot stream: {obstacle}")
        self._settings, self._rate, self._joined = settings, settings["sample_rate"], int(settings["join_frames"])
        self._window, self._step = (
            in_samples(name, settings[name], self._rate) if name in settings else 1
            for name in ("window_len", "step_len")
        )
        self.slots = {
            "waiting": Slot("samples that the next features read", (1, None), "float32"),
            "previous": Slot("the last sample, for the preemphasis", (1, 1), "float32"),
            "begun": Slot("whether there has been a sample", (1,), "int32"),
        }

    def samples_for(self, frames: int) -> int:
        """How many samples it takes until so many frames are ready."""
        return (frames * self._joined - 1) * self._step + max(self._window, self._step) - self._window // 2

    def resume(self, state: State, samples: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, State]:
        """From [1, samples] to the new frames, [frames, features]."""
        window, step, joined = self._window, self._step, self._joined
        signal, previous, begun = samples[0], state["previous"], state["begun"][0]
        if share := self._settings["preemphasis"]:
            longer = tf.concat([previous[0], signal], 0)
            signal, previous = signal - share * longer[:-1], longer[None, -1:]
        has_samples = tf.maximum(begun, tf.minimum(tf.shape(signal)[0], 1))
        # The windows are centred, so zeros go before the first sample and after the last.
        ends = tf.stack([has_samples - begun, tf.where(last, has_samples, 0)]) * (window // 2)
        signal = tf.concat([tf.zeros(ends[:1]), state["waiting"][0], signal, tf.zeros(ends[1:])], 0)
        # Where windows leave gaps, each waits for its gap too, so that the next starts with the samples that are kept.
        windows = tf.maximum(tf.shape(signal)[0] + step - tf.where(last, window, max(window, step)), 0) // step
        count = (windows + tf.where(last, joined - 1, 0)) // joined
        # The last window repeats to fill the last frame. If there is no frame, a stand-in keeps every op supplied.
        starts = tf.maximum(tf.minimum(tf.range(tf.maximum(count, 1) * joined), windows - 1), 0) * step
        features = self._of_windows(tf.gather(nonempty(signal, 0, window), starts[:, None] + tf.range(window)))
        after = {"waiting": signal[None, count * joined * step :], "previous": previous, "begun": has_samples[None]}
        return tf.reshape(features, [-1, joined * self._settings["num_feature_filters"]])[:count], after

    def _of_windows(self, x: tf.Tensor) -> tf.Tensor:
        settings, size = self._settings, self._window
        if settings["features"] != "raw":
            spectra = tf.signal.rfft(tf.reshape(x, [-1, size]) * hann_window(size).astype(np.float32), [size])
            power = tf.square(tf.math.real(spectra)) + tf.square(tf.math.imag(spectra))
            x = tf.matmul(power, slaney_filters(self._rate, size, settings["num_feature_filters"]).astype(np.float32))
            in_decibels = settings["features"] == "db_mel_filterbank"
            floor, scale = (DECIBEL_FLOOR, 20 / np.log(10)) if in_decibels else (ENERGY_FLOOR, 1)
            x = tf.math.log(tf.maximum(x, floor)) * float(scale)
        if settings["norm_mean"] is not None:
            x -= np.asarray(settings["norm_mean"], np.float32)
        return x if settings["norm_std_dev"] is None else x / np.asarray(settings["norm_std_dev"], np.float32)
