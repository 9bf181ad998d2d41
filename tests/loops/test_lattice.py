"""A transducer whose loop is written for search, and forms the lattice of frames and labels in training."""

import numpy as np
import pytest

import tflayers
from tflayers import Error
from tflayers.config.returnn.helpers import rnnt_loss, template

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True}}
SEQS = [
    {"data": np.random.default_rng(frames).normal(size=(frames, 3)), "classes": labels}
    for frames, labels in ((4, [1, 2]), (2, [0, 0, 1]), (3, []))
]
BLANK = 3


def full_sum(source, **_):
    scores, labels, frames = (source(i, as_data=True, auto_convert=False) for i in range(3))
    arrays = scores.get_placeholder_as_batch_major(), labels.get_placeholder_as_batch_major()
    return rnnt_loss(*arrays, frames.get_sequence_lengths(), labels.get_sequence_lengths(), blank_label=BLANK)


def transducer(**loss):
    predictor = {"embed": {"class": "linear", "n_out": 2}, "output": {"class": "cumsum", "from": "embed"}}
    unit = {
        "frame": {"class": "copy", "from": "data:source"},
        "label": {"class": "reinterpret_data", "from": "prev:output", "set_sparse_dim": 3},
        "predictor": {
            "class": "masked_computation",
            "from": "label",
            "mask": "prev:emits",
            "masked_from": "base:history",
            "unit": {"class": "subnetwork", "subnetwork": predictor},
        },
        "scores": {"class": "linear", "from": ["frame", "predictor"], "n_out": 4, "activation": "log_softmax"},
        "loss": loss,
        "output": {"class": "choice", "from": "scores", "input_type": "log_prob", "beam_size": 2, "target": "classes"},
        "emits": {"class": "compare", "from": "output", "value": BLANK, "kind": "not_equal", "initial_output": True},
    }
    unit["scores"]["out_type"] = {"shape": (None, None, 4), "time_dim_axis": 0, "batch_dim_axis": 2}
    return {
        "history": {"class": "prefix_in_time", "from": "data:classes", "prefix": 0},
        "output": {"class": "rec", "from": "data", "unit": unit},
    }


def loss_in_numpy(params, seq):
    embedded = params["output/rec/predictor/embed/W"][[0, *seq["classes"]]] + params["output/rec/predictor/embed/b"]
    paths = np.zeros((len(seq["data"]) + 1, len(embedded)))
    paths[0, 0] = 1
    for t, frame in enumerate(seq["data"]):
        for u, history in enumerate(np.cumsum(embedded, 0)):
            p = np.exp(np.concatenate([frame, history]) @ params["output/rec/scores/W"] + params["output/rec/scores/b"])
            paths[t + 1, u] += paths[t, u] * p[BLANK] / p.sum()
            if u < len(seq["classes"]):
                paths[t, u + 1] += paths[t, u] * p[seq["classes"][u]] / p.sum()
    return -np.log(paths[-1, -1])


@pytest.mark.filterwarnings("ignore:.*may read the label")
def test_a_formula_and_the_built_in_loss_both_sum_over_the_lattice():
    formula = {"from": ["scores", "base:data:classes", "base:data:data"], "eval": full_sum, "loss": "as_is"}
    formula["out_type"] = lambda **_: template("loss", shape=())
    built_in = {"from": "scores", "loss": "transducer", "target": "classes", "loss_opts": {"blank_index": BLANK}}
    gradients = []
    for loss in ({"class": "eval", **formula}, {"class": "copy", **built_in}):
        with pytest.warns(tflayers.NetworkWarning, match="To search, write the network without 'masked_from'"):
            net = tflayers.compile(transducer(**loss), EXTERN_DATA)
        total, found = net.gradients(SEQS)
        assert total == pytest.approx(sum(loss_in_numpy(net.get_params(), seq) for seq in SEQS), rel=1e-5)
        gradients.append(found)
    for name, gradient in gradients[0].items():
        np.testing.assert_allclose(gradient, gradients[1][name], atol=1e-5)
    with pytest.raises(Error, match="To search, write the network without 'masked_from'"):
        net.search(SEQS)


def test_a_function_out_type_takes_lengths_from_a_source():
    def like_the_frames(sources, **_):
        return template("path", sparse=True, dim=4, size_placeholder={0: sources[1].output.get_sequence_lengths()})

    path = {"class": "eval", "from": ["scores", "base:data:data"], "eval": print, "is_output_layer": True}
    plan = tflayers.infer(transducer(**path, out_type=like_the_frames), EXTERN_DATA)
    assert plan.layers["output/loss"].dims == plan.layers["data"].dims[:2]
    assert plan.layers["output/loss"].dim == 4


def test_with_an_unmask_the_predictor_runs_step_by_step():
    network = transducer(**{"class": "copy", "from": "scores", "loss": "as_is"})
    unit = network["output"]["unit"]
    unit["spread"] = {"class": "unmask", "from": "predictor", "mask": "prev:emits"}
    unit["scores"] |= {"from": ["frame", "spread"], "out_type": None}
    assert tflayers.infer(network, EXTERN_DATA).layers["output/scores"].shape == (None, 4)
