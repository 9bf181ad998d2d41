import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim, batch_dim


def _windows(x, starts, size):
    return ref.read(x, np.array(starts, int)[:, None] + np.arange(size))


def _stft(x, size, shift, fft_size):
    frames = np.moveaxis(_windows(x, range(0, len(x) - size + 1, shift), size), 1, -1)
    return np.fft.rfft(frames * np.hanning(size | 1)[:size], fft_size)


_FRAMES = Dim(None, name="frames")


def _resynthesised(x):
    """The Hann window of size 4, times its dual window."""
    count = max(len(x) - 2, 0) // 2
    samples = np.zeros((2 * count + 2, 1))
    for start in range(0, 2 * count, 2):
        samples[start : start + 4] += x[start : start + 4] * np.array([[0], [0.5], [1], [0.5]])
    return samples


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
    Case(
        "mean_of_windows",
        {"class": "fold", "from": "windows", "mode": "mean", "in_spatial_dim": "T", "window_dim": "dim:5", "stride": 2}
        | {"out_spatial_dim": _FRAMES},
        lambda seq, p: seq["data"],
        extern_data={"data": {"dims": [batch_dim, _FRAMES, Dim(3)]}},
        others={"windows": {"class": "window", "from": "x", "window_size": 5, "stride": 2}},
        streams=False,
    ),
    Case(
        "overlap_add",
        {"class": "istft", "from": "spectra", "frame_size": 4, "frame_shift": 2},
        lambda seq, p: _resynthesised(seq["data"]),
        extern_data={"data": {"dim": 1}},
        others={"spectra": {"class": "stft", "from": "x", "frame_size": 4, "frame_shift": 2}},
        streams=False,
    ),
]
