"""A record from before some layers took RETURNN's order of axes still fits its network."""

import tflayers
from tflayers import Dim
from tflayers.compiler.network_description import describe_network, network_differences

WINDOW = Dim(4)


def described(axis=WINDOW, mode="sum"):
    network = {
        "window": {"class": "window", "window_dim": WINDOW, "stride": 2},
        "output": {"class": "reduce", "from": "window", "mode": mode, "axis": axis, "keep_dims": True},
    }
    plan = tflayers.infer(network, {"data": {"dim": 3}})
    return describe_network(plan, plan.layers)


def older(axis):
    """As it was stored when the window's axis came before time."""
    record = described(axis)
    nodes = {node["name"]: node for node in record["nodes"]}
    nodes["window"]["shape"], nodes["output"]["shape"] = [4, None, 3], [1, None, 3]
    nodes["output"]["options"]["axis"] = "axis 0" if axis is WINDOW else axis
    del record["axis_order"]
    return record


def test_an_older_order_is_no_difference():
    assert network_differences(older(WINDOW), described()) == {}


def test_other_changes_still_are():
    assert list(network_differences(older(WINDOW), described(mode="max"))) == ["output"]
    assert list(network_differences(older(2), described(2))) == ["output"]
    assert sorted(network_differences(older(WINDOW) | {"axis_order": 2}, described())) == ["output", "window"]
