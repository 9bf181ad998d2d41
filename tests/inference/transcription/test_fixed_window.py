"""The guards around a decoder such as Whisper's. The decoder here hears tones, and has that model's habits."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tflayers import Error
from tflayers.datasets.description import DataDescription
from tflayers.datasets.text.spelling import Spelling
from tflayers.inference.transcription.attention_times import monotonic_borders
from tflayers.inference.transcription.audio_input import AudioInput
from tflayers.inference.transcription.fixed_window import FixedWindow, FixedWindowRecognizer
from tflayers.inference.transcription.formats import TRANSCRIPT_FORMATS
from tflayers.inference.transcription.transcriber import transcribe_audio

RATE, FRAME = 4000, 80
WORDS = ["\u0120a", "\u0120b", "\u0120c", "\u0120d", "\u0120e", "\u4f60", "\u597d"]
SPELLING = Spelling(
    [*WORDS, ".", "<|en|>", "<|de|>", "<|transcribe|>", "<|translate|>"], "byte_pieces", special=[8, 9, 10, 11]
)
STOP, EN, DE, TRANSCRIBE, TRANSLATE = range(7, 12)
DETAILS = {name: name for name in ("alignment", "confidence", "no_speech")}
AUDIO = {"data": {"features": "raw", "sample_rate": RATE, "peak_normalization": False}}


def speech(labels, pause=0.1):
    """Each word takes 0.3 s."""
    tones = [0.3 * np.sin(2 * np.pi * 200 * (label + 1) * np.arange(1200) / RATE) for label in labels]
    return np.concatenate([part for tone in tones for part in (tone, np.zeros(round(pause * RATE)))])


class Decoder:
    def __init__(self, habit=lambda words: words, no_speech=0.0, confidence=0.9):
        self.habit, self.no_speech, self.confidence, self.prompts = habit, no_speech, confidence, []

    def transcribe(self, samples, language=None, translate=False, window=None):
        audio = AudioInput(DataDescription(audio=AUDIO), ["data"], {})
        model = FixedWindow(10.0, 100, 3, "prompt", [-1, TRANSCRIBE], DETAILS)
        recognizer = FixedWindowRecognizer(model, "output", audio, SPELLING, lambda seqs: list(map(self._decode, seqs)))
        return transcribe_audio(recognizer, samples, RATE, window, language, translate)

    def _decode(self, seq):
        self.prompts.append(prompt := seq["prompt"].tolist())
        frames = np.pad(seq["data"][:, 0], (0, 10 * RATE - len(seq["data"]))).reshape(-1, FRAME)
        heard = np.where(frames.std(1) > 0.15, np.abs(np.fft.rfft(frames)).argmax(1) // 4 - 1, -1)
        runs = [(label, list(run)) for label, run in itertools.groupby(range(len(heard)), heard.__getitem__)]
        words = self.habit([(label, run) for label, run in runs if label >= 0 and len(run) > 4])
        steps = [(DE if prompt[0] < 0 else prompt[0], [0]), (prompt[1], [0]), *words]
        return {
            "output": np.array([label for label, _ in steps]),
            "alignment": np.array([np.isin(np.arange(len(heard)), run) / len(run) for _, run in steps]),
            "confidence": np.full(len(steps), self.confidence),
            "no_speech": np.full(len(steps), self.no_speech),
        }


def text_of(labels):
    return " ".join("abcde"[label] for label in labels)


@pytest.mark.parametrize("pause", [0.04, 0.1, 0.6, 2.5])
def test_no_word_is_lost_or_repeated_at_a_cut(pause):
    labels, decoder = np.random.default_rng(0).integers(0, 5, 90), Decoder()
    found = decoder.transcribe(speech(labels, pause))
    assert found.text == text_of(labels)
    np.testing.assert_allclose([word.start for word in found.words], np.arange(90) * (0.3 + pause), atol=0.07)
    assert pause > 2 or len(decoder.prompts) <= found.duration / 6 + 1  # each window costs as much as a full one


def test_the_language_is_detected_once_for_each_recording():
    decoder = Decoder()
    decoder.transcribe([speech([0, 1, 2, 3, 4] * 3, 1.2), speech([2])])
    assert [language for language, _ in decoder.prompts] == [-1, -1, DE, DE]


def test_the_language_and_the_task_are_chosen():
    (decoder := Decoder()).transcribe(speech([0]), language="ENGLISH", translate=True)
    assert decoder.prompts == [[EN, TRANSLATE]]
    with pytest.raises(Error, match=r"--language.*'Germn'.*german"):
        decoder.transcribe([], language="Germn")
    with pytest.raises(Error, match="--window is 11, but the model reads at most 10 seconds"):
        decoder.transcribe([], window=11)


def test_a_window_that_ends_in_a_loop_is_decoded_in_halves():
    labels = np.random.default_rng(1).integers(0, 5, 22)
    decoder = Decoder(lambda words: words[:3] + words[2:3] * 16 if len(words) > 16 else words)
    assert decoder.transcribe(speech(labels)).text == text_of(labels)
    assert Decoder(lambda words: words + words[-1:] * 16).transcribe(speech([0, 1])).text == "a b"


@pytest.mark.parametrize("kept", [slice(10), slice(10, None), slice(0, None, 19)])
def test_speech_that_was_skipped_is_decoded_again(kept):
    labels = np.random.default_rng(2).integers(0, 5, 20)
    decoder = Decoder(lambda words: words[kept] if len(words) == 20 else words)
    assert decoder.transcribe(speech(labels)).text == text_of(labels)


@pytest.mark.parametrize(
    ("is_steady", "no_speech", "confidence", "text"),
    [(False, 0.7, 0.3, ""), (False, 0.7, 0.9, "a"), (False, 0.5, 0.3, "a"), (True, 0.5, 0.9, "")],
)
def test_words_are_dropped_where_nobody_speaks(is_steady, no_speech, confidence, text):
    samples = np.random.default_rng(0).normal(0, 0.1, 2 * RATE) if is_steady else speech([0], 1)
    assert Decoder(lambda _: [(0, [5, 6])], no_speech, confidence).transcribe(samples).text == text


def test_a_longer_text_stays_unless_it_is_unlikely():
    texts = [Decoder(no_speech=0.7, confidence=one).transcribe(speech([0, 1, 2] * 2)).text for one in (0.5, 0.3)]
    assert texts == ["a b c a b c", ""]


def test_punctuation_takes_no_time_from_the_next_word():
    found = Decoder(lambda words: [words[0], (STOP, words[1][1]), words[1]]).transcribe(speech([0, 1], 1))
    assert [(word.text, round(word.end, 1)) for word in found.words] == [("a.", 0.3), ("b", 1.6)]


def test_each_chinese_character_has_its_own_time():
    found = Decoder().transcribe(speech([5, 6, 0]))
    assert [word.text for word in found.words] == ["\u4f60", "\u597d", "a"]
    assert "\n\u4f60\u597d a\n" in TRANSCRIPT_FORMATS["srt"].write("", found)


@settings(derandomize=True, deadline=None)
@given(arrays(float, st.tuples(st.integers(1, 4), st.integers(0, 5)), elements=st.integers(0, 9)))
def test_the_borders_are_the_best_of_all(weights):
    def total(borders):
        return sum(row[start:end].sum() for row, start, end in zip(weights, borders, borders[1:], strict=False))

    count, frames = weights.shape
    inner = itertools.combinations_with_replacement(range(frames + 1), count - 1)
    borders = monotonic_borders(weights).tolist()
    assert borders == sorted(borders) and total(borders) == max(total([0, *one, frames]) for one in inner)
