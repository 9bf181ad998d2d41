"""Files that list audio files with their transcripts: tables, JSON lines and JSON lists."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tflayers.datasets.audio.corpus_entry import CorpusEntry, FileFinder
from tflayers.datasets.audio.lhotse import cut_entry, is_lhotse
from tflayers.datasets.audio.manifest_rows import FILE_COLUMNS, column_name, columns_of
from tflayers.datasets.text.files import filled_lines, read_lines, read_text
from tflayers.datasets.text.literals import dicts_of_list, parse_literal
from tflayers.datasets.text.tables import quotes_cells, rows
from tflayers.errors import Error, listing, show

AUDIO_ENDINGS = tuple(
    ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .sph .m4a .mp4 .aac .webm .mka .mkv .mov .caf .w64 .rf64 .wave "
    ".aifc .snd .nist "
    # These cannot be decoded, and a folder that holds one must say so.
    ".wma .amr .ape .wv .wv1 .wv2 .shn .spx .ac3 .mp2 .gsm .pcm".split()
)
CLIP_DURATIONS = "clip_durations.tsv"
_DELIMITERS = "\t|;,"
_MOST_TITLE_LINES = 20


def has_audio_ending(name: str) -> bool:
    return name.lower().endswith(AUDIO_ENDINGS)


def is_header(cells: Sequence[str]) -> bool:
    return any(column_name(cell) in FILE_COLUMNS for cell in cells) and not any(map(has_audio_ending, cells))


def manifest_entries(path: str, roots: Sequence[str], *, with_text: bool) -> Iterator[CorpusEntry]:
    """Relative paths start at the first of `roots` that has the file."""
    find = FileFinder([*roots, os.path.join(roots[0], "clips")])  # where Common Voice has its audio
    clips: dict[str, float] | None = None
    for number, row in _rows(path):
        place = f"{path}, line {number}"
        if not isinstance(row, dict):
            raise Error(f'{place}: a line is a dict such as {{"file": "a.wav", "text": "one"}}, not {show(row)}.')
        columns = columns_of(tuple(row))
        if columns.file is None and is_lhotse(row):
            yield cut_entry(row, find, place, with_text=with_text)
            continue
        entry = columns.entry(row, find, place)
        if "client_id" in row and entry.seconds is None and not entry.times and not entry.segment.start:
            clips = _clip_seconds(os.path.dirname(path)) if clips is None else clips
            entry = entry._replace(seconds=clips.get(row[columns.file]))
        yield entry


def _clip_seconds(folder: str) -> dict[str, float]:
    """Common Voice lists them in milliseconds. A clip that is not listed there is measured."""
    path = os.path.join(folder, CLIP_DURATIONS)
    pairs = (line.partition("\t") for _, line in (filled_lines(path) if os.path.isfile(path) else ()))
    return {clip: int(length) / 1000 for clip, _, length in pairs if length.isdecimal() and len(length) < 9}


def _rows(path: str) -> Iterable[tuple[int, Any]]:
    _, first = next(_uncommented(path), (0, ""))
    if first.startswith("{"):
        return ((number, parse_literal(line, path, number)) for number, line in _uncommented(path))
    if re.match(r"\[\s*(\{|\]|$)", first):
        return dicts_of_list(read_text(path), path)
    return _table(path) if first else ()


def _uncommented(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in filled_lines(path) if not line.startswith(("# ", "// ")))


def _table(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below a header that names the columns. Without a header, they are the file and the transcript."""
    start, delimiter, header = _table_layout(path)
    quoted = delimiter in ",;" or quotes_cells(
        itertools.islice(read_lines(path), start, None), delimiter, by_corpus="client_id" in header
    )
    for number, cells in rows(itertools.islice(read_lines(path), start, None), delimiter, path, quoted=quoted):
        while cells and not cells[-1].strip() and len(cells) > len(header):
            cells.pop()
        if _is_no_row(cells, header):
            continue
        if (
            quoted
            and "\n" in "".join(cells)
            and (cell := next((one for one in cells if _holds_rows(one, delimiter)), ""))
        ):
            raise Error(f"{path}, line {number}: a stray quote joins several rows into the one cell {show(cell)}.")
        if len(cells) > len(header) or any(header[len(cells) :]):
            advice = f" Name all columns in the first line, and put quotes around a transcript with {delimiter!r}."
            raise Error(
                f"{path}, line {number}: the columns are {listing(header)}, but this line has {len(cells)}."
                + (advice if len(cells) > len(header) else " Put each row on one line, with all its cells.")
            )
        yield number, dict(zip(header, cells, strict=False))


def _holds_rows(cell: str, delimiter: str) -> bool:
    return any(has_audio_ending(part.strip()) for line in cell.splitlines()[1:] for part in line.split(delimiter)[:-1])


def _is_no_row(cells: list[str], header: list[str]) -> bool:
    """Whether it is empty, a comment, or the header again, as when tables were joined."""
    if not any(map(str.strip, cells)):
        return True
    if cells[0].startswith("#") and not any(has_audio_ending(cell.strip()) for cell in cells):
        return True
    return column_name(cells[0]) == header[0] and list(map(column_name, cells)) == header


def _table_layout(path: str) -> tuple[int, str, list[str]]:
    """The lines to skip, the delimiter and the columns' names."""
    for number, line in itertools.islice(filled_lines(path), _MOST_TITLE_LINES):
        # The first delimiter counts: a transcript may hold the others.
        for delimiter in sorted(filter(line.__contains__, _DELIMITERS), key=line.index) or ["\t"]:
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if has_audio_ending(cells[0]):
                return number - 1, delimiter, ["file", "text"][: len(cells)]
            if is_header(cells):
                _, raw = next(itertools.islice(read_lines(path), number - 1, None))
                return number, delimiter, [column_name(cell.strip().strip('"')) for cell in raw.split(delimiter)]
        if any(ending in line.lower() for ending in AUDIO_ENDINGS) and not line.startswith("#"):
            break
    raise Error(
        f"{path}: this is no manifest. Its first line must name the columns, as in 'file,text', or each line must "
        "hold an audio file, a tab and the transcript. A text without audio needs a name that ends in .txt."
    )
