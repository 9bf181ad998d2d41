"""Letters to phones, with an attention encoder-decoder and beam search: `python -m network_defs.demo --attention`."""

from network_defs import lexicon
from network_defs.blocks import Network, blstm, rise_and_fall

behavior_version = 24
folder = "runs/pronunciation_attention"
model = f"{folder}/net"

end = 39
extern_data = {"data": {"dim": 27, "sparse": True}, "classes": {"dim": end + 1, "sparse": True}}
train = lexicon.dataset(folder, "train", with_end=True, partition_epoch=3)
dev = lexicon.dataset(folder, "dev", with_end=True)

network: Network = {"letters": {"class": "linear", "from": "data", "n_out": 64}}
blstm(network, "encoder", blstm(network, "lower", "letters", width=128), width=128)

# The decoder's state does not read the attention. So no layer is in a cycle, and training hoists them all.
step: Network = {
    "embed": {"class": "linear", "from": "prev:output", "n_out": 64},
    "state": {"class": "rec", "unit": "nativelstm2", "from": "embed", "n_out": 256},
    "energy": {"class": "dot", "from": ["base:encoder", "state"], "reduce": "F"},
    "weights": {"class": "softmax_over_spatial", "from": "energy"},
    "context": {"class": "generic_attention", "weights": "weights", "base": "base:encoder"},
    "readout": {"class": "linear", "from": ["state", "context"], "n_out": 256, "activation": "tanh"},
    "prob": {"class": "softmax", "from": "readout", "loss": "ce", "loss_opts": {"label_smoothing": 0.05}},
    "output": {"class": "choice", "from": "prob", "beam_size": 4, "initial_output": end, "length_normalization": False},
    "end": {"class": "compare", "from": "output", "value": end},
}
network["decoder"] = {
    "class": "rec",
    "from": [],
    "unit": step,
    "target": "classes",
    "max_seq_len": "max_len_from('base:encoder') * 2 + 5",
}
network["output"] = {"class": "decide", "from": "decoder"}

batch_size = {"data": 1500}
optimizer = {"class": "adamw", "weight_decay": 0.05}
gradient_clip_global_norm = 1000
num_epochs = 15
learning_rates = rise_and_fall(0.005, num_epochs)
