import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding.naive_lm import arpa_text, random_ngrams, sentence_log_prob
from tests.decoding.scorers import History
from tflayers import Error
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding import BeamSearch, CtcBeamSearch, TextScorers, read_arpa
from tflayers.decoding.automaton import weighted_sum
from tflayers.errors import NetworkWarning

WORDS = ["a", "b", "ab", "ba", "aab"]
# The labels, and the words of a language model for them.
KINDS = {
    "characters": (Spelling(["a", "b", " "], "characters", " "), WORDS),
    "bpe": (Spelling(["a@@", "a", "b", "b@@"], "words"), WORDS),
    "pieces": (Spelling(["▁a", "b", "▁", "a"], "pieces"), WORDS),
    "pieces of several words": (Spelling(["▁a", "b▁a▁", "b"], "pieces"), WORDS),
    "byte pieces": (Spelling(["Ġa", "b", "Ġ", "a"], "byte_pieces"), WORDS),
    "bytes": (Spelling(["<0xC3>", "<0xA9>", " ", "a", "b"], "characters", " "), ["a", "b", "ab"]),
    "words": (Spelling(["a", "b", "ab", "bb"], "words"), ["a", "b", "ab"]),
}
OWN_UNITS = {
    "characters": ["a", "b", "<space>"],
    "bpe": ["a@@", "a", "b"],
    "pieces": ["▁a", "b", "▁"],
    "words": ["a", "b", "ab"],
}
WEIGHTS = {"lm_weight": 0.7, "word_bonus": 0.9, "boost_weight": 1.3}
LETTERS = [*"abcdefghijklmnopqrstuvwxyz", " "]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(ngrams):
        (path := tmp_path_factory.getbasetemp() / "text.arpa").write_text(arpa_text(ngrams), encoding="utf-8")
        return read_arpa(path)

    return load


def unigrams(*words, unknown=-3):
    return {(word,): (-1, None) for word in ("</s>", *words)} | ({("<unk>",): (unknown, None)} if unknown else {})


def spoken(text, labels=LETTERS, sure=0.9, **doubts):
    """One frame for each label, and a blank after it. `doubts` maps a label to the one that it is taken for."""
    frames = np.full((2 * len(text), len(labels) + 1), (1 - sure) / len(labels))
    frames[1::2, -1] = sure
    for at, name in enumerate(text):
        frames[2 * at, labels.index(name)] = sure * (0.4 if name in doubts else 1)
        if name in doubts:
            frames[2 * at, labels.index(doubts[name])] = sure * 0.6
    return {"log_probs": np.log(frames)}


def best_text(seq, scorers, labels=LETTERS, beam_size=8):
    return "".join(labels[at] for at in CtcBeamSearch(beam_size=beam_size).decode([seq], scorers)[0][0].labels)


@st.composite
def setups(draw):
    kind = draw(st.sampled_from(list(KINDS)))
    spelling, tokens = KINDS[kind]
    units = draw(st.sampled_from([None, "labels"] + ["words"] * 2 * (kind != "words")))
    units = "words" if units == "labels" and kind not in OWN_UNITS else units
    tokens = OWN_UNITS[kind] if units == "labels" else tokens
    unknown = draw(st.sampled_from(["<unk>", "<unk>", None]))
    ngrams = units and random_ngrams(tokens, draw(st.integers(1, 3)), draw(st.integers(0, 99)), unknown)
    words = draw(st.sampled_from([None, None, ["a", "ab"], ["b"]]))
    boost = draw(st.sampled_from([[], ["ab"], ["a b", "b"], ["a a", "a a b"]]))
    weights = WEIGHTS | draw(st.sampled_from([{}, {"word_bonus": 0}, {"word_bonus": -1}, {"lm_weight": 0}]))
    return (
        spelling,
        units,
        ngrams,
        words,
        boost,
        weights | {"unknown_penalty": draw(st.integers(0, 1)) * (units == "words")},
    )


def built(setup, load):
    spelling, units, ngrams, words, boost, weights = setup
    text = TextScorers(spelling, len(spelling.labels) + 1, -1, lm=ngrams and load(ngrams), words=words, boost=boost)
    assert text.lm_units == units
    return text.weighted(**weights)


def expected_score(setup, labels):
    spelling, units, ngrams, allowed, boost, weights = setup
    words, phrases = spelling.text(labels).split(), [phrase.split() for phrase in boost]
    listed = {*(allowed or ()), *itertools.chain(*phrases)}
    if allowed and not listed.issuperset(words):
        return -math.inf
    score = weights["word_bonus"] * len(words)
    for phrase, at in itertools.product(phrases, range(len(words))):
        score += weights["boost_weight"] * len(phrase) * (words[at : at + len(phrase)] == phrase)
    if units and weights["lm_weight"]:
        tokens = words if units == "words" else [name.replace(" ", "<space>") for name in spelling.names(labels)]
        score += weights["lm_weight"] * sentence_log_prob(ngrams, tokens)
    if weights["unknown_penalty"]:
        for word in words:  # the labels' own bytes, where they are no UTF-8
            score -= 0 if word in listed or (word,) in ngrams else len(word.replace("\ufffd", "?").encode())
    return score


def assert_equal(found, expected, weights):
    assert {tuple(one.labels): one.score for one in found} == pytest.approx(
        {labels: score for labels, score in expected.items() if score > -math.inf}
    )
    for one in found:
        assert one.score == pytest.approx(sum(w * s for w, s in zip(weights, one.scores, strict=True) if w))


@pytest.mark.filterwarnings("ignore::tflayers.errors.NetworkWarning")
@settings(max_examples=60)
@given(setups(), st.integers(0, 99), st.booleans())
def test_a_wide_ctc_beam_equals_exhaustive_search(load, setup, seed, with_another):
    classes = len(setup[0].labels) + 1
    log_probs = np.log(np.random.default_rng(seed).dirichlet([1] * classes, 5 if classes < 5 else 4))
    own = {}
    for path in itertools.product(range(classes), repeat=len(log_probs)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != classes - 1)
        own[labels] = own.get(labels, 0) + math.exp(sum(log_probs[at, label] for at, label in enumerate(path)))
    scorers = built(setup, load) + [(Nothing(classes), 1)] * with_another
    (found,) = CtcBeamSearch(beam_size=2000).decode([{"log_probs": log_probs}], scorers)
    expected = {labels: math.log(own[labels]) + expected_score(setup, labels) for labels in own}
    assert_equal(found, expected, [1, *(weight for _, weight in scorers)])


class Nothing(History):
    def step(self, state, labels):
        return np.zeros((len(labels), self.classes)), state


@pytest.mark.filterwarnings("ignore::tflayers.errors.NetworkWarning")
@settings(max_examples=30)
@given(setups())
def test_a_wide_attention_beam_equals_exhaustive_search(load, setup):
    end = len(setup[0].labels)
    model, scorers = History(end + 1), built(setup, load)
    search = BeamSearch(beam_size=2000, end_label=end, max_steps=4, length_normalization=False)
    (found,) = search.decode([{}], [(model, 1), *scorers])
    all_labels = (labels for count in range(4) for labels in itertools.product(range(end), repeat=count))
    expected = {labels: model.of({}, (*labels, end)) + expected_score(setup, labels) for labels in all_labels}
    assert_equal([one for one in found if not one.cut_off], expected, [1, *(weight for _, weight in scorers)])


@pytest.mark.filterwarnings("ignore::tflayers.errors.NetworkWarning")
@settings(max_examples=25)
@given(setups(), st.lists(st.integers(0, 15), max_size=4), st.booleans())
def test_a_sequence_gets_the_result_that_it_gets_alone(load, setup, lengths, with_another):
    classes, rng = len(setup[0].labels) + 1, np.random.default_rng(0)
    seqs = [{"log_probs": np.log(rng.dirichlet([0.5] * classes, length))} for length in lengths]
    more, search = [(Nothing(classes), 1)] * with_another, CtcBeamSearch(beam_size=3)
    alone = [search.decode([seq], built(setup, load) + more)[0] for seq in seqs]
    assert search.decode(seqs, built(setup, load) + more) == alone


@pytest.mark.parametrize("more", [[], [(Nothing(28), 1)]])
def test_a_beam_that_ends_inside_a_word_gives_the_words_before_it(more):
    seq, scorers = (
        spoken("go to extraord"),
        TextScorers(LETTERS, 28, -1, words=["go", "to", "extraordinary"]).weighted(),
    )
    ((found,),) = CtcBeamSearch(beam_size=1).decode([seq], scorers + more)
    assert ("".join(LETTERS[at] for at in found.labels), found.cut_off) == ("go to ", True)
    assert found.frames == [0, 2, 4, 6, 8, 10]
    one_path = 20 * math.log(0.9) + 8 * math.log(0.1 / 27)
    assert one_path < found.score == found.scores[0] < one_path + 3


@pytest.mark.filterwarnings("ignore::tflayers.errors.NetworkWarning")
@settings(max_examples=40)
@given(setups(), st.lists(st.integers(0, 99), max_size=8), st.sampled_from([1, 0.3, -0.5]))
def test_single_labels_rows_and_totals_agree(load, setup, labels, factor):
    scorers = [(scorer, factor * weight) for scorer, weight in built(setup, load)]
    end = len(setup[0].labels)
    labels, joint = [label % end for label in labels], weighted_sum(scorers)
    for scorer, _ in scorers:
        state, total = scorer.start, 0
        for label in labels:
            row = [*(scorer.follow(state, one)[0] for one in range(end)), scorer.end(state)]
            assert scorer.row(state) == pytest.approx(row)
            total, state = total + row[label], scorer.follow(state, label)[1]
        assert total + scorer.end(state) == pytest.approx(scorer.total(labels))
    state, total = joint.start, 0
    for label in labels:
        score, state = joint.follow(state, label)
        total += score
    parts = [(weight, scorer.total(labels)) for scorer, weight in scorers if weight]
    assert total + joint.end(state) == pytest.approx(sum(w * one if one > -math.inf else one for w, one in parts))


@settings(max_examples=30)
@given(st.integers(0, 99), st.integers(1, 16), st.sampled_from([1, 2, 4, 90]), st.sampled_from([1, 5, 300]))
def test_both_forms_of_the_ctc_search_agree_without_a_language_model(seed, beam_size, classes, sharpness):
    seqs = [{"log_probs": np.random.default_rng(seed).normal(-2 * sharpness, sharpness, (40, classes))}]
    search = CtcBeamSearch(beam_size=beam_size)
    (found,), (expected,) = search.decode(seqs), search.decode(seqs, [(Nothing(classes), 1)])
    assert [(one.labels, one.frames) for one in found] == [(one.labels, one.frames) for one in expected]
    assert [one.score for one in found] == pytest.approx([one.score for one in expected])


def test_a_long_sequence_keeps_its_exact_score(load):
    scorers = TextScorers(LETTERS, 28, -1, lm=load(unigrams("go", "on"))).weighted(lm_weight=2)
    best = CtcBeamSearch().decode([spoken("go on " * 200, sure=1 - 1e-9)], scorers)[0][0]
    assert best.frames == list(range(0, 2400, 2))
    assert best.scores == pytest.approx((0, -401 * math.log(10)), abs=1e-4)


@pytest.mark.parametrize("weights", [{"lm_weight": 500}, {"word_bonus": 1000}])
def test_huge_weights_still_give_a_result(load, weights):
    scorers = TextScorers(LETTERS, 28, -1, lm=load(unigrams("go"))).weighted(**weights)
    best = CtcBeamSearch().decode([spoken("go")], scorers)[0][0]
    assert len("".join(LETTERS[at] for at in best.labels).split()) == (0 if "lm_weight" in weights else 2)


def test_variants_of_an_earlier_word_leave_room_for_the_current_one():
    seq, scorers = spoken("cat dog", d="t"), TextScorers(LETTERS, 28, -1, words=["cat", "cot", "dog", "to"]).weighted()
    seq["log_probs"][2, [0, 14]] = np.log([0.46, 0.44])
    assert best_text(seq, scorers, beam_size=2) == "cat dog"


def test_a_beam_that_is_stuck_in_a_word_is_widened():
    scorers = TextScorers(LETTERS, 28, -1, words=["dog", "toxxxxxxxxxx"]).weighted()
    assert best_text(spoken("dog", d="t"), scorers, beam_size=1) == "dog"


def test_the_look_ahead_lets_a_beam_of_one_choose_the_known_word(load):
    text = TextScorers(LETTERS, 28, -1, lm=load(unigrams("cat", "sat")))
    assert best_text(spoken("cat sat", c="k"), [], beam_size=1) == "kat sat"
    assert best_text(spoken("cat sat", c="k"), text.weighted(), beam_size=1) == "cat sat"


def test_a_cheap_unknown_word_does_not_swallow_the_known_ones(load):
    text = TextScorers(LETTERS, 28, -1, lm=load(unigrams("enter", "seven", "eight", unknown=-1)))
    seq = spoken("enter seven eight", sure=0.99)
    seq["log_probs"][[10, 22], -2:] = np.log([0.6, 0.39])
    assert best_text(seq, text.weighted(lm_weight=1)) == "enter seven eight"
    assert best_text(seq, text.weighted(lm_weight=1, unknown_penalty=1), beam_size=200) == "enter seven eight"


def test_a_wide_beam_finds_an_unknown_word_that_has_the_best_score(load):
    labels = ["a", "b", "c", " "]
    scorers = TextScorers(labels, 5, -1, lm=load(unigrams("ab", "ca", "bc", unknown=-1.5))).weighted(lm_weight=1)
    assert best_text(spoken("cabc", labels, sure=0.99), scorers, labels, beam_size=25) == "cabc"


def test_a_phrase_is_boosted_only_if_it_is_completed():
    scorers = TextScorers(LETTERS, 28, -1, boost=["Cat Sat"]).weighted(boost_weight=1)
    assert best_text(spoken("cat sat", c="k"), scorers) == "cat sat"
    assert best_text(spoken("cat ran", c="k"), scorers) == "kat ran"


def test_without_spaces_phrases_and_the_bonus_go_by_characters():
    labels = [*"天气汽很好"]
    scorers = TextScorers(labels, 6, -1, boost=["天气"]).weighted(word_bonus=0.1)
    best = CtcBeamSearch().decode([spoken("好天气很", labels, 气="汽")], scorers)[0][0]
    assert (best.labels, best.scores[1:]) == ([4, 0, 1, 3], (4, 2))


@pytest.mark.parametrize(
    ("labels", "tokens", "said"),
    [
        ([*"abé "], ["AB", "E\u0301"], [*"ab é"]),
        ([*"AB|"], ["ab", "b"], [*"AB|B"]),
        ([*"AB|"], ["a", "b", "<space>"], [*"A|"]),
        (["ab", "b"], ["AB", "B"], ["ab", "b"]),
        (["▁A", "B", "A"], ["▁a", "b"], ["▁A", "B"]),
    ],
)
def test_another_letter_case_or_name_of_the_space_is_matched(load, labels, tokens, said):
    scorers = TextScorers(labels, len(labels) + 1, -1, lm=load(unigrams(*tokens))).weighted()
    best = CtcBeamSearch().decode([spoken(said, labels, 0.9999)], scorers)[0][0]
    assert best.scores[1] == pytest.approx(-3 * math.log(10))


def test_the_labels_around_each_target_are_no_part_of_a_word(load):
    labels = ["a", "b", " ", "</s>"]
    text = TextScorers(Spelling(labels, "characters", " ", postfix=[3]), 5, -1, lm=load(unigrams("ab")), words=["ab"])
    best = CtcBeamSearch().decode([spoken(["a", "b", "</s>"], labels)], text.weighted())[0][0]
    assert (best.labels, best.scores[1]) == ([0, 1, 3], pytest.approx(-2 * math.log(10)))


@pytest.mark.parametrize(
    ("labels", "tokens", "options", "message"),
    [
        (LETTERS, ["да", "нет"], {}, "can spell only 0 of the 2 words"),
        (LETTERS, ["a", "b"], {}, "single letters.*--lm-units words"),
        (LETTERS, ["▁go", "ing"], {}, "a model of subword units"),
        (LETTERS[:-1], ["go", "on"], {}, "no label is a space"),
        (["▁go", "ing"], ["g", "o", "<space>"], {}, "a model of characters"),
        (["▁go", "ing", "▁g"], ["▁go", "▁in", "g"], {}, "only 1 of the 3 tokens"),
        (["go", "on", "it"], ["so", "no", "it"], {}, "only 1 of the 3 tokens"),
        (LETTERS, None, {"words": ["да", "нет", "go"]}, "cannot spell these words of the word list: 'да', 'нет'"),
        (LETTERS, None, {"words": []}, "has no word"),
        (LETTERS, None, {"words": "words.txt"}, "must be a list of strings"),
        (LETTERS, None, {"boost": ["go", "route 66"]}, "cannot spell these phrases to boost: 'route 66'"),
        (LETTERS, None, {"lm_units": "words"}, "there is none"),
    ],
)
def test_what_does_not_fit_the_labels_is_refused(load, labels, tokens, options, message):
    with pytest.raises(Error, match=message):
        TextScorers(labels, len(labels) + 1, -1, lm=tokens and load(unigrams(*tokens)), **options)


def test_words_that_cannot_be_found_are_named(load):
    with pytest.warns(NetworkWarning, match="cannot spell these words of the word list: 'r2d2'"):
        TextScorers(LETTERS, 28, -1, words=["<eps>", "go", "on", "r2d2", "#0"])
    with pytest.warns(NetworkWarning, match="has no '<unk>', so the words that it lacks cannot be found: 'on'"):
        TextScorers(LETTERS, 28, -1, lm=load(unigrams("go", unknown=None)), boost=["go on"])
