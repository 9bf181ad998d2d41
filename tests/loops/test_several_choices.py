"""Searches with more than one choice, against a beam search in NumPy."""

import itertools

import numpy as np
import pytest

import tflayers
from tflayers import Error
from tflayers.lazy import tf

EXTERN_DATA = {
    "data": {"dim": 3},
    "classes": {"dim": 4, "sparse": True},
    "places": {"dim": None, "sparse": True},
}
STEPS = 4
SEQS = [
    {"data": np.random.default_rng(frames).normal(size=(frames, 3)), "classes": labels, "places": places}
    for frames, labels, places in ((5, [1, 3, 2, 0], [0, 2, 2, 4]), (1, [2, 0], [0, 0]), (3, [3, 1, 0], [1, 0, 2]))
]


def linear(source, size, activation="tanh", **options):
    return {"class": "linear", "from": source, "n_out": size, "activation": activation, "with_bias": False, **options}


def hard_attention(place=None, label=None, **loop):
    """In each step, one choice picks a frame of the encoder, and a second one picks a label from that frame."""
    unit = {
        "embed": linear("output", 3),
        "state": linear(["prev:embed", "prev:state", "prev:frame"], 3),
        "energy": {"class": "dot", "from": ["base:pool", "state"], "reduce": "F"},
        "weights": {"class": "softmax_over_spatial", "from": "energy", "axis": "stag:pool"},
        "where": {"class": "reinterpret_data", "from": "weights", "set_axes": {"f": "stag:pool"}},
        "place": {"class": "choice", "from": "where", "target": "places", "beam_size": 3},
        "frame": {"class": "gather_nd", "from": "base:pool", "position": "place"},
        "prob": linear(["state", "frame"], 4, "softmax", loss="ce", target="classes"),
        "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 3, **(label or {})},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    unit["where"] |= {"loss": "ce", "target": "places", "loss_scale": None}
    unit["place"] |= {"length_normalization": False, **(place or {})}
    decoder = {"class": "rec", "from": [], "unit": unit, "target": ["classes", "places"], "include_eos": True}
    return {
        "pool": {"class": "pad", "from": "data", "axes": "T", "padding": (0, 1), "value": 0.5},
        "output": decoder | {"max_seq_len": STEPS} | loop,
    }


def compiled(network, extern_data=EXTERN_DATA):
    net, rng = tflayers.compile(network, extern_data), np.random.default_rng(5)
    net.set_params({name: rng.normal(size=value.shape) for name, value in net.get_params().items()})
    return net


def log_softmax(x):
    return x - np.log(np.exp(x).sum())


class HardAttention:
    """The same network in NumPy. A hypothesis is its score, places, labels and last state."""

    def __init__(self, net, seq):
        self.frames = np.vstack([seq["data"], [0.5] * 3])
        self.w = {name.split("/")[2]: value for name, value in net.get_params().items()}

    def state(self, places, labels, state):
        before = [np.tanh(self.w["embed"][labels[-1]]), state, self.frames[places[-1]]] if labels else [np.zeros(9)]
        return np.tanh(np.concatenate(before) @ self.w["state"])

    def place_scores(self, state):
        return log_softmax(self.frames @ state)

    def label_scores(self, state, place):
        return log_softmax(np.concatenate([state, self.frames[place]]) @ self.w["prob"])

    def search(self, sizes, *, normalised=True, keep_beams=False, forced=None, adds=True):
        beam = [(0.0, (), (), np.zeros(3))]

        def has_ended(one):
            return not forced and one[2][-1:] == (0,)

        def best(candidates, size):
            return sorted(candidates, key=lambda one: -one[0] / max(len(one[2]) * normalised, 1))[:size]

        for step in range(len(forced) if forced else STEPS):
            groups = [[one] for one in beam if has_ended(one)]
            for score, places, labels, old in itertools.filterfalse(has_ended, beam):
                state = self.state(places, labels, old)
                groups.append(
                    [(score + s, (*places, p), labels, state) for p, s in enumerate(self.place_scores(state))]
                )
            groups = [best(group, sizes[0] // sizes[1]) for group in groups] if keep_beams and step else groups
            candidates = []
            for one in best(itertools.chain(*groups), sizes[0]):
                scores = {} if has_ended(one) else dict(enumerate(self.label_scores(one[3], one[1][-1]) * adds))
                scores = {forced[step]: scores[forced[step]]} if forced else scores
                candidates += [(one[0] + s, one[1], (*one[2], label), one[3]) for label, s in scores.items()] or [one]
            beam = best(candidates, sizes[1])
        return [(score / (len(labels) if normalised else 1), places, labels) for score, places, labels, _ in beam]


def assert_found(net, searches):
    results = net.run(SEQS, ["output/place"], search=True)
    for found, result, wanted in zip(net.search(SEQS), results, searches, strict=True):
        assert [tuple(one.labels) for one in found] == [labels for _, _, labels in wanted]
        assert [one.score for one in found] == pytest.approx([score for score, _, _ in wanted], abs=1e-4)
        assert tuple(result["output/place"]) == wanted[0][1]


@pytest.mark.parametrize(
    ("sizes", "keep_beams", "normalised"), [((9, 3), True, True), ((2, 5), False, False), ((4, 4), False, True)]
)
def test_each_choice_prunes_to_its_own_beam(sizes, keep_beams, normalised):
    place = {"beam_size": sizes[0], "keep_beams": keep_beams}
    net = compiled(hard_attention(place, {"beam_size": sizes[1], "length_normalization": normalised}))
    assert_found(
        net, [HardAttention(net, seq).search(sizes, normalised=normalised, keep_beams=keep_beams) for seq in SEQS]
    )


@pytest.mark.parametrize("adds", [None, False])
def test_a_choice_that_follows_its_target_adds_its_score(adds):
    net = compiled(hard_attention(label={"search": False, "add_to_beam_scores": adds}, size_target="classes"))
    options = {"normalised": False, "adds": adds is None}
    assert_found(net, [HardAttention(net, seq).search((3, 3), forced=seq["classes"], **options) for seq in SEQS])


def test_each_choice_is_trained_on_its_own_target():
    net, wanted = compiled(hard_attention()), 0
    for seq in SEQS:
        model, state = HardAttention(net, seq), None
        for step, (place, label) in enumerate(zip(seq["places"], seq["classes"], strict=True)):
            state = model.state(seq["places"][:step], seq["classes"][:step], state)
            wanted -= model.place_scores(state)[place] + model.label_scores(state, place)[label]
    loss, gradients = net.gradients(SEQS)
    assert loss == pytest.approx(wanted, rel=1e-5)
    alone = [net.gradients([seq])[1] for seq in SEQS]
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, sum(one[name] for one in alone), atol=1e-4)
    with pytest.raises(Error, match=r"outside|beyond the end"):
        net.gradients([SEQS[0], SEQS[1] | {"places": [0, 2]}])


def one_step(unit, steps=1, **loop):
    return {"class": "rec", "from": [], "unit": unit, "max_seq_len": steps, **loop}


def scores(values):
    return {"class": "constant", "value": values, "with_batch_dim": True}


def choice(source, size, **options):
    plain = {"input_type": "log_prob", "length_normalization": False}
    return {"class": "choice", "from": source, "beam_size": size, "target": "classes", **plain, **options}


def found_by(network, layer="output"):
    return [(one.labels, round(one.score, 3)) for one in compiled(network).search(SEQS, layer)[1]]


def test_a_choice_combines_the_best_labels_of_several_sources():
    unit = {
        "a": scores([-3.0, -1.0, -2.5, -9.0]),
        "b": scores([-1.0, -1.25, -1.75]),
        "both": choice(["a", "b"], 3, target=["classes", "places"], source_beam_sizes=[3, 2]),
        "output": {"class": "eval", "from": ["both/out_0", "both/out_1"], "eval": "source(0) * 10 + source(1)"},
    }
    net = compiled({"output": one_step(unit)})
    assert [(one.labels, one.score) for one in net.search(SEQS)[0]] == [([10], -2), ([11], -2.25), ([20], -3.5)]
    assert net.run(SEQS)[2]["output"].tolist() == [31, 10, 2]


def test_a_search_goes_on_from_the_hypotheses_of_another():
    table = [[0, 0, 0, 0], [-5, -6, -2, -9], [-0.5, -9, -9, -0.75], [0, 0, 0, 0]]
    second = {
        "table": {"class": "constant", "value": np.float32(table).tolist()},
        "row": {"class": "gather", "from": "table", "axis": 0, "position": "data:source"},
        "output": choice("row", 3),
    }
    network = {
        "first": one_step({"s": scores([-9.0, -1.0, -2.0, -8.0]), "output": choice("s", 2)}),
        "output": {"class": "rec", "from": "first", "unit": second},
        "twice": {"class": "rec", "from": "first", "is_output_layer": True, "unit": {
            "output": {"class": "eval", "from": "data:source", "eval": "source(0) + 1"}
        }},
    }  # fmt: skip
    assert found_by(network) == [([0], -2.5), ([3], -2.75), ([2], -3)]
    network["both"] = {"class": "combine", "kind": "add", "from": ["twice", "output"], "is_output_layer": True}
    assert compiled(network).run(SEQS, ["twice", "both"], search=True)[2] == {"twice": [2], "both": [3]}


def test_hypotheses_with_equal_strings_are_merged():
    def spelled(source, **_):
        return source(0) + tf.gather(["", "a", "b", "ab"], source(1))

    values = [-1.0, -1.5, -2.0, -2.75]
    unit = {
        "s": scores(values),
        "output": choice("s", 64, custom_score_combine="merge_equal", explicit_search_sources=["prev:text"]),
        "text": {"class": "eval", "from": ["prev:text", "output"], "eval": spelled},
    }
    unit["text"]["out_type"] = {"shape": (), "dtype": "string"}
    sums = {}
    for first, second in itertools.product(range(4), repeat=2):
        text = "".join(["", "a", "b", "ab"][label] for label in (first, second))
        sums[text] = np.logaddexp(sums.get(text, -np.inf), values[first] + values[second])
    wanted = sorted((total + value for total in sums.values() for value in values), reverse=True)
    assert [score for _, score in found_by({"output": one_step(unit, 3)})] == pytest.approx(wanted, abs=1e-3)
    with pytest.raises(Error, match="'prev:output/text' holds strings"):
        tflayers.infer({"output": one_step(unit | {"s": linear("prev:text", 4)})}, EXTERN_DATA, search=True)


def test_a_scoring_function_asks_the_network_for_layers_and_the_step():
    def only_the_target(layer, scores_in, scores_base, **_):
        target = layer.network.parent_net.extern_data.data["classes"]
        step = tf.minimum(layer.network.get_rec_step_index(), target.get_sequence_lengths() - 1)
        label = tf.gather(target.placeholder, step, batch_dims=1)
        bonus = tf.reshape(tf.cast(layer.network.get_layer("prev:output").output.placeholder, "float32"), [-1, 2, 1])
        return scores_in + scores_base + tf.one_hot(label, 4, 0.0, -99.0)[:, None] + bonus

    unit = {"s": scores([-1.0] * 4), "output": choice("s", 2, custom_score_combine=only_the_target)}
    assert found_by({"output": one_step(unit, 3)})[0] == ([2, 0, 0], -1)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (hard_attention({"keep_beams": True, "beam_size": 4}), "multiple of the 3 hypotheses"),
        (hard_attention({"add_to_beam_scores": False}), "a choice that searches must"),
        (hard_attention({"source_beam_sizes": [2]}), "for a choice with several sources"),
        (hard_attention({"custom_score_combine": "merge_equal"}), "first of 'explicit_search_sources'"),
        (hard_attention(target=["classes", "nothing"]), "no key 'nothing'"),
        ({"output": linear("data", 4, target=["classes", "places"])}, "only a loop, or a choice"),
        (
            {name: one_step({"s": scores([0.0] * 4), "output": choice("s", 2)}) for name in "ab"}
            | {"output": {"class": "concat", "from": [("a", "T"), ("b", "T")]}},
            "the separate searches 'a'.*'b'",
        ),
    ],
)
def test_errors(network, message):
    with pytest.raises(Error, match=message):
        tflayers.infer(network, EXTERN_DATA, search=True)


def test_a_decoder_in_python_refuses_several_choices():
    with pytest.raises(Error, match="more than one label"):
        compiled(hard_attention()).search(SEQS, beam_size=7)
