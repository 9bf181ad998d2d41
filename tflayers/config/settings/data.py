"""The settings that say which data is read, and how it is batched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from tflayers.datasets.chunking import Chunking, ContextWindow
from tflayers.errors import ErrorList
from tflayers.options import Count, Limit, Options, PositiveInt, Share, option

Unlimited: TypeAlias = Literal[0, -1] | None
Seconds: TypeAlias = Annotated[float, Limit("a number above 0", lambda x: x > 0)]
LengthLimit: TypeAlias = float | Mapping[str, float] | Literal[False, ""] | None


class DataSettings(Options):
    train: Any = option("The training [dataset](data.md).", default=None)
    dev: Any = option(
        "The validation set. It is scored after each epoch, and its score chooses the best epoch.", default=None
    )
    eval: Any = option("Another dataset to score after each epoch, such as a test set.", default=None)
    eval_datasets: Mapping[str, Any] | None = option(
        "More datasets to score after each epoch, as a dict by name.", default=None
    )
    batch_size: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "The maximum number of frames in a [batch](data.md#batches), including padding. A number applies to each "
        "data key, and a dict gives each key its own limit. To limit the sequences, use `max_seqs`.",
        default=5000,
    )
    batch_seconds: Seconds | None = option(
        "The maximum seconds of audio in a [batch](data.md#batches), including padding. With it, `batch_size` "
        "applies only if you set that too.",
        default=None,
    )
    batch_size_dev: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "Replaces `batch_size` and `batch_seconds` outside training.", default=None
    )
    max_seqs: PositiveInt | Unlimited = option("The maximum number of sequences in a batch.", default=None)
    batching: str = option(
        "The [order](data.md#order-and-selection) of the training set, unless it has its own `seq_ordering`.",
        default="random",
    )
    max_seq_length: LengthLimit = option(
        "Training skips sequences that are longer than this. A number applies to every data key, and a dict gives "
        "each key its own limit. A negative number such as -75 limits only the target, here to 75.",
        default=None,
    )
    min_seq_length: LengthLimit = option(
        "Training skips sequences that are shorter than this. It takes the same forms as `max_seq_length`.",
        default=None,
    )
    chunking: Chunking | None = option("Cuts the training sequences into [chunks](data.md#chunks).", default=None)
    min_chunk_size: Count = option(
        "A chunk is dropped if no more than this many frames are left at its start, unless it is the sequence's first.",
        default=0,
    )
    context_window: ContextWindow = option(
        "Extends each sequence or chunk of `data` by enough frames for a window of this width: 5 adds 2 on each "
        "side. A dict gives a width for each data key.",
        default=None,
    )
    max_unknown_share: Share = option(
        "Training stops if more than this share of a dataset's labels is the vocabulary's unknown label.", default=0.5
    )
    forward_callback: Any = option(
        "A [callback](data.md#your-own-output) that receives each sequence's outputs from `tflayers forward`.",
        default=None,
    )

    def _read(self, values: Mapping[str, Any], errors: ErrorList) -> None:
        super()._read({"batch_size": None, **values} if values.get("batch_seconds") else values, errors)

    def ordering_of(self, dataset: str) -> str:
        """The `seq_ordering` of the dataset with that name, if it has none of its own."""
        return self.batching if dataset == "train" else "sorted"
