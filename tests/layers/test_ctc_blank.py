"""Where CTC's blank is, and how an output without one is found."""

import warnings

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.layers.test_losses import scored
from tflayers import Dim, Error, NetworkWarning, batch_dim
from tflayers.decoding import CtcGreedy
from tflayers.decoding.search import with_decoded_labels
from tflayers.runtime.network import CompiledNetwork


def test_a_blank_elsewhere_gives_the_results_of_the_last_one():
    rng, order = np.random.default_rng(0), [0, 3, 1, 2]
    seqs = [{"data": 3 * rng.normal(size=(n, 4)), "classes": rng.integers(0, 3, n // 3)} for n in (9, 0, 4, 2)]
    moved = [{"data": seq["data"][:, order], "classes": seq["classes"] + (seq["classes"] > 0)} for seq in seqs]

    def results(seqs, classes, **opts):
        opts |= {"output_in_log_space": True, "beam_width": 4}
        network = {"output": {"class": "copy", "loss": "ctc", "loss_opts": opts}}
        net = tflayers.compile(network, {"data": {"dim": 4}, "classes": {"dim": classes, "sparse": True}})
        greedy = with_decoded_labels(net.plan, ["output"], greedy=True)
        return (
            (score := scored(net, seqs)).total,
            score.errors,
            [
                *(one["output/labels"].tolist() for one in net.run(seqs, ["output/labels"])),
                *(one["output"].tolist() for one in CompiledNetwork(greedy, greedy, 0).run(seqs)),
                *(
                    one.labels
                    for decoder in (None, CtcGreedy())
                    for beam in net.search(seqs, decoder=decoder)
                    for one in beam
                ),
            ],
        )

    loss, errors, found = results(seqs, 3)
    assert results(moved, 4, blank_index=1) == (
        pytest.approx(loss),
        errors,
        [[label + (label > 0) for label in labels] for labels in found],
    )


def as_dict(target, blank):
    layer = {"class": "softmax", "n_out": 3, "loss": "ctc", "loss_opts": {"blank_index": blank}}
    return {"output": layer}, {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True, **target}}


def as_module(target, blank, factor=None):
    time, places, classes = Dim(None), Dim(None), Dim(3)
    extern_data = {
        "data": {"dims": [batch_dim, time, classes]},
        "classes": {"dims": [batch_dim, places], "sparse_dim": classes, **target},
    }

    def step(extern_data):
        dims = {"input_spatial_dim": time, "targets_spatial_dim": places}
        loss = rf.ctc_loss(logits=extern_data["data"], targets=extern_data["classes"], blank_index=blank, **dims)
        (loss if factor is None else factor * loss).mark_as_loss("ctc")

    return rf.to_network(lambda: rf.Module(), step, extern_data, behavior_version=24), extern_data


@pytest.mark.parametrize("form", [as_dict, as_module])
@pytest.mark.parametrize(
    ("labels", "blank", "finding"),
    [
        (["a", "b", "c"], -1, Error),
        (["a", "b", " "], -1, Error),
        (["a", "b", "c"], 0, NetworkWarning),
        (["a", "b", "<unk>"], -1, NetworkWarning),
        (None, -1, NetworkWarning),
        (None, 2, None),
        (["<s>", "a", "b"], 0, None),
        (["a", "b", "<blank>"], -1, None),
        (["a", "b"], -1, None),
    ],
)
def test_an_output_that_lacks_the_blank_is_found(form, labels, blank, finding):
    network, extern_data = form({"vocab": {"labels": labels}} if labels else {}, blank)
    both_fixes = r"only the 3 classes.* remove 'n_out', or in a module use `classes \+ 1`. If it is the blank"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if finding is None:
            assert len(tflayers.infer(network, extern_data).objectives) == 1
        else:
            with pytest.raises(finding, match=both_fixes):
                tflayers.infer(network, extern_data)


def test_it_is_found_where_a_module_computes_with_the_loss():
    with pytest.warns(NetworkWarning, match="test_ctc_blank.py.*only the 3 classes.*'blank_index': 2"):
        tflayers.infer(*as_module({}, -1, factor=0.5))


def test_a_module_with_the_blank_first_is_searched():
    net = tflayers.compile(*as_module({}, 0))
    assert net.search([{"data": 9 * np.eye(3)[[2, 0, 2, 2, 1]]}], "ctc")[0][0].labels == [2, 2, 1]
