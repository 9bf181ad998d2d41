"""The transducer's decoders, on a model that is a seeded table."""

import collections
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tflayers.decoding import Scorer, TransducerBeamSearch, TransducerGreedy, TransducerScorer
from tflayers.decoding.scorer import log_softmax

CLASSES = 3


def drawn(*key):
    return log_softmax(2 * np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=CLASSES))


class Table(TransducerScorer):
    max_labels_per_frame = 2

    def __init__(self, blank=2, one_label_per_frame=False):
        self.blank, self.one_label_per_frame = blank, one_label_per_frame

    def initial_state(self, seqs):
        return [(seq["seed"], ()) for seq in seqs]

    def extend(self, state, labels):
        return [(seed, (*text, label)) for (seed, text), label in zip(state, labels.tolist(), strict=True)]

    def log_probs(self, state, frame):
        return np.array([drawn(seed, text, frame) * (1 if seed >= 0 else np.nan) for seed, text in state])

    def paths(self, seed, frames, text=(), times=(), frame=0):
        """Each path's labels, their frames, and its log-probability."""
        if frame == frames:
            yield text, times, 0.0
            return
        for label, score in enumerate(drawn(seed, text, frame)):
            if label == self.blank:
                rest = self.paths(seed, frames, text, times, frame + 1)
            elif times.count(frame) < self.max_labels_per_frame:
                rest = self.paths(seed, frames, (*text, label), (*times, frame), frame + self.one_label_per_frame)
            else:
                continue
            yield from ((labels, at, score + later) for labels, at, later in rest)

    def seqs(self, *seeds_and_frames):
        return [{"transducer": self, "seed": seed, "num_frames": frames} for seed, frames in seeds_and_frames]


class Bigram(Scorer):
    def step(self, state, labels):
        return [drawn("lm", label) for label in labels.tolist()], None

    def total(self, text, end):
        return sum(drawn("lm", last)[label] for last, label in zip((-1, *text), (*text, end), strict=True))


models = st.builds(Table, st.integers(0, CLASSES - 1), st.booleans())
seeds = st.integers(0, 10**6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(models, seeds, st.integers(0, 3), st.sampled_from([0, 0.7]))
def test_a_wide_beam_equals_exhaustive_search(model, seed, frames, weight):
    totals = collections.defaultdict(lambda: -np.inf)
    for text, _, score in model.paths(seed, frames):
        totals[text] = np.logaddexp(totals[text], score)
    wanted = {text: own + weight * Bigram().total(text, model.blank) for text, own in totals.items()}
    scorers = [(Bigram(), weight)] if weight else []
    (found,) = TransducerBeamSearch(beam_size=1000).decode(model.seqs((seed, frames)), scorers)
    assert [tuple(one.labels) for one in found] == sorted(wanted, key=lambda text: -wanted[text])
    assert {tuple(one.labels): one.score for one in found} == pytest.approx(wanted)
    assert {tuple(one.labels): one.scores[0] for one in found} == pytest.approx(totals)
    paths = {(text, times) for text, times, _ in model.paths(seed, frames)}
    for one in found:
        assert (tuple(one.labels), tuple(one.frames)) in paths
        steps = enumerate(zip(one.labels, one.frames, strict=True))
        own = [np.exp(drawn(seed, tuple(one.labels[:at]), frame)[label]) for at, (label, frame) in steps]
        assert one.probabilities == pytest.approx(own)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(models, seeds, st.integers(0, 8))
def test_greedy_search_takes_the_best_class_again_and_again(model, seed, frames):
    text, times = [], []
    for frame in range(frames):
        for _ in range(1 if model.one_label_per_frame else model.max_labels_per_frame):
            if (label := int(drawn(seed, tuple(text), frame).argmax())) == model.blank:
                break
            text, times = [*text, label], [*times, frame]
    ((found,),) = TransducerGreedy().decode(model.seqs((seed, frames)))
    assert (found.labels, found.frames) == (text, times)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(models, st.lists(st.tuples(seeds, st.integers(0, 6)), min_size=2, max_size=4), st.integers(1, 4))
def test_a_sequence_gives_what_it_gives_alone_even_beside_nan(model, cases, beam):
    decoder, scorers = TransducerBeamSearch(beam_size=beam), [(Bigram(), 0.3)]
    broken, *together = decoder.decode(model.seqs((-1, 3), *cases), scorers)
    assert broken == []
    assert together == [decoder.decode(model.seqs(case), scorers)[0] for case in cases]


def test_labels_after_which_no_sentence_may_end_are_dropped():
    class EndsOnlyAtOnce(Scorer):
        def step(self, state, labels):
            return [[9, 0, 0 if label < 0 else -np.inf] for label in labels], None

    ((found,),) = TransducerGreedy().decode(Table().seqs((0, 3)), [(EndsOnlyAtOnce(), 1.0)])
    assert (found.labels, found.frames, found.cut_off) == ([], [], True)


def test_the_scores_of_ctc_are_refused():
    with pytest.raises(tflayers.Error, match="for a layer with the loss 'transducer'"):
        TransducerGreedy().decode([{"log_probs": np.zeros((3, 2))}])
