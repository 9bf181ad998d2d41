"""A rec layer inside another loop or a cond, against NumPy."""

import numpy as np
import pytest

import tflayers
from tflayers import Error

EXTERN_DATA = {"data": {"dim": 2}, "other": {"dim": 2}}
SEQS = [
    {key: np.random.default_rng(frames).normal(size=(frames + more, 2)) for key, more in (("data", 0), ("other", 1))}
    for frames in (3, 0, 5, 1)
]


def formula(text, *sources, **options):
    return {"class": "eval", "from": list(sources), "eval": text, **options}


def summed(source):
    return {"class": "reduce", "mode": "sum", "axes": "T", "from": source}


def rec(source, **unit):
    return {"class": "rec", "from": source, "unit": unit}


@pytest.mark.parametrize("hoists", [True, False])
def test_an_inner_loop_reads_the_steps_of_both(hoists):
    inner = rec(
        "base:data:other",
        mixed={"class": "linear", "from": ["data:source", "prev:output", "base:prev:output"], "n_out": 2},
        steps=formula("tf.cast(source(0) * source(1), tf.float32)", ":i", "base::i", out_type={"dtype": "float32"}),
        output=formula("tf.tanh(source(0) + source(1) + source(2))", "mixed", "base:data:source", "steps"),
    )
    inner["unit"]["output"]["initial_output"] = "base:frame"
    outer = rec("data", frame={"class": "copy", "from": "data:source"}, inner=inner, output=summed("inner"))
    outer["unit"]["output"] |= {"n_out": 2, "loss": "as_is"}
    net = tflayers.compile({"output": outer | {"optimize_move_layers_out": hoists}}, EXTERN_DATA)
    w = net.get_params()["output/rec/inner/rec/mixed/W"]
    for seq, result in zip(SEQS, net.run(SEQS), strict=True):
        totals = [np.zeros(2)]
        for i, frame in enumerate(seq["data"]):
            values = [frame]
            for j, other in enumerate(seq["other"]):
                values.append(np.tanh(np.concatenate([other, values[-1], totals[-1]]) @ w + frame + i * j))
            totals.append(sum(values[1:]))
        np.testing.assert_allclose(result["output"], np.reshape(totals[1:], (-1, 2)), atol=1e-4)
    if hoists:
        name = "output/rec/inner/rec/mixed/W"
        alone = sum(net.gradients([seq])[1][name] for seq in SEQS)
        np.testing.assert_allclose(net.gradients(SEQS)[1][name], alone, atol=1e-4)
        assert alone.any()


def test_an_inner_loop_may_end_by_itself_and_a_cond_may_hold_a_loop():
    counting = rec([], output={"class": "copy", "from": ":i"})
    counting["unit"]["end"] = {"class": "compare", "from": [":i", "base::i"], "kind": "greater"}
    running = rec("data", output=formula("source(0) + source(1)", "prev:output", "data:source"))
    network = {
        "output": rec("data", counting=counting, output=summed("counting")),
        "yes": {"class": "constant", "value": True},
        "either": {"class": "cond", "from": [], "condition": "yes", "true_layer": running, "is_output_layer": True},
    }
    network["either"]["false_layer"] = {"class": "copy", "from": "data"}
    for seq, result in zip(SEQS, tflayers.compile(network, EXTERN_DATA).run(SEQS, ["output", "either"]), strict=True):
        assert result["output"].tolist() == np.cumsum(range(len(seq["data"]))).tolist()
        np.testing.assert_allclose(result["either"], np.cumsum(seq["data"], 0), atol=1e-5)


COPY = {"class": "copy", "from": "data:source"}
OVER_OTHER = rec("base:data:other", output=COPY)
FREE = rec([], output={"class": "copy", "from": "base:data:source"}) | {"max_seq_len": 2}
CHOOSING = rec("base:data:other", output={"class": "choice", "from": "data:source", "beam_size": 2, "search": True})


@pytest.mark.parametrize(
    ("unit", "read", "message"),
    [
        ({"output": rec("data:source", output=COPY)}, "loop", "no time axis to loop over.*'subnetwork'"),
        ({"output": FREE}, "loop", "lengths change with the step, so it cannot be read over all steps"),
        ({"inner": OVER_OTHER, "output": summed("inner")}, "loop/inner/output", "lies in an inner loop"),
        ({"output": CHOOSING}, "loop", "cannot search inside another loop"),
        ({"output": rec("base:data:other", output=COPY | {"loss": "as_is"})}, "loop", "inner loop.*cannot have a loss"),
    ],
)
def test_errors(unit, read, message):
    with pytest.raises(Error, match=message):
        tflayers.infer({"loop": rec("data", **unit), "output": {"class": "copy", "from": read}}, EXTERN_DATA)
