"""Fine-tunes wav2vec2 on AN4. It follows an imported folder: `tf-train base network_defs/an4_wav2vec2.py`."""

corpus = config.value("corpus", "an4")  # it holds the Kaldi folders train, dev and test
train = dataset(f"{corpus}/train") | {"seq_ordering": "random"}
dev = dataset(f"{corpus}/dev")
model = "runs/an4_wav2vec2/net"

# The backward pass ends at block 7, which saves almost half of a step.
freeze = ["features", "projection*", "positions", "sum_norm", "encoder/block[1-6]"]

batch_seconds = 20
optimizer = {"class": "adam", "beta2": 0.98}
learning_rate, warmup_steps, learning_rate_schedule = 1e-4, 20, "linear"
gradient_clip_global_norm = 10
num_epochs = 2
