"""Speech recognition on AN4, from scratch, with convolutions and CTC: `tf-train network_defs/an4.py ++corpus an4`."""

from network_defs.blocks import Network, pooled_front_end, separable_conv
from tflayers.datasets import build_vocab

behavior_version = 24
model = "runs/an4/net"
corpus = config.value("corpus", "an4")  # it holds the Kaldi folders train, dev and test

audio = {"features": "db_mel_filterbank", "num_feature_filters": 40, "sample_rate": 16000}
common = {"class": "AudioDataset", "audio": audio, "targets": build_vocab(f"{corpus}/train", "runs/an4", "words")}
speeds = [0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15, 1.2]  # these stand in for the voices that a small corpus lacks
train = common | {"path": f"{corpus}/train", "seq_ordering": "random", "speed_perturbation": speeds}
dev = common | {"path": f"{corpus}/dev"}

network: Network = {
    "features": {"class": "batch_norm", "from": "data"},
    "masked": {"class": "specaugment", "from": "features", "time_masks": 3, "time_width": 8, "freq_width": 7},
}
last = pooled_front_end(network, "front", "masked", channels=32, width=192)
for block in range(1, 7):
    last = separable_conv(network, f"block{block}", last, size=7, width=192, dropout=0.15)
network["encoder"] = {"class": "layer_norm", "from": last}
network["output"] = {"class": "softmax", "from": "encoder", "loss": "ctc"}

batch_seconds = 48
optimizer = {"class": "adamw", "weight_decay": 0.1, "beta2": 0.98}
learning_rate, warmup_steps, learning_rate_schedule = 0.003, 200, "linear"
gradient_clip_global_norm = 50
num_epochs = 120
cleanup_old_models = {"keep_last_n": 10}
