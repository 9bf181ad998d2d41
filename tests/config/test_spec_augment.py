"""SpecAugment in the manner of published configs: TensorFlow 1 names, a loop, and a lookup through the config."""

import numpy as np
import pytest

import tflayers
from tests.networks import sequences
from tflayers.cli.main import main, train_main
from tflayers.lazy import tf
from tflayers.runtime.network import CompiledNetwork

SPEC_AUGMENT = """
def _mask(x, axis, first, widest):
    {IMPORT}
    from TFUtil import where_bc
    rows, size = tf.shape(x)[0], tf.shape(x)[axis]
    width = tf.random_uniform(shape=(rows,), minval=1, maxval=widest + 1, dtype=tf.int32)
    offset = tf.range(size)[None] - first[:, None]
    hit = tf.logical_and(offset >= 0, offset < width[:, None])
    return where_bc(tf.reshape(hit, [tf.shape(x)[i] if i in (0, axis) else 1 for i in range(3)]), 0.0, x)

def random_mask(x, axis, most, widest):
    {IMPORT}
    count = tf.random_uniform(shape=(tf.shape(x)[0],), minval=1, maxval=most + 1, dtype=tf.int32)
    gumbel = -tf.log(-tf.log(tf.random_uniform((tf.shape(x)[0], tf.shape(x)[axis]), 0, 1)))
    _, places = tf.nn.top_k(gumbel, tf.reduce_max(count))
    _, x = tf.while_loop(
        cond=lambda i, _: tf.less(i, tf.reduce_max(count)),
        body=lambda i, x: (i + 1, tf.where(tf.less(i, count), _mask(x, axis, places[:, i], widest), x)),
        loop_vars=(0, x))
    return x

def transform(data, network):
    {IMPORT}
    most = 2 + tf.where(tf.greater_equal(network.global_train_step, 3), 1, 0)
    def masked():
        x = random_mask(data.placeholder, data.time_dim_axis, most, 2)
        return random_mask(x, data.feature_dim_axis, 1, data.dim // 2)
    return network.cond_on_train(masked, lambda: data.placeholder)

network["source"] = {"class": "eval", "eval":
    "self.network.get_config().typed_value('transform')(source(0, as_data=True), network=self.network)"}
network["hidden"]["from"] = "source"
"""


def weights(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in ("hidden/W", "output/W")}


def test_it_trains_resumes_exactly_and_freezes(experiment):
    path = experiment / "config.py"
    path.write_text(path.read_text() + SPEC_AUGMENT.replace("{IMPORT}", "import tensorflow as tf"))
    assert train_main(["config.py", "++model", "whole/net"]) == 0
    assert [train_main(["config.py", "++num_epochs", last]) for last in "12"] == [0, 0]
    np.testing.assert_equal(weights("out/net.002"), weights("whole/net.002"))
    assert main(["export", "config.py", "-o", "model.pb"]) == 0


@pytest.mark.parametrize("line", ["import tensorflow as tf", "from returnn.tf.compat import v1 as tf"])
def test_it_masks_anew_in_each_step_whatever_the_batch(load, line):
    more = """
network = {"source": network["source"], "one": {"class": "variable", "shape": (), "init": 1}}
network["output"] = {"class": "combine", "kind": "mul", "from": ["source", "one"], "loss": "as_is"}
"""
    config = load(SPEC_AUGMENT.replace("{IMPORT}", line) + more)
    width = sequences([1])[0]["data"].shape[1]
    with config.active():
        net = CompiledNetwork(config.plan, config.search_plan, 1)
        trainer = tflayers.Trainer(net, "sgd", learning_rate=0)
        batch = [{"data": np.ones((20, width))}] * 7
        kept = [trainer.step(batch) for _ in range(4)]
        assert len(set(kept)) > 2 and 0 < min(kept) <= max(kept) < net.gradients(batch)[0]
        for lengths in ([1], [0, 0], [5] * width):  # fewer frames than masks; as many rows as features
            assert trainer.step([{"data": np.ones((n, width))} for n in lengths]) < max(sum(lengths) * width, 1)


def test_it_masks_each_sequence_within_its_own_length(load):
    more = """
network = {"source": network["source"], "one": {"class": "variable", "shape": (), "init": 1}}
network["output"] = {"class": "combine", "kind": "mul", "from": ["source", "one"], "loss": "as_is"}
"""
    config = load(SPEC_AUGMENT.replace("{IMPORT}", "import tensorflow as tf") + more)
    width = sequences([1])[0]["data"].shape[1]
    with config.active():
        trainer = tflayers.Trainer(CompiledNetwork(config.plan, config.search_plan, 1), "sgd", learning_rate=0)
        # There is one mask in time at least, and it has only one frame to fall on.
        assert trainer.step([{"data": np.ones((1, width))}] * 5 + [{"data": np.zeros((500, width))}]) == 0


def test_it_runs_on_tensorflows_own_names_too():
    """Their noise differs from run to run, so no trial could show that the sequences stay apart."""
    names = {"tf": tf.compat.v1, "where_bc": tf.where, "network": {"hidden": {}}}
    exec(SPEC_AUGMENT.replace("{IMPORT}", "").replace("from TFUtil import where_bc", ""), names)

    def augmented(source, self):
        return names["transform"](source(0, as_data=True), self.network)

    network = {"source": {"class": "eval", "eval": augmented}}
    network["output"] = {"class": "linear", "from": "source", "n_out": 1, "forward_weights_init": 1, "loss": "as_is"}
    with pytest.warns(tflayers.NetworkWarning, match="does not follow from random_seed"):
        trainer = tflayers.Trainer(tflayers.compile(network, {"data": {"dim": 4}}))
    assert 0 < trainer.step([{"data": np.ones((20, 4))}] * 2) < 160
