"""Recognises the layout of a corpus by what a dataset's `path` names."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator

from tflayers.datasets.audio.audio_folders import file_entry, folder_entries, is_audio_file, transcript_files, walk
from tflayers.datasets.audio.corpus_entry import CorpusEntry
from tflayers.datasets.audio.kaldi import KALDI_FILES, kaldi_entries
from tflayers.datasets.audio.ljspeech import is_ljspeech, ljspeech_entries
from tflayers.datasets.audio.manifests import CLIP_DURATIONS, has_audio_ending, manifest_entries
from tflayers.datasets.text.files import composed
from tflayers.errors import Error, NetworkWarning

_FOLDER_MANIFESTS = ("wav.scp", "metadata.csv", "metadata.tsv", "metadata.jsonl")
_COMMON_VOICE_TABLES = ("train.tsv", "dev.tsv", "test.tsv", "validated.tsv")


def entries(path: str, *, with_text: bool, data_root: str | None = None) -> Iterator[CorpusEntry]:
    """`data_root` is where the relative paths of a manifest start."""
    if not os.path.isdir(path):
        return _of_file(path, with_text, data_root)
    if manifests := _existing(path, _FOLDER_MANIFESTS):
        return _noting_unlisted(_of_file(manifests[0], with_text, data_root), manifests[0], path)
    tables = _existing(path, _COMMON_VOICE_TABLES) if os.path.isdir(os.path.join(path, "clips")) else []
    if len(tables) == 1:
        return _noting_unlisted(_of_file(tables[0], with_text, data_root), tables[0], path)
    if tables and with_text:  # validated.tsv holds the test set too
        raise Error(f"{path}: this Common Voice folder has several tables. Give one as 'path', such as {tables[0]}.")
    return folder_entries(path, with_text=with_text)


def files_read(path: str) -> Iterator[str]:
    """The text files that `entries` may read for `path`."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    yield from _existing(folder, (*_FOLDER_MANIFESTS, *KALDI_FILES, *_COMMON_VOICE_TABLES, CLIP_DURATIONS))
    if os.path.isdir(path) or has_audio_ending(path):
        yield from transcript_files(path)


def _existing(folder: str, names: tuple[str, ...]) -> list[str]:
    return list(filter(os.path.lexists, (os.path.join(folder, name) for name in names)))


def _of_file(path: str, with_text: bool, data_root: str | None) -> Iterator[CorpusEntry]:
    folder = os.path.dirname(path)
    roots = (folder, "") if data_root is None else (data_root,)
    if os.path.basename(path) == "wav.scp":
        return kaldi_entries(folder, roots, with_text=with_text)
    if is_audio_file(path):
        return iter([file_entry(path, with_text=with_text)])
    if is_ljspeech(path, roots[0]):
        return ljspeech_entries(path, roots[0])
    return manifest_entries(path, roots, with_text=with_text)


def _noting_unlisted(listed: Iterator[CorpusEntry], manifest: str, folder: str) -> Iterator[CorpusEntry]:
    files = (os.path.join(inner, name) for inner, names in walk(folder) for name in names if has_audio_ending(name))
    unlisted = {composed(os.path.abspath(file)): file for file in files}
    for entry in listed:
        if unlisted:
            unlisted.pop(composed(os.path.abspath(entry.file)), None)
        yield entry
    if unlisted:
        warnings.warn(
            f"{manifest} leaves out {len(unlisted):,} of the audio files in its folder, first "
            f"{next(iter(unlisted.values()))}. If that is meant, give {manifest} itself as 'path'.",
            NetworkWarning,
            stacklevel=1,
        )
