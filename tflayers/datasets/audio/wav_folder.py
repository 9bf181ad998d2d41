"""Turning a folder or zip of WAV files into an HDF file of log-mel features."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from tflayers.datasets.audio.log_mel import log_mel, normalized, read_wav
from tflayers.datasets.audio.manifests import walk
from tflayers.datasets.hdf.writer import SimpleHDFWriter
from tflayers.datasets.options import PathName
from tflayers.datasets.text.files import composed
from tflayers.errors import Error, located, show
from tflayers.options import PositiveInt, convert_option

DEFAULT_MAX_MEGABYTES = 256
_MAX_COMPRESSION = 100  # real audio shrinks by a few times at best
_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Conversion:
    """What `wav_to_hdf` wrote."""

    num_seqs: int
    num_frames: int
    rate: int
    labels: list[str]


@dataclass(frozen=True)
class _Recording:
    tag: str
    origin: str
    open: Callable[[], IO[bytes]]


def wav_to_hdf(
    source: PathName,
    output: PathName,
    *,
    num_filters: int = 40,
    window_len: float = 0.025,
    step_len: float = 0.010,
    normalize: bool = False,
    label: str | None = None,
    only: str | None = None,
    skip: str | None = None,
    max_megabytes: int = DEFAULT_MAX_MEGABYTES,
) -> Conversion:
    """Write the log-mel features of the WAV files in `source`, tagged with their relative paths, to `output`.

    The patterns `only` and `skip` are searched in the relative path, and `label` in the file name, where its first
    group names the class. On any error, nothing is written.
    """
    label_pattern, only_pattern, skip_pattern = _pattern("label", label), _pattern("only", only), _pattern("skip", skip)
    if label_pattern and not label_pattern.groups:
        raise Error(f"the label pattern {label!r} has no group. Put parentheses around the part that is the class.")
    max_bytes = convert_option("max_megabytes", max_megabytes, PositiveInt, "argument") * 2**20
    convert_option("num_filters", num_filters, PositiveInt, "argument")
    if os.path.realpath(source) == os.path.realpath(output):
        raise Error(f"{output}: this is the source. Give the output another name.")
    with _recordings(Path(source), max_bytes) as recordings:
        if not recordings:
            raise Error(f"{source}: there are no WAV files in it.")
        chosen = [
            recording
            for recording in recordings
            if (not only_pattern or only_pattern.search(composed(recording.tag)))
            and not (skip_pattern and skip_pattern.search(composed(recording.tag)))
        ]
        if not chosen:
            raise Error(
                f"{source}: 'only' and 'skip' leave none of the {len(recordings)} WAV files. "
                f"They are searched in paths such as {recordings[0].tag!r}."
            )
        labels, class_of = _classes(label_pattern, recordings, chosen) if label_pattern else ([], {})
        extra_type = {"classes": (len(labels), 1, "int32")} if labels else None
        extra_labels = {"classes": labels} if labels else None
        writer = SimpleHDFWriter(output, num_filters, extra_type=extra_type, extra_labels=extra_labels)
        try:
            num_frames = common_rate = 0
            for recording in chosen:
                with located(recording.origin):
                    samples, rate = read_wav(_content(recording, max_bytes))
                    if common_rate not in (0, rate):
                        raise Error(
                            f"the sample rate is {rate} Hz, but {chosen[0].tag} has {common_rate} Hz, "
                            "so their features would not be comparable. Resample the files to one rate."
                        )
                features = log_mel(samples, rate, num_filters=num_filters, window_len=window_len, step_len=step_len)
                if normalize:
                    features = normalized(features)
                extra = {"classes": [class_of[recording.tag]]} if labels else None
                writer.insert_batch(features[None], [len(features)], [recording.tag], extra)
                num_frames, common_rate = num_frames + len(features), rate
            writer.close()
        finally:
            writer.abort()
    return Conversion(len(chosen), num_frames, common_rate, labels)


def _pattern(name: str, text: str | None) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(composed(text))
    except re.error as error:
        raise Error(f"the {name} pattern {show(text)} is not a regular expression: {error}.") from None


def _classes(
    pattern: re.Pattern[str], recordings: list[_Recording], chosen: list[_Recording]
) -> tuple[list[str], dict[str, int]]:
    """The class names and each tag's class. All recordings count, so that every split numbers the classes alike."""
    matches = {recording.tag: pattern.search(PurePosixPath(composed(recording.tag)).name) for recording in recordings}
    names = {tag: match[1] for tag, match in matches.items() if match and match[1]}
    for recording in chosen:
        if recording.tag not in names:
            raise Error(
                f"{recording.origin}: the label pattern {pattern.pattern!r} finds no class in the file's name. "
                "Change the pattern, or skip the file."
            )
    numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
    return list(numbers), {tag: numbers[name] for tag, name in names.items()}


def _content(recording: _Recording, max_bytes: int) -> bytes:
    pieces: list[bytes] = []
    size = 0
    try:
        with recording.open() as file:
            while size <= max_bytes and (piece := file.read(2**20)):
                pieces.append(piece)
                size += len(piece)
    except _READ_ERRORS as error:
        raise Error(f"the file cannot be read ({error}).") from None
    if size > max_bytes:
        raise Error(f"the file is larger than {max_bytes >> 20} MB. Cut it into utterances, or raise --max-megabytes.")
    return b"".join(pieces)


@contextmanager
def _recordings(source: Path, max_bytes: int) -> Iterator[list[_Recording]]:
    """The WAV files of a folder or zip, sorted by tag."""
    if os.path.isdir(source):
        yield sorted(_in_folder(source), key=lambda recording: recording.tag)
        return
    try:
        archive = zipfile.ZipFile(source)
    except FileNotFoundError:
        raise Error(f"{source}: there is no such folder or zip file.") from None
    except _READ_ERRORS as error:
        raise Error(f"{source}: this is neither a folder nor a whole zip file ({error}).") from None
    with archive:
        yield sorted(_in_zip(source, archive, max_bytes), key=lambda recording: recording.tag)


def _in_folder(source: Path) -> Iterator[_Recording]:
    for folder, names in walk(str(source)):
        for path in (Path(folder, name) for name in names):
            if _is_recording(tag := path.relative_to(source).as_posix()):
                yield _Recording(tag, str(path), partial(_open_file, path))


def _open_file(path: Path) -> IO[bytes]:
    if not path.is_file():  # opening a pipe would wait for ever
        raise OSError("it is a broken link or not a regular file")
    return path.open("rb")


def _in_zip(source: Path, archive: zipfile.ZipFile, max_bytes: int) -> Iterator[_Recording]:
    members = {member.filename: member for member in archive.infolist() if _is_recording(member.filename)}
    unpacked = sum(member.file_size for member in members.values())
    if unpacked > max(max_bytes, _MAX_COMPRESSION * source.stat().st_size):
        raise Error(
            f"{source}: it unpacks to {unpacked >> 20} MB, over {_MAX_COMPRESSION} times its size. "
            "If you trust it, raise --max-megabytes."
        )
    for tag, member in members.items():
        # Python unpacks the other methods without a bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Error(f"{source}, {tag}: only deflate compression is supported. Unpack the zip and give the folder.")
        yield _Recording(tag, f"{source}, {tag}", partial(archive.open, member))


def _is_recording(tag: str) -> bool:
    *folders, name = tag.split("/")
    return name.lower().endswith(".wav") and not name.startswith("._") and "__MACOSX" not in folders
