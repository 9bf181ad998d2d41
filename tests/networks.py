"""Small pieces of networks that many tests use."""

import numpy as np

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True}}


def linear(source, n_out=4, **options):
    return {"class": "linear", "from": source, "n_out": n_out, **options}


def conv(source, n_out=4, **options):
    return {"class": "conv", "from": source, "n_out": n_out, "filter_size": (3,), "padding": "same", **options}


def classifier(**options):
    return {
        "hidden": conv("data", activation="tanh", **options),
        "output": {"class": "softmax", "from": "hidden", "loss": "ce"},
    }


def sequences(lengths=(5, 2, 7), seed=0):
    """The label is the largest feature, so that there is something to learn."""
    rng = np.random.default_rng(seed)
    features = [rng.standard_normal((length, 3)).astype(np.float32) for length in lengths]
    return [{"data": x, "classes": x.argmax(1).astype(np.int32)} for x in features]
