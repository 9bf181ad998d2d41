import gzip
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding.naive_lm import arpa_text, random_ngrams, sentence_log_prob
from tflayers import Error
from tflayers.decoding.arpa import read_arpa
from tflayers.decoding.word_lists import read_phrases, read_words

NGRAMS = random_ngrams(["a", "7", "é\u00a0b"], 3, 0)
TEXT = arpa_text(NGRAMS)


def scored(lm, words):
    context, total = lm.start, 0
    for word in [*words, "</s>"]:
        score, context = lm.score(context, lm.words.index(word.encode()) if word.encode() in lm.words else lm.unknown)
        total += score
    return total


def written(folder, content):
    (path := folder / "lm.arpa").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(0, 999), st.sampled_from(["<unk>", None]), st.lists(st.text("abx", max_size=8)))
def test_a_pruned_model_follows_the_back_off_rule(tmp_path_factory, order, seed, unknown, sentences):
    ngrams = random_ngrams("ab", order, seed, unknown)
    lm = read_arpa(written(tmp_path_factory.getbasetemp(), arpa_text(ngrams)))
    assert [scored(lm, one) for one in sentences] == pytest.approx([sentence_log_prob(ngrams, x) for x in sentences])


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode(), mtime=0),
        "Beginning of data mark: \\data\\\nngram 1=nr\n\\1-grams:\n\n" + TEXT + "A note.",
        TEXT.replace("\t", "  "),
        TEXT.replace(" ", "\t").replace("=", "=   "),
        "\ufeff" + TEXT.replace("\n", " \r\n"),
        TEXT.replace("\n\n", "\n").rstrip(),
        TEXT.replace("<unk>", "<UNK>"),
        TEXT.replace("-99", "-inf"),
        TEXT.replace("\n\n\\1", "\nngram 4=0\n\\1"),
        TEXT.replace("\n\n\\1", "\nngram 4=0\n\\1").replace("\\end", "\\4-grams:\n\\end"),
    ],
    ids=range(10),
)
def test_each_way_to_write_a_model_gives_the_same_scores(tmp_path, content):
    words = ["7", "a", "other", "é\u00a0b", "a", "a"]
    assert scored(read_arpa(written(tmp_path, content)), words) == pytest.approx(sentence_log_prob(NGRAMS, words))


def test_a_word_may_be_impossible_in_one_context_only(tmp_path):
    ngrams = {("</s>",): (-1, None), ("a",): ("-inf", "-inf"), ("b",): (-1, 0), ("b", "a"): (-2, None)}
    lm = read_arpa(written(tmp_path, arpa_text(ngrams | {("a", "b"): (-3, None)})))
    assert [scored(lm, one) for one in ("a", "ba", "bab")] == pytest.approx([-math.inf, -math.inf, -7 * math.log(10)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"mmap lm http://kheafield.com/code format version 5\n\0\0", "is a KenLM binary"),
        ("", "is no ARPA file"),
        ("one\ntwo\n", "is no ARPA file"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-40], "gzip file is truncated"),
        (TEXT.replace("ngram 1=6", "ngram 1=7"), "counts 7 1-grams, but the file lists 6"),
        (TEXT.replace("ngram 1=6", "ngram 1=six"), "line 2: expected 'ngram 1='"),
        (re.sub("ngram 3=.*", "", TEXT), r"'\\end\\' comes next, not '\\3-grams:'"),
        (TEXT.replace("-99", "-99,0"), "line 7: expected a log-probability"),
        (TEXT.replace("-99", "nan"), "line 7: expected a log-probability"),
        (TEXT.replace("-99", "0.5"), "line 7: expected a log-probability of at most 0"),
        (TEXT.replace("-99\t<s>", "-99\t<s> 1 2"), "line 7: expected a log-probability"),
        (TEXT.replace("\t7", "\t8", 1), "the word '7' has no 1-gram"),
        (TEXT.replace("</s>", "end"), "no 1-gram '</s>'"),
        (TEXT.replace("1=6", "1=7").replace("-99", "-1 a\n-99"), "the 1-gram 'a' is listed twice"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(Error, match=f"lm.arpa.*({message})"):
        read_arpa(written(tmp_path, content))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    for end in range(7, len(TEXT) - 5, 13):
        with pytest.raises(Error, match=r"truncated|expected 'ngram|comes next"):
            read_arpa(written(tmp_path, TEXT[:end]))


def test_word_lists_and_phrases(tmp_path):
    assert read_words(written(tmp_path, "\ufeffgo\r\n\r\n on \r\ngo")) == ["go", "on"]
    assert read_words(written(tmp_path, "A  AH\nA(2)\tEY\nAND AE N D\n")) == ["A", "AND"]
    assert read_phrases(written(tmp_path, "new  york\r\n\nroute 66\n")) == ["new york", "route 66"]
    for read, content, message in [
        (read_words, " \n", "is empty"),
        (read_words, TEXT, "is an ARPA file"),
        (read_phrases, "new york :2.5", "ends in a weight"),
    ]:
        with pytest.raises(Error, match=message):
            read(written(tmp_path, content))
