import numpy as np

from tests.layers.case import Case


def _triangles(bins, count, low, high):
    mels = np.linspace(*(2595 * np.log10(1 + hertz / 700) for hertz in (low, high)), count + 2)
    edges = 700 * (10 ** (mels / 2595) - 1)
    return np.stack([np.interp(bins, edges[index : index + 3], [0, 1, 0]) for index in range(count)], 1)


CASES = [
    Case(
        "band",
        {"class": "mel_filterbank", "from": "x", "fft_size": 16, "nr_of_filters": 3, "f_min": 500, "f_max": 6500},
        lambda seq, p: seq["data"] @ _triangles(np.arange(9) * 1000, 3, 500, 6500),
        extern_data={"data": {"dim": 9}},
    ),
]
