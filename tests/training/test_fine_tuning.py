"""`freeze`, `learning_rate_multipliers` and `lora`, on networks in memory."""

import contextlib

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.networks import EXTERN_DATA, conv, linear, sequences
from tflayers import Dim, Error, batch_dim
from tflayers.checkpoints.io import network_of
from tflayers.compiler.label_parameters import label_dependents
from tflayers.config.loading import config_from_settings
from tflayers.lazy import tf
from tflayers.reporting.layer_table import plan_table
from tflayers.reporting.outline import Outline

ENCODER = {"conv": conv("data", 5, batch_norm=True), "output": linear("conv", 6, activation="tanh")}
DICT = {
    "behavior_version": 24,
    "extern_data": EXTERN_DATA,
    "network": {
        "encoder": {"class": "subnetwork", "from": "data", "subnetwork": ENCODER},
        "middle": linear("encoder", 7, activation="tanh", use_transposed_weights=True, L2=0.1),
        "output": {"class": "softmax", "from": "middle", "loss": "ce"},
    },
}
TIME, FEATURES, CLASSES = Dim(None, name="time"), Dim(3, name="features"), Dim(4, name="classes")
SEQS = sequences()


class Model(rf.Module):
    def __init__(self):
        first, second = Dim(4), Dim(7)
        self.encoder = rf.Sequential(rf.Linear(FEATURES, first), rf.BatchNorm(first, use_mask=True))
        self.middle, self.output = rf.Linear(first, second), rf.Linear(second, CLASSES)

    def __call__(self, x):
        return self.output(rf.tanh(self.middle(self.encoder(x))))


def train_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    loss = rf.cross_entropy(estimated=logits, target=extern_data["classes"], axis=CLASSES, estimated_type="logits")
    loss.mark_as_loss("ce")


MODULES = {
    "behavior_version": 24,
    "extern_data": {
        "data": {"dims": [batch_dim, TIME, FEATURES]},
        "classes": {"dims": [batch_dim, TIME], "sparse_dim": CLASSES},
    },
    "get_model": lambda **_: Model(),
    "train_step": train_step,
    "forward_step": lambda *, model, extern_data, **_: model(extern_data["data"]).mark_as_default_output(),
}
both = pytest.mark.parametrize("base", [DICT, MODULES], ids=["dict", "modules"])


def built(base, **settings):
    return network_of(config_from_settings(base | settings), None)


def outputs(net):
    return np.concatenate([one["output"] for one in net.run(SEQS)])


@contextlib.contextmanager
def unfused_ops():
    """oneDNN fuses an activation into the product before it and rounds otherwise, unless an update lies in between."""
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": None})


def computed_matrices(trainer):
    """The shapes of the matrix products in a step that something needs."""
    todo = [tensor.op for tensor in trainer.program.function.graph.outputs]
    seen = set(todo)
    for op in todo:
        todo += (new := {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen)
        seen |= new
    return {op.type for op in seen}, [tuple(op.outputs[0].shape) for op in seen if op.type == "MatMul"]


@both
def test_a_frozen_part_stays_as_it_is_and_costs_no_gradient(base):
    net = built(base, freeze=["enc*", "middle"])
    before, (loss, _) = net.get_params(), net.gradients(SEQS)
    trainer = tflayers.Trainer(net, {"class": "adamw", "weight_decay": 0.5}, 0.1)
    assert trainer.step(SEQS) == pytest.approx(loss)  # so batch norm has used its stored statistics
    changed = {name for name, array in net.get_params().items() if not np.array_equal(array, before[name])}
    assert changed == trainer.slots.keys() == {name for name in before if name.startswith("output")}
    ops, matrices = computed_matrices(trainer)
    assert not ops & {"TanhGrad", "Conv2DBackpropFilter"}
    assert [shape for shape in matrices if None not in shape] == [(7, 4)]


def test_the_option_trainable_keeps_all_but_the_statistics():
    network = {
        "a": conv("data", batch_norm=True, trainable=False),
        "output": DICT["network"]["output"] | {"from": "a"},
    }
    net = tflayers.compile(network, EXTERN_DATA)
    before = net.get_params()
    tflayers.Trainer(net).step(sequences())
    changed = {name for name, array in net.get_params().items() if not np.array_equal(array, before[name])}
    assert changed == {"a/batch_norm/v2_mean", "a/batch_norm/v2_variance", "output/W", "output/b"}


def test_freezing_a_layer_freezes_what_it_shares():
    network = {"a": linear("data", 3), "b": linear("a", 3, reuse_params="a"), "output": linear("b")}
    plan = config_from_settings(DICT | {"network": network, "freeze": "b"}).plan
    assert [name for name, one in plan.parameters.items() if one.trainable] == ["output/W", "output/b"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_each_part_has_its_learning_rate(optimizer):
    def steps(**settings):
        before = (net := built(DICT, **settings)).get_params()
        tflayers.Trainer(net, optimizer, 0.01).step(SEQS)
        return {name: array - before[name] for name, array in net.get_params().items()}

    usual, scaled = steps(), steps(learning_rate_multipliers={"encoder": 0.5, "*/conv": 3})
    for name, factor in {"encoder/conv/W": 3, "encoder/output/W": 0.5, "output/W": 1}.items():
        np.testing.assert_allclose(scaled[name], factor * usual[name], atol=1e-6)


@both
def test_lora_starts_as_the_network_and_trains_its_factors_alone(base):
    plain, net = built(base), built(base, lora={"layers": ["encoder", "middle"], "rank": 2, "alpha": 6})
    with unfused_ops():
        np.testing.assert_array_equal(outputs(net), outputs(plain))
    trainer = tflayers.Trainer(net, "adam", 0.05)
    for _ in range(3):
        trainer.step(SEQS)
    params = net.get_params()
    assert len(trainer.slots) == 4 and all("/lora_" in name for name in trainer.slots)
    assert all(np.array_equal(params[name], array) for name, array in plain.get_params().items())
    assert all(2 in shape or None in shape for shape in computed_matrices(trainer)[1])  # nothing of a weight's size
    assert np.abs(outputs(net) - outputs(plain)).max() > 0.01
    plain.set_params({name: params[name] + 3 * params[a] @ params[b] for name, (a, b, *_) in net.plan.low_rank.items()})
    np.testing.assert_allclose(outputs(net), outputs(plain), atol=1e-5)


def test_every_use_of_a_matrix_sees_its_update_also_in_a_search_and_a_stream():
    unit = {
        "embedding": linear("prev:output", 3, with_bias=False),
        "joined": {"class": "combine", "kind": "add", "from": ["embedding", "data:source"]},
        "prob": {"class": "softmax", "from": "joined", "target": "classes", "loss": "ce", "with_bias": False},
        "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2},
    }
    unit["prob"] |= {"reuse_params": "embedding", "use_transposed_weights": True}
    network = {"a": linear("data", 3), "output": {"class": "rec", "from": "a", "unit": unit, "target": "classes"}}
    plain, net = (built(DICT, network=network, lora=lora) for lora in (None, {"layers": ["a", "output/prob"]}))
    rng = np.random.default_rng(0)
    net.set_params({name: rng.normal(size=net.plan.params[name]) for name in net.plan.low_rank_factors})
    plain.set_params(net.merged_params())
    assert net.gradients(SEQS)[0] == pytest.approx(plain.gradients(SEQS)[0], rel=1e-4)
    for got, want in zip(*(one.run(SEQS, search=True) for one in (net, plain)), strict=True):
        np.testing.assert_array_equal(got["output"], want["output"])
    np.testing.assert_allclose(*(one.stream("a").push(SEQS[0]["data"]) for one in (net, plain)), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["encoder", "midle"]}, "'freeze': 'midle' matches no layer with parameters. Did you mean 'middle'"),
        ({"freeze": "conv"}, r"Did you mean '\*/conv'"),
        ({"freeze": "*"}, "leaves no parameter to train"),
        ({"learning_rate_multipliers": {"x*": 2}}, r"'learning_rate_multipliers': 'x\*' matches no layer"),
        ({"learning_rate_multipliers": {"output": 0}}, "a number above 0"),
        ({"lora": {"layers": "encoder/conv"}}, "'layers': 'encoder/conv' matches no linear layer"),
        ({"lora": {"layers": "middle", "also_train": "head"}}, "'also_train': 'head' matches no layer"),
        ({"lora": {"layers": []}}, "no linear layer is left"),
    ],
)
def test_a_mistake_is_refused_as_the_config_loads(settings, message):
    with pytest.raises(Error, match=message):
        config_from_settings(DICT | settings)


def test_a_multiplier_without_effect_is_reported():
    config = config_from_settings(DICT | {"freeze": "encoder", "learning_rate_multipliers": {"encoder": 2, "out*": 3}})
    assert len(config.warnings) == 1 and "'encoder' has no effect" in config.warnings[0]


def test_a_later_epoch_can_thaw_a_part():
    def get_network(epoch, **_):
        return DICT["network"] | ({"#config": {"freeze": "encoder"}} if epoch == 1 else {})

    config = config_from_settings(DICT | {"network": None, "get_network": get_network, "num_epochs": 2})
    assert [config.stage(epoch).plan.parameters["encoder/conv/W"].trainable for epoch in (1, 2)] == [False, True]


def test_check_counts_the_trained_and_the_frozen():
    outline = Outline(
        config_from_settings(DICT | {"lora": {"layers": "middle", "rank": 2, "also_train": "output"}}).plan
    )
    trained, frozen = (6 + 7) * 2 + 8 * 4, 3 * 3 * 5 + 5 * 5 + 6 * 6 + 7 * 7
    assert f"({trained} trainable, {frozen} frozen)" in plan_table(outline, outline.rows([]))


def ctc_step(*, model, extern_data, **_):
    labels = extern_data["classes"]
    logits = model[1](model[0](extern_data["data"]))
    loss = rf.ctc_loss(logits=logits, targets=labels, input_spatial_dim=TIME, targets_spatial_dim=TIME, blank_index=4)
    (2 * loss).mark_as_loss("ctc")


def ctc_model(**_):
    hidden = Dim(5)
    return rf.ModuleList(rf.Linear(FEATURES, hidden), rf.Linear(hidden, Dim(5)))


@pytest.mark.parametrize(
    ("settings", "dependents"),
    [
        (MODULES, {"output.weight", "output.bias"}),
        (MODULES | {"get_model": ctc_model, "train_step": ctc_step, "forward_step": None}, {"1.weight", "1.bias"}),
        (
            {
                "network": {
                    "embedding": linear("data:classes"),
                    "hidden": linear("embedding"),
                    "logits": linear("hidden"),
                    "output": {"class": "activation", "activation": "softmax", "from": "logits", "loss": "ce"},
                    "above": linear(["output", "hidden"], is_output_layer=True),
                }
            },
            {"embedding/W", "logits/W", "logits/b", "above/W"},
        ),
    ],
)
def test_what_depends_on_the_labels_is_not_told_by_its_size(settings, dependents):
    plan = config_from_settings(DICT | {"network": None} | settings).plan
    assert label_dependents([plan], "classes").parameters == dependents
