"""Counts the labels that stand for what a vocabulary lacks. A model that learns mostly those scores well in vain."""

from __future__ import annotations

from collections import Counter

from tflayers.errors import Error, show
from tflayers.training.data_loader import DataLoader

_MAX_SEQUENCES = 20_000


def unknown_labels_of(loader: DataLoader) -> dict[str, int]:
    """By data key, for those whose vocabulary has one."""
    spellings = {one.name: loader.spelling_of(one.name) for one in loader.inputs}
    return {key: one.unknown for key, one in spellings.items() if one and one.unknown is not None}


def report_unknown_labels(loader: DataLoader, max_share: float) -> list[str]:
    """A line for each key that has some. Stops if they are more than `max_share`."""
    spellings = {one.name: found for one in loader.inputs if (found := loader.spelling_of(one.name))}
    spellings = {key: spelling for key, spelling in spellings.items() if spelling.unknown is not None}
    if not spellings:
        return []
    unknown, total, count = Counter[str](), Counter[str](), 0
    for record in loader.sample_records(_MAX_SEQUENCES, list(spellings)):
        count += 1
        for key, spelling in spellings.items():
            labels = spelling.content(record.arrays[key].ravel().tolist())
            unknown[key] += labels.count(spelling.unknown or 0)
            total[key] += len(labels)
    lines = []
    for key, spelling in spellings.items():
        if not unknown[key]:
            continue
        share, name = unknown[key] / total[key], spelling.labels[spelling.unknown or 0]
        line = f"dataset {loader.name!r}: {unknown[key]:,} of {total[key]:,} labels of {key!r} ({share:.2%})"
        line += f" are the unknown label {show(name)}" + f", in a sample of {count:,} sequences" * (
            count != loader.size
        )
        if share > max_share:
            raise Error(
                f"{line}. The vocabulary does not fit the text: do their letter case and units agree? "
                "If so many are meant, raise the setting 'max_unknown_share'."
            )
        lines.append(f"{line}.")
    return lines
