"""What a loss reads of its layer, and how often it counts."""

import warnings

import numpy as np
import pytest

import tflayers
from tests.networks import EXTERN_DATA, linear, sequences
from tflayers import Dim
from tflayers.runtime.batch import check_sequences, make_batch
from tflayers.runtime.objective import ports_of, scores_of

OFFSET = {"class": "variable", "shape": [2], "init": [1, 3]}
SQUARES = {"class": "activation", "from": "offset", "activation": "square"}
MAIN = {"class": "softmax", "from": "data", "loss": "ce"}


def scores(net, seqs):
    objectives = net.plan.objectives

    def finish(lowering):
        return [(one.total, one.count, one.errors) for one in scores_of(lowering, objectives)]

    program = net.program("scores", net.plan, ports_of(objectives), finish)
    results = program(make_batch(program.inputs, check_sequences(seqs)), (1, 0))
    return {one.path: result for one, result in zip(objectives, results, strict=True)}


def in_loop(penalty):
    unit = {"output": {"class": "copy"}, "penalty": penalty | {"from": "base:offset"}}
    return {"class": "rec", "from": "data", "unit": unit}


@pytest.mark.parametrize(
    ("penalty", "total", "count", "gradient"),
    [
        (SQUARES | {"loss": "as_is"}, 10, 1, [2, 6]),
        (SQUARES | {"loss": "as_is", "loss_opts": {"count": "five"}}, 10, 5, [2, 6]),
        (SQUARES | {"loss": "as_is", "loss_opts": {"count": "five", "use_normalized_loss": True}}, 10, 5, [0.4, 1.2]),
        (in_loop(SQUARES | {"loss": "as_is"}), 10, 1, [2, 6]),
        ({"class": "copy", "from": "offset", "loss": "mse", "target": "layer:zeros"}, 5, 1, [1, 3]),
        ({"class": "copy", "from": "offset", "loss": "l1", "target": "layer:zeros"}, 4, 1, [1, 1]),
    ],
)
def test_a_loss_without_a_batch_axis_counts_once(penalty, total, count, gradient):
    constants = {"five": {"class": "constant", "value": 5}, "zeros": {"class": "constant", "shape": [2]}}
    net = tflayers.compile({"offset": OFFSET, "penalty": penalty, "output": MAIN, **constants}, EXTERN_DATA)
    for seqs in (sequences([4]), sequences([5, 2, 7])):
        assert net.gradients(seqs)[1]["offset/offset"] == pytest.approx(gradient)
        (found,) = (score for path, score in scores(net, seqs).items() if path != "output")
        assert found[:2] == pytest.approx((total, count))


def test_it_may_count_for_each_sequence_instead():
    penalty = SQUARES | {"loss": "as_is", "loss_opts": {"once": False}}
    net = tflayers.compile({"offset": OFFSET, "penalty": penalty, "output": MAIN}, EXTERN_DATA)
    assert net.gradients(sequences([5, 2, 7]))[1]["offset/offset"].tolist() == [6, 18]


def test_an_error_measure_is_reported_and_not_trained_on():
    watched = linear("data", 1, forward_weights_init=0, bias_init=2, loss="as_is", loss_opts={"as_error": True})
    net, seqs = tflayers.compile({"watched": watched, "output": MAIN}, EXTERN_DATA), sequences([5, 2])
    loss, gradients = net.gradients(seqs)
    assert loss == pytest.approx(scores(net, seqs)["output"][0])
    assert not gradients["watched/b"].any()
    assert scores(net, seqs)["watched"][1:] == (7, 14)


def loss_of(layer, **others):
    net = tflayers.compile({**others, "output": layer}, EXTERN_DATA)
    net.set_params({name: np.arange(np.prod(shape)).reshape(shape) % 3 for name, shape in net.plan.params.items()})
    return net.gradients([seq | {"classes": np.arange(len(seq["data"])) % 4} for seq in sequences()])[0]


@pytest.mark.parametrize("loss", ["ce", "ctc"])
@pytest.mark.parametrize("activation", ["softmax", "log_softmax"])
@pytest.mark.parametrize("after", ["batch_norm", "out_dim", "size_target", "control_dependencies_on_output"])
def test_a_loss_reads_the_logits_through_common_options(loss, activation, after):
    classes = 4 + (loss == "ctc")
    values = {"batch_norm": True, "out_dim": Dim(classes), "size_target": "classes"}
    option = {after: values.get(after, lambda layer: [])}
    layer = {"class": "activation", "from": "scores", "activation": activation, "loss": loss}
    want = loss_of(layer, scores=linear("data", classes))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert loss_of(layer | option, scores=linear("data", classes)) == pytest.approx(want)
    assert any("does not train the 'batch_norm'" in str(one.message) for one in caught) == (after == "batch_norm")


@pytest.mark.parametrize(("loss", "opts"), [("ce", {"input_type": "logits"}), ("ctc", {"output_in_log_space": True})])
def test_an_option_that_says_what_the_layer_gives_is_obeyed(loss, opts):
    scored = {"loss": loss, "loss_opts": opts}
    probabilities = linear("data", 4 + (loss == "ctc"), activation="softmax")
    with pytest.warns(tflayers.NetworkWarning, match="read the result of softmax as logarithms"):
        direct = loss_of(probabilities | scored)
    hidden = {"class": "eval", "from": "scores", "eval": "source(0)"}
    assert direct == pytest.approx(loss_of(hidden | scored, scores=probabilities))
