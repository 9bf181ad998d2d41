"""The names of scores, in our spelling and in RETURNN's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tflayers.config.loading import Config

Scores: TypeAlias = Mapping[str, float | None]

MEASURE = re.compile(r"(?P<dataset>.+?)_(?P<kind>score|error|loss)(?:_(?P<layer>.+?))?(?P<exp>:exp)?")
_EXP = ":exp"


def in_returnn_spelling(scores: Scores) -> dict[str, float | None]:
    """Only the scores and errors. Where the layers have their own, RETURNN records none for the whole network."""
    keys = [key for key in scores if MEASURE.fullmatch(key)]

    def is_split(key: str) -> bool:
        parts = sum(other.startswith(f"{key}_") for other in keys)
        return (key.endswith("_score") and parts > 0) or (key.endswith("_error") and parts > 1)

    return {key: scores[key] for key in keys if not is_split(key)}


def with_losses_as_scores(scores: Mapping[str, float]) -> dict[str, float]:
    """RETURNN's PyTorch backend records no scores. Its `dev_loss_ce` is our `dev_score_ce`, or alone `dev_score`."""
    result, measures = dict(scores), list(filter(None, map(MEASURE.fullmatch, scores)))
    if all(one["kind"] == "loss" for one in measures):
        for one in (losses := [one for one in measures if one["layer"] and not one["exp"]]):
            is_alone = sum(other["dataset"] == one["dataset"] for other in losses) == 1
            result[f"{one['dataset']}_score" + ("" if is_alone else f"_{one['layer']}")] = scores[one[0]]
    return result


def find_key(keys: Iterable[str], name: str) -> str | None:
    """`name`, or else its part for the layer `output`, for a layer within that, or for the first other one."""
    ordered = sorted(key for key in keys if not key.endswith(_EXP))
    candidates = [key for key in ordered if key in (name, f"{name}_output")]
    candidates += [
        key for start in (f"{name}_output/", f"{name}/", f"{name}_") for key in ordered if key.startswith(start)
    ]
    return next(iter(candidates), None)


def measure_of(scores: Scores, names: Sequence[str]) -> float | None:
    """The first of the named measures that an epoch has. Without names, the one that RETURNN follows by default."""
    scores = in_returnn_spelling(scores)
    if not names:
        key = _default_key(scores, "dev") or _default_key(scores, "train")
        return scores[key] if key else None
    for name in names:
        if name in scores:
            return scores[name]
        if key := find_key(scores, name.removesuffix(_EXP)) or _only_key(scores, name):
            value = scores[key]
            return _exp(value) if value is not None and name.endswith(_EXP) else value
    return None


def _default_key(scores: Scores, dataset: str) -> str | None:
    key = find_key(scores, score := f"{dataset}_score")
    if key and re.fullmatch(f"{score}(_output(/.*)?)?", key):
        return key
    return min((key for key in scores if key.startswith(f"{dataset}_")), default=None)


def _only_key(scores: Scores, name: str) -> str | None:
    """With one loss, `dev_error_output` is recorded as `dev_error`."""
    match = MEASURE.fullmatch(name)
    whole = match and f"{match['dataset']}_{match['kind'].replace('loss', 'score')}"
    return whole if whole in scores and not any(key.startswith(f"{whole}_") for key in scores) else None


def with_exp(config: Config, scores: Mapping[str, float]) -> dict[str, float]:
    """With `calculate_exp_loss`, adds keys such as `dev_score_output:exp`."""
    result = dict(scores)
    if config.settings.calculate_exp_loss and config.plan.objectives:
        only = min(config.plan.objectives, key=lambda objective: objective.only_on_eval).path
        for key in in_returnn_spelling(scores):
            if (match := MEASURE.fullmatch(key)) and match["kind"] == "score" and not match["exp"]:
                name = f"{match['dataset']}_score_{match['layer'] or only}"
                result |= {name: scores[key], name + _EXP: _exp(scores[key])}
    return result


def _exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)
