"""A streaming transducer for AN4, from scratch: `tf-train network_defs/an4_transducer.py ++corpus an4`."""

from typing import Any

from network_defs.blocks import Network, pooled_front_end, separable_conv
from tflayers.datasets import build_vocab

behavior_version = 24
model = "runs/an4_transducer/net"
corpus = config.value("corpus", "an4")  # it holds the Kaldi folders train, dev and test


def random_volume(samples: Any, random_state: Any) -> Any:
    return samples * 10 ** (random_state.uniform(-10, 10) / 20)


# A stream does not know its peak, so the model must learn to ignore the volume.
audio = {"features": "db_mel_filterbank", "num_feature_filters": 40, "sample_rate": 16000, "peak_normalization": False}
common = {"class": "AudioDataset", "targets": build_vocab(f"{corpus}/train", "runs/an4_transducer", "words")}
speeds = [0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15, 1.2]
train = common | {"path": f"{corpus}/train", "seq_ordering": "random", "speed_perturbation": speeds}
train["audio"] = audio | {"pre_process": random_volume}
dev = common | {"path": f"{corpus}/dev", "audio": audio}

network: Network = {
    "features": {"class": "batch_norm", "from": "data"},
    "masked": {"class": "specaugment", "from": "features", "time_masks": 3, "time_width": 8, "freq_width": 7},
}
last = pooled_front_end(network, "front", "masked", channels=32, width=192)
for block, ahead in enumerate([1, 1, 1], 1):  # frames of 40 ms
    last = separable_conv(network, f"block{block}", last, size=7, width=192, dropout=0.15, ahead=ahead)
# With longer frames, a label's probability is spread over fewer of them, so that greedy search misses it less often.
network["halved"], last = {"class": "pool", "from": last, "mode": "avg", "pool_size": (2,), "padding": "same"}, "halved"
for block, ahead in enumerate([1, 1, 0, 0], 4):  # frames of 80 ms
    last = separable_conv(network, f"block{block}", last, size=4, width=192, dropout=0.15, ahead=ahead)
network["encoder"] = {"class": "layer_norm", "from": last}
network["ctc"] = {"class": "softmax", "from": "encoder", "loss": "ctc", "target": "classes", "loss_scale": 0.5}
network["output"] = {"class": "transducer", "from": "encoder", "target": "classes", "predictor": 2}
network["output"] |= {"predictor_dim": 64, "joiner_dim": 192, "dropout": 0.3}
network["output"]["loss_opts"] = {"blank_penalty": 1.0}  # the search otherwise leaves out words of new voices

batch_seconds = 48
optimizer = {"class": "adamw", "weight_decay": 0.1, "beta2": 0.98}
learning_rate, warmup_steps, learning_rate_schedule = 0.003, 200, "linear"
gradient_clip_global_norm = 50
num_epochs = 180
cleanup_old_models = {"keep_last_n": 10}
