import numpy as np

from tests.layers.case import Case


def sinusoids(positions, size):
    angle = np.outer(positions, np.geomspace(1, 1e-4, size // 2))
    return np.pad(np.hstack([np.sin(angle), np.cos(angle)]), [(0, 0), (0, size % 2)])


def distances(length, clipping):
    """[query, key] -> the row of the table."""
    rows = [[min(max(key - query, -clipping), clipping) + clipping for key in range(length)] for query in range(length)]
    return np.array(rows, int).reshape(length, length)


CASES = [
    Case(
        "added_with_offset",
        {"class": "positional_encoding", "from": "x", "add_to_input": True, "offset": "start"},
        lambda seq, p: seq["data"] + sinusoids(np.arange(len(seq["data"])) + seq["start"], 7),
        extern_data={"data": {"dim": 7}, "start": {"shape": (), "dtype": "int32"}},
    ),
    Case(
        "constant_of_classes",
        {"class": "positional_encoding", "from": "x", "n_out": 4, "constant": 2},
        lambda seq, p: sinusoids(np.full(len(seq["data"]), 2), 4),
        extern_data={"data": {"dim": 5, "sparse": True}},
    ),
    Case(
        "learned",
        {"class": "relative_positional_encoding", "from": "x", "n_out": 4, "clipping": 2},
        lambda seq, p: p["encoding_matrix"][distances(len(seq["data"]), 2)],
        {"encoding_matrix": (5, 4)},
        streams=False,
    ),
]
