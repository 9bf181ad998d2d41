"""A search during training, and the expected loss over its beam."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.loops.decoders import EXTERN_DATA, decoder, sequences
from tflayers import Error
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.metrics import edit_distance
from tflayers.runtime.batch import check_sequences, make_batch
from tflayers.runtime.objective import ports_of, scores_of

THREE = {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True}}
PLAIN = {"norm_scores_stop_gradient": False, "divide_beam_size": False, "subtract_average_loss": False}


def expected(cost="edit_distance", source="extra.search:decoder", **options):
    cost = {"class": cost} if isinstance(cost, str) else cost
    return {"class": "copy", "from": source, "loss": "expected_loss", "loss_opts": {"loss": cost, **options}}


def bigram(**choice):
    """Its beam is wider than the 15 sequences of up to three steps."""
    unit = {
        "after": {"class": "linear", "from": "prev:output", "n_out": 3, "with_bias": False},
        "logits": {"class": "combine", "kind": "add", "from": ["after", "base:mean"]},
        "output": {"class": "choice", "from": "logits", "input_type": "logits", "beam_size": 17, **choice},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    return {
        "mean": {"class": "reduce", "mode": "mean", "axes": "T", "from": "data"},
        "decoder": {"class": "rec", "from": [], "unit": unit, "max_seq_len": 3, "include_eos": True},
        "output": {"class": "decide", "from": "decoder"},
    }


EVERY = [y for n in (1, 2, 3) for y in itertools.product(range(3), repeat=n) if all(y[:-1]) and (n == 3 or not y[-1])]
SEQS = [
    {"data": np.random.default_rng(n).normal(size=(n, 3)), "classes": y} for n, y in [(2, [1, 2, 0]), (4, [0]), (1, [])]
]


def scores_by_enumeration(table, seq, exponent):
    logits = table + seq["data"].mean(0)
    log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    return np.array([log_probs[[0, *y[:-1]], y].sum() / len(y) ** exponent for y in EVERY])


def reference(table, start, seq, exponent, options):
    """What has no gradient is computed from `start`."""
    scores, fixed = (scores_by_enumeration(one, seq, exponent) for one in (table, start))
    costs = np.array([edit_distance(y, seq["classes"]) for y in EVERY], float)
    if options.get("norm_scores", True):
        stopped = options.get("norm_scores_stop_gradient", True)
        scores, fixed = scores - np.logaddexp.reduce(fixed if stopped else scores), fixed - np.logaddexp.reduce(fixed)
    total = np.exp(scores) @ (costs - costs.mean() * options.get("subtract_average_loss", True))
    total += np.exp(fixed).sum() * costs.mean() * options.get("loss_correction_grad_only", False)
    return total / (17 if options.get("divide_beam_size", True) else 1)


@pytest.mark.parametrize(
    ("choice", "exponent", "losses"),
    [
        ({"length_normalization": False}, 0, [{}, PLAIN]),
        ({"length_normalization_exponent": 0.5}, 0.5, [{"norm_scores": False}, {"loss_correction_grad_only": True}]),
        ({"search": True}, 1, [PLAIN]),
    ],
)
def test_the_expected_loss_and_its_gradient_by_enumeration(choice, exponent, losses):
    layers = {f"loss{n}": expected(**options) | {"loss_scale": n + 1} for n, options in enumerate(losses)}
    net = tflayers.compile(bigram(**choice) | layers, THREE)
    start = np.random.default_rng(0).normal(size=(3, 3))
    net.set_params({"decoder/rec/after/W": start})

    def total(table):
        return sum((n + 1) * reference(table, start, s, exponent, one) for n, one in enumerate(losses) for s in SEQS)

    loss, gradients = net.gradients(SEQS)
    assert loss == pytest.approx(total(start), rel=1e-4)
    slopes = [(total(start + step) - total(start - step)) / 2e-5 for step in 1e-5 * np.eye(9).reshape(9, 3, 3)]
    np.testing.assert_allclose(gradients["decoder/rec/after/W"].ravel(), slopes, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("feedback", "cheating"), [(True, False), (False, "exclusive")])
def test_gradients_add_up_over_sequences(feedback, cheating):
    network = decoder(feedback=feedback, choice={"cheating": cheating})
    network["decoder"]["unit"]["prob"]["loss_scale"] = 0
    net, seqs = tflayers.compile(network | {"risk": expected(**PLAIN)}, EXTERN_DATA), sequences()
    assert net.plan.params == tflayers.infer(network, EXTERN_DATA).params
    (loss, gradients), alone = net.gradients(seqs), [net.gradients([seq]) for seq in seqs]
    assert loss == pytest.approx(sum(one for one, _ in alone), rel=1e-5)
    assert np.abs(gradients["encoder/W"]).max() > 1e-3
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, sum(one[name] for _, one in alone), atol=1e-4, equal_nan=False)


def test_a_search_of_its_own_shares_the_parameters_and_gives_its_scores():
    network = bigram(length_normalization=False)
    unit = bigram(length_normalization=False, beam_size=2)["decoder"]["unit"] | {
        "sum": {"class": "choice_get_beam_scores", "from": "output"},
        "before": {"class": "choice_get_beam_scores", "from": "prev:output"},
        "parent": {"class": "choice_get_src_beams", "from": "output"},
    }
    unit["after"]["trainable"], network["decoder"]["unit"]["after"]["is_output_layer"] = False, True
    layers = {
        "extra.search:decoder": network["decoder"] | {"unit": unit},
        "kept": {"class": "decide_keep_beam", "from": "extra.search:decoder"},
        "score": {"class": "choice_get_beam_scores", "from": "kept"},
        "best": {"class": "decide", "from": "kept", "loss": "search_score"},
        **{name: {"class": "copy", "from": f"extra.search:decoder/{name}"} for name in ("sum", "before", "parent")},
    }
    with pytest.warns(tflayers.NetworkWarning, match="'trainable' has no effect.*Give it to 'decoder/after'"):
        net = tflayers.compile({name: one | {"is_output_layer": True} for name, one in layers.items()} | network, THREE)
    table = np.log([[0.1, 0.5, 0.4], [0.3, 0.35, 0.35], [0.9, 0.05, 0.05]])
    net.set_params({"decoder/rec/after/W": table})
    seqs = [{"data": np.zeros((1, 3))}]
    (found,) = net.run(seqs, ["best", "best/score", "score", "sum", "before", "parent"])
    assert (found["best"].tolist(), found["parent"].tolist()) == ([2, 0], [0, 1])
    np.testing.assert_allclose(np.exp([*found["before"], *found["sum"]]), [1, 0.4, 0.4, 0.36], rtol=1e-5)
    loss, gradients = net.gradients(seqs)
    assert -loss == pytest.approx(np.log(0.36)) == found["score"] == found["best/score"]
    np.testing.assert_allclose(
        gradients["decoder/rec/after/W"], [[0.1, 0.5, -0.6], [0] * 3, [-0.1, 0.05, 0.05]], atol=1e-6
    )


@pytest.mark.parametrize("is_written", [False, True])
def test_a_second_version_repeats_its_layers_options_without_a_warning(is_written):
    network = decoder()
    network["decoder"]["unit"]["prob"] |= {"trainable": False, "L2": 0.1}
    network |= {"extra.search:decoder": network["decoder"]} if is_written else {}
    plan = tflayers.infer(network | {"risk": expected()}, EXTERN_DATA)
    assert not plan.warnings
    assert [one.path for one in plan.objectives] == ["decoder/prob", "risk"]


def test_a_cost_of_ones_own():
    distance = {"class": "edit_distance", "a": "extra.search:decoder", "b": "data:classes"}
    layers = {"distance": distance, "own": expected("as_is", "distance", **PLAIN)}
    net = tflayers.compile(bigram() | layers | {"built_in": expected(**PLAIN) | {"loss_scale": -0.5}}, THREE)
    table = net.get_params()["decoder/rec/after/W"]
    assert net.gradients(SEQS)[0] == pytest.approx(sum(reference(table, table, s, 1, PLAIN) for s in SEQS) / 2, 1e-4)


def measure(loss, vocab, **options):
    """Returns a function from pairs of a hypothesis and a reference to their score."""
    labels = {"vocab": vocab}
    layer = {"class": "copy", "loss": loss, "loss_opts": options}
    net = tflayers.compile({"output": layer}, {"data": labels, "classes": labels})
    objectives = net.plan.objectives
    program = net.program("s", net.plan, ports_of(objectives), lambda lowering: scores_of(lowering, objectives)[0])

    def score(pairs):
        seqs = [{"data": np.array(found, int), "classes": np.array(wanted, int)} for found, wanted in pairs]
        return program(make_batch(program.inputs, check_sequences(seqs)), (0, 0))

    return score


@pytest.mark.parametrize(
    "vocab",
    [
        {"class": "CharacterTargets", "labels": ["</s>", " ", "a", "b", "é"], "seq_postfix": [0]},
        {"labels": ["a", "b", "a@@", "b@@", "ab"], "seq_postfix": [1, 0]},
        {"labels": ["</s>", "▁a", "▁", "a", "b"]},
    ],
    ids=["characters", "bpe", "pieces"],
)
def test_word_errors_are_those_of_the_text(vocab):
    score, text = measure("edit_distance", vocab, unit="words"), Vocabulary.create_vocab(**vocab).text
    labels = st.lists(st.integers(0, 4), max_size=7)

    @given(st.lists(st.tuples(labels, labels), min_size=1, max_size=3))
    @settings(max_examples=60)
    def check(pairs):
        words, found = [[text(one).split() for one in pair] for pair in pairs], score(pairs)
        assert found.errors == sum(edit_distance(*pair) for pair in words)
        assert found.count == sum(len(wanted) for _, wanted in words)

    check()


def test_bleu():
    cases = [
        ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], 1),
        ([1, 2, 3, 6, 5], [1, 2, 3, 4, 5], (4 / 5 * 2 / 4 * 1 / 3 * 0.5 / 2) ** 0.25),
        ([1, 2], [1, 2, 3, 4, 5], np.exp(1 - 5 / 2)),
        ([1, 1, 1, 1, 2], [1, 1, 2], (3 / 5 * 2 / 4 * 1 / 3 * 0.5 / 2) ** 0.25),
        ([3], [1, 2], 0.5**0.25 / np.e),
        ([], [1], 0),
    ]
    score = measure("bleu", {"labels": list("abcdefg")})
    for *pair, wanted in cases:
        assert score([pair]).errors == pytest.approx(-wanted, abs=1e-6)
    together = score([case[:2] for case in cases])
    assert (together.errors, together.count) == (pytest.approx(-sum(case[2] for case in cases)), len(cases))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (expected(source="decoder"), "needs the hypotheses of a search.*'extra.search:<its name>'"),
        (expected(source="extra.search:decodr"), "unknown layer 'extra.search:decodr'. Did you mean 'decoder'"),
        (expected("ce"), "'ce' gives no cost"),
        (expected(loss_kind="value"), "Set 'loss_kind' to 'error'"),
        (expected({"class": "bleu", "scale": 2}), "'scale' has no meaning"),
        (expected({"class": "edit_distance", "unit": "words"}), "Give 'classes' in extern_data the option 'vocab'"),
        ({"class": "copy", "from": "extra.search:decoder", "loss": "edit_distance"}, "Use the loss 'expected_loss'"),
        ({"class": "copy", "from": "mean", "loss": "search_score"}, "Put the loss on a decide layer"),
        ({"class": "choice_get_beam_scores", "from": "decoder", "loss": "as_is"}, "has no hypotheses"),
        ({"class": "choice_get_src_beams", "from": "extra.search:decoder", "is_output_layer": True}, "belongs inside"),
    ],
)
def test_mistakes_are_named(layer, message):
    with pytest.raises(Error, match=f"layer 'risk'.*{message}"):
        tflayers.infer(bigram() | {"risk": layer}, THREE)
