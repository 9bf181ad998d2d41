"""Verifies an int8 export. It cannot equal the network, so it must make about as few errors on the dev set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflayers.compiler.labels import labels_key
from tflayers.compiler.plan import Plan
from tflayers.datasets.base import Example
from tflayers.decoding.search import gives_labels, hypotheses_of
from tflayers.errors import Error
from tflayers.export.comparison import Arrays
from tflayers.export.description import blank_of
from tflayers.export.verification import Trial
from tflayers.metrics import EditCounts, greedy_ctc
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Array
from tflayers.training.data_loader import DataLoader
from tflayers.training.error_rates import ErrorRates

_MOST_DEVIATION = 0.25  # of a layer's own standard deviation
_FIX = "Keep the layers that suffer in float32 with --keep-float, or export without --quantize"


@dataclass(frozen=True)
class ScoredLayer:
    """A layer whose results can be compared with the labels of a data key."""

    name: str
    key: str
    is_sequence: bool  # otherwise it has one class for each label of the key
    blank: int | None
    end_label: int | None

    @staticmethod
    def first_of(plan: Plan, layers: Sequence[str]) -> ScoredLayer | None:
        for name in layers:
            data = plan.template(port := plan.port(name))
            if key := labels_key(plan, port):
                blank, end = blank_of(plan, data), plan.end_label(hypotheses_of(plan, port)) if data.sparse else None
                return ScoredLayer(name, key, blank is not None or gives_labels(plan, port), blank, end)
        return None


class _Errors:
    """Those of one model on the dev set."""

    def __init__(self, layer: ScoredLayer, dev: DataLoader, normalize: bool) -> None:
        self._layer, self._rates = layer, ErrorRates(dev, layer.key, layer.end_label, normalize=normalize)
        self.unit = "word " if layer.is_sequence and self._rates.spelling else "label " * layer.is_sequence
        self.by_sequence: list[EditCounts] = []

    def add(self, record: Example, result: Array) -> None:
        layer, is_scores = self._layer, result.dtype.kind == "f"
        labels = result.argmax(-1) if is_scores else result
        if layer.is_sequence:
            before = self._rates.words
            counts = self._rates.add(
                record, labels.tolist() if layer.blank is None else greedy_ctc(result, layer.blank)
            )
            if self._rates.spelling:
                counts = EditCounts(self._rates.words.errors - before.errors, length=len(self._rates.last_words[1]))
        else:
            wanted = np.ravel(record.arrays[layer.key])
            right = sum(found == label for found, label in zip(np.ravel(labels), wanted, strict=False))
            counts = EditCounts(len(wanted) - int(right), length=len(wanted))
        self.by_sequence.append(counts)

    @property
    def total(self) -> EditCounts:
        return sum(self.by_sequence, EditCounts())


def check_error_rate(
    trial: Trial, layer: ScoredLayer, dev: DataLoader, tolerance: float, *, normalize: bool
) -> str | None:
    """Says both rates, or nothing if the dev set has no labels. `tolerance` is in percentage points."""
    before, after = (_Errors(layer, dev, normalize) for _ in range(2))
    with dev.whole_pass(Display()) as batches:
        for batch, records in batches:
            if any(layer.key not in record.arrays for record in records):
                return None
            seqs, rows = trial.usable(batch)
            for errors, run in ((before, trial.of_network), (after, trial.of_export)):
                for row, result in zip(rows, run(seqs, rows, batch), strict=True):
                    errors.add(records[row], result[layer.name])
    if not (count := before.total.length):
        return None
    rates = f"dev {before.unit}error rate is {after.total.rate:.2%}, against {before.total.rate:.2%} in float32"
    changes = [new.errors - old.errors for old, new in zip(before.by_sequence, after.by_sequence, strict=True)]
    by_chance = 2 * math.sqrt(sum(map(abs, changes)))  # if each change were as likely to go either way
    if sum(changes) > max(tolerance / 100 * count, by_chance):
        raise Error(f"in int8 the {rates}, so nothing was written. {_FIX}, or raise --tolerance.")
    return f"Its {rates}."


def check_deviation(trial: Trial, layers: Sequence[str]) -> str | None:
    """For layers without an error rate. Says the largest, or nothing if none of them gives floats."""
    want, got = trial.sample_results()
    names = [name for name in layers if want[0][name].dtype.kind == "f"]
    deviations = {name: _deviation(name, got, want) for name in names}
    for name, deviation in deviations.items():
        if not deviation <= _MOST_DEVIATION:
            raise Error(f"in int8 the layer {name!r} is off by {deviation:.0%}, so nothing was written. {_FIX}.")
    return f"It is off by {max(deviations.values()):.1%} of the results' standard deviation." if names else None


def _deviation(name: str, got: Arrays, want: Arrays) -> float:
    pairs = [
        (a[name].ravel(), b[name].ravel()) for a, b in zip(got, want, strict=True) if a[name].shape == b[name].shape
    ]
    if not pairs:
        return math.inf
    found, wanted = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
    found, wanted = found[~np.isinf(wanted)], wanted[~np.isinf(wanted)]
    if not (error := np.sqrt(np.square(found - wanted).sum() / max(len(wanted), 1))):
        return 0.0
    return float(error / max(wanted.std(), np.abs(wanted).max() / 10, np.finfo(np.float32).tiny))
