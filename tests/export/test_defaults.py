"""A key of extern_data with a default, from datasets to exports."""

import numpy as np
import onnxruntime
import pytest

import tflayers
from tests.export.exporting import exported, trained
from tflayers.export.formats import load

EXTERN_DATA = {"data": {"dim": 2}, "shift": {"shape": (2,), "default": [1, 2]}}
NETWORK = {"output": {"class": "combine", "kind": "add", "from": ["data", "data:shift"]}}
SEQS = [{"data": np.zeros((1, 2))}, {"data": np.zeros((2, 2)), "shift": [5, 6]}]
FEEDS = {"data": np.zeros((3, 1, 2), np.float32), "data_lengths": np.ones(3, np.int32)}


@pytest.mark.parametrize("form", ["frozen", "onnx", "saved-model"])
def test_a_key_with_a_default_may_be_left_out(tmp_path, form):
    model, path = exported(tmp_path, net := trained(NETWORK, EXTERN_DATA), form)
    for one in (net, model):
        assert [result["output"].tolist() for result in one.run(SEQS)] == [[[1, 2]], [[5, 6], [5, 6]]]
    if form != "saved-model":  # its signature has no optional arguments
        assert load(str(path)).run(FEEDS, ["output"])[0].tolist() == [[[1, 2]]] * 3
    if form == "onnx":
        assert [one.name for one in onnxruntime.InferenceSession(path).get_inputs()] == list(FEEDS)


def test_a_dataset_may_have_the_key_or_lack_it():
    net = tflayers.compile({"output": NETWORK["output"] | {"loss": "as_is"}}, EXTERN_DATA)
    plain, shifted = {"data": np.zeros((1, 2))}, {"data": np.zeros((1, 2)), "shift": np.array([2.0, 4.0])}
    assert net.evaluate([shifted])["score"] == 2 * net.evaluate([plain])["score"] > 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": (2,), "default": [1]}, r"shape \(1,\), but the key has \(2,\)"),
        ({"dim": 2, "default": [[1, 2]]}, r"the key has \(None, 2\)"),
        ({"shape": (), "dtype": "int32", "default": 0.5}, "cannot hold"),
        ({"shape": (), "default": "de"}, "option 'default'"),
    ],
)
def test_a_default_must_fit(entry, message):
    with pytest.raises(tflayers.Error, match=f"extern_data 'shift'.*{message}"):
        tflayers.infer({"output": {"class": "copy", "from": "data"}}, EXTERN_DATA | {"shift": entry})
