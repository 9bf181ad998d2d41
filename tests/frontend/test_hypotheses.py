"""A search that a user writes with modules."""

import itertools

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tflayers import Dim, Error, batch_dim

time, classes, beam = Dim(None, name="time"), Dim(2, name="classes"), Dim(4, name="beam")
EXTERN_DATA = {"data": {"dims": [batch_dim, time, classes]}}
SEQS = [{"data": np.random.default_rng(n).normal(size=(n, 2))} for n in (2, 0, 1)]


def searched(x):
    """Every path through the frames. Each keeps only as many labels as it has ones."""

    def body(frame, state):
        scores, (back, label), _ = rf.top_k(rf.combine_bc(state.scores, "+", frame), axis=[beam, classes], k_dim=beam)
        paths, dim = rf.nested.gather_nested((state.paths, state.dim), indices=back)
        paths, dim = rf.cum_concat_step(label, prev_accum=paths, axis=dim)
        return None, rf.State(scores=scores, paths=paths, dim=dim)

    none, scores = Dim(0), rf.where(rf.range_over_dim(beam) == 0, 0.0, -np.inf)
    start = rf.State(scores=scores, paths=rf.zeros([beam, none], sparse_dim=classes), dim=none)
    _, last, _ = rf.scan(spatial_dim=time, xs=x, initial=start, body=body)
    labels, _ = rf.slice(last.paths, axis=last.dim, size=rf.reduce_sum(last.paths, axis=last.dim))
    return labels, last.scores


def expected(seq):
    paths = itertools.product((0, 1), repeat=len(seq["data"]))
    return sorted((seq["data"][range(len(path)), list(path)].sum(), list(path[: sum(path)])) for path in paths)[::-1]


def network_of(mark):
    def step(extern_data):
        mark(*searched(extern_data["data"]))

    return rf.to_network(lambda: rf.Module(), step, EXTERN_DATA, behavior_version=24)


def test_marked_hypotheses_are_the_result_of_search():
    net = tflayers.compile(network_of(lambda labels, scores: labels.mark_as_hypotheses(scores=scores)), EXTERN_DATA)
    for seq, found, best in zip(SEQS, net.search(SEQS), net.run(SEQS), strict=True):
        assert [(pytest.approx(one.score, abs=1e-6), one.labels) for one in found] == expected(seq)
        assert best["output"].tolist() == found[0].labels
    with pytest.raises(Error, match="gives its labels itself"):
        net.search(SEQS, beam_size=2)


def test_labels_without_a_score_get_none():
    def step(extern_data):
        rf.reduce_argmax(extern_data["data"], axis=classes).mark_as_default_output()

    net = tflayers.compile(rf.to_network(lambda: rf.Module(), step, EXTERN_DATA, behavior_version=24), EXTERN_DATA)
    assert net.search([{"data": [[0, 1], [1, 0]]}]) == [[([1, 0], None, False, (), None, None)]]


def test_the_eager_backend_marks_the_best():
    rf.select_backend("torch")
    try:
        labels, scores = searched(rf.feed(EXTERN_DATA, SEQS[:1])["data"])
        labels.mark_as_hypotheses(scores=scores)
        assert rf.get_run_ctx().outputs["output"].raw_tensor.tolist() == [expected(SEQS[0])[0][1]]
    finally:
        rf.select_backend("layers")


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (lambda labels, scores: labels.mark_as_hypotheses(scores=rf.reduce_max(scores, axis=beam)), "one static dim"),
        (lambda labels, scores: rf.cast(scores, "int32").mark_as_hypotheses(scores=scores), "and a time dim"),
    ],
)
def test_errors(mark, message):
    with pytest.raises(Error, match=f"test_hypotheses.py.*{message}"):
        network_of(mark)
