"""What an export says of an output's classes."""

import pytest

import tflayers
from tests.loops.decoders import decoder
from tests.networks import linear
from tflayers.decoding.search import with_decoded_labels
from tflayers.export.description import NodeNamer

CLASSES = {"dim": 4, "sparse": True}
EXTERN_DATA = {"data": {"dim": 3}, "words": CLASSES, "classes": CLASSES}
NETWORK = decoder() | {
    "ce": {"class": "softmax", "from": "encoder", "loss": "ce", "target": "words"},
    "ctc": {"class": "softmax", "from": "encoder", "loss": "ctc", "target": "classes"},
    "first": {"class": "softmax", "from": "encoder", "loss": "ctc", "loss_opts": {"blank_index": 0}},
    "log": {"class": "eval", "from": "ctc", "eval": "safe_log(source(0))"},
    "best": {"class": "reduce", "from": "ce", "mode": "argmax", "axes": "F"},
    "copy": {"class": "copy", "from": "data:words"},
    "as_many": linear("ce", 4, is_output_layer=True),
    "declared": linear("ce", 4, is_output_layer=True, target="classes"),
}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("ce", ("words", None, None)),
        ("best", ("words", None, None)),
        ("copy", ("words", None, None)),
        ("log", ("classes", None, 4)),
        ("first", ("classes", None, 0)),
        ("ctc", ("classes", None, None)),
        ("output", ("classes", 0, None)),
        ("declared", ("classes", None, None)),
        ("as_many", (None, None, None)),
        ("encoder", (None, None, None)),
    ],
)
def test_the_vocabulary_follows_the_dim_and_not_its_size(layer, expected):
    plan = tflayers.infer(NETWORK, EXTERN_DATA, search=True)
    plan = with_decoded_labels(plan, ["ctc"]) if layer == "ctc" else plan
    endpoint = NodeNamer(plan, "tflayers", {"words": "abcd", "classes": "efgh"}).output(layer)
    assert (endpoint.vocabulary, endpoint.end_label, endpoint.blank) == expected


def test_a_step_number_that_ends_the_loop_is_no_end_label():
    network = decoder()
    network["decoder"]["unit"]["end"] = {"class": "compare", "from": ":i", "value": 2}
    plan = tflayers.infer(network, EXTERN_DATA, search=True)
    assert NodeNamer(plan, "tflayers", {}).output("output").end_label is None
