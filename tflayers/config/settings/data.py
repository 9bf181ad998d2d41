"""The settings that say which data is read, and how it is batched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from tflayers.datasets.chunking import Chunking, ContextWindow
from tflayers.options import Count, Options, PositiveInt, Share, option

Unlimited: TypeAlias = Literal[0, -1] | None
LengthLimit: TypeAlias = float | Mapping[str, float] | Literal[False, ""] | None


class DataSettings(Options):
    train: Any = option("The training [dataset](data.md).", default=None)
    dev: Any = option("The dataset that is scored after each epoch, and that picks the best one.", default=None)
    eval: Any = option("A further dataset to score after each epoch.", default=None)
    eval_datasets: Mapping[str, Any] | None = option("More of those, by name.", default=None)
    batch_size: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "The most padded frames in a batch, for every key or by key.", default=5000
    )
    batch_size_dev: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "Takes the place of `batch_size` outside training.", default=None
    )
    max_seqs: PositiveInt | Unlimited = option("The most sequences in a batch.", default=None)
    batching: str = option("The training set's `seq_ordering`, if it has none.", default="random")
    max_seq_length: LengthLimit = option(
        "Training leaves out longer sequences. For every key, by key, or if negative for `target`.", default=None
    )
    min_seq_length: LengthLimit = option("Training leaves out shorter sequences.", default=None)
    chunking: Chunking | None = option("Training cuts sequences into [chunks](data.md#chunks).", default=None)
    min_chunk_size: Count = option("A sequence's later chunks must be longer than this.", default=0)
    context_window: ContextWindow = option(
        "Adds this many frames, less one, around each sequence or chunk of `data`, or by key.", default=None
    )
    max_unknown_share: Share = option(
        "Training stops if more of a dataset's labels than this are the vocabulary's unknown label.", default=0.5
    )
    forward_callback: Any = option(
        "Gets each sequence's outputs in `tflayers forward`: a [callback](data.md#your-own-output).", default=None
    )

    def ordering_of(self, dataset: str) -> str:
        """The `seq_ordering` of the dataset with that name, if it has none of its own."""
        return self.batching if dataset == "train" else "sorted"
