"""Configs and model folders for tests that need no training."""

from pathlib import Path

from tests.networks import EXTERN_DATA, classifier
from tflayers.checkpoints.history import History
from tflayers.config.loading import config_from_settings

DATASET = {"class": "HDFDataset", "files": ["unread.hdf"]}


def config_of(**settings):
    base = {"network": classifier(), "extern_data": EXTERN_DATA, "model": "out/net", "learning_rate": 1.0}
    return config_from_settings(base | {"train": DATASET, "dev": DATASET} | settings)


def touch_checkpoint(prefix):
    Path(prefix).parent.mkdir(exist_ok=True)
    for suffix in (".index", ".data-00000-of-00001"):
        Path(prefix + suffix).touch()


def history_with(config, scores):
    """Empty checkpoints, with these scores from epoch 1."""
    history = History.of(config)
    for epoch, one in enumerate(scores, 1):
        history.record(epoch, one)
        touch_checkpoint(history.checkpoint(epoch))
    return History.of(config)
