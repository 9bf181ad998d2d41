"""Recognises a spoken digit from log-mel features. docs/recipes.md has the commands that write the data."""

from network_defs.blocks import Network, residual_conv, rise_and_fall

behavior_version = 24
folder = "runs/digits"
model = f"{folder}/net"

# The shape () means one label for the whole sequence.
extern_data = {"data": {"dim": 40}, "classes": {"dim": 10, "sparse": True, "shape": ()}}
train = {"class": "HDFDataset", "files": [f"{folder}/train.hdf"]}
dev = {"class": "HDFDataset", "files": [f"{folder}/dev.hdf"]}
eval = {"class": "HDFDataset", "files": [f"{folder}/test.hdf"]}

width = 128
network: Network = {
    # One mean and variance for the whole recording removes its loudness, and keeps the shape of its spectrum.
    "level": {"class": "norm", "from": "data", "axes": ["T", "F"]},
    # Hides whole frequency bands, other ones in each sequence.
    "masked": {"class": "dropout", "from": "level", "dropout": 0.1, "dropout_noise_shape": {"B": None}},
    "front": {"class": "conv", "from": "masked", "filter_size": (5,), "strides": 2, "padding": "same", "n_out": width},
}
last = "front"
for block in range(4):
    last = residual_conv(network, f"block{block}", last, size=5, width=width, dropout=0.1)
network["norm"] = {"class": "layer_norm", "from": last}
network["mean"] = {"class": "reduce", "from": "norm", "mode": "mean", "axes": "T"}
network["max"] = {"class": "reduce", "from": "norm", "mode": "max", "axes": "T"}
network["output"] = {"class": "softmax", "from": ["mean", "max"], "loss": "ce", "loss_opts": {"label_smoothing": 0.1}}

batch_size = 1500
optimizer = {"class": "adamw", "weight_decay": 0.05}
num_epochs = 30
learning_rates = rise_and_fall(0.002, num_epochs)
