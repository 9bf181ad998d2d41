import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding.scorers import History
from tflayers import Error
from tflayers.decoding import BeamSearch, CtcBeamSearch, CtcGreedy, Scorer

FEW = settings(max_examples=25)
LENGTHS = st.lists(st.integers(0, 4), min_size=1, max_size=3)


def utterances(lengths, seed, classes=3):
    rng = np.random.default_rng(seed)
    return [{"log_probs": np.log(rng.dirichlet([1] * classes, n)), "seed": at} for at, n in enumerate(lengths)]


def by_labels(found):
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
    assert len({tuple(one.labels) for one in found}) == len(found)
    return {tuple(one.labels): (one.score, *one.scores) for one in found}


def approx(expected):
    return {labels: pytest.approx(scores) for labels, scores in expected.items() if scores[0] > -np.inf}


@FEW
@given(LENGTHS, st.integers(0, 99), st.integers(0, 2), st.integers(0, 2))
def test_a_wide_ctc_beam_equals_exhaustive_search(lengths, seed, blank, count):
    seqs, scorers = utterances(lengths, seed), [(History(3), 0.7), (History(3, 1, (blank + 1) % 3), 2.0)][:count]
    for seq, found in zip(seqs, CtcBeamSearch(beam_size=40, blank=blank).decode(seqs, scorers), strict=True):
        own = {}
        for path in itertools.product(range(3), repeat=len(seq["log_probs"])):
            labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
            own[labels] = np.logaddexp(own.get(labels, -np.inf), seq["log_probs"][range(len(path)), list(path)].sum())
        parts = {key: [own[key], *(scorer.of(seq, (*key, blank)) for scorer, _ in scorers)] for key in own}
        weights = [1, *(weight for _, weight in scorers)]
        assert by_labels(found) == approx({key: (np.dot(weights, one), *one) for key, one in parts.items()})


def prefix_search(seq, scorer, beam_size):
    """The textbook's form. The blank is last."""
    beam, blank = {(): np.array([0, -np.inf])}, seq["log_probs"].shape[1] - 1
    for frame in seq["log_probs"]:
        grown = {}
        for labels, (in_blank, in_label) in beam.items():
            either = np.logaddexp(in_blank, in_label)
            moves = [(labels, [either + frame[blank], in_label + frame[labels[-1]] if labels else -np.inf])]
            for new in range(blank):
                moves.append(((*labels, new), [-np.inf, (in_blank if labels[-1:] == (new,) else either) + frame[new]]))
            for key, paths in moves:
                grown[key] = np.logaddexp(grown.get(key, -np.inf), paths)
        best = sorted(grown, key=lambda key: -np.logaddexp(*grown[key]) - scorer.of(seq, key))
        beam = {key: grown[key] for key in best[:beam_size]}
    parts = {key: (np.logaddexp(*paths), scorer.of(seq, (*key, blank))) for key, paths in beam.items()}
    return {key: (sum(one), *one) for key, one in parts.items()}


@FEW
@given(st.integers(0, 99), st.integers(1, 5))
def test_a_narrow_ctc_beam_keeps_the_best_prefixes(seed, beam_size):
    (seq,), scorer = utterances([9], seed, 4), History(4, seed)
    (found,) = CtcBeamSearch(beam_size=beam_size).decode([seq], [(scorer, 1)])
    assert by_labels(found) == approx(prefix_search(seq, scorer, beam_size))


@FEW
@given(LENGTHS, st.booleans(), st.sampled_from([None, 0, 2]), st.booleans())
def test_a_wide_beam_equals_exhaustive_search(limits, normalised, end, include_end):
    seqs = [{"seed": at, "max_steps": limit} for at, limit in enumerate(limits)]
    model, other = History(3), History(3, 1, forbidden=1)
    options = {"end_label": end, "max_steps": 3, "length_normalization": normalised, "include_end": include_end}
    results = BeamSearch(beam_size=27, **options).decode(seqs, [(model, 1), (other, 0.3)])
    for seq, found in zip(seqs, results, strict=True):
        expected, cut_off = {}, {}
        for path in itertools.product(range(3), repeat=min(seq["max_steps"], 3)):
            path = path[: path.index(end) + 1] if end in path else path
            a, b = (scorer.of(seq, path) / (max(len(path), 1) if normalised else 1) for scorer in (model, other))
            labels = path[:-1] if end in path and not include_end else path
            expected[labels], cut_off[labels] = (a + 0.3 * b, a, b), end is not None and end not in path
        assert by_labels(found) == approx(expected)
        assert all(one.cut_off == cut_off[tuple(one.labels)] for one in found)


@pytest.mark.parametrize("decoder", [CtcGreedy(), CtcBeamSearch(beam_size=3), BeamSearch(beam_size=3, end_label=0)])
@FEW
@given(st.lists(st.integers(0, 12), max_size=4), st.integers(0, 99))
def test_a_sequence_gets_the_result_that_it_gets_alone(decoder, lengths, seed):
    seqs = [seq | {"max_steps": len(seq["log_probs"])} for seq in utterances(lengths, seed, 4)]
    scorers = [(History(4), 0.5)]
    assert decoder.decode(seqs, scorers) == [decoder.decode([seq], scorers)[0] for seq in seqs]


def test_nan_costs_only_its_own_sequence_the_hypotheses():
    good, bad = utterances([5, 6], 0)
    bad["log_probs"][2] = np.nan
    assert CtcBeamSearch().decode([bad, good, bad]) == [[], *CtcBeamSearch().decode([good]), []]


@pytest.mark.parametrize("decoder", [CtcGreedy(), CtcBeamSearch(beam_size=1), CtcBeamSearch(beam_size=50)])
def test_a_label_starts_where_the_network_says_it(decoder):
    """A wide beam holds each prefix long before its last label is likely."""
    log_probs = np.log(0.01 + 0.97 * np.eye(3)[[2, 2, 0, 0, 2, 2, 0, 1, 1, 2]])
    best = decoder.decode([{"log_probs": log_probs}])[0][0]
    assert (best.labels, best.frames) == ([0, 0, 1], [2, 6, 7])


class Fixed(Scorer):
    def __init__(self, *row, state=None):
        self.row, self.state = row, state

    def step(self, state, labels):
        return np.tile(self.row, (len(labels), 1)), self.state


def test_greedy_ctc_asks_the_scorers_only_where_a_label_starts():
    seqs = [{"log_probs": np.log([[0.5, 0.4, 0.1], [0.1, 0.5, 0.4]])}]
    ((found,),) = CtcGreedy().decode(seqs, [(Fixed(-2, -0.5, -3), 2)])
    assert (found.labels, found.frames) == ([1], [0])
    assert (found.score, *found.scores) == pytest.approx((np.log(0.2) - 7, np.log(0.2), -3.5))


@pytest.mark.parametrize(("weight", "labels"), [(0, [0]), (-1, [1]), (1, [1])])
def test_what_a_scorer_forbids_stays_forbidden_unless_it_is_switched_off(weight, labels):
    seqs = [{"log_probs": np.log([[0.6, 0.3, 0.1]])}]
    assert CtcBeamSearch().decode(seqs, [(Fixed(-np.inf, 0, 0), weight)])[0][0].labels == labels


@pytest.mark.parametrize(
    ("decoder", "scorers", "message"),
    [
        (CtcBeamSearch(), [Fixed(0, 0, 0)], "pairs of a Scorer and its weight"),
        (CtcBeamSearch(), [(Fixed(0, 0, 0), np.nan)], "pairs of a Scorer and its weight"),
        (CtcBeamSearch(), [(Fixed(0, 0), 1)], r"scorer Fixed: .* shape \(1, 3\), not \(1, 2\).*blank included"),
        (CtcBeamSearch(), [(Fixed(0, np.nan, 0), 1)], "scorer Fixed: step.. gave NaN"),
        (CtcBeamSearch(), [(Fixed(0, 0, 0, state=5), 1)], "scorer Fixed: its state holds 5"),
        (CtcBeamSearch(), [(Fixed("a", 0, 0), 1)], "scorer Fixed: it failed with ValueError"),
        (CtcGreedy(blank=3), [], "only 3 classes"),
        (BeamSearch(end_label=0), [], "Give it the model"),
        (BeamSearch(end_label=0), [(Fixed(0, 0), 1)], "Give it 'max_steps'"),
        (BeamSearch(end_label=2, max_steps=1), [(Fixed(0, 0), 1)], "only 2 classes"),
    ],
)
def test_errors(decoder, scorers, message):
    with pytest.raises(Error, match=message):
        decoder.decode(utterances([3], 0), scorers)


def test_decoding_needs_neither_tensorflow_nor_the_compiler():
    script = (
        "import sys; sys.modules['tensorflow'] = sys.modules['tflayers.layers'] = sys.modules['rapidfuzz'] = None\n"
        "from tflayers.metrics import ctc_beam_search; assert ctc_beam_search([[0, -9]])[0][0] == [0]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
