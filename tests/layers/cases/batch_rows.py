import numpy as np

from tests.layers.case import Case

_FLAT = {"class": "flatten_batch", "from": "x"}
_CHUNKS = {"class": "time_chunking", "from": "x", "chunk_size": 3, "chunk_step": 2}


def _chunks(x):
    starts = range(0, max(len(x) - 1, 1), 2)
    return np.array([np.pad(x, [(0, 3), (0, 0)])[start : start + 3] for start in starts])


def _unchunked_sums(x):
    sums, counts = np.zeros((2, len(x) + 3, 3))
    for number, chunk in enumerate(_chunks(x)):
        sums[2 * number : 2 * number + 3] += np.cumsum(chunk, 0)
        counts[2 * number : 2 * number + 3] += 1
    return sums[: len(x)] / counts[: len(x)]


CASES = [
    Case("frames", _FLAT, lambda seq, p: seq["data"], streams=False),
    Case(
        "after_reducing_a_row",
        {"class": "unflatten_batch", "from": "sums"},
        lambda seq, p: seq["data"].sum(1),
        others={"flat": _FLAT, "sums": {"class": "reduce", "from": "flat", "mode": "sum", "axes": "except_batch"}},
        streams=False,
    ),
    Case(
        "into_the_batch",
        {"class": "combine_dims", "from": "x", "axes": ["B", "T", "dim:2"]},
        lambda seq, p: seq["data"].reshape(-1, 3),
        extern_data={"data": {"shape": (None, 2, 3)}},
        streams=False,
    ),
    Case(
        "after_merging",
        {"class": "split_batch_time", "from": "merged", "base": "x"},
        lambda seq, p: seq["data"],
        others={"merged": {"class": "merge_dims", "from": "x", "axes": "BT"}},
        streams=False,
    ),
    Case("overlapping", _CHUNKS, lambda seq, p: _chunks(seq["data"]), streams=False),
    Case(
        "sums_within_chunks",
        {"class": "time_unchunking", "from": "sums", "chunking_layer": "chunks"},
        lambda seq, p: _unchunked_sums(seq["data"]),
        others={"chunks": _CHUNKS, "sums": {"class": "cumsum", "from": "chunks"}},
        streams=False,
    ),
]
