"""Small encoder-decoders."""

import numpy as np

from tests.networks import linear

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True}}


def decoder(*, feedback=True, choice=None, **loop):
    """With `feedback` an LSTM decoder that reads its last context, and without it a Transformer's."""
    state = {"class": "rec", "unit": "nativelstm2", "from": ["prev:embed", "prev:context"], "n_out": 5}
    if not feedback:
        state = {
            "class": "self_attention",
            "from": "prev:embed",
            "n_out": 5,
            "total_key_dim": 2,
            "num_heads": 1,
            "attention_left_only": True,
        }
    unit = {
        "state": state,
        "energy": {"class": "dot", "from": ["base:encoder", "state"], "reduce": "F"},
        "weights": {"class": "softmax_over_spatial", "from": "energy"},
        "context": {"class": "generic_attention", "weights": "weights", "base": "base:encoder"},
        "prob": {
            "class": "softmax",
            "from": ["state", "context"],
            "loss": "ce",
            "forward_weights_init": "random_normal(stddev=2)",
        },
        "output": {"class": "choice", "from": "prob", "beam_size": 3, "target": "classes", **(choice or {})},
        "end": {"class": "compare", "from": "output", "value": 0},
        "embed": linear("output", 4, forward_weights_init="random_normal"),
    }
    return {
        "encoder": linear("data", 5, activation="tanh"),
        "decoder": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 6, **loop},
        "output": {"class": "decide", "from": "decoder"},
    }


def sequences(lengths=((5, 3), (2, 1), (0, 2), (7, 4), (3, 0))):
    rng = np.random.default_rng(0)
    return [{"data": rng.normal(size=(frames, 3)), "classes": rng.integers(1, 4, labels)} for frames, labels in lengths]
