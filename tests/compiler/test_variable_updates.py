"""The order of reads and assignments, and the updates that are refused before TensorFlow loads."""

import pytest

import tflayers
from tflayers.config.loading import config_from_settings

DATA = {"data": {"dim": 3}, "flag": {"shape": (), "dtype": "bool"}}
ADD = {"class": "variable_assign", "var": "total", "value": "one", "op": "add"}
READ = {"class": "variable_read", "var": "total"}
MEAN = {"class": "accumulate_mean", "from": "data", "exp_average": 0.5}
BASE = {"total": {"class": "variable", "shape": (), "trainable": False}, "one": {"class": "constant", "value": 1.0}}


def after(layer, *names):
    return layer | {"control_dependencies": list(names)}


def cond(layer, condition="data:flag"):
    return {"class": "cond", "condition": condition, "true_layer": layer, "false_layer": layer}


@pytest.mark.parametrize("order", [["before", "after"], ["after", "before"]])
def test_a_read_sees_only_the_assignments_that_it_depends_on(order):
    layers = {"add": ADD, "before": READ, "after": after(READ, "add"), "again": after(ADD, "after")}
    output = after({"class": "identity", "from": "data"}, *order, "again")
    net = tflayers.compile(BASE | {"output": output} | layers, {"data": {"dim": 1}})
    (got,) = net.run([{"data": [[0.0]]}], ["output", *order])
    assert (got["before"], got["after"]) == (0, 1)


def test_a_branch_sees_and_keeps_the_assignments_before_it():
    def either(taken, untaken, previous):
        never = after({"class": "identity", "from": "never"}, previous)
        return {"class": "cond", "from": [], "condition": never, "true_layer": untaken, "false_layer": taken}

    network = BASE | {
        "add": ADD,
        "never": {"class": "compare", "from": "total", "value": 5.0},
        "inside": either(after(READ, "add"), {"class": "constant", "value": 7.0}, "add"),
        "untaken": either({"class": "constant", "value": 7}, after(ADD, "inside"), "inside"),
        "afterwards": after(READ, "untaken"),
        "output": after({"class": "identity", "from": "data"}, "afterwards"),
    }
    net = tflayers.compile(network, {"data": {"dim": 1}})
    (got,) = net.run([{"data": [[0.0]]}], ["output", "inside", "afterwards"])
    assert (got["inside"], got["afterwards"]) == (1, 1)


def test_a_read_between_unordered_assignments_is_refused():
    network = BASE | {"add": ADD, "other": ADD | {"is_output_layer": True}, "output": after(READ, "add")}
    with pytest.raises(tflayers.Error, match=r"'output'.*neither before nor after 'other'.*'control_dependencies'"):
        tflayers.infer(network, DATA)
    unit = {
        "add": ADD | {"var": "base:total", "value": "base:one"},
        "output": after(READ, "add") | {"var": "base:total"},
    }
    branch = {"class": "subnetwork", "from": [], "subnetwork": unit}
    assert "output" in tflayers.infer(BASE | {"output": cond(branch, {"class": "train_flag"})}, DATA).layers


@pytest.mark.parametrize("layer", [ADD, MEAN], ids=["assign", "mean"])
def test_an_update_under_a_condition_for_each_sequence_is_refused(layer):
    def network(*condition, **loss):
        output = after({"class": "identity", "from": "data", **loss}, "either")
        return BASE | {"either": cond(layer, *condition), "output": output}

    with pytest.raises(tflayers.Error, match=r"layer 'either/\w+_layer'.*each sequence has its own 'condition'"):
        tflayers.infer(network(loss="as_is"), DATA)
    assert "either" in tflayers.infer(network({"class": "train_flag"}, loss="as_is"), DATA).layers
    if layer is MEAN:  # which changes nothing outside training
        assert "either" in tflayers.infer(network(), DATA).layers


@pytest.mark.parametrize("setting", [{"freeze": "total"}, {"lora": {"layers": "output"}}], ids=str)
def test_training_cannot_assign_to_a_frozen_variable(setting):
    output = {"class": "linear", "from": "kept", "n_out": 2, "loss": "as_is"}
    network = BASE | {"add": ADD, "kept": after({"class": "identity", "from": "data"}, "add"), "output": output}
    settings = {"behavior_version": 24, "extern_data": DATA, "network": network}
    with pytest.raises(tflayers.Error, match=r"layer 'add'.*option 'var': the parameter 'total/total' is frozen"):
        config_from_settings(settings | setting)
    assert config_from_settings(settings | {"lora": {"layers": "output", "also_train": "total"}}).plan.low_rank
