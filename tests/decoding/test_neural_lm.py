"""Neural language models as scorers."""

import contextlib
import functools
import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.decoding import language_models as lms
from tests.decoding.test_joint import ctc_score, log_softmax
from tests.decoding.test_loop_scorer import same
from tflayers import Error
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding import CtcBeamSearch
from tflayers.inference.neural_lm import LanguageModel

# In another order than the language model's, and with the blank after them.
SPELLING = Spelling.of_names(["a", "<space>", "b"])
SEQS = [{"log_probs": log_softmax(2 * np.random.default_rng(n).normal(size=(n, 4)))} for n in (14, 0, 3, 9)]


@pytest.fixture(scope="module", autouse=True)
def in_folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("lms")):
        Path("lm.txt").write_text("a b\nca\n")
        yield


@functools.cache
def model(name):
    return lms.saved(lms.MODELS[name], name), LanguageModel(name).scorer(SPELLING, 4, 3)


def evaluated(name, labels):
    """The sum of the log-probabilities that `tflayers eval` averages."""
    own = [lms.LABELS.index("a b"[label]) for label in labels] + [lms.END] * (name != "padding")
    seq = {"data": np.array(own, int), "delayed": np.array([lms.START, *own[:-1]])}
    return -model(name)[0].evaluate([seq])["score"] * (len(labels) + 1)


@pytest.mark.parametrize("name", lms.MODELS)
def test_a_sentence_has_the_score_that_eval_gives_it(name):
    found = CtcBeamSearch(beam_size=4).decode(SEQS, [(model(name)[1], 0.1)])
    hypotheses = [beam[at] for beam in found for at in (0, -1)]
    assert max(len(one.labels) for one in hypotheses) > 6
    expected = [evaluated(name, one.labels) for one in hypotheses]
    assert [one.scores[1] for one in hypotheses] == pytest.approx(expected, rel=1e-4)
    assert (model(name)[1]._step is None) == (name == "no_stream")


@pytest.mark.parametrize("predicts_start", [False, True])
def test_a_start_label_of_the_vocabulary_goes_before_each_text(predicts_start):
    with open("pieces.model", "wb") as file:
        trainer = pytest.importorskip("sentencepiece").SentencePieceTrainer
        trainer.train(sentence_iterator=iter(["a b"]), model_writer=file, model_type="char", minloglevel=2)
    network = lms.LSTM if predicts_start else lms.modules(lms.Recurrent, lms.slicing)
    settings = lms.settings(network, delayed=predicts_start)
    settings["train"]["orth_vocab"] = {"model_file": "pieces.model", "add_bos": True, "add_eos": True}
    net = lms.saved(settings, "pieces")
    lm = LanguageModel("pieces")
    scorer = lm.scorer(Spelling.of_names(lm.chosen.data.spellings["data"].labels[3:]), 4, 3)
    for best, *_ in CtcBeamSearch().decode(SEQS, [(scorer, 0.1)]):
        text = np.array([1, *(label + 3 for label in best.labels), 2])
        score = net.evaluate([{"data": text, "delayed": np.array([1, *text[:-1]])}])["score"]
        assert best.scores[1] == pytest.approx(-score * (len(text) - 1 + predicts_start), rel=1e-4)
    assert scorer._step is not None


def test_a_wide_beam_equals_exhaustive_search():
    (found,), expected = CtcBeamSearch(beam_size=50).decode(SEQS[2:3], [(model("lstm")[1], 0.7)]), {}
    for text in (text for length in range(4) for text in itertools.product(range(3), repeat=length)):
        if (own := ctc_score(SEQS[2]["log_probs"], text, 3)) > -np.inf:
            expected[text] = own + 0.7 * evaluated("lstm", text)
    assert {tuple(one.labels): one.score for one in found} == pytest.approx(expected, abs=1e-4)


def test_it_obeys_the_alone_rule_without_its_cache_too(monkeypatch):
    scorers = [(model("transformer")[1], 0.3)]
    together = CtcBeamSearch().decode(SEQS, scorers)
    monkeypatch.setattr("tflayers.decoding.neural_lm._CACHED_BYTES", 0)
    same([CtcBeamSearch().decode([seq], scorers)[0] for seq in SEQS[1:]], together[1:])


def test_an_end_label_of_ctc_is_not_scored_twice():
    model("lstm")
    scorer = LanguageModel("lstm").scorer(Spelling.of_names(["</s>", "a"]), 3, 2)
    ((best, *_),) = CtcBeamSearch().decode([{"log_probs": log_softmax(99 * np.eye(3)[[1, 0]])}], [(scorer, 1)])
    assert (best.labels, best.scores[1]) == ([1, 0], pytest.approx(evaluated("lstm", [0]), rel=1e-5))


BACKWARDS = {"class": "rec", "unit": "lstm", "from": "embed", "n_out": 4, "direction": -1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lms.settings(lms.plain(lstm=BACKWARDS), delayed=True), "not causal"),
        (lms.settings(lms.plain("data", same={"class": "copy", "from": "embed"})), "not causal"),
        (lms.settings(lms.LSTM, delayed=True, seq_postfix=[]), "do not end in one end label"),
        (
            lms.settings(
                {"network": {"output": {"class": "softmax", "from": "data", "loss": "ctc", "target": "data"}}}
            ),
            "no loss 'ce'",
        ),
    ],
)
def test_what_is_no_language_model_is_refused(settings, message):
    lms.saved(settings, "refused")
    with pytest.raises(Error, match=message):
        LanguageModel("refused").scorer(SPELLING, 4, 3)


def test_labels_that_it_lacks_are_named():
    model("lstm")
    with pytest.raises(Error, match="lacks 2 of the acoustic model's 4 labels: 'A', 'd'"):
        LanguageModel("lstm").scorer(Spelling.of_names(["a", "A", "d", "<unk>"]), 5, 4)


def test_arrays_show_the_start_and_the_end_label():
    texts = [[5, 0, lms.END], [2, lms.END]]
    keys = {key: {"vocab": {"labels": lms.LABELS, "unknown_label": None}} for key in ("data", "delayed")}
    seqs = [{"data": np.array(text), "delayed": np.array([lms.START, *text[:-1]])} for text in texts]
    _, scorer = model("lstm")
    changes = {"extern_data": keys, "dev": seqs, "train": seqs, "load": "lstm/weights", "allow_mismatch": list(keys)}
    Path("arrays.py").write_text(f"from numpy import array\nglobals().update({lms.MODELS['lstm'] | changes!r})")
    same(
        *(
            CtcBeamSearch().decode(SEQS, [(one, 1)])
            for one in (LanguageModel("arrays.py").scorer(SPELLING, 4, 3), scorer)
        )
    )
