"""The one reader of users' text: any line ends, a byte order mark, UTF-8, UTF-16 or UTF-32, plain or gzipped."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tflayers.errors import Error

MAX_LINE = 2**28
MAX_WHOLE_FILE = 2**30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark starts it
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NO_TEXT = re.compile("[\0\udc80-\udcff]")


@contextmanager
def open_binary(path: str) -> Iterator[Any]:
    """The file's bytes, unpacked if it is gzipped. A failure to read them names the file."""
    try:
        with open(path, "rb") as file:
            yield unpacked(file)
    except FileNotFoundError:
        raise Error(no_such_file(path)) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Error(f"{path}: the gzip file is truncated or damaged ({error}). Copy or write it again.") from None
    except OSError as error:
        raise Error(f"{path}: the file cannot be read ({error.strerror or error}).") from None


def unpacked(file: Any) -> Any:
    return gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def no_such_file(path: str) -> str:
    where = "" if os.path.isabs(path) else f" Relative paths start at {os.getcwd()}."
    return f"{path}: there is no such file.{where}"


def composed(name: str) -> str:
    """The form in which tags and file names are compared. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def read_lines(path: str, *, counted: bool = False) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line end.

    Where the lines are `counted`, a stray carriage return must not shift the later ones, and so ends no line.
    """
    with open_binary(path) as file:
        yield from lines_of(file, path, counted=counted)


def filled_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without the space around them."""
    return ((number, text) for number, line in read_lines(path) if (text := line.strip()))


def read_text(path: str) -> str:
    with open_binary(path) as file:
        return text_of(file, path)


def text_of(file: Any, name: str) -> str:
    """A whole open file, with "\\n" between its lines."""
    lines, size = [], 0
    for _, line in lines_of(file, name):
        lines.append(line)
        if (size := size + len(line) + 8) > MAX_WHOLE_FILE:
            raise Error(f"{name}: the file holds more than {MAX_WHOLE_FILE >> 20} MB of text. Is it the right one?")
    return "\n".join(lines)


def lines_of(file: Any, name: str, *, counted: bool = False) -> Iterator[tuple[int, str]]:
    start = file.peek(256)
    encoding = _encoding(start[:256])
    only_returns = b"\r" in start and b"\n" not in start
    text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="\n" if counted and not only_returns else None)
    number = 0
    try:
        while line := text.readline(MAX_LINE):
            number += 1
            if len(line) == MAX_LINE:
                raise Error(f"{name}, line {number}: the line has more than {MAX_LINE:,} characters.")
            if ("\0" in line or not line.isascii()) and (bad := _NO_TEXT.search(line)):
                raise Error(
                    f"{name}, line {number}: the byte {ord(bad[0]) & 0xFF:#04x} in column {bad.start() + 1} is not "
                    "UTF-8 text. Save the file as UTF-8."
                )
            # Joining files leaves their marks within the text, and DOS programs end a file with Ctrl-Z.
            if line != "\x1a":
                yield number, line.lstrip("\ufeff").rstrip("\r\n\x1a")
    except UnicodeError:
        raise Error(f"{name}: the {encoding.upper()} text is damaged after line {number}. Save it as UTF-8.") from None
    finally:
        if not file.closed:
            text.detach()  # the file is the caller's to close


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and not min(even, odd):  # UTF-16 without a mark: the upper bytes of ASCII
        return "utf-16-le" if odd else "utf-16-be"
    return "utf-8"
