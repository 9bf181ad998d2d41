"""Letters to phones, with convolutions and CTC. `python -m network_defs.demo` trains this, and tries it."""

from network_defs import lexicon
from network_defs.blocks import Network, residual_conv, rise_and_fall

behavior_version = 24
folder = "runs/pronunciation"
model = f"{folder}/net"

# Both keys are sequences of class indices, each with a length of its own.
extern_data = {"data": {"dim": 27, "sparse": True}, "classes": {"dim": 39, "sparse": True}}
train = lexicon.dataset(folder, "train", partition_epoch=3)
dev = lexicon.dataset(folder, "dev")

width = 128
network: Network = {"letters": {"class": "linear", "from": "data", "n_out": width}}
last = "letters"
for block in range(5):
    last = residual_conv(network, f"block{block}", last, size=3, width=width)
# CTC needs a frame for each phone, and "x" has two. So every letter gets two frames.
network["norm"] = {"class": "layer_norm", "from": last}
network["frames"] = {"class": "transposed_conv", "from": "norm", "filter_size": (2,), "n_out": 64, "activation": "relu"}
network["output"] = {"class": "softmax", "from": "frames", "loss": "ctc"}

batch_size = {"data": 1000}
optimizer = {"class": "adamw", "weight_decay": 0.05}
num_epochs = 9
learning_rates = rise_and_fall(0.004, num_epochs)
