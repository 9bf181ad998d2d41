"""Networks that stream, each with one of everything of its kind."""

from tflayers import Dim, batch_dim


def conv(source, size, **options):
    return {"class": "conv", "from": source, "filter_size": (size,), "padding": "same", "n_out": 4, **options}


def attention(source, **options):
    sizes = {"num_heads": 2, "total_key_dim": 4, "n_out": 4}
    return {"class": "self_attention", "from": source, "attention_left_only": True, **sizes, **options}


def add(*sources):
    return {"class": "combine", "kind": "add", "from": list(sources)}


FEATURES = {"data": {"dim": 4}}
AUDIO = {"data": {"shape": (None,), "dim": None}}
_TIME = Dim(None, name="time")
SEVERAL_KEYS = {
    "data": {"dims": [batch_dim, _TIME, Dim(4)]},
    "labels": {"dims": [batch_dim, _TIME], "sparse_dim": Dim(5)},
    "speaker": {"dims": [batch_dim, Dim(4)]},
}

RECOGNIZER = {
    "spectrum": {"class": "stft", "from": "data", "frame_size": 16, "frame_shift": 5},
    "power": {"class": "activation", "from": "spectrum", "activation": "abs"},
    "mel": {"class": "mel_filterbank", "from": "power", "fft_size": 16, "nr_of_filters": 3},
    "log": {"class": "eval", "from": "mel", "eval": "tf.math.log(source(0) + 0.1)"},
    "front": conv("log", 3, strides=2, padding="same_static", batch_norm=True),
    "wide": conv("front", 3, dilation_rate=2, activation="relu"),
    "sum": add("front", "wide"),
    "lstm": {"class": "rec", "unit": "nativelstm2", "from": "sum", "n_out": 4, "initial_state": 0.5, "dropout": 0.5},
    "gru": {"class": "rec", "unit": "gru", "from": "lstm", "n_out": 4},
    "placed": {"class": "positional_encoding", "from": "gru", "add_to_input": True},
    "distances": {"class": "relative_positional_encoding", "from": "placed", "n_out": 2, "clipping": 2},
    "attended": attention("placed", history=3, key_shift="distances"),
    "output": {"class": "softmax", "from": ["attended", "front"], "n_out": 3},
}

U_NET = {
    "down": {"class": "pool", "from": "data", "mode": "max", "pool_size": (2,), "padding": "same"},
    "block": {
        "class": "subnetwork",
        "from": "down",
        "subnetwork": {"conv": conv("data", 3), "output": add("data", "conv")},
    },
    "up": {"class": "transposed_conv", "from": "block", "filter_size": (4,), "strides": 2, "n_out": 4},
    "cut": {"class": "reinterpret_data", "from": "up", "size_base": "data"},
    "output": conv(["cut", "data"], 2),
}

LOOP = {
    "ahead": conv("data", 3),
    "output": {
        "class": "rec",
        "from": "ahead",
        "unit": {
            "label": {"class": "linear", "from": "data:labels", "n_out": 4},
            "step": {"class": "cast", "from": ":i", "dtype": "float32"},
            "mixed": {"class": "linear", "from": ["data:source", "prev:output", "label"], "n_out": 4},
            "cell": {"class": "rec", "unit": "lstm", "from": "mixed", "n_out": 4},
            "attended": attention("cell", history=2),
            "sum": add("attended", "step", "base:data:speaker"),
            "output": {"class": "activation", "from": "sum", "activation": "sin", "n_out": 4, "initial_output": 1},
        },
    },
}

LOCAL_ATTENTION = {
    "keys": {"class": "window", "from": "data", "window_size": 4, "window_right": 1},
    "energy": {"class": "dot", "from": ["keys", "data"], "reduce": "F"},
    "weights": {"class": "softmax_over_spatial", "from": "energy", "axis": "stag:window"},
    "output": {"class": "dot", "from": ["weights", "keys"], "reduce": "stag:window"},
}

TRAINING_ONLY = {
    "training": {"class": "run_state", "key": "train_flag"},
    "step": {"class": "run_state", "key": "step"},
    "late": {"class": "compare", "from": "step", "kind": "greater", "value": 5},
    "both": {"class": "combine", "kind": "logical_and", "from": ["training", "late"]},
    "output": {
        "class": "cond",
        "condition": "both",
        "true_layer": {"class": "norm", "from": "data", "axes": "T"},
        "false_layer": {"class": "cumsum", "from": "data"},
    },
}
