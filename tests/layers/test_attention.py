import numpy as np
import pytest

import tflayers

ATTENTION = {"class": "self_attention", "from": "data", "num_heads": 2, "total_key_dim": 4, "n_out": 4}
EXTERN = {"data": {"dim": 3}, "other": {"dim": 3}, "heads": {"shape": (None, 2, 3)}, "flat": {"shape": (3,)}}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (ATTENTION | {"total_key_dim": 5}, "'total_key_dim' is 5. Make it a multiple of 'num_heads'"),
        (ATTENTION | {"n_out": 3}, "'n_out' is 3. Make it a multiple of 'num_heads'"),
        (ATTENTION | {"key_shift": "rel"}, "'rel' has 3 features, but one head's key has 2"),
        (ATTENTION | {"from": "data:heads"}, "further axis.*merge_dims"),
        (ATTENTION | {"from": "data:flat"}, "no axis 'T'"),
        (ATTENTION | {"initial_state": 0}, "'initial_state'.*not supported"),
        ({"class": "generic_attention", "weights": "data:other", "base": "data"}, "clash.*same_dim_tags_as"),
        ({"class": "generic_attention", "weights": "one_head", "base": "data:heads"}, "same number of heads"),
        ({"class": "positional_encoding", "from": "data"}, "'n_out' is missing"),
    ],
)
def test_mistakes(layer, message):
    network = {
        "rel": {"class": "relative_positional_encoding", "from": "data", "n_out": 3},
        "one_head": {"class": "reduce", "mode": "sum", "axes": "static", "from": "data:heads"},
        "output": layer,
    }
    with pytest.raises(tflayers.Error, match=f"layer 'output'.*{message}"):
        tflayers.infer(network, EXTERN, behavior_version=24)


def test_attention_dropout_drops_whole_weights_and_keeps_the_mean():
    layer = ATTENTION | {"num_heads": 1, "n_out": 1, "attention_dropout": 0.25, "forward_weights_init": 1.0}
    net = tflayers.compile({"output": layer | {"loss": "as_is"}}, {"data": {"dim": 1}}, behavior_version=24)
    # Each sequence has one weight and the value 1, so it gives 0 or 1 / 0.75.
    kept = tflayers.Trainer(net).step([{"data": np.ones((1, 1), np.float32)}] * 400) * 0.75
    assert kept == pytest.approx(round(kept), abs=0.01)
    assert 270 < kept < 330


def test_weights_with_a_time_of_their_own_sum_over_their_last_axis():
    network = {
        "energy": {"class": "dot", "from": ["data", "data"], "reduce": "F", "var1": "T", "var2": "T"},
        "weights": {"class": "softmax_over_spatial", "from": "energy", "axis": "dynamic:1"},
        "output": {"class": "generic_attention", "weights": "weights", "base": "data"},
    }
    seqs = [{"data": np.random.default_rng(n).standard_normal((n, 3)).astype(np.float32)} for n in (4, 2)]
    results = tflayers.compile(network, {"data": {"dim": 3}}, behavior_version=24).run(seqs)
    for seq, result in zip(seqs, results, strict=True):
        weights = np.exp(seq["data"] @ seq["data"].T)
        np.testing.assert_allclose(result["output"], weights / weights.sum(1)[:, None] @ seq["data"], atol=1e-5)


def _looped(unit, **options):
    return {"output": {"class": "rec", "from": "data", "unit": unit, **options}}


@pytest.mark.parametrize("hoisted", [False, True])
def test_a_loop_gives_what_the_whole_sequence_does(hoisted):
    def layers(source):
        return {
            "x": {"class": "positional_encoding", "from": source, "add_to_input": True},
            "rel": {"class": "relative_positional_encoding", "from": "x", "n_out": 2, "clipping": 2},
            "output": ATTENTION | {"from": "x", "attention_left_only": True, "key_shift": "rel"},
        }

    networks = layers("data"), _looped(layers("data:source"), optimize_move_layers_out=hoisted)
    whole, looped = (tflayers.compile(network, {"data": {"dim": 4}}, behavior_version=24) for network in networks)
    looped.set_params({f"output/rec/{name}": value for name, value in whole.get_params().items()})
    seqs = [{"data": np.random.default_rng(n).standard_normal((n, 4)).astype(np.float32)} for n in (6, 0, 3)]
    for want, got in zip(whole.run(seqs), looped.run(seqs), strict=True):
        np.testing.assert_allclose(got["output"], want["output"], atol=1e-5)


def test_a_loop_cannot_attend_to_later_steps():
    with pytest.raises(tflayers.Error, match=r"layer 'output/output'.*Set 'attention_left_only'"):
        tflayers.infer(_looped({"output": ATTENTION | {"from": "data:source"}}), EXTERN)
