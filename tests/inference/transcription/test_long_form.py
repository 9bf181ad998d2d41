"""Cutting, joining and spelling, without a network."""

import functools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inference.transcription.tones import RATE, random_words, spoken
from tflayers.datasets.text.spelling import Spelling
from tflayers.datasets.text.vocabulary import Utf8ByteTargets
from tflayers.inference.transcription.formats import TRANSCRIPT_FORMATS
from tflayers.inference.transcription.joining import TimedLabel, join_overlapping
from tflayers.inference.transcription.segmentation import windows_in
from tflayers.inference.transcription.transcript import Transcript, Word, splits_words, transcript_of


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def spans(blocks, seconds=4, may_overlap=True):
    found = windows_in(blocks, RATE, seconds, may_overlap=may_overlap)
    return [(one.start, one.start + len(one.samples), one.overlap) for one in found]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.sampled_from([0, 0.15, 0.3, 0.6, 3, 20]), st.sampled_from([1, 0.03]))),
    st.sampled_from([0, 3e-4]),
    st.booleans(),
    st.booleans(),
    st.integers(1000, 400_000),
)
def test_windows_hold_every_sound_whatever_the_blocks(utterances, level, is_gated, may_overlap, block):
    parts = [np.zeros(0, np.float32)]
    for letters, pause, gain in utterances[:8]:
        parts += [gain * spoken(("abc a" * 12)[:letters]), np.zeros(round(pause * RATE), np.float32)]
    clean = np.concatenate(parts)
    is_on = np.concatenate([np.full(len(part), at % 2 or not is_gated, bool) for at, part in enumerate(parts)])
    samples = clean + is_on * noise(len(clean) / RATE, level)
    found = spans([samples], may_overlap=may_overlap)
    assert found == spans(np.split(samples, range(block, len(samples), block)), may_overlap=may_overlap)
    heard, last_end = np.zeros(len(clean), bool), 0
    for start, end, overlap in found:
        assert 0 < end - start <= 4 * RATE and end > last_end
        assert (may_overlap and start + overlap == last_end) if overlap else start >= last_end
        heard[start:end], last_end = True, end
    assert heard[abs(clean) > 2e-4].all()  # one fainter sample leaves its frame below -100 dB


def test_a_short_recording_is_one_window_and_a_long_one_is_cut_at_its_pauses():
    assert spans([spoken("ab.c.a")]) == [(0, len(spoken("ab.c.a")), 0)]
    samples = spoken("..abcabc" + "." * 40 + "cab.a..")
    found = np.array(spans([samples + noise(len(samples) / RATE, 0.01)])) / RATE
    assert found == pytest.approx(np.array([[1.7, 3.1, 0], [42.5, 43.5, 0], [44, 44.7, 0]]), abs=0.12)


def test_zeros_between_recorded_utterances_are_left_out():
    utterance = np.pad(spoken("abc abc"), (1600, 960))
    utterance += noise(len(utterance) / RATE, 1e-3)
    samples = np.tile(np.pad(utterance, (0, 2400)), 6)
    assert spans([samples]) == [(at * 12800, at * 12800 + len(utterance), 0) for at in range(6)]


@pytest.mark.parametrize("seconds", [0, 0.001, 0.03, 1, 50])
@pytest.mark.parametrize("level", [0, 1e-3])
def test_silence_has_no_windows(seconds, level):
    assert spans([noise(seconds, level) + 0.1]) == []


def test_a_steady_sound_is_no_silence():
    assert len(spans([0.1 * np.sin(np.arange(3 * RATE, dtype=np.float32))])) == 1


@pytest.mark.parametrize("gap", [0, 0.5])
def test_a_soft_note_that_is_held_is_no_pause(gap):
    time = np.arange(3 * RATE) / RATE
    notes = [level * np.sin(2 * np.pi * hertz * time) for level, hertz in [(0.5, 400), (0.03, 1500), (0.5, 3000)] * 3]
    clean = np.concatenate([np.pad(note, (0, round(gap * RATE))) for note in notes]).astype(np.float32)
    for start, end, _ in spans([clean + noise(len(clean) / RATE, 1e-4)]):
        clean[start:end] = 0
    assert not clean.any()


def test_memory_does_not_grow_with_the_recording():
    block = spoken(" ".join(random_words(20)))

    def peak(count):
        tracemalloc.start()
        assert sum(1 for _ in windows_in((block.copy() for _ in range(count)), RATE, 4, may_overlap=True)) > count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(60) < 1.2 * peak(10)


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(0.1, 2), st.floats(0, 1)), max_size=30), st.randoms())
def test_joining_loses_and_repeats_nothing_though_the_edges_are_wrong(sounds, random):
    truth, time = [], 0.0
    for label, length, gap in sounds:
        truth.append(TimedLabel(label, time, time + length))
        time += length + gap

    def heard(start, end, bad_edge):
        own = [one for one in truth if one.end > start and one.start < end]
        shifts = (random.uniform(-0.02, 0.02) for _ in own)
        own = [
            TimedLabel(9 if one.end < bad_edge + 0.8 and one.start > bad_edge - 0.8 else one.label, *times)
            for one, shift in zip(own, shifts, strict=True)
            for times in [(max(one.start + shift, start), min(one.end + shift, end))]
        ]
        return [one for one in own if one.start < one.end]

    labels = heard(-1, 9, 9)
    join_overlapping(labels, heard(5, 1000, 5), 5, 9, lambda before, after: before == 0)
    assert [one.label for one in labels] == [one.label for one in truth]


def timed(labels, step=0.25, start=0):
    return [TimedLabel(one, start + at * step, start + at * step + 0.04, 1 - at / 100) for at, one in enumerate(labels)]


def test_windows_that_spell_a_word_differently_are_joined_between_words():
    spelling = Spelling.of_names("abcdx ")
    labels, following = (timed(map(spelling.ids.get, text)) for text in ("aaaa b cdcx aaaa", "aaaa b xdcc aaaa"))
    join_overlapping(labels, following, 0, 4, functools.partial(splits_words, spelling))
    assert spelling.text(one.label for one in labels) in ("aaaa b cdcx aaaa", "aaaa b xdcc aaaa")


@pytest.mark.parametrize(
    ("spelling", "labels", "words"),
    [
        (Spelling(["a", "b", "|"], "characters", "|"), [2, 0, 1, 2, 2, 1], [("ab", 1, 2), ("b", 5, 5)]),
        (Spelling(["un@@", "do", "it"], "words"), [0, 1, 2, 0], [("undo", 0, 1), ("it", 2, 2), ("un", 3, 3)]),
        (Spelling(["▁", "▁g", "o", "</s>"], "pieces"), [1, 2, 0, 2, 3], [("go", 0, 1), ("o", 3, 3)]),
        (Spelling(["Ġa", "Ã", "©"], "byte_pieces"), [0, 1, 2, 0], [("aé", 0, 2), ("a", 3, 3)]),
        (Utf8ByteTargets().spelling, list("à é".encode()), [("à", 0, 1), ("é", 3, 4)]),
        (Spelling(["你", "好"], "characters"), [0, 1], [("你", 0, 0), ("好", 1, 1)]),
        (Spelling(["g", "o"], "characters"), [0, 1], [("go", 0, 1)]),
    ],
)
def test_words_span_their_labels_in_every_kind_of_vocabulary(spelling, labels, words):
    found = transcript_of([timed(labels, 1)], spelling, 10, has_times=True)
    assert found.text == spelling.text(labels)
    assert found.words == [(text, first, round(last + 0.04, 3), 1 - last / 100) for text, first, last in words]
    twice = transcript_of([timed(labels), [], timed(labels, start=5)], spelling, 10, has_times=True)
    assert twice.text.split() == (["你好你好"] if "你" in spelling.labels else found.text.split() * 2)


def test_the_formats():
    words = [Word("a", 0.5, 0.75, 0.5), Word("<unk>", 0.8, 1, 1), Word("-->", 3661, 3661.25, 0.25)]
    written = {
        name: one.write("my talks/a b.wav", Transcript("a\t<unk> \n-->", words, 3661.5))
        for name, one in TRANSCRIPT_FORMATS.items()
    }
    assert written["text"] == "my talks/a b.wav\ta <unk>  -->\n"
    assert written["ctm"].splitlines()[::2] == ["a_b 1 0.500 0.250 a 0.5000", "a_b 1 3661.000 0.250 --> 0.2500"]
    assert written["srt"] == "1\n00:00:00,500 --> 00:00:01,500\na [unk]\n\n2\n01:01:01,000 --> 01:01:01,500\n->\n\n"
    assert written["json"].count("\n") == 1


def test_subtitles_are_short_and_keep_every_word():
    words = [Word(text * 3, at / 3, at / 3 + 0.2, 1) for at, text in enumerate(random_words(200))]
    text = " ".join(word.text for word in words)
    cues = TRANSCRIPT_FORMATS["srt"].write("a.wav", Transcript(text, words, 100)).strip().split("\n\n")
    lines = [cue.splitlines()[2:] for cue in cues]
    assert " ".join(line for own in lines for line in own) == text
    assert max(map(len, lines)) == 2 and max(len(line) for own in lines for line in own) <= 42
    times = [time for cue in cues for time in cue.splitlines()[1].split(" --> ")]
    assert times == sorted(times)
