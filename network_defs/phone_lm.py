"""A Transformer language model of English pronunciations. exp(dev_score) is its perplexity."""

from network_defs import lexicon
from network_defs.blocks import Network, causal_transformer_block, rise_and_fall

behavior_version = 24
folder = "runs/phone_lm"
model = f"{folder}/net"

end = 39
extern_data = {"classes": {"dim": end + 1, "sparse": True}}
train = lexicon.dataset(folder, "train", with_end=True, partition_epoch=4)
dev = lexicon.dataset(folder, "dev", with_end=True)

width = 64
step: Network = {
    "output": {"class": "copy", "from": "data:source", "initial_output": end},
    "embed": {"class": "linear", "from": "prev:output", "n_out": width},
    "positions": {"class": "positional_encoding", "from": "embed", "add_to_input": True},
}
last = "positions"
for block in range(2):
    last = causal_transformer_block(step, f"block{block}", last, width=width, heads=4, dropout=0.0)
step["norm"] = {"class": "layer_norm", "from": last}
step["prob"] = {"class": "softmax", "from": "norm", "loss": "ce", "target": "classes"}
network: Network = {
    "model": {"class": "rec", "from": "data:classes", "unit": step},
    "output": {"class": "copy", "from": "model/prob"},
}

batch_size = 1500
optimizer = {"class": "adamw"}
num_epochs = 8
learning_rates = rise_and_fall(0.005, num_epochs)
