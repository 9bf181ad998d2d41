"""Each utterance aligned with its reference, and the commonest confusions: as text, and stored for the report."""

from __future__ import annotations

import glob
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tflayers.errors import Error
from tflayers.metrics import EditCounts
from tflayers.reporting.layer_table import printable

FORMAT_VERSION = 1
KINDS = {"S": "Substitutions", "D": "Deletions", "I": "Insertions"}
_COMMONEST = 20

WordPair: TypeAlias = tuple[str | None, str | None]
"""A word of the reference and one of the hypothesis. None means that it has no partner."""


def kind_of(pair: WordPair) -> str:
    return "I" if pair[0] is None else "D" if pair[1] is None else "S" * (pair[0] != pair[1])


class AlignedUtterance(NamedTuple):
    tag: str
    pairs: Sequence[WordPair]

    @property
    def counts(self) -> EditCounts:
        kinds = Counter(map(kind_of, self.pairs))
        return EditCounts(kinds["S"], kinds["D"], kinds["I"], len(self.pairs) - kinds["I"])


@dataclass(frozen=True)
class WordErrors:
    dataset: str
    search: str
    """Which checkpoint was searched, and into which file."""
    utterances: Sequence[AlignedUtterance]

    @property
    def summary(self) -> str:
        counts = sum((one.counts for one in self.utterances), EditCounts())
        wrong = sum(one.counts.errors > 0 for one in self.utterances)
        return (
            f"Word error rate {counts.rate:.2%}: {counts.substitutions:,} substitutions, {counts.deletions:,} "
            f"deletions and {counts.insertions:,} insertions in {counts.length:,} words. "
            f"{wrong:,} of {len(self.utterances):,} utterances have errors."
        )

    def commonest(self, kind: str) -> list[tuple[str, int]]:
        """Of one of `KINDS`, each with its count."""
        pairs = Counter(pair for one in self.utterances for pair in one.pairs if kind_of(pair) == kind)
        named = [(" -> ".join(word for word in pair if word is not None), count) for pair, count in pairs.items()]
        return sorted(named, key=lambda item: (-item[1], item[0]))[:_COMMONEST]

    def to_text(self) -> str:
        lines = [printable(f"Dataset {self.dataset!r}, {self.search}"), self.summary]
        for kind, title in KINDS.items():
            if found := self.commonest(kind):
                lines += ["", f"Commonest {title.lower()}", *(f"{n:7,}  {printable(words)}" for words, n in found)]
        for one in self.utterances:
            lines += ["", f"{printable(one.tag)}: {one.counts.errors:,} of {one.counts.length:,} wrong"]
            lines += _aligned_lines(one.pairs)
        return "\n".join(lines) + "\n"

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self)}) + "\n"


def _aligned_lines(pairs: Sequence[WordPair]) -> Iterator[str]:
    columns = [[printable(pair[0] or "*"), printable(pair[1] or "*"), kind_of(pair)] for pair in pairs]
    for row, start in enumerate(["REF:", "HYP:", "    "][: 2 + any(map(kind_of, pairs))]):
        cells = (cell[row] + " " * (max(map(_width, cell)) - _width(cell[row])) for cell in columns)
        yield " ".join([start, *cells]).rstrip()


def _width(text: str) -> int:
    """In a terminal's columns."""
    return sum(0 if unicodedata.combining(one) else 1 + (unicodedata.east_asian_width(one) in "WF") for one in text)


def errors_path(model: str, dataset: str) -> str:
    """Where the last search of that dataset is stored."""
    escaped = "".join(one if one.isalnum() or one in "-_" else f"%{ord(one):02x}" for one in dataset)
    return f"{model}.errors.{escaped}.json"


def stored_errors(model: str) -> list[WordErrors]:
    return [_read(path) for path in sorted(glob.glob(f"{glob.escape(model)}.errors.*.json"))]


def _read(path: str) -> WordErrors:
    def word(value: object) -> str | None:
        return None if value is None else str(value)

    try:
        with open(path, encoding="utf-8-sig") as file:
            stored = json.load(file)
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise Error(f"{path} has format version {version}, from a newer tflayers. Upgrade to read it.")
        utterances = [
            AlignedUtterance(str(tag), [(word(a), word(b)) for a, b in pairs]) for tag, pairs in stored["utterances"]
        ]
        return WordErrors(str(stored["dataset"]), str(stored["search"]), utterances)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Error(f"{path} is damaged. Remove it, or run `tflayers search` again.") from None
