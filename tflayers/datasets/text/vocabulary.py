"""Between text and labels: words, characters, bytes, BPE units, SentencePiece pieces and a tokenizer's tokens."""

from __future__ import annotations

import functools
import json
import os
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal

from tflayers.datasets.options import DataOptions, one_path
from tflayers.datasets.text.bpe import Merges
from tflayers.datasets.text.files import filled_lines, open_binary
from tflayers.datasets.text.label_files import label_ids, read_label_ids
from tflayers.datasets.text.spelling import Spelling, Units, space_among, units_of
from tflayers.datasets.text.tokenizer_file import read_tokenizer
from tflayers.errors import Error, show, suggest
from tflayers.fingerprint import digest
from tflayers.options import Count, Mismatch, PositiveInt, option
from tflayers.tensor.data import UNSET, Unset
from tflayers.users_code import run_users_code

_CLASS_BY_FILE = {"bpe_file": "BytePairEncoding", "model_file": "SentencePieces", "tokenizer_file": "Tokenizer"}
_NO_BYTE = 255
_SYLLABLE_PARTS = ("HANGUL CHOSEONG", "HANGUL JUNGSEONG", "HANGUL JONGSEONG")


class VocabularyOptions(DataOptions):
    """The options of any vocabulary. `parse` picks the subclass by the key "class"."""

    unsupported = MappingProxyType(
        dict.fromkeys(("special_symbols_via_file", "control_symbols", "user_defined_symbols"), None)
        | dict.fromkeys(("single_whitespace_split", "enable_sampling", "reverse"), False)
    )
    without_effect: ClassVar[tuple[str, ...]] = ("bos_label", "eos_label", "pad_label")

    seq_postfix: tuple[Count, ...] = option("Labels that end each sequence.", default=())
    num_labels: PositiveInt | None = option("The size that the vocabulary must have.", default=None)

    @classmethod
    def parse(cls, value: Any) -> Any:
        if cls is not VocabularyOptions:
            return super().parse(value)
        if not isinstance(value, Mapping):
            raise Mismatch
        implied = next((name for file, name in _CLASS_BY_FILE.items() if file in value), None)
        name = value.get("class") or implied or "Vocabulary"
        if not isinstance(name, str) or name not in _CLASSES:
            raise Error(f"the vocabulary class {show(name)} is not supported. {suggest(name, _CLASSES)}", value=name)
        return _CLASSES[name].options.parse({key: one for key, one in value.items() if key != "class"})

    def open(self) -> Vocabulary:
        return next(kind for kind in _CLASSES.values() if kind.options is type(self))(**vars(self))


class _ListedOptions(VocabularyOptions):
    paths: ClassVar[tuple[str, ...]] = ("vocab_file",)

    vocab_file: Any = option("The file of labels.", default=None)
    labels: tuple[str, ...] | Mapping[str, int] | None = option("The labels, in place of a file.", default=None)
    unknown_label: str | Unset | None = option("The label for what is not listed.", default=UNSET)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        if (given.get("vocab_file") is None) == (given.get("labels") is None):
            yield "give either 'vocab_file' or 'labels'."


class _CharacterOptions(_ListedOptions):
    pass


class _BpeOptions(_ListedOptions):
    paths = ("vocab_file", "bpe_file")

    bpe_file: Any = option("Give the file of merges.")


class _SentencePieceOptions(VocabularyOptions):
    paths = ("model_file",)
    without_effect = (*VocabularyOptions.without_effect, "alpha", "nbest_size")  # they act in sampling only

    model_file: Any = option("Give the SentencePiece model.")
    add_bos: bool = option("Starts each sequence with the model's start label.", default=False)
    add_eos: bool = option("Ends each sequence with the model's end label.", default=False)


class _TokenizerOptions(VocabularyOptions):
    paths = ("tokenizer_file",)

    tokenizer_file: Any = option("Give the file tokenizer.json.")
    seq_prefix: tuple[Count, ...] = option("Labels that start each sequence.", default=())


class _ByteOptions(VocabularyOptions):
    pass


class Vocabulary:
    """Words, split at white space. `Vocabulary.create_vocab` makes any kind from the options that a config gives."""

    options: ClassVar[type[VocabularyOptions]] = _ListedOptions
    usual_unknown: ClassVar[str] = "UNK"
    units: Units | None = None  # None where the text is split already, so that only the labels tell

    def __init__(self, vocab_file: Any = None, **options: Any) -> None:
        spec = self.options.parse(options if vocab_file is None else {"vocab_file": vocab_file, **options})
        self.name, self._spec = "the vocabulary", spec
        self._merges_digest: str | None = None
        self.seq_prefix: list[int] = []
        self.seq_postfix = list(spec.seq_postfix)
        self.unknown_id: int | None = None
        self.ids = self._load(spec)
        self.labels = [f"<unused-{index}>" for index in range(max(self.ids.values()) + 1)]
        for label, index in self.ids.items():
            self.labels[index] = label
        self._units = self.units or units_of(self.labels) or "words"
        self.space = space_among(self.labels) if self._units == "characters" else None
        if spec.num_labels not in (None, self.num_labels):
            raise Error(f"{self.name} has {self.num_labels} labels, but 'num_labels' is {spec.num_labels}.")
        if max(self.seq_postfix, default=0) >= self.num_labels:
            raise Error(f"'seq_postfix' is {self.seq_postfix}, but {self.name} has only {self.num_labels} labels.")

    @staticmethod
    def create_vocab(**options: Any) -> Vocabulary:
        """The vocabulary that these options describe, as `targets` or `vocab` gives them in a config."""
        return opened(VocabularyOptions.parse(options))

    @property
    def num_labels(self) -> int:
        return len(self.labels)

    def get_seq(self, text: str) -> list[int]:
        """The labels of `text`, followed by `seq_postfix`."""
        return self.seq_prefix + self._encode(self.normalized(text)) + self.seq_postfix

    def normalized(self, text: str) -> str:
        """With accents joined to their letters, or apart as macOS stores them, if all labels have them that way."""
        return text if text.isascii() or not self._normal_form else unicodedata.normalize(self._normal_form, text)

    @functools.cached_property
    def _normal_form(self) -> Literal["NFC", "NFD"] | None:
        if not issubclass(self.options, _ListedOptions):
            return None
        letters = {letter for label in self.ids for letter in label}
        if all(
            unicodedata.is_normalized("NFC", letter)
            and not unicodedata.category(letter).startswith("M")
            and not unicodedata.name(letter, "").startswith(_SYLLABLE_PARTS)
            for letter in letters
        ):
            return "NFC"
        return "NFD" if all(unicodedata.is_normalized("NFD", label) for label in self.ids) else None

    def get_seq_labels(self, seq: Iterable[int]) -> str:
        """The labels' names, with spaces between them."""
        return " ".join(self.labels[index] for index in seq)

    @property
    def spelling(self) -> Spelling:
        ends = {"prefix": self.seq_prefix, "postfix": self.seq_postfix}
        own: dict[str, Any] = {**ends, "merges": self._merges_digest, "vocabulary": self}
        return Spelling(self.labels, self._units, self.space, self.unknown_id, **own)

    def save(self, folder: str, name: str) -> dict[str, Any]:
        """Writes its files as `name` with an ending. Returns its options, in which the paths are those files' names."""
        options: dict[str, Any] = {"class": type(self).__name__}
        for option_name, value in vars(self._spec).items():
            if option_name in _CLASS_BY_FILE:
                options[option_name] = f"{name}.{option_name.removesuffix('_file')}"
                shutil.copyfile(one_path(value, option_name), os.path.join(folder, options[option_name]))
            elif option_name in ("add_bos", "add_eos", "seq_prefix") and value:
                options[option_name] = value
        if isinstance(self._spec, _ListedOptions):
            unknown = None if self.unknown_id is None else self.labels[self.unknown_id]
            options |= {"vocab_file": f"{name}.vocab", "unknown_label": unknown}
            with open(os.path.join(folder, options["vocab_file"]), "w", encoding="utf-8") as file:
                json.dump(self.ids, file, ensure_ascii=False, indent=0)
        postfix = self.seq_postfix["add_eos" in options :]
        return options | ({"seq_postfix": postfix} if postfix else {})

    def text(self, seq: Iterable[int]) -> str:
        """The inverse of `get_seq`. A label that is not listed is written as its number in angle brackets."""
        return self.spelling.text(seq)

    def as_spelled(self, transcript: str) -> str:
        """What `text` would give for the transcript's labels, if none of them were unknown."""
        return self.spelling.joined(self.normalized(transcript).split())

    def id_of(self, label: str, option_name: str) -> int:
        if label not in self.ids:
            raise Error(f"{option_name!r} is {show(label)}, which {self.name} lacks. Name one of its labels.")
        return self.ids[label]

    def look_up(self, labels: Sequence[str], advice: str = "Add it, or name an 'unknown_label'.") -> list[int]:
        if self.unknown_id is not None:
            find, unknown = self.ids.get, self.unknown_id
            return [find(label, unknown) for label in labels]
        try:
            return list(map(self.ids.__getitem__, labels))
        except KeyError as error:
            raise Error(f"{show(error.args[0])} is not in {self.name}. {advice}") from None

    def _load(self, spec: Any) -> dict[str, int]:
        if spec.vocab_file is None:
            self.ids = label_ids(spec.labels)
        else:
            self.name = one_path(spec.vocab_file, "vocab_file")
            self.ids = read_label_ids(self.name, space_is_label=isinstance(self, CharacterTargets))
        if spec.unknown_label is UNSET:
            self.unknown_id = self.ids.get(self.usual_unknown)
        elif spec.unknown_label is not None:
            self.unknown_id = self.id_of(spec.unknown_label, "unknown_label")
        return self.ids

    def _encode(self, text: str) -> list[int]:
        return self.look_up(text.split())


class CharacterTargets(Vocabulary):
    options = _CharacterOptions
    usual_unknown = "@"
    units = "characters"

    def get_seq_labels(self, seq: Iterable[int]) -> str:
        return "".join(self.labels[index] for index in seq)

    def as_spelled(self, transcript: str) -> str:
        return self.spelling.joined(self.normalized(transcript))

    def _encode(self, text: str) -> list[int]:
        if text.isascii() and _NO_BYTE not in (labels := text.encode().translate(self._ascii_ids)):
            return list(labels)  # several times as fast, which counts for a million transcripts
        return self.look_up(self.with_spaces(text))

    @functools.cached_property
    def _ascii_ids(self) -> bytes:
        names = self.with_spaces([chr(code) for code in range(256)])
        return bytes(min(self.ids.get(name, _NO_BYTE), _NO_BYTE) for name in names)

    def with_spaces(self, symbols: Sequence[str]) -> Sequence[str]:
        """With each space as its label, such as "<space>" or "|"."""
        space = self.space or " "
        return symbols if space == " " else [space if symbol == " " else symbol for symbol in symbols]


class BytePairEncoding(Vocabulary):
    options = _BpeOptions
    units = "words"

    def _load(self, spec: Any) -> dict[str, int]:
        ids = super()._load(spec)
        self._merges = Merges(one_path(spec.bpe_file, "bpe_file"), ids)
        lines = filled_lines(one_path(spec.bpe_file, "bpe_file"))
        self._merges_digest = digest([line.split(" ")[:2] for _, line in lines])
        return ids

    def _encode(self, text: str) -> list[int]:
        return self.look_up(self._merges.split(*text.split()))


def import_sentencepiece() -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise Error(
            'SentencePieces needs the package sentencepiece. In a clone, run: pip install ".[sentencepiece]"'
        ) from None
    return sentencepiece


class SentencePieces(Vocabulary):
    options = _SentencePieceOptions
    units = "pieces"

    def as_spelled(self, transcript: str) -> str:
        return transcript

    def _load(self, spec: Any) -> dict[str, int]:
        self.name = one_path(spec.model_file, "model_file")
        self._model = import_sentencepiece().SentencePieceProcessor()
        try:
            with open_binary(self.name) as file:
                self._model.load_from_serialized_proto(file.read(2**30))
        except (RuntimeError, ValueError):
            raise Error(f"{self.name}: this is no SentencePiece model. Give the file that ends in .model.") from None
        self.unknown_id = self._model.unk_id()
        self.seq_prefix = [self._model.bos_id()] * spec.add_bos
        self.seq_postfix = [self._model.eos_id()] * spec.add_eos + self.seq_postfix
        if -1 in self.seq_prefix + self.seq_postfix:
            raise Error(f"{self.name}: the model has no label for 'add_bos' or 'add_eos'. Remove the option.")
        return {self._model.id_to_piece(index): index for index in range(self._model.get_piece_size())}

    def _encode(self, text: str) -> list[int]:
        return list(self._model.encode(text))


class Tokenizer(Vocabulary):
    """That of a pretrained model. It adds no special tokens by itself, and reads their names in a text as text."""

    options = _TokenizerOptions

    def as_spelled(self, transcript: str) -> str:
        return transcript

    @property
    def spelling(self) -> Spelling:
        return replace(super().spelling, special=self._file.special)

    def _load(self, spec: Any) -> dict[str, int]:
        self.name = one_path(spec.tokenizer_file, "tokenizer_file")
        self._file = file = read_tokenizer(self.name)
        self.units, self.unknown_id, self.seq_prefix = file.units, file.unknown, list(spec.seq_prefix)
        if max(self.seq_prefix, default=0) > (last := max(file.ids.values())):
            raise Error(f"'seq_prefix' is {self.seq_prefix}, but {self.name} has only {last + 1} labels.")
        return file.ids

    def _encode(self, text: str) -> list[int]:
        return self._file.encode(text)


class Utf8ByteTargets(Vocabulary):
    options = _ByteOptions
    units = "characters"

    def as_spelled(self, transcript: str) -> str:
        return transcript

    def _load(self, spec: Any) -> dict[str, int]:
        return {chr(byte) if 32 <= byte < 127 else f"<{byte:#04x}>": byte for byte in range(256)}

    def _encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))


_CLASSES = {
    kind.__name__: kind
    for kind in (Vocabulary, CharacterTargets, BytePairEncoding, SentencePieces, Tokenizer, Utf8ByteTargets)
}


def opened(vocabulary: Vocabulary | VocabularyOptions) -> Vocabulary:
    return vocabulary if isinstance(vocabulary, Vocabulary) else vocabulary.open()


def post_processed(text: str, name: str, function: Callable[[str], str] | None) -> str:
    if function is None:
        return text
    result = run_users_code(repr(name), lambda: function(text))
    if not isinstance(result, str):
        raise Error(f"{name!r} must return a string, not {show(result)}.")
    return result
