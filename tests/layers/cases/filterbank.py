import numpy as np

from tests.layers.case import Case


def _triangles(bins, count, low, high):
    mels = np.linspace(*(2595 * np.log10(1 + hertz / 700) for hertz in (low, high)), count + 2)
    edges = 700 * (10 ** (mels / 2595) - 1)
    return np.stack([np.interp(bins, edges[index : index + 3], [0, 1, 0]) for index in range(count)], 1)


def log_mel(samples, *, reflect=False, pad_to=None, dynamic_range=np.inf):
    """Frames of 8 samples, 3 apart, under 2 filters."""
    samples = np.pad(samples[:, 0], (0, pad_to - len(samples) if pad_to else 0))
    count = -(-len(samples) // 3) if reflect else max(len(samples) - 5, 0) // 3
    samples = np.pad(samples, 4, "reflect") if reflect and count else samples
    frames = np.reshape([samples[3 * n : 3 * n + 8] for n in range(count)], (count, 8))
    power = np.abs(np.fft.rfft(frames * np.hanning(9)[:8])) ** 2
    logs = np.log10(np.maximum(power @ _triangles(np.arange(5) * 2000, 2, 0, 8000), 0.01))
    return np.maximum(logs, logs.max(initial=-2) - dynamic_range)


LOG_MEL = {"class": "log_mel", "from": "x", "n_out": 2, "frame_size": 8, "frame_shift": 3, "floor": 0.01}
_SAMPLES = {"extern_data": {"data": {"dim": 1}}, "lengths": (17, 0, 1, 24, 9, 2)}

CASES = [
    Case("valid", LOG_MEL, lambda seq, p: log_mel(seq["data"]), **_SAMPLES),
    Case(
        "reflected",
        LOG_MEL | {"padding": "reflect", "dynamic_range": 1},
        lambda seq, p: log_mel(seq["data"], reflect=True, dynamic_range=1),
        streams=False,
        **_SAMPLES,
    ),
    Case(
        "padded",
        LOG_MEL | {"padding": "reflect", "pad_to": 24, "dynamic_range": 2},
        lambda seq, p: log_mel(seq["data"], reflect=True, pad_to=24, dynamic_range=2),
        streams=False,
        **_SAMPLES,
    ),
    Case(
        "band",
        {"class": "mel_filterbank", "from": "x", "fft_size": 16, "nr_of_filters": 3, "f_min": 500, "f_max": 6500},
        lambda seq, p: seq["data"] @ _triangles(np.arange(9) * 1000, 3, 500, 6500),
        extern_data={"data": {"dim": 9}},
    ),
    Case(
        "padded",
        {"class": "dct", "from": "x", "n": 4},
        lambda seq, p: seq["data"] @ (2 * np.cos(np.pi * np.outer(np.arange(3) + 0.5, np.arange(4)) / 4)),
    ),
]
