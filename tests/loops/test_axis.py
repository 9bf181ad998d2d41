"""The option `axis` of a loop, and `rec_unstack`."""

import numpy as np
import pytest

import tflayers
from tflayers import Dim, batch_dim

TIME, ROWS, STEPS = Dim(None, name="time"), Dim(2, name="rows"), Dim(None, name="steps")
DATA = {"data": {"dims": [batch_dim, TIME, ROWS, Dim(3)]}}
SEQS = [np.random.default_rng(n).standard_normal((n, 2, 3)).astype(np.float32) for n in (4, 1, 3)]
INDEX = {"output": {"class": "copy", "from": ":i"}}


def loop(unit, source=(), **options):
    return {"class": "rec", "from": source, "unit": unit, "is_output_layer": True, **options}


def summing(source):
    return {"output": {"class": "combine", "kind": "add", "from": [source, "prev:output"]}}


def test_the_axis_gives_the_frames_or_names_the_steps():
    network = {
        "over_rows": loop(summing("data:source"), "data", axis=ROWS),
        "unstacked": loop(summing("row") | {"row": {"class": "rec_unstack", "from": "base:data"}}, axis=ROWS),
        "known": loop(INDEX, axis=TIME + 1),
        "new": loop(INDEX | {"end": {"class": "compare", "from": ":i", "value": 2}}, axis=STEPS),
    }
    net = tflayers.compile(network, DATA)
    assert STEPS in net.plan.layers["new"].dims
    for x, got in zip(SEQS, net.run(SEQS, list(network)), strict=True):
        np.testing.assert_allclose(got["over_rows"], np.cumsum(x, 1).swapaxes(0, 1), atol=1e-6)
        np.testing.assert_allclose(got["unstacked"], got["over_rows"], atol=1e-6)
        assert (got["known"].tolist(), got["new"].tolist()) == ([*range(len(x) + 1)], [0, 1])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (loop(INDEX, axis="T"), "'axis'.*must be a Dim"),
        (loop({"output": {"class": "rec_unstack", "from": "data"}}, "data"), "must name a layer outside the loop"),
        ({"class": "cum_concat", "out_spatial_dim": STEPS}, "belongs in the unit"),
    ],
)
def test_mistakes(layer, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": layer}, DATA)


def test_the_steps_so_far_follow_their_hypothesis():
    def decoder(history):
        unit = {
            "embed": {"class": "linear", "from": "prev:output", "n_out": 3},
            **history,
            "prob": {"class": "softmax", "from": "total", "n_out": 5},
            "output": {"class": "choice", "from": "prob", "beam_size": 3, "target": "classes"},
        }
        network = {"loop": loop(unit, max_seq_len=5), "output": {"class": "decide", "from": "loop"}}
        net = tflayers.compile(network, DATA | {"classes": {"dim": 5, "sparse": True}})
        rng = np.random.default_rng(1)
        net.set_params({name: rng.standard_normal(shape) for name, shape in sorted(net.plan.params.items())})
        return net.run([{"data": SEQS[0]}], ["output", "loop/total"], search=True)[0]

    want = decoder({"total": {"class": "cumsum", "from": "embed"}})
    all_steps = {"class": "cum_concat", "from": "embed", "out_spatial_dim": STEPS}
    got = decoder({"all": all_steps, "total": {"class": "reduce", "from": "all", "mode": "sum", "axes": STEPS}})
    assert got["output"].tolist() == want["output"].tolist()
    np.testing.assert_allclose(got["loop/total"], want["loop/total"], atol=1e-5)
