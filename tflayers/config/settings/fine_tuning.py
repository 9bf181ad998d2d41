"""The settings that say which parts of a network are trained, and how."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from tflayers.options import Options, Positive, PositiveInt, option

Patterns: TypeAlias = str | tuple[str, ...]


class Lora(Options):
    """`lora`."""

    layers: Patterns = option("The parts whose linear layers get a low-rank update.")
    rank: PositiveInt = option("The rank of each update.", default=8)
    alpha: Positive | None = option(
        "The update is multiplied by `alpha` / `rank`. By default `alpha` equals `rank`.", default=None
    )
    also_train: Patterns = option("The parts that are trained in full, such as a new output layer.", default=())


class FineTuningSettings(Options):
    freeze: Patterns = option(
        "The [parts](fine-tuning.md#naming-parts) that training leaves exactly as they are.", default=()
    )
    learning_rate_multipliers: Mapping[str, Positive] | None = option(
        "A dict from a [part](fine-tuning.md#naming-parts) to a factor on its learning rate. Where several entries "
        "match, the last one counts.",
        default=None,
    )
    lora: Lora | None = option(
        "Freezes the network, and trains low-rank updates of some of its weights: a dict of [options](#lora).",
        default=None,
    )
