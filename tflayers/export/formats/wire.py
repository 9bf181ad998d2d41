"""Protocol buffers, field by field. The library copies a message several times, which is too much for the weights."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from tflayers.runtime.batch import Array

Piece: TypeAlias = bytes | Array
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def field(number: int, *pieces: Piece) -> list[Piece]:
    """A field of bytes, or a message within another."""
    return [_varint(number << 3 | _SIZED) + _varint(size_of(pieces)), *pieces]


def _varint(value: int) -> bytes:
    shifts = range(0, max(value.bit_length(), 1), 7)
    return bytes(value >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)


def write(file: BinaryIO, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).data)


class WireField(NamedTuple):
    number: int
    whole: slice
    content: slice


@contextmanager
def mapped(path: str) -> Iterator[mmap.mmap]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def fields(data: mmap.mmap, within: WireField | None = None) -> Iterator[WireField]:
    """Those of the file's message, or of one within it. It reads no content."""
    at, end = (within.content.start, within.content.stop) if within else (0, len(data))
    while at < end:
        key, start = _read_varint(data, at)
        if (kind := key & 7) == _SIZED:
            size, start = _read_varint(data, start)
        else:
            size = _read_varint(data, start)[1] - start if kind == _VARINT else _FIXED_BYTES[kind]
        if start + size > end or not key >> 3:
            raise ValueError("the message is cut off or damaged")
        yield WireField(key >> 3, slice(at, start + size), slice(start, start + size))
        at = start + size


def _read_varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number has no end")


def largest_at(data: mmap.mmap, start: WireField, numbers: Sequence[int]) -> list[WireField]:
    """`start`, and from there on the largest field of each number within the one before, for as far as they exist."""
    path = [start]
    for number in numbers:
        if not (found := [one for one in fields(data, path[-1]) if one.number == number]):
            break
        path.append(max(found, key=lambda one: one.whole.stop - one.whole.start))
    return path


def without(data: mmap.mmap, outer: WireField, inner: WireField) -> bytes:
    """The message `outer`, less one of its fields."""
    return data[outer.content.start : inner.whole.start] + data[inner.whole.stop : outer.content.stop]
