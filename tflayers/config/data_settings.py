"""The settings that say which data is read, and how it is batched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from tflayers.options import Options, PositiveInt, option

Unlimited: TypeAlias = Literal[0, -1] | None


class DataSettings(Options):
    train: Any = option("The training [dataset](data.md).", default=None)
    dev: Any = option("The dataset that is scored after each epoch, and that picks the best one.", default=None)
    eval: Any = option("A further dataset to score after each epoch.", default=None)
    eval_datasets: Mapping[str, Any] | None = option("More of those, by name.", default=None)
    batch_size: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "The most padded frames in a batch, for every key or by key.", default=5000
    )
    max_seqs: PositiveInt | Unlimited = option("The most sequences in a batch.", default=None)
    batching: str = option("The training set's `seq_ordering`, if it has none.", default="random")
