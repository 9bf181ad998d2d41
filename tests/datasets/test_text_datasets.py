import pickle

import pytest

from tests.datasets.helpers import contents
from tflayers.datasets import open_dataset
from tflayers.errors import Error

WORDS = "</s> 0\n<s> 0\nab 1\na 2\nb 3\n<unk> 4\nc 5\n"
LM = {"class": "LmDataset", "corpus_file": "text", "orth_symbols_map_file": "symbols"}
BY_WORD = {**LM, "word_based": True, "seq_end_symbol": "</s>", "unknown_symbol": "<unk>"}
TRANSLATION = {"class": "TranslationDataset", "path": ".", "file_postfix": "train"}


def test_a_language_model_of_words(save):
    save("text", "ab  a\n b zz c \n"), save("symbols", WORDS)
    delayed = {"add_delayed_seq_data": True, "delayed_seq_data_start_symbol": "<s>"}
    dataset = open_dataset({**BY_WORD, **delayed, "auto_replace_unknown_symbol": True})
    assert contents(dataset) == [
        ("line-0", {"data": [1, 2, 0], "delayed": [0, 1, 2]}),
        ("line-1", {"data": [3, 4, 5, 0], "delayed": [0, 3, 4, 5]}),
    ]
    assert (dataset.lengths("delayed").tolist(), dataset.keys["data"].dim) == ([3, 4], 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a| |b|[X]|[END]"),
        ({"word_end_symbol": "_"}, "a|_|b|[X]|_|[END]"),
        ({"parse_orth_opts": {"square_brackets_for_specials": False}, "seq_end_symbol": None}, "a| |b|[|x|]"),
        ({"orth_replace_map_file": "replace", "orth_post_process": lambda text: f"x{text}"}, "x|b|b| |b|[X]|[END]"),
    ],
)
def test_a_language_model_of_characters(write, options, expected):
    write("text", "a  (b)[x]\n"), write("symbols", "[END]\na\nb\n \n_\n[X]\n[\n]\nx\n"), write("replace", '{"a": "bb"}')
    dataset = open_dataset({**LM, **options})
    assert "|".join(dataset.labels["data"][label] for label in dataset[0]["data"]) == expected


def test_several_files_and_a_vocabulary(write):
    files = [write("one", "a\n\n"), lambda: write("two", "\n\nb a\n")]
    options = {
        "class": "LmDataset",
        "corpus_file": files,
        "orth_vocab": {"labels": ["a", "b", "."], "seq_postfix": [2]},
    }
    dataset = open_dataset(options)
    assert contents(dataset) == [("line-0", {"data": [0, 2]}), ("line-1", {"data": [1, 0, 2]})]
    assert dataset.origin(1) == "two, line 3, sequence 'line-1'"
    assert open_dataset({**options, "skip_empty_lines": False}).lengths("data").tolist() == [2, 1, 1, 1, 3]


def test_an_unknown_word_names_its_line(write):
    write("text", "a\n\nb zz\n"), write("symbols", WORDS)
    with pytest.raises(Error, match=r"text, line 3: 'zz' is not in symbols. Add it, or set 'auto_replace"):
        open_dataset(BY_WORD)


@pytest.fixture
def vocabularies(write):
    write("source.vocab.pkl", pickle.dumps({"a": 0, "b": 1, "</S>": 2, "<UNK>": 3}))
    write("target.vocab", "x\ny\n</S>\n")


def test_translation(save, vocabularies):
    save("source.train", "a b\nb q\n"), save("target.train.gz", "x\ny x\n")
    options = {**TRANSLATION, "source_postfix": " </S>", "target_postfix": " </S>", "unknown_label": {"data": "<UNK>"}}
    dataset = open_dataset(options)
    assert contents(dataset) == [
        ("line-0", {"data": [0, 1, 2], "classes": [0, 2]}),
        ("line-1", {"data": [1, 3, 2], "classes": [1, 0, 2]}),
    ]
    assert dataset.vocabularies["classes"].text([1, 0, 2]) == "y x"
    unscored = open_dataset({**options, "search_without_reference": True})
    assert (list(unscored.keys), list(unscored.labels)) == (["data"], ["data", "classes"])


@pytest.mark.parametrize(
    ("source", "target", "pairs"),
    [
        ("a\n\nb\n", "x\ny\n", [([0], [0]), ([1], [1])]),
        ("a\n\nb\n", "x\ny\n\n", "source.train, line 2: .* unclear which lines pair up"),
        ("a\n\nb\n", "x\ny\n\n\n", "source.train, line 2: .* unclear which lines pair up"),
        ("a\n\n\nb\na\n", "x\ny\n\nx\n", "source.train, line 2: .* unclear which lines pair up"),
        ("a\rb\na\n", "x\ny\rx\r\r\n", [([0, 1], [0]), ([0], [1, 0])]),
        ("\n", "\n", []),
        ("a\n\nb\n", "x\nx\ny\n\n", [([0], [0]), ([], [0]), ([1], [1])]),
        ("a\n\n\n", "x\n\ny\n", [([0], [0]), ([], [1])]),
        ("a\nb\n", "x\n", "has 2 sentences in 2 lines, but .*target.train has 1 in 1"),
        ("a\n\nb\na\n", "x\ny\n\nx\n", "source.train, line 2: .* unclear which lines pair up"),
        ("a\nb\n", "x\nq\n", "target.train, line 2: 'q' is not in .*target.vocab"),
    ],
)
def test_blank_lines_never_shift_a_translation(write, vocabularies, source, target, pairs):
    write("source.train", source), write("target.train", target)
    if isinstance(pairs, str):
        with pytest.raises(Error, match=pairs):
            open_dataset(TRANSLATION)
    else:
        assert [tuple(seq.values()) for _, seq in contents(open_dataset(TRANSLATION))] == pairs
