"""What `tflayers search --tune` does: chooses the decoding weights with the fewest word errors on dev."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.config.settings.decoding import DecodingOptions
from tflayers.datasets.base import Dataset, Example
from tflayers.decoding.search import ctc_beside, frame_objective
from tflayers.errors import Error
from tflayers.inference.fusion import Fusion
from tflayers.metrics import EditCounts
from tflayers.reporting.display import Display
from tflayers.runtime.network import CompiledNetwork
from tflayers.training.data_loader import DataLoader
from tflayers.training.error_rates import ErrorRates

Weights: TypeAlias = dict[str, float]

_GRIDS = {
    "ctc_weight": (0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1),
    "lm_weight": (0, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.4, 2, 3),
    "word_bonus": (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 5),
    "unknown_penalty": (0, 1, 2, 4),
}
_OFF_IF_TIED = ("word_bonus", "unknown_penalty")
_FIRST_CTC_WEIGHT = 0.3
_MAX_ROUNDS = 3
_KEPT_BYTES = 2**31


class WeightTuner:
    """Making it checks what it can without TensorFlow. The weights in `fixed` stay as they are."""

    def __init__(
        self,
        chosen: SelectedCheckpoint,
        fusion: Fusion,
        fixed: Collection[str],
        display: Display,
        *,
        normalize: bool = False,
    ) -> None:
        self._normalize = normalize
        config, options, plan = chosen.config, fusion.options, fusion.plan
        applies = {
            "ctc_weight": not frame_objective(plan, fusion.layer) and ctc_beside(plan, fusion.layer),
            "lm_weight": options.lm,
            "word_bonus": options.lm or options.word_bonus is not None,
            "unknown_penalty": fusion.spells_lm_words and not options.words,
        }
        self._first = {name: options.weight(name) for name in _GRIDS if applies[name] and name not in fixed}
        if not self._first:
            raise Error(
                "--tune has no weight to choose. It needs --lm, or an attention decoder with a CTC layer, and it "
                "keeps the weights that you give as flags."
            )
        if "dev" not in config.datasets:
            raise Error(f"--tune chooses the weights on the dataset 'dev', and {config.path} has none. Add one.")
        joint = {"ctc_weight": _FIRST_CTC_WEIGHT} if "ctc_weight" in self._first else {}
        self._first |= joint if options.ctc_weight is None else {}
        self._fusion, self._display, self._encoder = fusion, display, fusion.search(joint)
        self._key = self._encoder.target_key(config.settings.target)
        self._loader = DataLoader(config, "dev", self._encoder.ports, chosen.data, search=True, also=[self._key])
        if isinstance(self._loader.dataset, Dataset) and self._key not in self._loader.dataset.keys:
            raise self._no_references()
        self._kept: list[tuple[Any, list[Example]]] = []
        self._tried: dict[tuple[float, ...], tuple[EditCounts, EditCounts]] = {}

    def run(self, net: CompiledNetwork) -> Weights:
        """Varies one weight at a time, until a round over all of them finds no fewer errors."""
        best = self._first
        for _ in range(_MAX_ROUNDS):
            before = best
            for name in self._first:
                trials = _varied(best, name)
                self._try(net, name, trials)
                best = best_trial(trials, list(map(self._errors, trials)), name)
            if self._errors(best) == self._errors(before):
                break
        return best

    def table(self, best: Weights) -> Iterator[str]:
        """A line for each trial."""
        yield "  ".join([*self._first, "word errors on dev", "label errors"])
        for values, (words, labels) in sorted(self._tried.items()):
            cells = [f"{value:>{len(name)}g}" for name, value in zip(self._first, values, strict=True)]
            cells += [f"{words.errors:>9,} {words.rate:>8.2%}", f"{labels.errors:>12,}"]
            yield "  ".join(cells + ["<- best"] * (values == tuple(best.values())))

    def _errors(self, weights: Weights) -> tuple[int, int]:
        words, labels = self._tried[tuple(weights.values())]
        return words.errors, labels.errors

    def _try(self, net: CompiledNetwork, name: str, trials: Sequence[Weights]) -> None:
        if not (trials := [one for one in trials if tuple(one.values()) not in self._tried]):
            return
        searches = list(map(self._fusion.search, trials))
        rates = [
            ErrorRates(self._loader, self._key, self._encoder.end_label, normalize=self._normalize) for _ in trials
        ]
        for encoded, records in self._encoded(net, name):
            if any(self._key not in record.arrays for record in records):
                raise self._no_references()
            for search, own in zip(searches, rates, strict=True):
                for record, found in zip(records, search.read(encoded, [one.arrays for one in records]), strict=True):
                    own.add(record, found[0].labels if found else [])
        for weights, own in zip(trials, rates, strict=True):
            self._tried[tuple(weights.values())] = own.words, own.labels

    def _encoded(self, net: CompiledNetwork, name: str) -> Iterator[tuple[Any, list[Example]]]:
        """The encoder runs once if its results fit into `_KEPT_BYTES`, and else once for each weight that is varied."""
        if self._kept:
            with self._display.fractions(f"tuning {name}") as report:
                for encoded, records in self._kept:
                    yield encoded, records
                    report(records[-1].fraction, "")
            return
        size = 0
        with self._loader.whole_pass(self._display) as batches:
            for batch, records in batches:
                encoded = self._encoder.encode(net, batch)
                held = [*(encoded if isinstance(encoded, list) else [encoded]), *batch.arrays]
                size += sum(one.nbytes for one in held)
                self._kept = [*self._kept, (encoded, records)] if size <= _KEPT_BYTES else []
                yield encoded, records

    def _no_references(self) -> Error:
        return Error(f"--tune counts the errors on the dataset 'dev', which has no transcripts: no key {self._key!r}.")


def _varied(weights: Weights, name: str) -> list[Weights]:
    """A heavier language model needs a larger bonus to keep its words, so the two are also varied together."""
    trials = [weights | {name: float(value)} for value in sorted({*_GRIDS[name], weights[name]})]
    if name == "lm_weight" and weights[name] and (bonus := weights.get("word_bonus")):
        trials += [one | {"word_bonus": round(bonus * one[name] / weights[name], 1) + 0.0} for one in trials]
        return sorted({tuple(one.values()): one for one in [*trials, weights]}.values(), key=lambda one: one[name])
    return trials


def best_trial(trials: Sequence[Weights], errors: Sequence[tuple[int, int]], name: str) -> Weights:
    """A small dev set gives many ties. The middle of a range of equally good weights is safer than its edge."""
    tied = [one for one, own in zip(trials, errors, strict=True) if own == min(errors)]
    return min(tied, key=lambda one: abs(one[name])) if name in _OFF_IF_TIED else tied[(len(tied) - 1) // 2]


def setting_line(options: DecodingOptions, weights: Mapping[str, float]) -> str:
    """The line of a config that holds them."""
    given = options.overridden(weights).given()
    values = {name: os.fspath(one) if isinstance(one, os.PathLike) else one for name, one in given.items()}
    return f"decoding = {values!r}"
