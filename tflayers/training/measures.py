"""The names of scores, in our spelling and in RETURNN's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tflayers.config.loading import Config

Scores: TypeAlias = Mapping[str, float | None]


def find_measure(scores: Scores, names: Sequence[str]) -> str | None:
    for name in names:
        for key in (f"{name}_output", name, *sorted(key for key in scores if key.startswith(f"{name}_"))):
            if key in scores:
                return key
    return None


def with_exp(config: Config, scores: Mapping[str, float]) -> dict[str, float]:
    return dict(scores)


def in_returnn_spelling(scores: Scores) -> dict[str, float | None]:
    return {key: value for key, value in scores.items() if re.search("_(score|error)", key)}
