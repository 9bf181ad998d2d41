"""Each option of each dataset, of `audio` and of each vocabulary changes the result, is refused, or cannot matter."""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pytest
import sentencepiece

from tests.datasets.helpers import Lengths, contents, tone, write_librispeech
from tests.inert_options import INERT
from tests.pretrained.reference import tokenizer_json
from tflayers import Error
from tflayers.config.loading import config_from_settings
from tflayers.datasets import SimpleHDFWriter, Vocabulary, factory, open_dataset
from tflayers.datasets.audio.features import AudioOptions
from tflayers.datasets.audio.librispeech import LibriSpeechFilter
from tflayers.datasets.common_options import DatasetOptions, EpochFilter, IndexedOptions
from tflayers.datasets.iterables import ListOptions
from tflayers.datasets.options import DataOptions
from tflayers.datasets.text import lm, vocabulary
from tflayers.datasets.text.lm import SymbolOptions
from tflayers.training.data_loader import DataLoader

LENGTHS = (5, 9, 2, 12, 7, 3, 11, 4, 8, 6, 10, 1)
TAGS = [f"line-{index % 11}" for index in range(12)]  # the last repeats the first
SEQS = [{"seq_tag": tag, "data": np.arange(length) + length} for tag, length in zip(TAGS, LENGTHS, strict=True)]
LETTERS = {"class": "CharacterTargets", "labels": list("abAB @")}
SYMBOLS = [*"ab()[]xX|", " ", "[END]", "[START]", "[UNKNOWN]", "[X]", "[x]", "ab", "ba"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path := tmp_path_factory.mktemp("corpora"))
        write_texts()
        write_recordings()
        for name, seqs in {"a.hdf": SEQS, "b.hdf": SEQS[1:]}.items():
            with SimpleHDFWriter(name, 30, ndim=1) as writer:
                for seq in seqs:
                    writer.insert_batch(seq["data"][None], [len(seq["data"])], [seq["seq_tag"]])
    return path


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def write_texts():
    lines = "".join(" ".join("ab"[(length + place) % 2] for place in range(length)) + "\n" for length in LENGTHS)
    texts = {
        **dict.fromkeys(("lines", "source.train", "target.train"), lines),
        **dict.fromkeys(("source.vocab", "target.vocab", "other/source.vocab", "other/target.vocab"), "a\nb\n?\n!\n"),
        **dict.fromkeys(("source.odd", "target.odd", "other/source.train", "other/target.train"), "b z\n"),
        "text": "ab ba\n\n(ab) [x]\n",
        "odd text": "abz\n",
        "replace": '{"a": "bb"}',
        "numbers": "2 3",
        "symbols": json.dumps(SYMBOLS),
        "reversed": json.dumps(SYMBOLS[::-1]),
        "merges": "#version: 0.2\na b</w>\n",
        "other merges": "#version: 0.2\nb a</w>\n",
        "tokens": json.dumps(tokenizer_json()),
        "other tokens": json.dumps(tokenizer_json(pieces=True)),
        "tags": "\n".join(TAGS[1:9]),
        "most tags": "\n".join(TAGS[1:11]),
        "singles": "\n".join(TAGS),
        "pairs": "line-1;line-2\nline-3\nline-4;line-5;line-6",
        "commas": "line-1,line-2",
        "lengths": repr({f"line-{index}": index * 5 % 12 for index in range(12)}),
    }
    Path("other").mkdir()
    for name, text in texts.items():
        Path(name).write_text(text)
    for name, size in {"pieces": 7, "more pieces": 8}.items():
        model, sentences = io.BytesIO(), iter(["ab ba abab", "ba ab baba"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=model, model_type="bpe", vocab_size=size, minloglevel=3
        )
        Path(name).write_bytes(model.getvalue())


def write_recordings():
    rows = [
        {"file": f"{length}.wav", "seq_name": tag, "duration": length / 100, "text": "ab"}
        for tag, length in zip(TAGS, LENGTHS, strict=True)
    ]
    for name, listed in {"a": rows, "b": rows[1:]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, listed)))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.txt", json.dumps(rows))
        archive.writestr("b.txt", json.dumps(rows[1:]))
        for length in LENGTHS:
            Path(f"{length}.wav").write_bytes(tone(80 * length))
            for place, pitch in {"": 0.1, "a/": 0.3, "b/": 0.3}.items():
                archive.writestr(f"{place}{length}.wav", tone(80 * length, pitch=pitch))
    os.symlink("a.zip", "b.zip")
    write_librispeech(Path("libri"), {"line": LENGTHS, "other": LENGTHS[:3]})


def shuffled(epoch, seed):
    return (SEQS[index] for index in np.random.default_rng([epoch, seed]).permutation(len(SEQS)))


def noisy(audio, random_state):
    return audio + random_state.normal(size=audio.shape)


AUDIO = {"num_feature_filters": 2}
HDF = {"class": "HDFDataset", "files": "a.hdf"}
OGG = {"class": "OggZipDataset", "path": "a.zip", "audio": AUDIO, "targets": LETTERS}
FILES = {"class": "AudioDataset", "path": "a.jsonl", "audio": AUDIO, "targets": LETTERS}
LM = {"class": "LmDataset", "corpus_file": "text", "orth_symbols_file": "symbols"}
TRANSLATION = {"class": "TranslationDataset", "path": ".", "file_postfix": "train"}
LIST = {"class": "IterableDataset", "source": SEQS}
STREAM = {"class": "IterableDataset", "source": shuffled}
UNIQUE = LIST | {"source": SEQS[10::-1]}

STATIC = {"class": "StaticDataset", "data": SEQS}
LIBRI = {"class": "LibriSpeechCorpus", "path": "libri", "prefix": "line", "audio": AUDIO, "targets": LETTERS}
CONCAT = {"class": "ConcatSeqsDataset", "dataset": UNIQUE, "seq_list_file": "pairs"}
COMBINED = {
    "class": "CombinedDataset",
    "datasets": {"first": HDF, "second": UNIQUE},
    "data_map": {("first", "data"): "data", ("second", "data"): "data"},
}


def joined(first=HDF, second=UNIQUE, **options):
    data_map = {"data": ("first", "data"), "classes": ("second", "data")}
    return {"class": "MetaDataset", "datasets": {"first": first, "second": second}, "data_map": data_map, **options}


def controlled(first=HDF, second=UNIQUE, **options):
    return joined(first, second, seq_order_control_dataset="first", **options)


def config_of(train, **settings):
    template = {"dim": 2} if "audio" in train else {"sparse": True}
    network = {"output": {"class": "copy", "from": "data"}}
    return config_from_settings(
        {"network": network, "extern_data": {"data": template}, "train": train, "max_seqs": 3, **settings}
    )


def batches(train, epochs=(1, 2), **settings):
    """What training gets, with the progress that it shows."""
    config, seen = config_of(train, **settings), []
    reader = DataLoader(config, "train", [config.plan.port("output")])
    for epoch in epochs:
        with reader.training_batches(epoch) as stream:
            seen.append([([array.tolist() for array in batch.arrays], done) for batch, done in stream])
    return seen


def sequences(options):
    dataset = open_dataset(options)
    found = contents(dataset) if hasattr(dataset, "tag") else [seq["data"].tolist() for seq in dataset]
    return found, dict(dataset.labels)


class Case(NamedTuple):
    value: Any
    beside: Mapping = MappingProxyType({})  # what it needs in order to act. The run to compare with has that too.
    refusal: str | None = None
    cures: str | None = None  # the error that the run to compare with ends in


def check(observe, name, case):
    case = case if isinstance(case, Case) else Case(case)
    if case.cures:
        with pytest.raises(Error, match=case.cures):
            observe({**case.beside})
    usual = None if case.cures else observe({**case.beside})
    if case.refusal:
        with pytest.raises(Error, match=case.refusal):
            observe(case.beside | {name: case.value})
    else:
        assert observe(case.beside | {name: case.value}) != usual


# The options that all datasets share

COMMON = {
    "partition_epoch": 2,
    "estimated_num_seqs": 20,
    "fixed_random_seed": 5,
    "random_seed_offset": 1,
    "chunking": "4:2",
    "min_chunk_size": Case(2, {"chunking": 4}),
    "context_window": 3,
    "seq_ordering": "reverse",
    "seq_order_seq_lens_file": Case("lengths", {"seq_ordering": "sorted"}),
    "seq_list_filter_file": "tags",
    "unique_seq_tags": True,
    "fixed_random_subset": 5,
    "fixed_random_subset_seed": Case(1, {"fixed_random_subset": 5}),
    "epoch_wise_filter": {(1, 1): {"max_mean_len": 3}},
}
CUTTING = ("chunking", "min_chunk_size", "context_window")
SELECTING = ("seq_list_filter_file", "unique_seq_tags", "fixed_random_subset", "fixed_random_subset_seed")
CORPORA = {
    "HDFDataset": HDF,
    "OggZipDataset": OGG,
    "AudioDataset": FILES,
    "LmDataset": LM | {"corpus_file": "lines"},
    "TranslationDataset": TRANSLATION,
    "MetaDataset": joined(),
    "MetaDataset with a control": controlled(),
    "LibriSpeechCorpus": LIBRI | {"seq_tag_format": "%(subdir)s-%(seq)i"},
    "CombinedDataset": COMBINED,
    "ConcatSeqsDataset": CONCAT | {"seq_list_file": "singles"},
    "StaticDataset": STATIC,
    "list": LIST,
    "IterableDataset": STREAM,
}
AS_CONTROL = {
    "directly": controlled,
    "by a function": lambda part: controlled(lambda: part),
    "nested": lambda part: controlled(controlled(part)),
    "under a filter": lambda part: controlled(part, seq_list_filter_file="most tags"),
}


def value_of(case):
    return case.value if isinstance(case, Case) else case


@pytest.mark.parametrize("name", IndexedOptions.fields)
@pytest.mark.parametrize("kind", CORPORA)
def test_a_common_option(kind, name):
    corpus, given = CORPORA[kind], {name: value_of(COMMON[name])}
    if corpus is STREAM and name not in DatasetOptions.fields:
        with pytest.raises(Error, match=f"'{name}'"):
            batches(corpus | given)
    elif corpus is COMBINED and name in (*SELECTING, "seq_order_seq_lens_file", "epoch_wise_filter"):
        with pytest.raises(Error, match="to the parts, not to the whole"):
            batches(corpus | given | getattr(COMMON[name], "beside", {}))
    elif f"{kind}.{name}" in INERT or (corpus is not STREAM and f"Dataset.{name}" in INERT):
        assert batches(corpus | given) == batches(corpus)
    else:
        check(lambda options: batches(corpus | options), name, COMMON[name])


@pytest.mark.parametrize("name", [name for name in IndexedOptions.fields if f"Dataset.{name}" not in INERT])
@pytest.mark.parametrize("place", AS_CONTROL)
def test_a_common_option_of_the_controlling_part(place, name):
    case = COMMON[name]
    if name in CUTTING:
        case = Case(value_of(case), refusal=f"dataset 'first': give '{name}' .* to the MetaDataset itself")
    elif (place, name) == ("under a filter", "unique_seq_tags"):  # that filter leaves out the repeated tag
        return check(lambda options: batches(controlled(HDF | options, fixed_random_subset=12)), name, case)
    return check(lambda options: batches(AS_CONTROL[place](HDF | options)), name, case)


@pytest.mark.parametrize("name", [name for name in COMMON if f"Dataset.{name}" not in INERT and name not in SELECTING])
@pytest.mark.parametrize("whole", [joined, controlled])
@pytest.mark.parametrize("given_as", [lambda part: part, lambda part: lambda: part], ids=["dict", "function"])
def test_another_part_cannot_order_or_cut(given_as, whole, name):
    with pytest.raises(Error, match=f"its dataset 'second': .*'{name}'.* to (the MetaDataset itself|'first')"):
        batches(whole(HDF, given_as(UNIQUE | {name: value_of(COMMON[name])})))


@pytest.mark.parametrize("name", SELECTING)
def test_any_part_selects(name):
    check(lambda options: batches(joined(HDF | options)), name, COMMON[name])


def test_a_part_may_repeat_the_order_of_the_whole():
    repeating = UNIQUE | {"partition_epoch": 2, "seq_ordering": "random"}  # the setting `batching` gives the second
    assert config_of(joined(HDF, repeating, partition_epoch=2)).warnings == ()
    assert config_of(controlled(HDF | {"partition_epoch": 2}, repeating)).warnings == ()


@pytest.mark.parametrize("name", ["fixed_random_seed", "random_seed_offset"])
def test_the_seed_of_any_part_decides_its_noise(name):
    augmented = OGG | {"audio": AUDIO | {"pre_process": noisy}}
    check(lambda options: sequences(joined(augmented | options)), name, COMMON[name])


@pytest.mark.parametrize(
    "control", [Lengths([1, 2]), lambda: HDF | {"partition_epoch": 3}, HDF | {"partition_epoch": 3}]
)
def test_the_whole_cannot_overrule_its_control(control):
    with pytest.raises(Error, match="'partition_epoch' differs from that of 'first'"):
        open_dataset(controlled(control, partition_epoch=2))


@pytest.mark.parametrize("cutting", [{}, {"chunking": 3}, {"context_window": 3}])
def test_a_fixed_seed_repeats_the_batches(cutting):
    first, second, third = batches(HDF | {"fixed_random_seed": 1, "partition_epoch": 2} | cutting, (1, 2, 3))
    assert first == third != second


def test_the_listed_lengths_give_the_order_and_are_needed_for_no_other(tmp_path):
    def order(path, ordering="sorted"):
        options = {"source": SEQS[:4], "seq_ordering": ordering, "seq_order_seq_lens_file": path}
        return open_dataset(LIST | options).full_order().tolist()

    (tmp_path / "few.pkl").write_bytes(pickle.dumps({"line-0": 3}))
    assert (order("lengths"), order("absent", "reverse")) == ([0, 3, 1, 2], [3, 2, 1, 0])
    with pytest.raises(Error, match=r"few\.pkl lacks the tag 'line-1'"):
        order(tmp_path / "few.pkl")
    with pytest.raises(Error, match="tags: the file must hold a dict from tag to length"):
        order("tags")


# The options of one class


def encoded(options):
    made = Vocabulary.create_vocab(**options)
    return made.labels, made.get_seq("ab ba z")


class Owner(NamedTuple):
    observe: Any
    base: dict
    cases: dict


RECORDINGS = {
    "audio": None,
    "targets": {"class": "Utf8ByteTargets"},
    "targets_post_process": str.upper,
    "segment_file": "tags",
    "speed_perturbation": Case(
        [3], refusal="a factor from 0.5 to 2"
    ),  # it acts only in training: see test_audio_batches
}
ODD_TEXT, NO_SYMBOLS = {"corpus_file": "odd text"}, {"orth_symbols_file": None}
ANY_VOCABULARY = {"seq_postfix": [1], "num_labels": Case(99, refusal="'num_labels' is 99")}
WORDS = {"labels": ["UNK", "@", "a", "b", "a@@", "b@@", "ab", "ba"]}
LISTED = ANY_VOCABULARY | {
    "vocab_file": Case("reversed", {"labels": None, "vocab_file": "symbols", "unknown_label": "x"}),
    "labels": WORDS["labels"][::-1],
    "unknown_label": "a",
}
DATASETS = {
    "HDFDataset": Owner(sequences, HDF, {"files": "b.hdf"}),
    "OggZipDataset": Owner(
        sequences,
        OGG,
        RECORDINGS
        | {
            "path": "b.zip",
            "content_name": "b",
            "resolve_symlink_for_name": Case(True, {"path": "b.zip"}),
            "zip_audio_files_have_name_as_prefix": False,
        },
    ),
    "AudioDataset": Owner(
        sequences, FILES, RECORDINGS | {"path": "b.jsonl", "data_root": Case("other", refusal="there is no file")}
    ),
    "LmDataset": Owner(
        sequences,
        LM,
        {
            "corpus_file": "lines",
            "skip_empty_lines": False,
            "orth_vocab": Case({"class": "Utf8ByteTargets"}, NO_SYMBOLS | {"orth_vocab": LETTERS}),
            "orth_symbols_file": "reversed",
            "orth_symbols_map_file": Case("reversed", NO_SYMBOLS | {"orth_symbols_map_file": "symbols"}),
            "orth_replace_map_file": "replace",
            "orth_post_process": lambda line: line[:2],
            "word_based": True,
            "word_end_symbol": "|",
            "seq_end_symbol": "x",
            "unknown_symbol": Case("x", ODD_TEXT | {"auto_replace_unknown_symbol": True}),
            "auto_replace_unknown_symbol": Case(True, ODD_TEXT, cures="'z' is not in"),
            "parse_orth_opts": {"remove_chars": "a"},
            "add_delayed_seq_data": True,
            "delayed_seq_data_start_symbol": Case("x", {"add_delayed_seq_data": True}),
            "tag_prefix": "my-",
        },
    ),
    "TranslationDataset": Owner(
        sequences,
        TRANSLATION | {"unknown_label": "?"},
        {
            "path": "other",
            "file_postfix": "odd",
            "source_postfix": " !",
            "target_postfix": " !",
            "source_only": True,
            "search_without_reference": True,
            "unknown_label": Case({"data": "?", "classes": "!"}, {"file_postfix": "odd"}),
        },
    ),
    "MetaDataset": Owner(
        sequences,
        joined(UNIQUE | {"source": SEQS[:11]}),
        {
            "datasets": {"first": HDF, "second": UNIQUE},
            "data_map": {"data": ("second", "data")},
            "seq_order_control_dataset": "second",
            "seq_list_file": "tags",
        },
    ),
    "LibriSpeechCorpus": Owner(
        sequences,
        LIBRI,
        RECORDINGS
        | {
            "segment_file": Case("tags", {"seq_tag_format": "%(subdir)s-%(seq)i"}),
            "path": Case("other", refusal="other holds no folder line"),
            "prefix": "other",
            "orth_post_process": str.upper,
            "use_zip": Case(True, refusal="libri holds no zip file line"),
            "use_ogg": Case(True, refusal=r"no file '1/1/1-1-0000\.flac\.ogg'"),
            "seq_tag_format": "%(seq)i",
        },
    ),
    "CombinedDataset": Owner(
        batches,
        COMBINED,
        {
            "datasets": {"first": HDF, "second": HDF},
            "data_map": {("first", "data"): "data", ("second", "data"): "other"},
            "sampling_sizes": 2,
        },
    ),
    "ConcatSeqsDataset": Owner(
        lambda options: (sequences(options), open_dataset(options).sorting_lengths().tolist()),
        CONCAT,
        {
            "dataset": LIST | {"source": [seq | {"data": seq["data"] + 1} for seq in SEQS[:11]]},
            "seq_list_file": "tags",
            "seq_len_file": "lengths",
            "seq_tag_delim": Case(",", {"seq_list_file": "commas"}, cures="which 'seq_tag_delim' sets"),
            "remove_in_between_postfix": Case({"data": 0}, refusal="expects 'data' to end with 0"),
            "repeat_in_between_last_frame_up_to_multiple_of": {"data": 2},
            "pad_narrow_data_to_multiple_of_target_len": {"data": ("data", 2)},
        },
    ),
    "StaticDataset": Owner(
        lambda options: (sequences(options), open_dataset(options).keys),
        STATIC,
        {"data": SEQS[1:], "input_dim": 30, "output_dim": {"data": [30, 1]}},
    ),
    "IterableDataset": Owner(sequences, STREAM, {"source": lambda: SEQS}),
}
VOCABULARIES = {
    "Vocabulary": Owner(encoded, WORDS, LISTED),
    "CharacterTargets": Owner(encoded, WORDS | {"class": "CharacterTargets"}, LISTED),
    "BytePairEncoding": Owner(encoded, WORDS | {"bpe_file": "merges"}, LISTED | {"bpe_file": "other merges"}),
    "SentencePieces": Owner(
        encoded,
        {"model_file": "pieces"},
        ANY_VOCABULARY | {"model_file": "more pieces", "add_bos": True, "add_eos": True},
    ),
    "Tokenizer": Owner(
        encoded,
        {"tokenizer_file": "tokens"},
        ANY_VOCABULARY | {"tokenizer_file": "other tokens", "seq_prefix": [1]},
    ),
    "Utf8ByteTargets": Owner(encoded, {"class": "Utf8ByteTargets"}, ANY_VOCABULARY),
}
AUDIO_CASES = {
    "features": "log_mel_filterbank",
    "num_feature_filters": 3,
    "window_len": 0.02,
    "step_len": 0.02,
    "sample_rate": 16000,
    "preemphasis": 0.9,
    "peak_normalization": False,
    "with_delta": True,
    "norm_mean": "numbers",
    "norm_std_dev": "per_seq",
    "join_frames": 2,
    "pre_process": noisy,
    "post_process": lambda features: -features,
}
SYMBOL_CASES = {
    "remove_chars": "",
    "square_brackets_for_specials": False,
    "upper_case_special": False,
    "word_based": True,
}
OWNERS = {
    **{factory._CLASSES[name]: owner for name, owner in DATASETS.items()},
    **{vocabulary._CLASSES[name].options: owner for name, owner in VOCABULARIES.items()},
    ListOptions: Owner(sequences, LIST, {"source": SEQS[1:]}),
    AudioOptions: Owner(lambda options: sequences(OGG | {"audio": options}), AUDIO, AUDIO_CASES),
    SymbolOptions: Owner(lambda options: sequences(LM | {"parse_orth_opts": options}), {}, SYMBOL_CASES),
    EpochFilter: Owner(
        lambda options: batches(HDF | {"epoch_wise_filter": {(1, 1): options}}), {}, {"max_mean_len": 3}
    ),
    LibriSpeechFilter: Owner(
        lambda options: batches(LIBRI | {"prefix": "", "epoch_wise_filter": {(1, 1): options}}),
        {},
        {"max_mean_len": 3, "subdirs": ["other"]},
    ),
}
WITHOUT_EFFECT = {
    **dict.fromkeys(("use_cache_manager", "use_new_filter"), True),
    **dict.fromkeys(("log_auto_replace_unknown_symbols", "log_skipped_seqs"), 3),
    **dict.fromkeys(("bos_label", "eos_label", "pad_label"), "a"),
    "cache_byte_size": 1,
    "name": "mine",
    "target_list": ["data"],
    "dtype": "int16",
    "alpha": 0.5,
    "nbest_size": 3,
    "seq_lens_file": "lengths",
    "data_dims": {"data": [30, 1]},
    "data_dtypes": {"data": "int32"},
}


def each(names_of):
    pairs = [pytest.param(cls, name, id=f"{cls.__name__}.{name}") for cls in OWNERS for name in names_of(cls)]
    return pytest.mark.parametrize(("cls", "name"), pairs)


def own_fields(cls):
    return [name for name in cls.fields if not issubclass(cls, DatasetOptions) or name not in IndexedOptions.fields]


def test_every_class_and_option_has_a_case():
    def final(cls):
        return {one for child in cls.__subclasses__() for one in final(child)} or {cls}

    assert final(DataOptions) <= OWNERS.keys()
    assert factory._CLASSES.keys() == DATASETS.keys() <= CORPORA.keys()
    assert vocabulary._CLASSES.keys() == VOCABULARIES.keys()
    assert COMMON.keys() == IndexedOptions.fields.keys()
    assert {cls: set(owner.cases) for cls, owner in OWNERS.items()} == {cls: set(own_fields(cls)) for cls in OWNERS}
    assert WITHOUT_EFFECT.keys() == {name for cls in OWNERS for name in cls.without_effect}


@each(own_fields)
def test_an_option(cls, name):
    observe, base, cases = OWNERS[cls]
    check(lambda options: observe(base | options), name, cases[name])


@each(lambda cls: cls.without_effect)
def test_an_option_without_effect(cls, name):
    observe, base, _ = OWNERS[cls]
    assert observe(base | {name: WITHOUT_EFFECT[name]}) == observe(base)


@each(lambda cls: cls.unsupported)
def test_a_refused_option(cls, name):
    observe, base, _ = OWNERS[cls]
    off = cls.unsupported[name]
    assert observe(base | {name: off}) == observe(base)
    with pytest.raises(Error, match=f"the option '{name}' is not supported"):
        observe(base | {name: not off if isinstance(off, bool) else 3})


@pytest.mark.parametrize("name", [name for name in AUDIO_CASES if name not in ("features", "num_feature_filters")])
@pytest.mark.parametrize("kind", ["raw", "log_mel_filterbank", "db_mel_filterbank"])
def test_an_audio_option_with_other_features(kind, name):
    def options(more):
        return FILES | {"audio": {"features": kind, "num_feature_filters": 1 if kind == "raw" else 2} | more}

    if kind == "raw" and name in ("window_len", "step_len"):
        (warning,) = config_of(options({name: AUDIO_CASES[name]})).warnings
        assert warning.endswith(f"dataset 'train': the option '{name}' has no effect on 'raw' features")
    else:
        check(lambda more: sequences(options(more)), name, 2.0 if name == "norm_mean" else AUDIO_CASES[name])


@pytest.mark.parametrize("name", lm._FOR_SYMBOL_FILES)
def test_the_options_for_symbols_are_refused_beside_a_vocabulary(name):
    with pytest.raises(Error, match=f"'{name}' does not apply to 'orth_vocab'"):
        open_dataset(LM | NO_SYMBOLS | {"orth_vocab": LETTERS, name: value_of(DATASETS["LmDataset"].cases[name])})


def test_an_unknown_label_for_no_key_is_refused():
    with pytest.raises(Error, match="'unknown_label' names the key 'source', but the keys are 'data', 'classes'"):
        open_dataset(TRANSLATION | {"unknown_label": {"source": "?"}})


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (HDF | {"fixed_random_subset_seed": 1}, "'fixed_random_subset_seed' has no effect without"),
        (OGG | {"targets": None, "targets_post_process": str.upper}, "'targets_post_process' has no effect without"),
        (LM | {"word_based": True, "word_end_symbol": "|"}, "'word_end_symbol' has no effect with 'word_based'"),
        (LM | {"word_based": True, "parse_orth_opts": {"word_based": False}}, "'word_based' has no effect beside"),
        (joined(HDF | {"partition_epoch": 3}, partition_epoch=2), "'first': the option 'partition_epoch' has no"),
        (joined(HDF | {"fixed_random_subset_seed": 1}), "'first': the option 'fixed_random_subset_seed' has no"),
    ],
)
def test_an_option_that_another_leaves_idle_gets_a_warning(train, message):
    (warning,) = config_of(train).warnings
    assert message in warning
