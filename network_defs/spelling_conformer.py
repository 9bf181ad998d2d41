"""Spells a spoken digit, with a small Conformer and CTC. It needs the data of `digits.py`."""

from network_defs import spelt_digits
from network_defs.blocks import conformer_block, rise_and_fall

behavior_version = 24
model = "runs/spelling_conformer/net"

extern_data = spelt_digits.EXTERN_DATA
train, dev, eval = map(spelt_digits.dataset, ("train", "dev", "test"))

network, last = spelt_digits.front_end(64), "front"
for block in range(2):
    last = conformer_block(network, f"block{block}", last, width=64, heads=4, size=15, dropout=0.1)
network["output"] = {"class": "softmax", "from": last, "loss": "ctc"}

batch_size = 1500
optimizer = {"class": "adamw", "weight_decay": 0.05}
gradient_clip_global_norm = 100
num_epochs = 20
learning_rates = rise_and_fall(0.004, num_epochs)
