import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim


def _windows(x, starts, size):
    return ref.read(x, np.array(starts, int)[:, None] + np.arange(size))


def _stft(x, size, shift, fft_size):
    frames = np.moveaxis(_windows(x, range(0, len(x) - size + 1, shift), size), 1, -1)
    return np.fft.rfft(frames * np.hanning(size | 1)[:size], fft_size)


CASES = [
    Case(
        "strided",
        {"class": "window", "from": "x", "window_size": 4, "window_right": 1, "stride": 2},
        lambda seq, p: _windows(seq["data"], range(-2, len(seq["data"]) - 2, 2), 4),
    ),
    Case(
        "valid_two_dynamic_axes",
        {"class": "window", "from": "x", "window_dim": Dim(3, name="near"), "padding": "valid"},
        lambda seq, p: _windows(seq["data"], range(len(seq["data"]) - 2), 3).swapaxes(1, 2),
        extern_data={"data": {"shape": (None, None, 2)}},
        streams=False,
    ),
    Case(
        "static_axis",
        {"class": "window", "from": "x", "window_size": 3, "axis": "dim:4"},
        lambda seq, p: _windows(seq["data"].swapaxes(0, 1), range(-1, 3), 3).transpose(2, 0, 1, 3),
        extern_data={"data": {"shape": (None, 4, 2)}},
        behavior_version=17,
    ),
    Case(
        "one_channel",
        {"class": "stft", "from": "x", "frame_size": 5, "frame_shift": 3, "fft_size": 7},
        lambda seq, p: _stft(seq["data"][:, 0], 5, 3, 7),
        extern_data={"data": {"dim": 1}},
    ),
    Case(
        "two_dynamic_axes",
        {"class": "stft", "from": "x", "frame_size": 4, "frame_shift": 2, "in_spatial_dims": "s:1"},
        lambda seq, p: _stft(seq["data"].T, 4, 2, 4).swapaxes(0, 1),
        extern_data={"data": {"shape": (None, None)}},
        streams=False,
    ),
]
