"""A folder with data and a config, as a user has it."""

from pathlib import Path

import numpy as np

from tests.networks import EXTERN_DATA, classifier, sequences
from tflayers.datasets import SimpleHDFWriter

SHARED = Path(__file__).resolve().parents[2] / "shared"

CONFIG = f"""
behavior_version = 24
extern_data = {EXTERN_DATA}
network = {classifier(dropout=0.2, batch_norm=True)}
train = {{"class": "HDFDataset", "files": ["train.hdf"]}}
dev = {{"class": "HDFDataset", "files": ["dev.hdf"]}}
model = "out/net"
batch_size = 40
optimizer = {{"class": "adam"}}
learning_rate = 0.03
num_epochs = 2
"""
DEV_LENGTHS = (6, 3, 9, 1, 4)


def write_hdf(path, seqs):
    with SimpleHDFWriter(path, seqs[0]["data"].shape[1]) as writer:
        for index, seq in enumerate(seqs):
            writer.insert_batch(seq["data"][None], [len(seq["data"])], [f"utt-{index}"], {"classes": [seq["classes"]]})


def write_experiment(folder):
    write_hdf(folder / "train.hdf", sequences(np.arange(40) % 9 + 1))
    write_hdf(folder / "dev.hdf", sequences(DEV_LENGTHS, seed=1))
    (folder / "config.py").write_text(CONFIG)
