import numpy as np

from tests.layers.case import Case
from tests.layers.transducer_reference import over_all_paths
from tflayers import Dim, batch_dim

_TIME, _LABELS, _CLASSES = Dim(None, name="time"), Dim(None, name="labels"), Dim(3, name="classes")
_SHAPES = {"embedding/W": (3, 4), "predictor/conv/W": (2, 4, 4), "predictor/conv/bias": (4,)}
_SHAPES |= {"encoder_projection/W": (3, 2), "encoder_projection/b": (2,), "predictor_projection/W": (4, 2)}
_SHAPES |= {"logits/W": (2, 4), "logits/b": (4,)}


def _logits(seq, p):
    history = np.pad(p["embedding/W"][seq["labels"]], ((2, 0), (0, 0)))
    predicted = history[:-1] @ p["predictor/conv/W"][0] + history[1:] @ p["predictor/conv/W"][1]
    predicted = np.maximum(predicted + p["predictor/conv/bias"], 0) @ p["predictor_projection/W"]
    encoded = seq["data"] @ p["encoder_projection/W"] + p["encoder_projection/b"]
    return np.tanh(encoded[:, None] + predicted) @ p["logits/W"] + p["logits/b"]


CASES = [
    Case(
        "logits_as_data",
        {"class": "transducer_loss", "from": "x", "targets": "labels", "opts": {"blank_index": 1}},
        lambda seq, p: over_all_paths(seq["data"], seq["labels"], blank_index=1)[0],
        extern_data={
            "data": {"dims": [batch_dim, _TIME, _LABELS + 1, _CLASSES]},
            "labels": {"dims": [batch_dim, _LABELS], "sparse_dim": _CLASSES},
        },
        lengths=(4, 0, 2, 5, 1, 3),
        prepare=lambda seq: seq | {"labels": seq["labels"] // 2 * 2},
        streams=False,
    ),
    Case(
        "last_two_labels",
        {"class": "transducer", "from": "x", "target": "labels", "predictor_dim": 4, "joiner_dim": 2, "loss": None},
        _logits,
        _SHAPES,
        extern_data={"data": {"dim": 3}, "labels": {"dim": 3, "sparse": True}},
        streams=False,
    ),
]
