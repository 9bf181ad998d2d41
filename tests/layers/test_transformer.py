"""A Transformer in a loop gives what it gives on whole sequences."""

import numpy as np
import pytest

import tflayers
from tests.export.exporting import exported
from tests.layers.cases.transformer import GATED, SMALL
from tflayers.compiler.build_plan import make_plans
from tflayers.runtime.network import CompiledNetwork

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 5, "sparse": True}}
STEPS = 40  # more than one block of the cache
_rng = np.random.default_rng(0)
SEQS = [
    {"data": _rng.normal(size=(frames, 3)), "classes": _rng.integers(5, size=labels)}
    for frames, labels in [(7, STEPS), (2, 3), (11, 33)]
]


def decoder(beam_size=1, **options):
    unit = {
        "embed": {"class": "linear", "from": "prev:output", "n_out": 4},
        "placed": {"class": "positional_embedding", "from": "embed", "max_length": STEPS},
        "blocks": {**SMALL, **GATED, "from": "placed", "num_layers": 2, "memory": "base:data"},
        "prob": {"class": "softmax", "from": "blocks", "loss": "ce"},
        "output": {"class": "choice", "from": "prob", "beam_size": beam_size, "length_normalization": False},
    }
    return {"output": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": STEPS, **options}}


@pytest.fixture(scope="module")
def hoisted():
    return tflayers.compile(decoder(), EXTERN_DATA)


def scores(net, seqs):
    results = net.run(seqs, outputs=["output/prob"])
    return [
        np.log(one["output/prob"][np.arange(len(seq["classes"])), seq["classes"]]).sum()
        for one, seq in zip(results, seqs, strict=True)
    ]


@pytest.mark.parametrize("disabled", [[], ["kv_cache"]])
def test_step_by_step_equals_hoisted(hoisted, disabled):
    plans = make_plans(decoder(optimize_move_layers_out=False), EXTERN_DATA, 24)
    net = CompiledNetwork(*plans, 1, params=hoisted.get_params(), disabled=disabled)
    np.testing.assert_allclose(scores(net, SEQS), scores(hoisted, SEQS), rtol=1e-4)
    (program,) = net._programs.values()
    graph = program.function.graph.as_graph_def()
    ops = {node.op for function in graph.library.function for node in function.node_def}
    assert ("TensorScatterUpdate" in ops) == (not disabled)


def test_the_keys_of_the_memory_are_computed_before_the_loop():
    plan = tflayers.infer(decoder(), EXTERN_DATA, search=True)
    nodes = [node for node in plan.nodes if "block1" in node.path and not node.result_of]
    outside = {node.path.rpartition("/")[2] for node in nodes if node.loop is None}
    assert outside == {"cross_key", "cross_value", "cross_key_heads", "cross_value_heads"}


@pytest.mark.parametrize(("own", "given"), [(1, None), (3, None), (1, 2)])
def test_a_search_scores_its_hypotheses_as_training_does(hoisted, own, given):
    net = tflayers.compile(decoder(own), EXTERN_DATA)
    net.set_params(hoisted.get_params())
    for seq, found in zip(SEQS, net.search(SEQS, beam_size=given), strict=True):
        wanted = scores(hoisted, [seq | {"classes": one.labels} for one in found])
        assert [len(one.labels) for one in found] == [STEPS] * (given or own)
        np.testing.assert_allclose([one.score for one in found], wanted, rtol=1e-4)


def test_the_search_is_exported_to_onnx(tmp_path):
    net = tflayers.compile(decoder(2), EXTERN_DATA)
    model, _ = exported(tmp_path, net, "onnx", search=True)
    assert [one["output"].tolist() for one in model.run(SEQS)] == [found[0].labels for found in net.search(SEQS)]


def test_too_many_positions_are_refused(hoisted):
    with pytest.raises(tflayers.Error, match=r"placed.*needs 41 positions, but 'max_length' is 40"):
        scores(hoisted, [SEQS[0] | {"classes": [0] * 41}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_out": 6}, r"'n_out' is 6, but the output is .*3"),
        ({"num_heads": 3}, "multiple of 'num_heads'"),
        ({"n_out": 3, "num_heads": 3, "num_kv_heads": 2}, "'num_kv_heads' is 2, which must divide"),
        ({"memory": "nothing"}, "nothing"),
    ],
)
def test_wrong_sizes_are_named(options, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": {**SMALL, "from": "data", **options}}, EXTERN_DATA)
