"""The CTC prefix scorer, and joint decoding with it."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
import tflayers.frontend as rf
from tests.decoding.scorers import History
from tests.decoding.test_loop_scorer import SEQS, same
from tests.loops import test_modules as modules
from tests.loops.decoders import EXTERN_DATA, decoder
from tflayers import Dim, Error
from tflayers.api.network import load_selected
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.config.loading import config_from_settings
from tflayers.decoding import BeamSearch, CtcPrefixScorer
from tflayers.decoding.search import ctc_beside, make_search


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def texts_of(log_probs, blank):
    """Each label sequence's log-probability, from all paths."""
    found = {}
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        text = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        found[text] = np.logaddexp(found.get(text, -np.inf), log_probs[range(len(path)), path].sum())
    return found


def ctc_score(log_probs, labels, blank):
    """The forward algorithm, frame by frame."""
    states = np.array([blank, *itertools.chain(*((label, blank) for label in labels))])
    may_skip = np.array([at > 1 and states[at] != states[at - 2] for at in range(len(states))])
    paths = np.where(np.arange(len(states)) == 0, 0.0, -np.inf)
    for frame in log_probs:
        one, two = (np.concatenate([[-np.inf] * n, paths])[: len(paths)] for n in (1, 2))
        paths = np.logaddexp.reduce([paths, one, np.where(may_skip, two, -np.inf)]) + frame[states]
    return np.logaddexp.reduce(paths[-2:])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.sampled_from([(3, 3, 2, -1), (3, 4, 0, -1), (3, 3, 1, 0), (3, 3, 0, 0), (4, 3, 3, 1)]),
    st.sampled_from([1, 30, 900]),
    st.integers(0, 3),
)
def test_each_prefix_has_the_probability_of_all_texts_that_start_with_it(lengths, layout, sharpness, steps):
    (classes, own, end, blank), rng = layout, np.random.default_rng(lengths)
    arrays = [log_softmax(sharpness * rng.normal(size=(length, own))) for length in lengths]
    seqs, texts = [{"log_probs": one} for one in arrays], [texts_of(one, blank % own) for one in arrays]
    search = BeamSearch(beam_size=100, end_label=end, max_steps=steps, length_normalization=False)
    for found, known in zip(search.decode(seqs, [(CtcPrefixScorer(classes, end, blank), 1)]), texts, strict=True):
        expected = {}
        for length in range(steps + 1):
            for word in itertools.product(set(range(classes)) - {end}, repeat=length):
                fitting = [text for text in known if text[:length] == word] if length == steps else [word, (*word, end)]
                expected[word] = np.logaddexp.reduce([-np.inf, *(known.get(text, -np.inf) for text in fitting)])
        expected = {word: score for word, score in expected.items() if score > -np.inf}
        assert {tuple(one.labels): one.score for one in found} == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("sharpness", [1, 200])
def test_an_unlikely_text_on_a_long_input_keeps_its_precision(sharpness):
    rng = np.random.default_rng(0)
    log_probs, labels = log_softmax(sharpness * rng.normal(size=(1500, 6))), rng.integers(0, 5, 60).tolist()
    scorer, total = CtcPrefixScorer(6, end_label=5), 0
    state = scorer.initial_state([{"log_probs": log_probs}])
    for last, label in itertools.pairwise([-1, *labels, 5]):
        scores, state = scorer.step(state, np.array([last]))
        assert np.logaddexp.reduce(scores[0]) == pytest.approx(0, abs=1e-6)
        total += scores[0, label]
    assert total == pytest.approx(ctc_score(log_probs, labels, 5), rel=1e-10)


def test_probabilities_of_zero_give_no_nan():
    with np.errstate(divide="ignore"):
        seqs = [{"log_probs": np.log(np.eye(3)[[0, 0, 2, 0, 1, 2]])}]
    (found,) = BeamSearch(end_label=2, max_steps=9).decode(seqs, [(CtcPrefixScorer(3, 2), 1)])
    assert (found[0].labels, found[0].score) == ([0, 0, 1], pytest.approx(0, abs=1e-9))


CTC = {"class": "softmax", "from": "encoder", "loss": "ctc", "forward_weights_init": "random_normal(stddev=2)"}


@pytest.fixture(scope="module")
def net():
    return tflayers.compile(decoder(max_seq_len=3) | {"ctc": CTC}, EXTERN_DATA)


@pytest.mark.parametrize(("weight", "lm_weight"), [(0.3, 0), (0.3, 0.4), (1, 0.4)])
def test_a_wide_beam_equals_exhaustive_search(net, weight, lm_weight):
    lm = History(4)
    words = [word for length in range(3) for word in itertools.product((1, 2, 3), repeat=length)]
    results = net.search(SEQS, scorers=[(lm, lm_weight)], decoding={"beam": 50, "ctc_weight": weight})
    for seq, found in zip(SEQS, results, strict=True):
        forced, expected = net.run([seq | {"classes": [*word, 0]} for word in words], ["decoder/prob", "ctc"]), {}
        for word, result in zip(words, forced, strict=True):
            own = np.log(result["decoder/prob"][range(len(word) + 1), [*word, 0]]).sum()
            ctc = np.logaddexp(*(ctc_score(np.log(result["ctc"]), text, 4) for text in (word, (*word, 0))))
            scores = np.array([own, ctc, lm.of(seq, (*word, 0))]) / (len(word) + 1)
            if ctc > -np.inf:
                expected[word] = pytest.approx([scores @ [1 - weight, weight, lm_weight], *scores], abs=1e-4)
        assert {tuple(one.labels): [one.score, *one.scores] for one in found if not one.cut_off} == expected


def test_it_obeys_the_alone_rule(net):
    decoding = {"ctc_weight": 0.5}
    alone = [net.search([seq], decoding=decoding)[0] for seq in SEQS]
    same(net.search([*SEQS, {"data": np.full((9, 3), np.nan)}], decoding=decoding), [*alone, []])
    same(net.search(SEQS, decoding={"ctc_weight": 0}), net.search(SEQS, beam_size=3))


def test_the_ctc_loss_of_modules_is_found():
    class Model(modules.Decoder):
        def __init__(self):
            super().__init__(True)
            self.ctc = rf.Linear(modules.HIDDEN, Dim(5))

    def train_step(*, model, extern_data, **_):
        modules.train_step(model=model, extern_data=extern_data)
        logits, dims = model.ctc(rf.tanh(model.encoder(extern_data["data"]))), (modules.TIME, modules.SPELLING)
        given = dict(zip(("input_spatial_dim", "targets_spatial_dim"), dims, strict=True))
        rf.ctc_loss(logits=logits, targets=extern_data["classes"], blank_index=4, **given).mark_as_loss("ctc")

    steps = {"train_step": train_step, "forward_step": modules.forward_step}
    settings = {"get_model": lambda **_: Model(), "extern_data": modules.EXTERN_DATA, "behavior_version": 24}
    net = load_selected(SelectedCheckpoint(config_from_settings(settings | steps), None, None))
    (joint,), (ctc,) = net.search(SEQS[1:2], decoding={"ctc_weight": 1}), net.search(SEQS[1:2], "ctc", beam_size=50)
    scores = {tuple(one.labels): one.score for one in ctc}
    for one in joint:
        whole = np.logaddexp(*(scores.get(tuple(text), -np.inf) for text in (one.labels, one.labels[:-1])))
        assert one.score * len(one.labels) == pytest.approx(whole, abs=1e-5)
    assert len(joint) == 3


def test_the_last_ctc_layer_on_the_same_target_is_taken():
    deeper = {"more": {"class": "linear", "from": "encoder", "n_out": 2}, "last": CTC | {"from": "more"}}
    other = {"most": {"class": "linear", "from": "more", "n_out": 2}, "other": CTC | {"from": "most", "target": "b"}}
    plan = tflayers.infer(
        decoder() | {"ctc": CTC} | deeper | other, EXTERN_DATA | {"b": EXTERN_DATA["classes"]}, search=True
    )
    assert ctc_beside(plan, "output").path == "last"


@pytest.mark.parametrize(
    ("network", "layer", "message"),
    [(decoder(), "output", "needs a layer with the loss 'ctc'"), (decoder() | {"ctc": CTC}, "ctc", "is CTC alone")],
)
def test_a_weight_that_cannot_apply_is_refused(network, layer, message):
    with pytest.raises(Error, match=f"--ctc-weight .*{message}"):
        make_search(tflayers.infer(network, EXTERN_DATA, search=True), layer, ctc_weight=0.3)
