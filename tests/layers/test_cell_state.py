"""The forms of `initial_state` and `state`, and the cells beyond the LSTM and the GRU."""

import numpy as np
import pytest

import tflayers
from tests.layers.cases.recurrent import _sigmoid, native, unrolled
from tests.layers.running import refusal
from tflayers.tensor.dim import single_step_dim
from tflayers.training.trainer_state import TrainerState

DATA = {"data": {"dim": 3}}
SEQS = [{"data": np.random.default_rng(n).standard_normal((n, 3)).astype(np.float32)} for n in (4, 2, 3)]


def cell(source="data", unit="nativelstm2", **options):
    return {"class": "rec", "from": source, "unit": unit, "n_out": 2, **options}


def with_random_params(network):
    net = tflayers.compile({name: layer | {"is_output_layer": True} for name, layer in network.items()}, DATA)
    rng = np.random.default_rng(0)
    net.set_params({name: rng.uniform(-1, 1, shape) for name, shape in net.plan.params.items()})
    return net


def params_below(net, scope):
    return {name.removeprefix(scope): value for name, value in net.get_params().items() if name.startswith(scope)}


def test_states_that_are_learned_or_come_from_other_cells():
    step = cell("data:source", axis=single_step_dim, name_scope="/first/rec")
    net = with_random_params(
        {
            "first": cell(initial_state="var"),
            "second": cell(initial_state="first", name_scope="first/rec"),
            "explicit": {"class": "rec", "unit": {"output": step | {"state": "prev:output"}}},
            "before": {
                "class": "rec",
                "unit": {"cell": step | {"initial_state": "var"}, "output": {"class": "copy", "from": "prev:cell"}},
            },
        }
    )
    p = params_below(net, "first/")
    assert p.keys() == {"rec/W", "rec/W_re", "rec/b", "rec/initial_c", "rec/initial_h"}
    for seq, got in zip(SEQS, net.run(SEQS, ["first", "second", "explicit", "before"]), strict=True):
        first, c, h = unrolled(native(p), seq["data"], p["rec/initial_c"], p["rec/initial_h"])
        np.testing.assert_allclose(got["first"], first, atol=1e-5)
        np.testing.assert_allclose(got["second"], unrolled(native(p), seq["data"], c, h)[0], atol=1e-5)
        np.testing.assert_allclose(got["explicit"], unrolled(native(p), seq["data"])[0], atol=1e-5)
        np.testing.assert_allclose(got["before"], [p["rec/initial_h"], *first[:-1]], atol=1e-5)


def test_what_a_named_cell_gives_to_each_part_of_the_initial_state():
    def parts_read(network, path):
        plan = tflayers.infer(network, DATA)
        (node,) = (node for node in plan.nodes if node.path == path and node.refs)
        return {port.part for port in node.refs.values()}

    both = {"c": "first", "h": "first"}
    assert parts_read({"first": cell(), "output": cell(initial_state=both)}, "output") == {"c", "h"}
    assert parts_read({"first": cell(unit="gru"), "output": cell(initial_state=both)}, "output") == {"h"}
    for inner, parts in (
        (cell("base:data", initial_state=both), {None}),
        (cell("base:data", "gru", initial_state="first"), {None}),
        (cell("base:data", initial_state="first"), {"c", "h"}),
    ):
        mean = {"class": "reduce", "from": "inner", "mode": "mean", "axes": "T"}
        unit = {"first": cell(), "inner": inner, "output": mean}
        assert parts_read({"output": {"class": "rec", "unit": unit}}, "output/inner") == parts


def test_a_learned_state_in_a_loop_also_loads_under_the_name_of_a_hoisted_cell():
    plan = tflayers.infer({"output": {"class": "rec", "unit": {"output": cell(unit="gru", initial_state="var")}}}, DATA)
    assert plan.former_param_names["output/rec/output/initial_var"] == "output/rec/output/rec/initial_var"


def test_the_peephole_option_of_a_block_cell_may_be_off():
    assert tflayers.infer({"output": cell(unit="standardlstm", unit_opts={"use_peephole": False})}, DATA).params


def test_highway_and_peephole_cells():
    opts = {"use_peepholes": True, "cell_clip": 0.3}
    net = with_random_params(
        {"rhn": cell(unit="rhn", unit_opts={"depth": 2}), "peep": cell(unit="basiclstm", unit_opts=opts)}
    )
    r, p = params_below(net, "rhn/rec/"), params_below(net, "peep/rec/basic_lstm_cell/")

    def highway(x, c, h):
        for level, added in enumerate([x @ r["W"] + r["b"], 0]):
            fresh, gate = np.split(h @ r[f"rhn_cell/depth_{level}/W"] + added, 2)
            h = _sigmoid(gate) * np.tanh(fresh) + (1 - _sigmoid(gate)) * h
        return h, c, h

    def peephole(x, c, h):
        i, j, f, o = np.split(np.r_[x, h] @ p["kernel"] + p["bias"], 4)
        c = _sigmoid(f + 1 + p["w_f_diag"] * c) * c + _sigmoid(i + p["w_i_diag"] * c) * np.tanh(j)
        h = _sigmoid(o + p["w_o_diag"] * (c := np.clip(c, -0.3, 0.3))) * np.tanh(c)
        return h, c, h

    for seq, got in zip(SEQS, net.run(SEQS, ["rhn", "peep"]), strict=True):
        np.testing.assert_allclose(got["rhn"], unrolled(highway, seq["data"])[0], atol=1e-5)
        np.testing.assert_allclose(got["peep"], unrolled(peephole, seq["data"])[0], atol=1e-5)


KEEPING = {
    "output": {"class": "rec", "unit": {"output": cell(initial_state="keep_over_epoch")}, "loss": "as_is"},
    "forever": cell(initial_state="keep_over_epoch_no_init", name_scope="output/rec/output/rec", loss="as_is"),
}


def test_a_kept_state_goes_from_row_to_row_of_the_training_batches():
    net = with_random_params(KEEPING)
    trainer, step = tflayers.Trainer(net, "sgd", 0.0), native(params_below(net, "output/rec/output/"))

    def loss_after(*pieces):
        return unrolled(step, np.concatenate([SEQS[n]["data"] for n in pieces]))[0][
            -len(SEQS[pieces[-1]]["data"]) :
        ].sum()

    assert trainer.step(SEQS[:1]) == pytest.approx(2 * loss_after(0), abs=1e-4)
    assert trainer.step(SEQS[1:]) == pytest.approx(2 * (loss_after(0, 1) + loss_after(2)), abs=1e-4)
    assert net.run(SEQS[:1])[0]["output"].sum() == pytest.approx(loss_after(0), abs=1e-4)
    assert trainer.step(SEQS[:1]) == pytest.approx(2 * loss_after(0, 1, 0), abs=1e-4)
    saved, trainer.epoch = TrainerState.of(trainer), 2
    assert trainer.step(SEQS[2:]) == pytest.approx(loss_after(2) + loss_after(0, 1, 0, 2), abs=1e-4)
    saved.restore_progress(trainer)
    trainer.epoch = 1
    assert trainer.step(SEQS[2:]) == pytest.approx(2 * loss_after(0, 1, 0, 2), abs=1e-4)


def test_a_state_that_cannot_be_kept_is_refused():
    kept = cell(initial_state="keep_over_epoch")
    assert "keep_over_epoch" in refusal(kept, {"data": {"shape": (None, 4, 3)}})
    read = {"class": "copy", "from": "cell"}
    for layer in (
        {"class": "rec", "unit": {"cell": kept | {"from": ["data:source", "prev:output"]}, "output": read}},
        {"class": "rec", "unit": {"cell": kept, "output": read}, "optimize_move_layers_out": False},
        {"class": "rec", "unit": {"cell": kept, "output": read | {"from": "cell/c"}}},
        {"class": "cond", "condition": {"class": "train_flag"}, "true_layer": kept, "false_layer": kept},
    ):
        with pytest.raises(tflayers.Error, match=r"layer 'output/\w+' \(rec\).*keep_over_epoch"):
            tflayers.infer({"output": layer | {"loss": "as_is"}}, DATA)
