import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import assert_same, exported, trained
from tests.networks import EXTERN_DATA, conv, linear, sequences
from tflayers.export import batch_splitting
from tflayers.export.batch_splitting import GraphCost
from tflayers.export.formats import tensorflow
from tflayers.export.traced_graph import _needed

LENGTHS = (5, 0, 30, 16, 1, 29, 12)


@pytest.fixture
def parts(monkeypatch):
    """On three cores, with no work too little. It collects the sizes of each run's parts."""
    monkeypatch.setattr(batch_splitting, "_LEAST_PART", 1)
    monkeypatch.setattr(tensorflow, "_usable_cores", lambda: 3)
    seen, run_parts = [], tensorflow._InSession.run_parts

    def watched(self, feeds, outputs):
        seen.append(sorted(len(one["data"]) for one in feeds))
        return run_parts(self, feeds, outputs)

    monkeypatch.setattr(tensorflow._InSession, "run_parts", watched)
    return seen


def work_of(network):
    plan = tflayers.infer(network, EXTERN_DATA)
    return GraphCost.of(plan, [plan.port("output")])


def test_a_split_batch_gives_the_same(parts, tmp_path):
    network = {"a": conv("data", strides=2), "output": {"class": "reduce", "from": "a", "mode": "max", "axes": "T"}}
    net, seqs = trained(network), sequences(LENGTHS)
    model, _ = exported(tmp_path, net, "frozen", ["output", "a"])
    assert_same(model.run(seqs), net.run(seqs, ["output", "a"]))
    assert parts[-1] == [2, 2, 3]
    model._loaded._threads.shutdown()  # as when the main thread has ended
    assert_same(model.run(seqs), net.run(seqs, ["output", "a"]))
    net.target = net.target.without(["split_batches"])
    parts.clear()
    assert_same(exported(tmp_path, net, "frozen", ["output", "a"])[0].run(seqs), model.run(seqs))
    assert len(parts) == 1


@pytest.mark.parametrize(
    "mixing",
    [
        {"class": "reduce_batch", "mode": "sum", "axes": "T"},
        {"class": "eval", "eval": "source(0) - tf.reduce_max(source(0), 0, keepdims=True)", "mixes_sequences": True},
    ],
    ids=["reduce_batch", "eval"],
)
def test_sequences_that_are_mixed_stay_together(parts, tmp_path, mixing):
    net, seqs = trained({"a": linear("data"), "output": {**mixing, "from": "a"}}), sequences(LENGTHS)
    assert_same(exported(tmp_path, net, "frozen")[0].run(seqs), net.run(seqs))
    assert parts[-1] == [len(seqs)]


def test_a_failed_check_names_the_sequence_by_its_place_in_the_whole_batch(parts, tmp_path):
    network = {"output": {"class": "combine", "kind": "add", "from": ["a", "b"]}, "a": linear("data")}
    network["b"] = linear("data:other")
    time = tflayers.Dim(name="time")
    extern_data = {key: {"dims": [tflayers.batch_dim, time, tflayers.Dim(3)]} for key in ("data", "other")}
    model, _ = exported(tmp_path, trained(network, extern_data), "frozen")
    seqs = [{"data": np.ones((n, 3)), "other": np.ones((n + (row == 5), 3))} for row, n in enumerate(LENGTHS)]
    with pytest.raises(tflayers.Error, match="sequence 5: "):
        model.run(seqs)
    assert len(parts[-1]) == 3


def test_the_work_of_a_network():
    both = {
        way: {"class": "rec", "from": "a", "unit": "lstm", "n_out": 2, "direction": int(way)} for way in ("1", "-1")
    }
    network = {"a": conv("data", strides=2), **both, "output": linear(list(both), 5)}
    assert work_of(network) == GraphCost(
        True, (3 * 3 * 4 + 2 * (4 + 2) * 8 + 4 * 5) // 2, 2, 2, lanes=2, weights=3 * 3 * 4 + 2 * (4 + 2) * 8 + 4 * 5
    )


def test_a_decoder_after_a_fixed_window_takes_no_step_for_each_sample():
    network = {
        "mel": {"class": "log_mel", "from": "data", "n_out": 80, "pad_to": 480_000, "padding": "reflect"},
        "encoder": linear("mel", 1024),
        "mean": {"class": "reduce", "from": "encoder", "mode": "mean", "axes": "T"},
        "output": {
            "class": "rec",
            "from": [],
            "max_seq_len": 9,
            "unit": {"output": linear(["base:mean", "prev:output"])},
        },
    }
    plan = tflayers.infer(network, {"data": {"dim": 1}})
    work = GraphCost.of(plan, [plan.port("output")])
    assert work.per_sequence == 3000 * 80 * 1024 and work.parts([40_000], 2) is None


def test_threads_share_an_op_only_if_it_is_large():
    small, large = GraphCost(True, 500_000, 40, 0, 1), GraphCost(True, 2_000_000, 6, 0, 1)
    assert small.parts([175], 2) == [[0]] and large.parts([175], 2) is None
    assert small.parts([900, 800, 100], 2) == [[0], [1, 2]]
    assert small.parts([3000, 100, 100], 2) is None  # one core would wait


@given(st.lists(st.integers(0, 500), min_size=1, max_size=20), st.integers(2, 8), st.sampled_from([1, 2]))
def test_the_parts_hold_each_sequence_once(lengths, cores, lanes):
    parts = GraphCost(True, 10**5, 1000, 0, lanes).parts(lengths, cores)
    assert sorted(row for part in parts for row in part) == list(range(len(lengths)))
    assert all(parts) and len(parts) <= -(-cores // lanes)


def test_a_single_sequence_has_a_graph_without_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_splitting, "_DEEP", 1)
    network = {
        "front": conv("data", strides=2, padding="valid"),
        "encoder": {"class": "conformer", "from": "front", "n_out": 8, "num_layers": 1, "subsampling": 2},
        "norm": {"class": "norm", "from": "encoder", "axes": "T", "epsilon": 0.1},
        "pool": {"class": "pool", "from": "norm", "mode": "max", "pool_size": (2,), "padding": "same"},
        "output": linear("pool", 256),
    }
    net = tflayers.compile(network, EXTERN_DATA)
    model, _ = exported(tmp_path, net, "frozen")
    fetched, run_in = [], tensorflow._run_in
    monkeypatch.setattr(tensorflow, "_run_in", lambda *given: fetched.append(given[2][0]) or run_in(*given))
    for length in (0, 2, 3, 20):
        assert_same(model.run(sequences([length])), net.run(sequences([length])))
    assert fetched == ["output"] * 2 + ["tflayers/single/output"] * 2
    graph_def = model._loaded._session.graph.as_graph_def()
    general, single = (len(_needed(graph_def, [name])) for name in fetched[1:3])
    assert single < 0.75 * general


@pytest.mark.parametrize("onednn", [False, True])
def test_weights_are_spaced_only_without_onednn(tmp_path, monkeypatch, onednn):
    monkeypatch.setattr(tensorflow, "has_fast_onednn", lambda: onednn)
    model, _ = exported(tmp_path, trained({"output": linear("data", 256)}), "frozen")
    (product,) = (op for op in model._loaded._session.graph.get_operations() if op.type == "MatMul")
    assert product.outputs[0].shape[1] == (256 if onednn else 272)
