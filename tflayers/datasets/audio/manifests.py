"""Lists of audio files with their transcripts: tables, JSON lines, and folders."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tflayers.datasets.audio.corpus_entry import CorpusEntry, find_file
from tflayers.datasets.audio.kaldi import KALDI_FILES, kaldi_entries
from tflayers.datasets.audio.manifest_times import time_columns
from tflayers.datasets.text.files import composed, filled_lines, read_lines, read_text
from tflayers.datasets.text.literals import dicts_of_list, parse_literal
from tflayers.datasets.text.tables import quotes_cells, rows
from tflayers.errors import Error, listing, show

AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph")
_FOLDER_MANIFESTS = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_COLUMNS = {
    "file": "file audio_filepath path audio file_name filename wav_filename wav audio_path audio_file".split(),
    "text": "text transcript transcription sentence".split(),
    "tag": "seq_name seq_tag tag id".split(),
}
_DELIMITERS = "\t|;,"
_MOST_TITLE_LINES = 20


def entries(path: str, *, with_text: bool) -> Iterator[CorpusEntry]:
    if os.path.basename(path) == "wav.scp":
        return kaldi_entries(os.path.dirname(path), with_text=with_text)
    if not os.path.isdir(path):
        return _of_manifest(path)
    if os.path.lexists(os.path.join(path, "wav.scp")):
        return kaldi_entries(path, with_text=with_text)
    manifest = next(filter(os.path.isfile, (os.path.join(path, name) for name in _FOLDER_MANIFESTS)), None)
    return _of_manifest(manifest) if manifest else _of_folder(path, with_text)


def files_read(path: str) -> Iterator[str]:
    """All that `entries` may read for `path`, and the recordings that it lists."""
    if os.path.isdir(path):
        yield from (os.path.join(path, name) for name in (*_FOLDER_MANIFESTS, *KALDI_FILES))
        for folder, names in walk(path):
            transcripts = [*_transcripts_beside(names).values(), *(one for one in names if one.endswith(".trans.txt"))]
            yield from (os.path.join(folder, name) for name in transcripts if name)
    yield from (entry.file for entry in entries(path, with_text=False))


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder within `folder` once, with its files' names, in sorted order and without what macOS adds."""

    def refuse(error: OSError) -> None:
        raise Error(f"{error.filename}: the folder cannot be read ({error.strerror}).")

    visited = set()
    for current, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__MACOSX"})
        if (real := os.path.realpath(current)) in visited:  # links may form a cycle
            subfolders.clear()
            continue
        visited.add(real)
        yield current, sorted(name for name in names if not name.startswith("._"))


def _of_folder(root: str, with_text: bool) -> Iterator[CorpusEntry]:
    for folder, names in walk(root):
        transcripts = _transcripts_beside(names)
        listed: dict[str, tuple[str, str]] = {}
        for path in (os.path.join(folder, name) for name in names if with_text and name.endswith(".trans.txt")):
            for number, line in filled_lines(path):
                stem, *words = line.split()
                listed[composed(stem)] = " ".join(words), f"{path}, line {number}"
        for name in filter(_is_audio, names):
            file, stem = os.path.join(folder, name), _stem(name)
            tag = _tag_of(os.path.relpath(file, root))
            if not with_text:
                yield CorpusEntry(tag, file, None, file)
            elif stem in listed:
                yield CorpusEntry(tag, file, *listed[stem])
            elif beside := transcripts.get(stem):
                place = os.path.join(folder, beside)
                yield CorpusEntry(tag, file, " ".join(read_text(place).split()), place)
            else:
                raise Error(
                    f"{file}: there is no transcript. Put it in {stem}.txt beside the audio, or give a manifest as "
                    "'path', or set 'targets' to None."
                )


def _transcripts_beside(names: list[str]) -> dict[str, str | None]:
    """For each recording's stem, its transcript. One in another letter case will do, unless it has its own audio."""
    stems = {_stem(name) for name in names if _is_audio(name)}
    texts = {_stem(name): name for ending in (".lab", ".txt") for name in names if name.lower().endswith(ending)}
    spare = {stem.lower(): name for stem, name in texts.items() if stem not in stems}
    return {stem: texts.get(stem) or spare.get(stem.lower()) for stem in stems}


def _stem(name: str) -> str:
    return composed(os.path.splitext(name)[0])


def _is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_ENDINGS)


def _tag_of(relative: str) -> str:
    return os.path.splitext(relative.replace("\\", "/").removeprefix("./"))[0]


def _of_manifest(path: str) -> Iterator[CorpusEntry]:
    _, first = next(_uncommented(path), (0, ""))
    listed: Iterable[tuple[int, Any]]
    if first.startswith("{"):
        listed = ((number, parse_literal(line, path, number)) for number, line in _uncommented(path))
    elif re.match(r"\[\s*(\{|\]|$)", first):
        listed = dicts_of_list(read_text(path), path)
    else:
        listed = _table(path) if first else ()
    for number, row in listed:
        yield _entry(row, os.path.dirname(path), f"{path}, line {number}")


def _uncommented(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in filled_lines(path) if not line.startswith(("# ", "// ")))


def _column_name(cell: object) -> str:
    return re.sub(r"[\s-]+", "_", str(cell).strip().lower())


def _entry(row: object, folder: str, place: str) -> CorpusEntry:
    if not isinstance(row, Mapping):
        raise Error(f'{place}: a line is a dict such as {{"file": "a.wav", "text": "one"}}, not {show(row)}.')
    times = time_columns(row)
    row = {_column_name(name): value for name, value in row.items()}
    file, text, tag = (next((row[name] for name in names if name in row), None) for names in _COLUMNS.values())
    if not isinstance(file, str) or not (file := file.strip()):
        raise Error(f"{place}: no audio file is named. Put its path under one of {listing(_COLUMNS['file'][:3])}.")
    if not isinstance(text, str | None):
        raise Error(f"{place}: the transcript must be a string, not {show(text)}.")
    if (found := find_file(file, (folder, "", os.path.join(folder, "clips")))) is None:
        raise Error(
            f"{place}: there is no file {show(file)}. Paths start at the manifest's folder, or else the working one."
        )
    tag = "" if tag is None else str(tag).strip()
    return CorpusEntry(tag or _tag_of(file), found, text and " ".join(text.split()), place, times=times)


def _table(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below a header that names the columns. Without a header, they are the file and the transcript."""
    start, delimiter, header = _table_layout(path)
    quoted = delimiter in ",;" or quotes_cells(
        itertools.islice(read_lines(path), start, None), delimiter, by_corpus="client_id" in header
    )
    for number, cells in rows(itertools.islice(read_lines(path), start, None), delimiter, path, quoted=quoted):
        while cells and not cells[-1].strip() and len(cells) > len(header):
            cells.pop()
        names = list(map(_column_name, cells))
        if not any(names) or names == header or (cells[0].startswith("#") and not any(map(_is_audio, names))):
            continue
        if len(cells) > len(header) or any(header[len(cells) :]):
            advice = f" Name all columns in the first line, and put quotes around a transcript with {delimiter!r}."
            raise Error(
                f"{path}, line {number}: the columns are {listing(header)}, but this line has {len(cells)}."
                + (advice if len(cells) > len(header) else " Put each row on one line, with all its cells.")
            )
        yield number, dict(zip(header, cells, strict=False))


def _table_layout(path: str) -> tuple[int, str, list[str]]:
    """The lines to skip, the delimiter and the columns' names."""
    for number, line in itertools.islice(filled_lines(path), _MOST_TITLE_LINES):
        # The first delimiter counts: a transcript may hold the others.
        for delimiter in sorted(filter(line.__contains__, _DELIMITERS), key=line.index) or ["\t"]:
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if _is_audio(cells[0]):
                return number - 1, delimiter, ["file", "text"][: len(cells)]
            if set(map(_column_name, cells)) & set(_COLUMNS["file"]) and not any(map(_is_audio, cells)):
                _, raw = next(itertools.islice(read_lines(path), number - 1, None))
                return number, delimiter, [_column_name(cell.strip().strip('"')) for cell in raw.split(delimiter)]
        if any(ending in line.lower() for ending in AUDIO_ENDINGS) and not line.startswith("#"):
            break
    raise Error(
        f"{path}: this is no manifest. Its first line must name the columns, as in 'file,text', or each line must "
        "hold an audio file, a tab and the transcript."
    )
