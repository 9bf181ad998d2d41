import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers import Error
from tflayers.cli.main import train_main
from tflayers.config.network_changes import turning_points
from tflayers.config.pretraining import Pretrain, Pretraining

GROWING = """
from Pretrain import WrapEpochValue
num_epochs = 20
def grow(idx, net_dict):
    if idx == 3:
        return None
    net_dict["hidden"]["n_out"] = idx + 1
    net_dict.update(extra.get(idx, {}))
    return net_dict
network["hidden"]["n_out"], extra = 9, {}
pretrain = {"construction_algo": grow}
"""


def widths(config):
    epochs = [epoch for epoch in range(1, 20) if config.is_pretraining(epoch)]
    return "".join(str(config.stage(epoch).plan.layers["hidden"].dim) for epoch in epochs)


# As RETURNN counts them: the network itself is the last step.
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", "1239"),
        ("pretrain['repetitions'] = 2", "11223399"),
        ("pretrain_repetitions = 2", "11223399"),
        ("pretrain['repetitions'] = [2, 1, 3]", "112333999"),
        ("pretrain['repetitions'] = [0, 1, 1]", "239"),
        ("pretrain['repetitions'] = {'default': 2, 'final': 3}", "112233999"),
        ("pretrain['repetitions'] = {'final': 2}\nextra = {2: {'#repetition': 2}}", "123399"),
        ("pretrain['construction_algo'] = 'no_network_modifications'", "9"),
        ("pretrain = {}", ""),
    ],
)
def test_repetitions(load, more, expected):
    config = load(GROWING + more)
    assert widths(config) == expected
    assert config.plan.layers["hidden"].dim == 9 and config.stage(100) is config


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6))
def test_each_step_gets_its_epochs(counts):
    def algorithm(idx, net_dict):
        return {"step": idx} if idx < len(counts) - 1 else None

    steps = Pretraining({"step": len(counts) - 1}, Pretrain(), algorithm, tuple(counts))
    found = [steps.network(epoch)["step"] for epoch in range(1, steps.epochs + 1)]
    assert found == [step for step, count in enumerate(counts) for _ in range(count)]


def test_a_stage_is_the_same_object_until_something_changes(load):
    config = load(GROWING + "pretrain['repetitions'] = 2")
    assert [config.stage(epoch) is config.stage(epoch + 1) for epoch in range(9, 0, -1)][::-1] == [
        *(True, False) * 3,
        *(True,) * 3,
    ]
    assert config.stage(1).stage(3) is config.stage(3)


def test_wrapped_values_follow_the_epoch_until_pretraining_ends(load):
    config = load(GROWING + "network['hidden']['L2'] = WrapEpochValue(lambda epoch: epoch / 10)")
    assert [config.stage(epoch).settings.network["hidden"]["L2"] for epoch in (1, 2, 4, 7)] == [0.1, 0.2, 0.4, 0.4]


def test_a_network_changes_settings_for_its_own_epochs(load):
    more = """
noise = 1
pretrain["copy_param_mode"] = "subset"
changes = {"batch_size": 7, "learning_rate": WrapEpochValue(lambda epoch: epoch / 2), "noise": 5, "new": 2}
extra = {1: {"#config": changes, "#copy_param_mode": "reset"}}
"""
    config = load(GROWING + more)
    stages = [config.stage(epoch) for epoch in (1, 2, 3)]
    assert [(one.settings.batch_size, one.settings.learning_rate, one.copy_param_mode) for one in stages] == [
        (40, 0.03, "subset"),
        (7, 1.0, "reset"),
        (40, 0.03, "subset"),
    ]
    read = config.names["config"].typed_value
    with config.active(), stages[1].active():
        assert (read("noise"), read("new")) == (5, 2)
        with stages[2].active():
            assert (read("noise"), read("new")) == (1, None)
    assert (read("noise"), read("new")) == (1, None)


def test_get_network(load):
    more = """
import numpy
from returnn.tensor import Dim
def get_network(epoch, **_):
    width, scale = Dim(2 if epoch < 3 else 5), numpy.ones(2) * (epoch > 4)
    network["first"] = {"class": "linear", "out_dim": width}
    network["hidden"] = {"class": "eval", "from": "first", "eval": lambda source: source(0) * scale[0]}
    return network | {"#info": epoch, "#config": {"max_seqs": 3} if epoch in (1, 7) else {}}
"""
    config = load(more)
    assert (config.plan.layers["first"].dim, config.settings.max_seqs, config.is_pretraining(1)) == (2, None, False)
    changes_at = [epoch for epoch in range(2, 10) if config.stage(epoch) is not config.stage(epoch - 1)]
    assert changes_at == [2, 3, 5, 7, 8]
    assert (config.stage(7).settings.max_seqs, config.stage(7).plan) == (3, config.stage(6).plan)


@pytest.mark.parametrize(("algorithm", "top"), [("from_output", ["b1", "f1"]), ("from_input", ["f1", "b1"])])
def test_a_stack_grows_level_by_level(load, algorithm, top):
    more = f"""
def level(source): return {{"class": "rec", "unit": "lstmp", "n_out": 2, "from": source}}
network = {{"a": level("data"), "f1": level("a"), "b1": level("a"), "f2": level(["f1", "b1"])}}
network["output"] = {{"class": "softmax", "from": "f2", "loss": "ce"}}
pretrain, pretrain_construction_algo = "default", {algorithm!r}
"""
    config = load(more)
    networks = [config.stage(epoch).settings.network for epoch in (1, 2, 3)]
    assert [(len(one), one["output"]["from"]) for one in networks] == [(2, ["a"]), (4, top), (5, "f2")]
    assert (config.is_pretraining(3), config.is_pretraining(4)) == (True, False)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("pretrain['greedy'] = True", "setting 'pretrain': the option 'greedy' is not supported"),
        ("pretrain['construction_algo'] = 'from_top'", "'construction_algo' must be a function or one of"),
        ("pretrain['repetitions'] = [1] * 5", "5 numbers, but there are only 4 steps"),
        ("pretrain = 'default'\nnetwork['hidden'] = {'class': 'copy'}", "'from_output'.*layer 'hidden' does not fit"),
        ("pretrain['construction_algo'] = lambda idx, net_dict: net_dict", "more than 1,000 steps"),
        ("pretrain['construction_algo'] = lambda idx, net_dict: 3", "must return a network or None, not 3"),
        ("extra = None", r"construction_algo\(idx=0\) failed with AttributeError.*my.config, line 19"),
        ("extra = {2: {'hidden': {'class': 'lineer'}}}", "epoch 3: layer 'hidden': unknown class 'lineer'"),
        ("extra = {1: {'#config': {'max_seqs': 'x'}}}", "epoch 2: setting 'max_seqs' must be"),
        ("extra = {1: {'#config': {'truncation': 3}}}", "epoch 2: the setting 'truncation' is not supported"),
        ("extra = {1: {'#copy_param_mode': 'subst'}}", "epoch 2: .*Did you mean 'subset'"),
        ("network['#info'] = network", "holds itself"),
        ("get_network = lambda epoch: network", "cannot be used with 'get_network'"),
        ("pretrain = None\nget_network = lambda epoch: None", "must return a dict of layers, not None"),
        ("pretrain = None\nget_network = lambda epoch: [network][epoch // 9]", r"epoch=9\) failed with IndexError"),
        ("pretrain = None\nnetwork['hidden']['L2'] = WrapEpochValue(abs)", "needs the setting 'pretrain'"),
    ],
)
def test_mistakes_of_any_epoch_show_at_once(load, more, message):
    with pytest.raises(Error, match=f"^my.config: .*{message}"):
        load(GROWING + more)


@given(st.lists(st.integers(2, 2000), max_size=5, unique=True), st.integers(1, 2000))
def test_looking_ahead_finds_each_new_network_in_few_calls(starts, last):
    asked = []

    def of_epoch(epoch):
        asked.append(epoch)
        return sum(start <= epoch for start in starts)

    found = [epoch for epoch, _ in turning_points(of_epoch, last, operator.eq)]
    assert found == [1, *sorted(start for start in starts if start <= last)]
    assert max(asked) == last and len(asked) <= 36 + 9 * len(starts)


def test_a_late_mistake_is_found_at_its_epoch(load):
    more = "get_network = lambda epoch: network | ({'output': {'class': 'lineer'}} if epoch > 700 else {})"
    with pytest.raises(Error, match="epoch 701: layer 'output': unknown class"):
        load(more, num_epochs="1000")


def test_a_stage_that_cannot_search_is_refused_before_training(load, capsys):
    more = """
choice = {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2}
unit = {"output": choice, "prob": {"class": "softmax", "from": "prev:output", "loss": "ce"}}
def get_network(epoch):
    second = {"other": choice | {"is_output_layer": True, "keep_beams": True, "beam_size": 3}} if epoch == 2 else {}
    return {"output": {"class": "rec", "from": [], "target": "classes", "max_seq_len": 3, "unit": unit | second}}
"""
    assert load(more).stage(1).search_plan.loops["output"].choice is not None
    assert train_main(["my.config"]) == 2
    assert "epoch 2: layer 'output' (rec): the choice 'output/other' has 'keep_beams'" in capsys.readouterr().err
