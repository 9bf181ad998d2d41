"""LJSpeech's `metadata.csv`: an ID, a transcript and its normalised form, with bars between them."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tflayers.datasets.audio.corpus_entry import CorpusEntry, find_file
from tflayers.datasets.audio.manifests import has_audio_ending, is_header
from tflayers.datasets.text.files import filled_lines
from tflayers.datasets.text.tables import quotes_cells, rows
from tflayers.errors import Error, show


def _first_line(path: str) -> str:
    return next(filled_lines(path), (0, ""))[1]


def is_ljspeech(path: str, root: str) -> bool:
    if not os.path.isdir(os.path.join(root, "wavs")):
        return False
    cells = [cell.strip(' "') for cell in _first_line(path).split("|")]
    starts_with_id = not (has_audio_ending(cells[0]) or any(map(cells[0].__contains__, "\t,;{")))
    return len(cells) > 1 and starts_with_id and not is_header(cells)


def ljspeech_entries(path: str, root: str) -> Iterator[CorpusEntry]:
    audio = os.path.join(root, "wavs")
    quoted = quotes_cells(filled_lines(path), "|", by_corpus=True) or _first_line(path).startswith('"')
    for number, cells in rows(filled_lines(path), "|", path, quoted=quoted):
        place, (tag, *texts) = f"{path}, line {number}", map(str.strip, cells)
        if not tag and not any(texts):
            continue
        if not texts or any(texts[2:]):
            raise Error(f"{place}: a line is 'ID|transcript|normalised transcript', not {show('|'.join(cells))}.")
        if (file := find_file(f"{tag}.wav", [audio])) is None:
            raise Error(f"{place}: there is no file {show(f'{tag}.wav')} in {audio}.")
        # The normalised transcript spells numbers and units as they are spoken.
        yield CorpusEntry(tag, file, " ".join(next(filter(None, reversed(texts)), "").split()), place)
