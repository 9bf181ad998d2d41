import itertools

import numpy as np

from tests.layers.case import Case


def _over_all_paths(seq, p):
    probabilities = np.exp(seq["data"]) / np.exp(seq["data"]).sum(1, keepdims=True)
    total = sum(
        probabilities[np.arange(len(path)), list(path)].prod()
        for path in itertools.product(range(3), repeat=len(probabilities))
        if [label for label, _ in itertools.groupby(path) if label != 1] == seq["labels"].tolist()
    )
    return -np.log(total) if total else 0


CASES = [
    Case(
        "blank_in_the_middle",
        {"class": "ctc_loss", "from": "x", "targets": "labels", "blank_index": 1},
        _over_all_paths,
        extern_data={"data": {"dim": 3}, "labels": {"dim": 3, "sparse": True}},
        lengths=(6, 0, 2, 5, 1, 3),
        prepare=lambda seq: seq | {"labels": seq["labels"] // 2 * 2},
        streams=False,
    ),
]
