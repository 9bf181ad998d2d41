"""The dataset for language models: a text with one sentence a line."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset, KeyInfo
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import DataOptions, file_paths, one_path
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.files import read_lines, read_text
from tflayers.datasets.text.label_files import read_label_ids
from tflayers.datasets.text.label_store import LabelStore
from tflayers.datasets.text.literals import parse_literal
from tflayers.datasets.text.vocabulary import CharacterTargets, Vocabulary, VocabularyOptions, opened, post_processed
from tflayers.errors import Error, show
from tflayers.options import option

_VOCABULARIES = ("orth_vocab", "orth_symbols_file", "orth_symbols_map_file")
_FOR_SYMBOL_FILES = (
    "orth_replace_map_file word_based word_end_symbol seq_end_symbol unknown_symbol parse_orth_opts "
    "auto_replace_unknown_symbol".split()
)


class SymbolOptions(DataOptions):
    remove_chars: str = option("Characters that are dropped.", default="(){}")
    square_brackets_for_specials: bool = option("Whether [noise] is one symbol.", default=True)
    upper_case_special: bool = option("Whether that symbol is [NOISE].", default=True)
    word_based: bool | None = option("Takes the place of the dataset's option.", default=None)


class LmOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "corpus_file", *_VOCABULARIES[1:], "orth_replace_map_file")
    without_effect = (*IndexedOptions.without_effect, "log_auto_replace_unknown_symbols", "log_skipped_seqs", "dtype")
    unsupported = MappingProxyType(
        {**IndexedOptions.unsupported, "phone_info": None, "seq_list_file": None}
        | {"add_random_phone_seqs": 0, "error_on_invalid_seq": True}
    )

    corpus_file: Any = option("Give the text, with one sentence a line.")
    skip_empty_lines: bool = option("Whether blank lines are left out.", default=True)
    orth_vocab: Vocabulary | VocabularyOptions | None = option("A vocabulary.", default=None)
    orth_symbols_file: Any = option("The symbols, one a line.", default=None)
    orth_symbols_map_file: Any = option("The symbols with their indices.", default=None)
    orth_replace_map_file: Any = option("A dict from a symbol to the text that takes its place.", default=None)
    orth_post_process: Callable[[str], str] | None = option("Changes each line first.", default=None)
    word_based: bool = option("Whether the symbols are words, or else characters.", default=False)
    word_end_symbol: str | None = option("Ends each word of characters, in place of a space.", default=None)
    seq_end_symbol: str | None = option("Ends each sequence.", default="[END]")
    unknown_symbol: str | None = option("Stands for what is not listed.", default="[UNKNOWN]")
    auto_replace_unknown_symbol: bool = option("If False, what is not listed is an error.", default=False)
    parse_orth_opts: SymbolOptions | None = option("How a line is split into symbols.", default=None)
    add_delayed_seq_data: bool = option("Adds the key 'delayed': the data, one step later.", default=False)
    delayed_seq_data_start_symbol: str = option("The first label of 'delayed'.", default="[START]")
    tag_prefix: str = option("Goes before the tags 'line-N'.", default="")

    @property
    def keys(self) -> tuple[str, ...]:
        return ("data", "delayed") if self.add_delayed_seq_data else ("data",)

    @property
    def splits_into_words(self) -> bool:
        own = self.parse_orth_opts and self.parse_orth_opts.word_based
        return self.word_based if own is None else bool(own)

    def idle(self) -> Iterable[str]:
        yield from super().idle()
        if self.splits_into_words:
            yield from self.left_idle("word_end_symbol", "with 'word_based'")
        else:
            yield from self.left_idle("word_based", "beside that in 'parse_orth_opts'")

    def description(self) -> DataDescription:
        vocabularies = self.declared_keys()[1]
        return replace(DataDescription.of_labels({}, vocabularies), starts=self.starts(vocabularies["data"]))

    def starts(self, vocabulary: Vocabulary) -> dict[str, int]:
        if not self.add_delayed_seq_data:
            return {}
        return {"delayed": vocabulary.id_of(self.delayed_seq_data_start_symbol, "delayed_seq_data_start_symbol")}

    def declared_keys(self) -> tuple[Mapping[str, KeyInfo], Mapping[str, Vocabulary]]:
        vocabulary = _Symbols(self).vocabulary if self.orth_vocab is None else opened(self.orth_vocab)
        return dict.fromkeys(self.keys, LabelStore(vocabulary.num_labels).info), dict.fromkeys(self.keys, vocabulary)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        if sum(given.get(name) is not None for name in _VOCABULARIES) != 1:
            yield "give one of 'orth_vocab', 'orth_symbols_file' and 'orth_symbols_map_file'."
        elif given.get("orth_vocab") is not None:
            for name in filter(given.get, _FOR_SYMBOL_FILES):
                yield (
                    f"the option {name!r} does not apply to 'orth_vocab'. Remove it: the vocabulary has its own "
                    "'class', 'unknown_label' and 'seq_postfix'."
                )


class _Symbols:
    """Splits lines into the symbols of a symbols file."""

    def __init__(self, options: LmOptions) -> None:
        self._spelling = spelling = options.parse_orth_opts or SymbolOptions()
        self._words = options.splits_into_words
        self._word_end = None if self._words else options.word_end_symbol
        self._removed = re.compile(f"[{re.escape(spelling.remove_chars)}]" if spelling.remove_chars else "(?!)")
        self._special = re.compile(r"\[[^\[\]]*\]")
        self._symbol = re.compile(rf"(?:{self._special.pattern}|\S)+" if self._words else f"{self._special.pattern}|.")
        name = "orth_symbols_file" if options.orth_symbols_file else "orth_symbols_map_file"
        path = one_path(vars(options)[name], name)
        kind = Vocabulary if self._words else CharacterTargets
        self.vocabulary = kind(labels=read_label_ids(path, space_is_label=not self._words), unknown_label=None)
        self.vocabulary.name = path
        self.vocabulary.space = self._word_end or self.vocabulary.space
        if options.seq_end_symbol is not None:
            self.vocabulary.seq_postfix = [self.vocabulary.id_of(options.seq_end_symbol, "seq_end_symbol")]
        if options.auto_replace_unknown_symbol and options.unknown_symbol is not None:
            self.vocabulary.unknown_id = self.vocabulary.id_of(options.unknown_symbol, "unknown_symbol")
        self._replacements: dict[str, list[str]] = {}
        if options.orth_replace_map_file:
            path = one_path(options.orth_replace_map_file, "orth_replace_map_file")
            stored = parse_literal(read_text(path), path)
            if not isinstance(stored, dict) or not all(isinstance(text, str) for text in stored.values()):
                raise Error(f"{path}: the file must hold a dict from symbol to text, not {show(stored)}.")
            self._replacements = {symbol: self._split(text) for symbol, text in stored.items()}

    def encode(self, line: str) -> list[int]:
        symbols = self._split(self.vocabulary.normalized(line))
        if self._replacements:
            symbols = [new for symbol in symbols for new in self._replacements.get(symbol, (symbol,))]
        if isinstance(self.vocabulary, CharacterTargets):
            symbols = list(self.vocabulary.with_spaces([*symbols, " "] if self._word_end and symbols else symbols))
        advice = "Add it, or set 'auto_replace_unknown_symbol' and 'unknown_symbol'."
        return self.vocabulary.look_up(symbols, advice) + self.vocabulary.seq_postfix

    def _split(self, text: str) -> list[str]:
        words = self._removed.sub("", text).split()
        if "[" not in text or not self._spelling.square_brackets_for_specials:
            return words if self._words else list(" ".join(words))
        text = " ".join(words)
        if self._spelling.upper_case_special:
            text = self._special.sub(lambda special: special[0].upper(), text)
        return self._symbol.findall(text)


class LmDataset(Dataset):
    def __init__(self, options: LmOptions) -> None:
        super().__init__()
        if options.orth_vocab is not None:
            vocabulary = opened(options.orth_vocab)
            encode: Callable[[str], list[int]] = vocabulary.get_seq
        else:
            symbols = _Symbols(options)
            vocabulary, encode = symbols.vocabulary, symbols.encode
        self._store = LabelStore(vocabulary.num_labels)
        self.keys = dict.fromkeys(options.keys, self._store.info)
        self.labels = dict.fromkeys(self.keys, vocabulary.labels)
        self.vocabularies = dict.fromkeys(self.keys, vocabulary)
        self._starts = options.starts(vocabulary)
        self._tag_prefix = options.tag_prefix
        self._files = file_paths(options.corpus_file, "corpus_file")
        self._first_of_file: list[int] = []
        self._line_numbers = array("I")
        for path in self._files:
            self._first_of_file.append(len(self))
            self._add_file(path, encode, options)

    def _add_file(self, path: str, encode: Callable[[str], list[int]], options: LmOptions) -> None:
        for number, line in read_lines(path):
            if number == 1 and line.startswith("<?xml"):
                raise Error(f"{path}: a corpus in XML is not supported. Write its sentences to a file, one a line.")
            if (text := line.strip()) or not options.skip_empty_lines:
                try:
                    self._store.append(encode(post_processed(text, "orth_post_process", options.orth_post_process)))
                except Error as error:
                    raise Error(f"{path}, line {number}: {error}") from None
                self._line_numbers.append(number)

    def __len__(self) -> int:
        return len(self._store)

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        labels = self._store[index]
        return {
            key: labels if key == "data" else np.insert(labels, 0, self._starts[key])[:-1] for key in self.known(keys)
        }

    def description(self) -> DataDescription:
        return replace(super().description(), starts=self._starts)

    def tag(self, index: int) -> str:
        return f"{self._tag_prefix}line-{range(len(self))[index]}"

    def origin(self, index: int) -> str:
        file = self._files[bisect_right(self._first_of_file, range(len(self))[index]) - 1]
        return f"{file}, line {self._line_numbers[index]}, sequence {show(self.tag(index))}"

    def lengths(self, key: str) -> Ints:
        self.known([key])
        return self._store.lengths()
