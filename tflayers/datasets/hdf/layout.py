"""Where RETURNN's HDF layout keeps things, for the reader and the writer."""

from __future__ import annotations

from collections.abc import Iterable

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "tflayersFormatVersion"
DESCRIPTION = "tflayersDescription"  # the bytes of a `DataDescription` as JSON
FILLER_LABEL = "dummy-label"

# h5py reports damage as any of these, depending on where the library meets it.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


def array_path(key: str) -> str:
    return "inputs" if key == "data" else f"targets/data/{key}"


def labels_path(key: str) -> str:
    return "labels" if key == "data" else f"targets/labels/{key}"


def column_order(keys: Iterable[str]) -> list[str]:
    """The keys in the order of the columns of `seqLengths`."""
    return ["data", *sorted(set(keys) - {"data"})]


def is_filler(key: str, labels: list[str]) -> bool:
    """Whether `labels` only stand in for class names that the writer did not have."""
    return labels == [FILLER_LABEL] or all(label == f"{key}-class-{i}" for i, label in enumerate(labels))
