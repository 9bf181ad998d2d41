"""A network that changes each epoch must not leave the earlier ones in memory."""

import gc
import weakref
from pathlib import Path

import tflayers
from tests.networks import EXTERN_DATA, sequences
from tflayers.config.loading import config_from_settings
from tflayers.lazy import tf, without_collecting

SETTINGS = {"behavior_version": 24, "extern_data": EXTERN_DATA}


def get_network(epoch, **others):
    return {
        "lstm": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 4, "dropout": epoch / 1000},
        "norm": {"class": "layer_norm", "from": "lstm"},
        "output": {"class": "softmax", "from": "norm", "loss": "ce"},
    }


def test_each_epochs_graphs_and_variables_are_freed(tmp_path):
    alive = {}

    def count(*, learning_rate, epoch, **others):
        alive[epoch] = sum(issubclass(type(x), tf.Graph | tf.Variable) for x in gc.get_objects())
        return learning_rate

    data = {"train": sequences(), "dev": sequences(), "model": str(tmp_path / "net")}
    with without_collecting():  # Python's own collections are too rare to rely on
        tflayers.train(SETTINGS | data, get_network=get_network, dynamic_learning_rate=count, num_epochs=3)
    assert alive[3] == alive[2] > 0


def test_no_layer_registers_a_gradient_for_each_graph():
    sources = {path.name: path.read_text(encoding="utf-8") for path in Path(tflayers.__file__).parent.rglob("*.py")}
    assert [name for name, text in sources.items() if "tf.custom_gradient(" in text] == ["custom_gradient.py"]


def test_old_stages_are_forgotten_unless_they_are_in_use():
    config = config_from_settings(SETTINGS | {"get_network": get_network, "num_epochs": 1})
    held = config.stage(2)
    plans = [weakref.ref(config.stage(epoch).plan) for epoch in range(3, 100)]
    gc.collect()
    assert [plan() for plan in plans[:50]] == [None] * 50
    assert config.stage(99).plan is plans[-1]()
    assert config.stage(2) is held
