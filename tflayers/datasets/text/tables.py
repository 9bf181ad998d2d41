"""Splitting the lines of a table into cells."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from tflayers.errors import Error


def quotes_cells(lines: Iterable[tuple[int, str]], delimiter: str, *, by_corpus: bool) -> bool:
    """Whether the quotation marks of a table with tabs or bars enclose its cells, or else are part of their text.

    Corpora write each sentence as it is, while spreadsheets and CSV libraries quote. One line cannot tell the two
    apart, but a program quotes a whole file by one rule. `by_corpus` says that the header is that of such a corpus.
    """
    separator = re.escape(delimiter)
    cell = re.compile(rf' *+(?:"((?:[^"]|"")*+)"|([^"{separator}]*+))(?:{separator}|$)')
    needed = False  # some cell could not be written without quotes
    in_every_line = around_commas = True  # the rules of R and of Excel
    for _, line in lines:
        cells = list(cell.finditer(line))
        if sum(len(one[0]) for one in cells) != len(line):
            return False
        quoted = [one[1] for one in cells if one[1] is not None]
        needed |= any('"' in text or delimiter in text for text in quoted)
        in_every_line &= bool(quoted) or not line.replace(delimiter, "").strip()
        around_commas &= all(("," in one[0]) == (one[1] is not None) for one in cells)
    return needed or (not by_corpus and (in_every_line or around_commas))


def rows(
    lines: Iterator[tuple[int, str]], delimiter: str, path: str, *, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells."""
    for number, line in lines:
        if not quoted:
            yield number, line.split(delimiter)
            continue
        following = (f"{more}\n" for _, more in lines)
        reader = csv.reader(
            itertools.chain([f"{line}\n"], following), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            yield number, next(reader)
        except csv.Error as error:
            raise Error(f"{path}, line {number}: a quote is out of place or never closed ({error}).") from None
