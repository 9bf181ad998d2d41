"""From the arguments of `insert_batch` to joined sequences, with an `Error` for whatever does not fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.hdf.output_file import Joined
from tflayers.errors import Error, show


def texts(name: str, values: object) -> list[str]:
    """`values` as strings that HDF can hold."""
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise Error(f"{name} must be a list of strings, not {show(values)}.")
    result = []
    for value in values:
        try:
            text = value.decode() if isinstance(value, bytes) else value
            storable = isinstance(text, str) and b"\0" not in text.encode()
        except UnicodeError:
            storable = False
        if not storable:
            raise Error(f"{name} must hold strings of valid Unicode without NUL, but has {show(value)}.")
        result.append(str(text))
    return result


def by_key(name: str, values: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise Error(f"{name} must be a dict by key, not {show(values)}.")
    for key in values:
        if not isinstance(key, str) or key in ("", ".", "data") or "/" in key or not key.isprintable():
            raise Error(f"{name} cannot have the key {show(key)}. Use a name without '/', other than 'data'.")
    return values


def join_inputs(inputs: object, seq_len: object, count: int, dim: int | None, ndim: int) -> dict[str, Joined]:
    """The key `data` without its padding and, if it has several dynamic axes, their lengths as the key `sizes`."""
    padded = _numbers("inputs", inputs)
    if padded.ndim != 1 + ndim or len(padded) != count:
        advice = " For labels, make the writer with ndim=1." if padded.ndim == ndim == 2 else ""
        raise Error(
            f"inputs has shape {padded.shape}, but needs {1 + ndim} axes (ndim={ndim}, dim={dim}), "
            f"the first of size {count}, the number of tags.{advice}"
        )
    by_axis = seq_len if isinstance(seq_len, Mapping) else {0: seq_len}
    num_dynamic = len(by_axis)
    allowed = (ndim,) if dim is None or not ndim else (ndim - 1, ndim)
    if num_dynamic not in allowed or set(by_axis) != set(range(num_dynamic)):
        raise Error(
            f"seq_len has lengths for the axes {show(list(by_axis))}, but with ndim={ndim} and dim={dim} it must be "
            f"a dict with the axes {' or '.join(str(list(range(n))) for n in allowed)}."
        )
    frame = padded.shape[1 + num_dynamic :]
    if frame and frame != (dim,):
        raise Error(f"inputs has shape {padded.shape}, but its last axis must have size dim={dim}.")
    if not num_dynamic:
        return {"data": Joined(padded.copy(), [1] * count)}
    sizes = list(zip(*(_lengths(by_axis[axis], axis, padded.shape) for axis in range(num_dynamic)), strict=True))
    if num_dynamic == 1:
        return {"data": _join([row[:length] for row, (length,) in zip(padded, sizes, strict=True)])}
    cut = [
        row[tuple(map(slice, size))].reshape(math.prod(size), *frame) for row, size in zip(padded, sizes, strict=True)
    ]
    return {"data": _join(cut), "sizes": Joined(np.array(sizes, np.int32).ravel(), [num_dynamic] * count)}


def join_extra(key: str, value: object, count: int, known: KeyInfo | None) -> Joined:
    """An extra key's sequences, each as long as it is given: `seq_len` does not apply to them."""
    name = f"extra {key!r}"
    rows: Any = value if isinstance(value, list | tuple) else _numbers(name, value)
    if getattr(rows, "ndim", 1) == 0 or len(rows) != count:
        raise Error(f"{name} needs one entry for each of the {count} tags, but is {show(value)}.")
    seqs = [np.atleast_1d(_numbers(name, row)) for row in rows]
    lengths = [len(seq) for seq in seqs]
    filled = [seq for seq in seqs if len(seq)]  # `[]` has no dtype and frame shape to speak of
    if not filled:
        if known is not None:
            return Joined(np.zeros([size or 0 for size in known.shape], known.dtype), lengths)
        return Joined(seqs[0].copy() if hasattr(rows[0], "dtype") else np.zeros(0, np.int32), lengths)
    shape = filled[0].shape
    for seq in filled:
        if seq.ndim > 2 or 0 in seq.shape:
            raise Error(f"{name} has a sequence of shape {seq.shape}, but must have (time,) or (time, features).")
        if seq.shape[1:] != shape[1:]:
            raise Error(f"{name} has sequences of shapes {shape} and {seq.shape}. Only the first axis may differ.")
    return Joined(np.concatenate(filled), lengths)


def check_unpadded(key: str, value: object, inputs: object, seq_len: object) -> None:
    """Refuse an extra array that is padded like `inputs`. Whether `seq_len` holds for it too, only the caller knows."""
    if isinstance(value, list | tuple) or len(shape := np.asarray(value).shape) < 2:
        return
    by_axis = seq_len if isinstance(seq_len, Mapping) else {0: seq_len}
    padded = np.asarray(inputs).shape
    for axis, given in by_axis.items():
        lengths = _lengths(given, axis, padded)
        if min(lengths) < shape[1] and shape[1] in (padded[1 + axis], max(lengths)):
            raise Error(
                f"extra {key!r} is an array as wide as the padded inputs ({shape[1]}), so its padding would be stored "
                "as data. Give a list of unpadded sequences: [row[:n] for row, n in zip(array, seq_len)]. "
                "If the rows have no padding, give list(array)."
            )


def conform(key: str, joined: Joined, info: KeyInfo, tags: list[str]) -> Joined:
    """`joined` in the dtype that the file has for `key`, if its shape and values fit there."""
    frames = joined.frames
    if frames.shape[1:] != info.shape[1:]:
        raise Error(f"key {key!r} has shape {(None, *frames.shape[1:])} in this batch, but {info.shape} in the file.")
    dtype = np.dtype(info.dtype)
    if frames.size and dtype.kind != "f":
        if frames.dtype.kind == "f":
            raise Error(f"key {key!r} is {frames.dtype} in this batch, but must hold {info}. Pass integers.")
        if info.sparse and info.dim is not None and info.dim > 1:  # 1 stands for an unknown number of classes
            _check_range(key, joined, 0, info.dim - 1, f"its {info.dim} classes", tags)
        if frames.dtype != dtype:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            _check_range(key, joined, low, high, info.dtype, tags)
    return Joined(frames.astype(dtype, copy=False), joined.lengths)


def _check_range(key: str, joined: Joined, low: int, high: int, what: str, tags: list[str]) -> None:
    frames = joined.frames
    if int(frames.min()) < low or int(frames.max()) > high:
        place = tuple(np.argwhere((frames < low) | (frames > high))[0])
        tag = tags[np.searchsorted(np.cumsum(joined.lengths), place[0], side="right")]
        raise Error(f"sequence {tag!r} has {frames[place]} in key {key!r}, outside {what} ({low} to {high}).")


def _numbers(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise Error(f"{name} is not a rectangular array. Pad its sequences to one length.") from None
    if array.dtype.kind not in "biuf":
        raise Error(f"{name} must hold numbers, not {show(value)}.")
    return array


def _lengths(value: object, axis: int, shape: tuple[int, ...]) -> list[int]:
    array = _numbers("seq_len", value)
    if array.shape != shape[:1] or array.dtype.kind not in "iu":
        raise Error(f"seq_len needs one integer for each of the {shape[0]} tags, but is {show(value)}.")
    lengths: list[int] = array.tolist()
    if min(lengths) < 0 or max(lengths) > shape[1 + axis]:
        raise Error(f"seq_len is {show(lengths)}, but inputs of shape {shape} allows lengths 0 to {shape[1 + axis]}.")
    return lengths


def _join(seqs: list[Array]) -> Joined:
    return Joined(np.concatenate(seqs), [len(seq) for seq in seqs])
