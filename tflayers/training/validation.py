"""Scores and errors over many batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tflayers.compiler.plan import Objective, Plan
from tflayers.config.loading import Config
from tflayers.datasets.base import Example
from tflayers.datasets.description import DataDescription
from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.search import Search, gives_labels, make_search
from tflayers.errors import Error
from tflayers.layers.losses.base import Score
from tflayers.metrics import EditCounts
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Batch, make_batch
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork, infeasible_report
from tflayers.runtime.objective import objectives_of, ports_of, scores_of
from tflayers.runtime.program import input_signatures, named
from tflayers.training.data_loader import DataLoader
from tflayers.training.error_rates import ErrorRates
from tflayers.training.unknown_labels import unknown_labels_of


@dataclass
class _Sums:
    total: float = 0.0
    count: float = 0.0
    errors: float | None = None
    error_count: float = 0.0
    infeasible: int = 0
    first_infeasible: str = ""
    first_non_finite: str = ""

    @property
    def error(self) -> float:
        return (self.errors or 0) / max(self.error_count, 1)

    def add(self, other: _Sums) -> None:
        self.total += other.total
        self.count += other.count
        if other.errors is not None:
            self.errors = (self.errors or 0.0) + other.errors
        self.error_count += other.error_count
        self.infeasible += other.infeasible
        self.first_infeasible = self.first_infeasible or other.first_infeasible
        self.first_non_finite = self.first_non_finite or other.first_non_finite


class ScoreAccumulator:
    """A score is a loss summed over all frames or labels, divided by their number. So is an error."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._sums = [(objective, _Sums()) for objective in objectives]

    def add(self, scores: Sequence[Score], batch: Batch) -> None:
        for (_, sums), score in zip(self._sums, scores, strict=True):
            sums.total += float(score.total)
            sums.count += float(score.count)
            if score.errors is not None:
                sums.errors = (sums.errors or 0.0) + float(score.errors)
                sums.error_count += float(score.count if score.error_count is None else score.error_count)
            if not math.isfinite(score.total):
                sums.first_non_finite = sums.first_non_finite or named(batch)
            if score.infeasible is not None and score.infeasible.any():
                sums.infeasible += int(score.infeasible.sum())
                sums.first_infeasible = sums.first_infeasible or batch.name_of(int(score.infeasible.argmax()))

    def state(self) -> list[dict[str, Any]]:
        """The sums so far, as plain data."""
        return [asdict(sums) for _, sums in self._sums]

    def add_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Adds the `state` of another accumulator of the same objectives."""
        for (_, sums), other in zip(self._sums, state, strict=True):
            sums.add(_Sums(**other))

    @property
    def score(self) -> float:
        """With several losses, their scaled sum."""
        weighted = len(self._sums) > 1
        return sum(
            (objective.scale if weighted else 1) * sums.total / max(sums.count, 1)
            for objective, sums in self._sums
            if objective.scale or not weighted
        )

    def results(self, dataset: str) -> dict[str, float]:
        """`<dataset>_score` and `<dataset>_error`. Several losses also get their own, by layer name."""
        results = {f"{dataset}_score": self.score}
        with_errors = [(objective.path, sums) for objective, sums in self._sums if sums.errors is not None]
        if with_errors:
            main = dict(with_errors).get("output", with_errors[0][1])
            results[f"{dataset}_error"] = main.error
        if len(self._sums) > 1:
            results |= {f"{dataset}_score_{one.path}": sums.total / max(sums.count, 1) for one, sums in self._sums}
            results |= {f"{dataset}_error_{path}": sums.error for path, sums in with_errors}
        if infeasible := sum(sums.infeasible for _, sums in self._sums):
            results[f"{dataset}_infeasible"] = infeasible
        return results

    def reports(self) -> list[str]:
        return [
            infeasible_report(one, sums.infeasible, sums.first_infeasible)
            for one, sums in self._sums
            if sums.infeasible
        ] + [
            f"{one.place}: the loss is non-finite, first on the batch of {sums.first_non_finite}"
            for one, sums in self._sums
            if sums.first_non_finite
        ]


def scoring_loader(
    config: Config, name: str, expected: DataDescription | None = None, *, search: bool = False
) -> DataLoader:
    plan = config.search_plan if search else config.plan
    if search and not plan.objectives:
        raise Error(
            "search has no loss. Give the decide layer 'loss': 'edit_distance' and a 'target', or get the error rates "
            "from `tflayers search`, which needs none."
        )
    return DataLoader(config, name, ports_of(objectives_of(plan, for_training=False)), expected, search=search)


def score_dataset(net: CompiledNetwork, loader: DataLoader, display: Display) -> dict[str, float]:
    plan = net.search_plan if loader.search else net.plan
    objectives = objectives_of(plan, for_training=False)
    unknown = unknown_labels_of(loader)
    # After a search, the errors are counted as `tflayers search` counts them: with its beam, and in words too.
    searches = {place: found for place, one in enumerate(objectives) if loader.search and (found := _search(plan, one))}
    rates = {
        place: ErrorRates(loader, plan.targets[search.layer] or "", search.end_label)
        for place, search in searches.items()
    }

    def finish(lowering: Lowering) -> object:
        scores = scores_of(lowering, objectives, unknown)
        return scores, {place: one.finish(lowering) for place, one in searches.items() if not one.is_stepwise}

    program = net.program(("scores", loader.search, *unknown.items()), plan, ports_of(objectives), finish)
    accumulator = ScoreAccumulator(objectives)
    with (whole := loader.whole_pass(display, chunks=not loader.search)) as batches:
        for index, (batch, records) in enumerate(batches):
            scores, decoded = program(batch, (net.seed, -1 - index))
            for place, search in searches.items():
                seqs = [record.arrays for record in records]
                if search.is_stepwise:
                    beams = search.run(net, make_batch(input_signatures(plan, search.ports), seqs), seqs)
                else:
                    beams = search.read(decoded[place], seqs)
                scores[place] = _recounted(scores[place], rates[place], records, beams)
            accumulator.add(scores, batch)
            whole.note = f"score {accumulator.score:.4f}"
    for report in accumulator.reports():
        display.warn(report)
    by_layer = {search.layer: rates[place].words.rate for place, search in searches.items()}
    words = {f"{loader.name}_word_error": by_layer.get("output", rate) for rate in list(by_layer.values())[:1]}
    return accumulator.results(loader.name) | words


def _search(plan: Plan, objective: Objective) -> Search | None:
    has_labels = (
        f"{objective.path}/labels" in plan.ports or objective.loss.topology or gives_labels(plan, objective.output)
    )
    is_recounted = objective.loss.counts_label_errors and has_labels and plan.targets.get(objective.path)
    return make_search(plan, objective.path) if is_recounted else None


def _recounted(
    score: Score, rates: ErrorRates, records: Sequence[Example], found: Sequence[Sequence[Hypothesis]]
) -> Score:
    pairs = zip(records, found, strict=True)
    counts = sum((rates.add(record, beam[0].labels if beam else []) for record, beam in pairs), EditCounts())
    return score._replace(errors=counts.errors, error_count=counts.length)


def format_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}" for name, value in scores.items()
    )
