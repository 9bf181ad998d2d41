"""LibriSpeech, 960 hours: a Conformer with CTC and a Transformer decoder, for a GPU. It is untrained and untuned."""

from tflayers.datasets import build_vocab

behavior_version = 24
model = "runs/librispeech/net"
corpus = config.value("corpus", "LibriSpeech")  # the folder that the archives unpack to
parts = [f"{corpus}/{part}" for part in ("train-clean-100", "train-clean-360", "train-other-500")]

pieces = config.int("pieces", 5000)
vocab = build_vocab({"class": "AudioDataset", "path": parts}, "runs/librispeech", "sentencepiece", pieces)
audio = {"features": "db_mel_filterbank", "num_feature_filters": 80, "sample_rate": 16000}
common = {"class": "AudioDataset", "audio": audio, "targets": vocab | {"seq_postfix": [0]}}
train = common | {"path": parts, "seq_ordering": "laplace:.1000", "speed_perturbation": [0.9, 1.0, 1.1]}
dev = common | {"path": f"{corpus}/dev-other"}

blocks = {"class": "transformer", "n_out": 256, "num_heads": 4, "ff_dim": 2048, "causal": True}
step = {
    "embedding": {"class": "linear", "from": "prev:output", "n_out": 256, "forward_weights_init": "random_normal"},
    "placed": {"class": "positional_encoding", "from": "embedding", "add_to_input": True},
    "blocks": blocks | {"from": "placed", "num_layers": 6, "memory": "base:encoder"},
    "prob": {"class": "softmax", "from": "blocks", "loss": "ce", "loss_opts": {"label_smoothing": 0.1}},
    "output": {"class": "choice", "from": "prob", "beam_size": 10, "initial_output": 0, "length_normalization": False},
    "end": {"class": "compare", "from": "output", "value": 0},
}
network = {
    "features": {"class": "batch_norm", "from": "data"},
    "masked": {"class": "specaugment", "from": "features", "freq_width": 27},
    "encoder": {"class": "conformer", "from": "masked", "conv_kernel_size": 31, "subsampling_channels": 256},
    "ctc": {"class": "softmax", "from": "encoder", "loss": "ctc", "loss_scale": 0.4},
    "decoder": {"class": "rec", "from": [], "unit": step, "target": "classes", "max_seq_len": 200},
    "output": {"class": "decide", "from": "decoder"},
}
decoding = {"ctc_weight": 0.3}

batch_seconds = 400
optimizer = {"class": "adamw", "beta2": 0.98}
learning_rate, warmup_steps, learning_rate_schedule = 0.001, 25000, "cosine"
gradient_clip_global_norm = 1000
num_epochs = 50
cleanup_old_models = True
