import io
import sys

import pytest
import sentencepiece

import tflayers
from tflayers.datasets import Vocabulary
from tflayers.errors import Error

create = Vocabulary.create_vocab
LATER_MERGES = "#version: 0.2\nl o\nlo w</w>\ne r</w>\nlo w\nlow er</w>\n"
FIRST_MERGES = "l o\nlo w\nlow </w>\ne r\ner </w>\nlow er</w>\n"
SMALL_UNITS = "UNK lo@@ w@@ w er s".split()


def test_words():
    words = create(labels=["</s>", "UNK", "a", "b"], seq_postfix=[0])
    assert words.get_seq(" b\tq  a") == [3, 1, 2, 0]
    assert (words.text([3, 2, 9, 0]), words.get_seq_labels([3, 0]), words.num_labels) == ("b a <9>", "b </s>", 4)


def test_characters_keep_the_space(write):
    characters = create(
        **{"class": "CharacterTargets"}, vocab_file=write("v", "a\n \nü\n<unk>\n"), unknown_label="<unk>"
    )
    assert characters.get_seq("ü a?") == [2, 1, 0, 3]
    assert characters.text([2, 1, 0]) == "ü a"


@pytest.mark.parametrize("merges", [LATER_MERGES, FIRST_MERGES])
@pytest.mark.parametrize(
    ("labels", "units"),
    [([*SMALL_UNITS, "low", "low@@", "lower"], "low lower low@@ s"), (SMALL_UNITS, "lo@@ w lo@@ w@@ er lo@@ w@@ s")],
)
def test_bpe_merges_and_takes_unknown_units_apart(save, merges, labels, units):
    bpe = create(labels=labels, bpe_file=save("codes", merges))
    assert bpe.get_seq_labels(seq := bpe.get_seq("low lower lows")) == units
    assert bpe.text(seq) == "low lower lows"


def test_bpe_of_version_1_never_makes_a_label_of_the_words_end(write):
    bpe = create(labels=["a@@", "b@@", "UNK"], bpe_file=write("codes", "b </w>\na b\n"))
    assert bpe.get_seq_labels(bpe.get_seq("ab")) == "a@@ UNK"


def test_bpe_reads_the_merges_of_fastbpe(write):
    bpe = create(labels=["ab", "a@@", "b"], bpe_file=write("codes", "a b</w> 12\n\n"))
    assert bpe.get_seq_labels(bpe.get_seq("ab aab")) == "ab a@@ ab"


def test_bpe_merges_a_run_from_the_left(write):
    bpe = create(labels=["a", "a@@", "aa@@"], bpe_file=write("codes", "#version: 0.2\na a\n"))
    assert bpe.get_seq_labels(bpe.get_seq("aaaa")) == "aa@@ a@@ a"


def test_sentencepiece(write, monkeypatch):
    model = io.BytesIO()
    sentences = iter(["one two three", "two tone tree"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=14, minloglevel=3
    )
    options = {"class": "SentencePieces", "model_file": write("sp.model", model.getvalue()), "add_eos": True}
    pieces, reference = create(**options), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert pieces.get_seq("two one") == reference.encode("two one", add_eos=True)
    assert (pieces.text(pieces.get_seq("two one")), pieces.num_labels) == ("two one", 14)
    for content in ("text", ""):
        with pytest.raises(Error, match="bad: this is no SentencePiece model"):
            create(model_file=write("bad", content))
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(Error, match=r'pip install ".\[sentencepiece\]"'):
        create(**options)


def test_accents_are_joined_unless_they_are_labels():
    characters = {"class": "CharacterTargets"}
    assert create(**characters, labels=["@", "u", "ü"]).get_seq("u\u0308") == [2]
    assert create(**characters, labels=["@", "u", "\u0308"]).get_seq("u\u0308") == [1, 2]


def test_bytes():
    utf8 = create(**{"class": "Utf8ByteTargets"})
    assert (utf8.get_seq("aü"), utf8.text([97, 195, 188])) == ([97, 195, 188], "aü")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either 'vocab_file' or 'labels'"),
        ({"labels": ["a"], "unknown_label": "?"}, "'unknown_label' is '\\?', which the vocabulary lacks"),
        ({"labels": ["a"], "seq_postfix": [1]}, "has only 1 labels"),
        ({"labels": ["a"], "num_labels": 2}, "'num_labels' is 2"),
        ({"model_file": "m", "enable_sampling": True}, "'enable_sampling' is not supported"),
        ({"class": "Characters"}, "Did you mean 'CharacterTargets'"),
        ({"vocab_file": "absent"}, "absent: there is no such file"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(Error, match=message):
        create(**options)


def test_a_vocabulary_in_extern_data_gives_the_classes(write):
    network = {"output": {"class": "copy", "from": "data"}}
    data = tflayers.infer(network, {"data": {"vocab": {"vocab_file": write("v", "a\nb\nc\n")}}}).layers["output"]
    assert (data.sparse, data.dim) == (True, 3)
    assert tflayers.infer(network, {"data": {"dim": 7, "vocab": {"vocab_file": "unread"}}}).layers["output"].dim == 7


@pytest.mark.parametrize("fillers", [0, 253, 300])
def test_ascii_characters_get_their_labels_at_any_index(fillers):
    labels = [*(chr(0x4E00 + number) for number in range(fillers)), "<space>", "a", "b", "@"]
    units = Vocabulary.create_vocab(**{"class": "CharacterTargets", "labels": labels})
    for text, expected in {"a a": [1, 0, 1], "ab": [1, 2], "az": [1, 3], "aä": [1, 3]}.items():
        assert units.get_seq(text) == [fillers + index for index in expected]
