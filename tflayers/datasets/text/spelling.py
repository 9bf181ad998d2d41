"""From labels to text. Every command and every export spells through `Spelling`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from tflayers.datasets.text.vocabulary import Vocabulary

Units: TypeAlias = Literal["words", "characters", "pieces", "byte_pieces"]
"""Words include BPE units that end in "@@". Pieces are SentencePiece's, and byte pieces are GPT-2's."""

CONTINUED = "@@"
WORD_START = "\u2581"
_BYTE_WORD_START = "\u0120"
_NAMED_SPACES = ("<space>", "<SPACE>", "[space]", "[SPACE]")
_SPACES = (" ", *_NAMED_SPACES, WORD_START, "|")  # the first that is listed counts
_UNKNOWN = ("<unk>", "<UNK>", "[UNK]", "UNK", "[UNKNOWN]")
_CONTROL_PIECES = ("<s>", "</s>", "<pad>")
_STORED = ("labels", "units", "space", "unknown", "prefix", "postfix", "is_guessed", "merges")
BYTE_LABEL = re.compile(r"<0x([0-9a-fA-F]{2})>")

# GPT-2 writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Spelling:
    """The names of a key's classes, and how they join into text."""

    labels: Sequence[str]
    units: Units
    space: str | None = None
    """Among characters, the label between words."""
    unknown: int | None = None
    prefix: list[int] = field(default_factory=list)
    """Labels that start every sequence, and are no part of its text. `postfix` ends it."""
    postfix: list[int] = field(default_factory=list)
    is_guessed: bool = False
    """Whether all of this was told from the names alone."""
    merges: str | None = None
    """A digest of the BPE merges, if there are any."""
    special: list[int] = field(default_factory=list)
    """Labels that give no text wherever they stand, such as a tokenizer's mark for the language."""
    vocabulary: Vocabulary | None = field(default=None, compare=False, repr=False)
    """What encodes text in these labels, unless the spelling was read from a file."""

    @classmethod
    def of_names(cls, labels: Sequence[str]) -> Spelling:
        """For class names that come without a vocabulary, as in an HDF file."""
        unknown = next((labels.index(name) for name in _UNKNOWN if name in labels), None)
        units = units_of(labels) or ("characters" if _are_letters(labels) else "words")
        return cls(labels, units, space_among(labels) if units == "characters" else None, unknown, is_guessed=True)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Spelling:
        return cls(**{name: stored[name] for name in _STORED}, special=stored.get("special", []))

    def to_json(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _STORED} | ({"special": self.special} if self.special else {})

    def content(self, seq: Iterable[int]) -> list[int]:
        """`seq` without the prefix and the postfix."""
        indices = [int(index) for index in seq]
        if indices[: len(self.prefix)] == self.prefix:
            del indices[: len(self.prefix)]
        if self.postfix and indices[-len(self.postfix) :] == self.postfix:
            del indices[-len(self.postfix) :]
        return indices

    def names(self, seq: Iterable[int]) -> list[str]:
        """A label that is not listed is its number in angle brackets."""
        return [self.labels[index] if 0 <= index < len(self.labels) else f"<{index}>" for index in seq]

    def text(self, seq: Iterable[int]) -> str:
        return self.joined(self.names(self.content(seq)))

    def joined(self, names: Iterable[str]) -> str:
        """The text of these units, which need not be listed."""
        if self.units == "words":
            return re.sub(f"{CONTINUED}( |$)", "", " ".join(names))
        text = b"".join(map(self.bytes_of, names)).decode(errors="replace")
        return text if self.space == " " else text.strip(" ")

    def written(self, label: int) -> bytes:
        """What one label adds to a text, in UTF-8 and with its spaces."""
        (name,) = self.names([label])
        if self.units != "words":
            return self.bytes_of(name)
        return (name.removesuffix(CONTINUED) if name.endswith(CONTINUED) else f"{name} ").encode(errors="replace")

    @functools.cached_property
    def _special_names(self) -> frozenset[str]:
        return frozenset(self.names(self.special))

    def bytes_of(self, name: str) -> bytes:
        if name in self._special_names:
            return b""
        if byte := BYTE_LABEL.fullmatch(name):
            return bytes.fromhex(byte[1])
        if self.units == "byte_pieces" and _BYTE_OF.keys() >= set(name):
            return bytes(map(_BYTE_OF.__getitem__, name))
        if self.units == "pieces":
            name = "" if name in _CONTROL_PIECES else name.replace(WORD_START, " ")
        return b" " if name == self.space else name.encode(errors="replace")

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}


def units_of(labels: Sequence[str]) -> Units | None:
    """What the labels show themselves to be. Single letters without a space may as well be words, such as digits."""
    starts = {label[0] for label in labels if len(label) > 1}
    if WORD_START in starts:
        return "pieces"
    if _BYTE_WORD_START in starts and _BYTE_WORD_START in labels:
        return "byte_pieces"
    space = space_among(labels)
    return "characters" if space in _NAMED_SPACES or (space and _are_letters(labels)) else None


def space_among(labels: Sequence[str]) -> str | None:
    return next((space for space in _SPACES if space in labels), None)


def _are_letters(labels: Sequence[str]) -> bool:
    # A label such as "<eos>" does not make a set of letters a set of words.
    return all(len(name) == 1 or name[:1] + name[-1:] in ("<>", "[]") or name == "UNK" for name in labels)
