import numpy as np
import pytest

import tflayers
from tests.layers.cases.edit_distance import LABELS
from tflayers.runtime.batch import make_batch
from tflayers.runtime.objective import ports_of, scores_of

LOSS = {"output": {"class": "copy", "from": "data", "loss": "edit_distance", "target": "classes"}}


def _seqs(*pairs):
    return [{"data": np.int32(source), "classes": np.int32(target)} for source, target in pairs]


def test_the_loss_counts_errors_and_adds_nothing():
    net = tflayers.compile(LOSS, LABELS)
    objectives = net.plan.objectives

    def finish(lowering):
        return [(score.total, score.count, score.errors) for score in scores_of(lowering, objectives)]

    program = net.program("scores", net.plan, ports_of(objectives), finish)
    seqs = _seqs(([0, 1, 2], [0, 2]), ([], [1, 1]), ([2], []), ([1, 0], [1, 2, 2, 2]))
    assert tuple(program(make_batch(program.inputs, seqs), (0, 0))[0]) == (0, 8, 1 + 2 + 1 + 3)
    assert tuple(program(make_batch(program.inputs, _seqs(([], []))), (0, 0))[0]) == (0, 0, 0)


def test_a_table_of_zeros_stands_for_the_empty_source():
    network = {
        "table": {"class": "edit_distance_table", "from": "data", "target": "classes"},
        "zeros": {"class": "eval", "from": "table", "eval": "source(0) * 0"},
        "output": {"class": "optimal_completions", "from": "zeros", "target": "classes"},
    }
    (result,) = tflayers.compile(network, LABELS).run(_seqs(([0], [1, 2])))
    assert result["output"].tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    ("layer", "extern_data", "message"),
    [
        (LOSS["output"], {"data": {"dim": 3}}, "must be a sequence of class indices. Put the loss on a decide layer"),
        ({"class": "optimal_completions", "target": "classes"}, {}, "must be an edit_distance_table"),
        ({"class": "edit_distance_table", "target": "classes"}, {"classes": {"dim": 3}}, "name the whole sequence"),
    ],
)
def test_mistakes(layer, extern_data, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": {"from": "data", **layer}}, LABELS | extern_data)


def test_in_a_loop_the_completions_of_the_previous_table_start_from_the_empty_source():
    target = {"target": "layer:base:data:classes"}
    unit = {
        "table": {"class": "edit_distance_table", "from": "data:source", **target},
        "output": {"class": "optimal_completions", "from": "prev:table", **target},
    }
    extern_data = {key: {"dim": 5, "sparse": True} for key in LABELS}
    net = tflayers.compile({"output": {"class": "rec", "from": "data", "unit": unit}}, extern_data)
    long, short = net.run(_seqs(([1, 4, 3, 0, 2], [1, 2, 3, 0]), ([2], [])))
    assert long["output"].tolist() == [[1, 0, 1, 1, 1], [1, 1, 0, 1, 1], [2, 2, 1, 1, 2], [1, 2, 2, 2, 2], [2] * 5]
    assert short["output"].tolist() == [[1] * 5]
