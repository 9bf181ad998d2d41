"""The dataset over zip files of recordings with a list of their transcripts."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tflayers.datasets.audio.audio_io import MAX_BYTES, decode
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.datasets.audio.corpus_entry import MAX_SECONDS, CorpusEntry
from tflayers.datasets.audio.manifest_times import check_starts, time_columns
from tflayers.datasets.audio.recordings import RecordingOptions, Recordings
from tflayers.datasets.options import file_paths
from tflayers.datasets.text.files import composed, no_such_file, text_of, unpacked
from tflayers.datasets.text.literals import dicts_of_list
from tflayers.errors import Error, located, show
from tflayers.options import option

_ZIP_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class OggZipOptions(RecordingOptions):
    path: Any = option("Give the zip file, or a list of them.")
    content_name: str | None = option("The name of the list and the folder within the zip.", default=None)
    resolve_symlink_for_name: bool = option("For a link, that name is by default its target's.", default=False)
    zip_audio_files_have_name_as_prefix: bool = option("Whether the audio is in that folder.", default=True)


class _ClosedBetweenReads(io.RawIOBase):
    """A file that holds no descriptor, so that a dataset may have more files than the system lets it open."""

    def __init__(self, path: str) -> None:
        self._path, self._position, self._size = os.path.abspath(path), 0, os.path.getsize(path)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(self._position)
            content = file.read(min(size, self._size))
        self._position += len(content)
        return content


class Archive:
    """A zip file whose members are read with a bound on memory."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._zip = zipfile.ZipFile(_ClosedBetweenReads(path))
        except FileNotFoundError:
            raise Error(no_such_file(path)) from None
        except _ZIP_ERRORS as error:
            advice = "For a folder, use 'AudioDataset'." if os.path.isdir(path) else "Copy or write it again."
            raise Error(f"{path}: this is not a whole zip file ({error}). {advice}") from None

    def names(self) -> list[str]:
        return self._zip.namelist()

    def sizes(self) -> dict[str, int]:
        """Each member's size in bytes, once it is unpacked."""
        return {info.filename: info.file_size for info in self._zip.infolist()}

    def recordings(self, options: OggZipOptions) -> Iterator[CorpusEntry]:
        members = set(self.names())
        name = self._content_name(members, options)
        listing = f"{self.path}/{name}.txt"
        with located(self.path), self.member(f"{name}.txt") as file:
            text = text_of(unpacked(file), f"{name}.txt")
        folder = f"{name}/" if options.zip_audio_files_have_name_as_prefix else ""
        stored_as = {composed(member): member for member in members}
        for line, entry in dicts_of_list(text, listing):
            place = f"{listing}, line {line}"
            with located(place):
                file_name = _field(entry, "file", str, needed=options.audio is not None) or ""
                seconds = _field(entry, "duration", int | float, needed=True)
                if not 0 <= seconds < MAX_SECONDS:
                    raise Error(f"'duration' must be the length in seconds, not {show(seconds)}.")
                member = folder + file_name
                if options.audio is not None:
                    check_starts(time_columns(entry))
                    if member not in members and (member := stored_as.get(composed(member), member)) not in members:
                        raise Error(f"the zip holds no file {show(member)}.")
                tag = _field(entry, "seq_name", str, needed=not file_name) or file_name
                transcript = _field(entry, "text", str, needed=False)
            yield CorpusEntry(tag, member, transcript, place, seconds)

    def _content_name(self, members: set[str], options: OggZipOptions) -> str:
        given, path = options.content_name, self.path
        path = os.path.realpath(path) if options.resolve_symlink_for_name else path
        name = given or os.path.splitext(os.path.basename(path))[0]
        if f"{name}.txt" in members:
            return name
        lists = [member for member in members if member.endswith(".txt") and "/" not in member]
        if given or len(lists) != 1:
            raise Error(f"{self.path}: the zip holds no list {show(f'{name}.txt')}. Name its list in 'content_name'.")
        return lists[0].removesuffix(".txt")  # the zip was renamed

    @contextmanager
    def member(self, name: str) -> Iterator[Any]:
        info = self._zip.getinfo(name)
        # Python unpacks the other methods without a bound on memory.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Error(f"{show(name)} is compressed by another method than deflate. Write the zip again.")
        if info.file_size > MAX_BYTES:
            raise Error(f"{show(name)} unpacks to more than {MAX_BYTES >> 20} MB.")
        try:
            with self._zip.open(info) as file:
                yield file
        except _ZIP_ERRORS as error:
            raise Error(f"{show(name)} cannot be unpacked ({error}). Copy or write the zip again.") from None


def _field(entry: object, name: str, kind: Any, *, needed: bool) -> Any:
    if not isinstance(entry, dict):
        raise Error(f"an entry is a dict with 'file', 'duration' and 'text', not {show(entry)}.")
    value = entry.get(name)
    if value is None and needed:
        raise Error(f"the entry has no {name!r}.")
    if value is not None and not isinstance(value, kind):
        raise Error(f"{name!r} must be {'a string' if kind is str else 'a number'}, not {show(value)}.")
    return value


class OggZipDataset(Recordings):
    def __init__(self, options: OggZipOptions) -> None:
        self._archive_of: list[Archive] = []
        super().__init__(self._listed(options), options)

    def _listed(self, options: OggZipOptions) -> Iterator[CorpusEntry]:
        for archive in map(Archive, file_paths(options.path, "path")):
            for recording in archive.recordings(options):
                self._archive_of.append(archive)
                yield recording

    def samples(self, index: int, rate: int) -> Samples:
        return decode(self.content(index), rate)[0]

    def recorded_rate(self, index: int) -> int:
        return decode(self.content(index))[1]

    def content(self, index: int) -> bytes:
        with self._archive_of[index].member(self._files[index]) as file:
            return bytes(file.read(MAX_BYTES))

    def origin(self, index: int) -> str:
        return f"{self._archive_of[index].path}, sequence {show(self.tag(index))}"
