"""Recognises strings of spoken digits from their samples, as they arrive. `listen.py` runs its export."""

from collections.abc import Iterator
from typing import Any

from network_defs.blocks import Network, residual_conv, rise_and_fall
from network_defs.digit_strings import RATE, strings

behavior_version = 24
model = "runs/streaming_digits/net"
recordings = "recordings"  # the dataset's folder or zip

extern_data = {"data": {"shape": (None,)}, "classes": {"dim": 10, "sparse": True}}


def train(epoch: int) -> Iterator[dict[str, Any]]:
    return strings(recordings, "train", epoch)


def dev() -> Iterator[dict[str, Any]]:
    return strings(recordings, "dev", 0)


def eval() -> Iterator[dict[str, Any]]:
    return strings(recordings, "test", 0)


width = 96
_halving = {"class": "conv", "strides": 2, "padding": "same_static", "n_out": width, "activation": "relu"}
network: Network = {
    "spectrum": {"class": "stft", "from": "data", "frame_size": 200, "frame_shift": 80, "fft_size": 256},
    "magnitude": {"class": "activation", "from": "spectrum", "activation": "abs"},
    "mel": {
        "class": "mel_filterbank",
        "from": "magnitude",
        "sampling_rate": RATE,
        "fft_size": 256,
        "nr_of_filters": 32,
    },
    # A stream has no mean of the whole recording, so stored statistics stand in for it.
    "features": {"class": "eval", "from": "mel", "eval": "tf.math.log(source(0) + 0.001)", "batch_norm": True},
    "half": {**_halving, "from": "features", "filter_size": (5,), "batch_norm": True},
    "quarter": {**_halving, "from": "half", "filter_size": (4,), "batch_norm": True},
}
last = "quarter"
for block in range(3):
    last = residual_conv(network, f"block{block}", last, size=3, width=width, dropout=0.1)
network["lstm"] = {"class": "rec", "unit": "nativelstm2", "from": last, "n_out": width}
network["output"] = {"class": "softmax", "from": ["lstm", last], "loss": "ctc", "dropout": 0.1}

batch_size = 16 * RATE
optimizer = {"class": "adamw", "weight_decay": 0.05}
gradient_clip_global_norm = 100
num_epochs = 25
learning_rates = rise_and_fall(0.003, num_epochs)
