import numpy as np
import pytest

import tflayers

EXTERN_DATA = {"data": {"dim": 1}}
SEQS = [{"data": np.array(values, float).reshape(-1, 1)} for values in ([1, 2, 3], [], [4])]
FLAG = {
    "switch": {"class": "variable", "shape": (), "dtype": "int32"},
    "flag": {"class": "compare", "from": "switch", "value": 1},
}


def times(factor, source="data"):
    return {"class": "linear", "from": source, "n_out": 1, "with_bias": False, "forward_weights_init": factor}


def subnetwork(output, **options):
    return {"class": "subnetwork", "from": "data", "subnetwork": {"output": output}, **options}


def cond(yes, no):
    return {"class": "cond", "condition": "flag", "true_layer": yes, "false_layer": no}


def outputs(net):
    return [result["output"].ravel().tolist() for result in net.run(SEQS)]


def test_separate_sources_and_layers_seen_from_outside():
    difference = {"class": "combine", "kind": "sub", "from": ["data:1", "data:0"]}
    inner = subnetwork(difference, concat_sources=False) | {"from": ["data", "tripled"]}
    inner["subnetwork"]["side"] = times(10, "base:tripled")
    network = {"tripled": times(3), "inner": inner, "output": {"class": "copy", "from": ["inner", "inner/side"]}}
    assert outputs(tflayers.compile(network, EXTERN_DATA)) == [[2, 30, 4, 60, 6, 90], [], [8, 120]]


def test_one_graph_takes_either_branch_and_trains_that_one():
    layer = cond(subnetwork(times(2), name_scope="yes"), times(3))
    net = tflayers.compile({**FLAG, "output": layer | {"loss": "as_is"}}, EXTERN_DATA)
    for switch, factor in ((0, 3), (1, 2)):
        net.set_params({"switch/switch": switch})
        assert outputs(net) == [[factor, 2 * factor, 3 * factor], [], [4 * factor]]
        params, gradients = net.get_params(), net.gradients(SEQS)[1]
        assert {params[name].item(): g.item() for name, g in gradients.items()} == {2: 0, 3: 0, factor: 10}


def test_a_check_in_a_nested_branch_counts_only_when_it_runs():
    wrong = {"class": "eval", "from": "data", "eval": "source(0)[:, 1:]"}
    net = tflayers.compile({**FLAG, "output": cond(cond(wrong, "data"), "data")}, EXTERN_DATA)
    assert outputs(net) == [[1, 2, 3], [], [4]]
    net.set_params({"switch/switch": 1})
    with pytest.raises(tflayers.Error, match=r"layer 'output/true_layer/true_layer'.*size 2 on axis 1"):
        net.run(SEQS)


def test_masks_and_lengths_made_in_a_branch_are_made_again_outside():
    def pooled(mode):
        return {"class": "pool", "from": "data", "mode": mode, "pool_size": (2,), "padding": "same"}

    network = {
        **FLAG,
        "pooled": cond(pooled("avg"), pooled("max")),
        "output": {"class": "reduce", "from": "pooled", "mode": "sum", "axis": "T"},
    }
    assert outputs(tflayers.compile(network, EXTERN_DATA)) == [[5], [0], [4]]
