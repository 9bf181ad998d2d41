"""Audio files that no manifest lists, with their transcripts beside them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from tflayers.datasets.audio.corpus_entry import CorpusEntry, tag_of
from tflayers.datasets.audio.manifests import has_audio_ending
from tflayers.datasets.text.files import composed, filled_lines, no_such_file, read_text
from tflayers.errors import Error

_TRANSCRIPT_ENDINGS = (".lab", ".txt")
_NO_AUDIO_ENDINGS = (*_TRANSCRIPT_ENDINGS, *".csv .tsv .json .jsonl .gz .html .hdf .h5 .log .md .py .ctm .srt".split())
_AUDIO_START = re.compile(
    rb"(RIFF|RF64)....WAVE|riff\x2e\x91|FORM....AIF|\.snd\0|caff\0|NIST_1A\n|fLaC[\0\x80]|OggS\0|ID3[\2-\4]"
    rb"|\xff[\xf1\xf2\xf3\xf9\xfa\xfb\xe2\xe3]|....ftypM4A|\x1aE\xdf\xa3",
    re.DOTALL,
)


def is_audio_file(path: str) -> bool:
    """By its ending, or else by its first bytes."""
    if has_audio_ending(path):
        return True
    if path.lower().endswith(_NO_AUDIO_ENDINGS) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return bool(_AUDIO_START.match(file.read(12)))
    except OSError as error:
        raise Error(f"{path}: the file cannot be read ({error.strerror}).") from None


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


def folder_entries(root: str, *, with_text: bool) -> Iterator[CorpusEntry]:
    for folder, names in walk(root):
        audio = [name for name in names if is_audio_file(os.path.join(folder, name))]
        yield from _entries(root, folder, audio, names if with_text else None)


def file_entry(path: str, *, with_text: bool) -> CorpusEntry:
    folder, name = os.path.split(path)
    if not os.path.exists(path):
        raise Error(no_such_file(path))
    return next(_entries(folder, folder, [name], next(walk(folder or "."))[1] if with_text else None))


def transcript_files(path: str) -> Iterator[str]:
    """Those that may be read for a folder or an audio file."""
    for folder, names in walk(path) if os.path.isdir(path) else [next(walk(os.path.dirname(path) or "."))]:
        audio = [name for name in names if not name.lower().endswith(_NO_AUDIO_ENDINGS)]  # without opening any
        found = [*_transcripts_beside(audio, names).values(), *(one for one in names if one.endswith(".trans.txt"))]
        yield from (os.path.join(folder, name) for name in found if name)


def _entries(root: str, folder: str, audio: list[str], names: list[str] | None) -> Iterator[CorpusEntry]:
    """`names` are those of all files in the folder, or None if no transcript is needed."""
    transcripts = _transcripts_beside(audio, names or [])
    listed: dict[str, tuple[str, str]] = {}
    for path in (os.path.join(folder, name) for name in names or () if name.endswith(".trans.txt")):
        for number, line in filled_lines(path):
            stem, *words = line.split()
            listed[composed(stem)] = " ".join(words), f"{path}, line {number}"
    for name in audio:
        file, stem = os.path.join(folder, name), _stem(name)
        tag = tag_of(os.path.relpath(file, root or "."))
        if names is None:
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


def _transcripts_beside(audio: Iterable[str], names: list[str]) -> dict[str, str | None]:
    """For each recording's stem, its transcript. One in another letter case will do, unless it has its own audio."""
    stems = set(map(_stem, [*audio, *filter(has_audio_ending, names)]))
    texts = {_stem(name): name for ending in _TRANSCRIPT_ENDINGS for name in names if name.lower().endswith(ending)}
    spare = {stem.lower(): name for stem, name in texts.items() if stem not in stems}
    return {stem: texts.get(stem) or spare.get(stem.lower()) for stem in stems}


def _stem(name: str) -> str:
    return composed(os.path.splitext(name)[0])
