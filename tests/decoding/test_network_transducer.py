"""Searches with a network's transducer, against the logits that it gives for the whole lattice."""

import functools
import itertools

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.layers.transducer_reference import log_softmax, over_all_paths
from tflayers import Dim, Error, batch_dim
from tflayers.compiler.transducer_search import plan_transducer_search
from tflayers.decoding import TransducerGreedy

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 2, "sparse": True}, "speaker": {"shape": (4,)}}
ATTENTION = {"class": "self_attention", "n_out": 4, "total_key_dim": 4, "num_heads": 1, "attention_left_only": True}
CELL = {"output": {"class": "linear", "from": ["data:source", "prev:output"], "n_out": 4, "activation": "tanh"}}
MOST = 2


def transducer(predictor, **loss_opts):
    loss_opts = loss_opts or {"max_labels_per_frame": MOST}
    head = {"class": "transducer", "from": "data", "target": "classes", "predictor_dim": 4, "joiner_dim": 5}
    return {"output": head | {"predictor": predictor, "loss_opts": loss_opts}}


def with_speaker():
    """Layers of the user's own. The predictor and the joiner both read one vector for each sequence."""
    add = {"class": "combine", "kind": "add", "allow_broadcast_all_sources": True}
    return {
        "encoder": {"class": "linear", "from": "data", "n_out": 4},
        "embedding": {"class": "linear", "from": "data:classes", "n_out": 4},
        "history": {"class": "prefix_in_time", "from": "embedding"},
        "adapted": add | {"from": ["history", "data:speaker"]},
        "predictor": {"class": "rec", "unit": "gru", "n_out": 4, "from": "adapted"},
        "joint": add | {"from": ["encoder", "predictor", "data:speaker"]},
        "hidden": {"class": "activation", "from": "joint", "activation": "tanh"},
        "output": {"class": "linear", "from": "hidden", "loss": "transducer", "target": "classes"}
        | {"loss_opts": {"max_labels_per_frame": MOST}},
    }


NETWORKS = {  # each with the labels that a hypothesis must keep
    "last two": (transducer(2), 2),
    "one label a frame": (transducer(3, one_label_per_frame=True), 3),
    "lstm": (transducer("lstm"), 1),
    "loop": (transducer({"output": {"class": "rec", "from": "data", "unit": CELL}}), 1),
    "attention": (transducer({"output": ATTENTION | {"from": "data"}}), None),
    "speaker": (with_speaker(), 1),
}


def randomised(net):
    rng = np.random.default_rng(1)
    net.set_params({name: rng.normal(size=shape) for name, shape in net.plan.params.items()})
    return net


@functools.cache
def compiled(name):
    return randomised(tflayers.compile(NETWORKS[name][0], EXTERN_DATA))


def sequences(*lengths):
    rng = np.random.default_rng(0)
    return [{"data": 2 * rng.normal(size=(n, 3)), "speaker": rng.normal(size=4)} for n in lengths]


def lattices(net, seqs, texts, layer="output"):
    given = [seq | {"classes": np.array(text, np.int32)} for seq, text in zip(seqs, texts, strict=True)]
    return [log_softmax(one[layer].astype(np.float64)) for one in net.run(given, [layer])]


def greedy_path(lattice, by_frame):
    """Each label with its frame and probability. It is right if the lattice is that of these very labels."""
    path = []
    for frame, cells in enumerate(lattice):
        for _ in range(1 if by_frame else MOST):
            if (label := int(cells[len(path)].argmax())) == cells.shape[1] - 1:
                break
            path.append((label, frame, pytest.approx(np.exp(cells[len(path), label]), abs=1e-4)))
    return path


def assert_sums_all_paths(net, seq, beam, layer="output", **options):
    texts = [text for length in range(MOST + 1) for text in itertools.product(range(2), repeat=length)]
    scores = {tuple(one.labels): one.score for one in beam}
    for text, lattice in zip(texts, lattices(net, [seq] * len(texts), texts, layer), strict=True):
        assert scores[text] == pytest.approx(-over_all_paths(lattice, list(text), **options)[0], abs=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_greedy_search_in_the_graph_and_outside_follows_the_lattice(name):
    net, seqs, parts = compiled(name), sequences(7, 0, 20, 1), ("labels", "label_frames", "label_probabilities")
    assert plan_transducer_search(net.plan, "output").context == NETWORKS[name][1]
    found = [beam[0] for beam in net.search(seqs, decoder=TransducerGreedy())]
    in_graph = net.run(seqs, [f"output/{part}" for part in parts])
    assert len(found[2].labels) > 4
    for one, arrays, lattice in zip(found, in_graph, lattices(net, seqs, [one.labels for one in found]), strict=True):
        wanted = greedy_path(lattice, name == "one label a frame")
        assert list(zip(one.labels, one.frames, one.probabilities, strict=True)) == wanted
        assert list(zip(*arrays.values(), strict=True)) == wanted


@pytest.mark.parametrize("name", NETWORKS)
def test_a_wide_beam_gives_each_text_the_probability_of_all_its_paths(name):
    net, seqs = compiled(name), sequences(3, 2)
    for seq, beam in zip(seqs, net.search(seqs, beam_size=500), strict=True):
        assert_sums_all_paths(net, seq, beam, one_label_per_frame=name == "one label a frame")


def test_the_blank_penalty_acts_as_a_lower_bias_would():
    network = transducer(2, max_labels_per_frame=MOST, blank_penalty=1.5)
    net, seqs = randomised(tflayers.compile(network, EXTERN_DATA)), sequences(12)
    bias = net.get_params()["output/logits/b"]
    net.set_params({"output/logits/b": bias + np.array([0, 0, 1.5])})
    wanted = compiled("last two").search(seqs, beam_size=1)[0][0]
    (found,) = net.run(seqs, ["output/labels", "output/label_probabilities"])
    assert found["output/labels"].tolist() == wanted.labels
    assert found["output/label_probabilities"] == pytest.approx(wanted.probabilities, abs=1e-5)


def test_the_reported_error_is_that_of_greedy_search():
    net, seqs = compiled("last two"), sequences(7, 3)
    first, second = (beam[0].labels for beam in net.search(seqs, decoder=TransducerGreedy()))
    texts = [np.array(first, np.int32), np.array([*second, 0, 1], np.int32)]
    given = [seq | {"classes": text} for seq, text in zip(seqs, texts, strict=True)]
    assert net.evaluate(given)["error"] == pytest.approx(2 / sum(map(len, texts)))


@pytest.mark.parametrize(("name", "path"), [("lstm", "net.onnx"), ("attention", "net.onnx"), ("last two", "net.pb")])
def test_an_export_has_its_search(name, path, tmp_path):
    net, seqs = compiled(name), [{"data": seq["data"]} for seq in sequences(9, 0, 4)]
    net.export(tmp_path / path)
    exported = tflayers.load(tmp_path / path).run(seqs)
    assert [one["output"].tolist() for one in exported] == [one[0].labels for one in net.search(seqs, beam_size=1)]


@pytest.mark.parametrize("predictor", [2, "lstm"])
def test_modules_search_and_stream(predictor, tmp_path):
    time, places, features, classes = Dim(None, name="time"), Dim(None, name="places"), Dim(3), Dim(2)
    extern_data = {
        "data": {"dims": [batch_dim, time, features]},
        "classes": {"dims": [batch_dim, places], "sparse_dim": classes},
    }

    def model():
        own = rf.Transducer(features, classes, predictor=predictor, predictor_dim=4, max_labels_per_frame=MOST)
        # The loss depends on the batch norm's updates. The search must not, and an export folds them away.
        own.linear, own.norm = rf.Linear(features, features), rf.BatchNorm(features)
        return own

    def train_step(*, model, extern_data):
        labels = {"targets": extern_data["classes"], "targets_spatial_dim": places}
        model(model.norm(model.linear(extern_data["data"])), spatial_dim=time, **labels).mark_as_loss("rnnt")

    net = randomised(tflayers.compile(rf.to_network(model, train_step, extern_data, behavior_version=24), extern_data))
    net.set_params({"norm.running_variance": np.full(3, 2.0)})
    seq = {"data": sequences(2)[0]["data"]}
    assert_sums_all_paths(net, seq, net.search([seq], "rnnt", beam_size=500)[0], "rnnt")
    net.export(tmp_path / "step.onnx", layers="rnnt", streaming=True, search=True)  # which compares with offline search


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": {"class": "cumsum", "from": "joint", "axis": "stag:data"}}, "'hidden' .* cell by cell"),
        ({"predictor": {"class": "eval", "from": "adapted", "eval": "tf.cumsum(source(0), 1)"}}, "one label after"),
    ],
)
@pytest.mark.filterwarnings("ignore::tflayers.errors.NetworkWarning")
def test_what_cannot_be_searched_says_why(changes, message):
    plan = tflayers.infer(with_speaker() | changes, EXTERN_DATA)
    assert "output/labels" not in plan.ports
    with pytest.raises(Error, match=f"the transducer 'output' cannot be searched.*{message}"):
        plan_transducer_search(plan, "output")


@pytest.mark.parametrize(("name", "message"), [("attention", "keeps every label"), ("speaker", "give 'speaker' to")])
def test_what_cannot_stream_says_why(name, message, tmp_path):
    with pytest.raises(Error, match=message):
        compiled(name).export(tmp_path / "step.onnx", streaming=True, search=True)
