"""The options that every class of dataset takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from tflayers.datasets.base import KeyInfo
from tflayers.datasets.chunking import Chunking, ContextWindow
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import DataOptions
from tflayers.datasets.ordering import Ordering
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error
from tflayers.options import Count, NonNegative, PositiveInt, Rate, Seed, option


class EpochFilter(DataOptions):
    without_effect = ("use_new_filter",)

    max_mean_len: NonNegative | None = option("The shortest sequences are kept, up to this mean.", default=None)

    def tag_starts(self) -> tuple[str, ...]:
        """If there are any, only the sequences whose tags start with one of them are kept."""
        return ()


class DatasetOptions(DataOptions):
    without_effect: ClassVar[tuple[str, ...]] = ("use_cache_manager", "cache_byte_size", "name")
    unsupported: ClassVar[Mapping[str, object]] = MappingProxyType(
        {"chunking_variance": 0, "repeat_epoch": 1, "shuffle_frames_of_nseqs": 0, "window": 1}
    )
    advice: ClassVar[Mapping[str, str]] = MappingProxyType({"window": "Use the layers 'window' and 'merge_dims'."})

    partition_epoch: PositiveInt = option("Splits each pass over the data into this many epochs.", default=1)
    estimated_num_seqs: Count | None = option("For the progress of an iterable.", default=None)
    fixed_random_seed: Seed | None = option("Gives every pass the same order and augmentation.", default=None)
    random_seed_offset: Seed = option("Is added to the seed.", default=0)
    chunking: Chunking | None = option("Takes the place of the setting.", default=None)
    min_chunk_size: Count | None = option("Takes the place of the setting.", default=None)
    context_window: ContextWindow = option("Takes the place of the setting.", default=None)

    @property
    def is_augmented(self) -> bool:
        """Whether the seed can change the data, and not only their order."""
        return False

    def parts(self) -> dict[str, Any]:
        """The datasets that this one is made of, by name."""
        return {}

    def description(self) -> DataDescription | None:
        """As far as the options tell it. None if the dataset must be opened."""
        return None

    def declared_keys(self) -> tuple[Mapping[str, KeyInfo], Mapping[str, Vocabulary]] | None:
        """The keys that a network may read, and their vocabularies. None if the dataset must be opened."""
        return None

    def epoch_and_seed(self, epoch: int, seed: int) -> tuple[int, int]:
        """The epoch and the seed that this dataset's order and augmentation follow."""
        if self.fixed_random_seed is not None:
            epoch, seed = 1, self.fixed_random_seed
        return epoch, seed + self.random_seed_offset


class IndexedOptions(DatasetOptions):
    """Those of a dataset whose sequences can be read in any order."""

    paths: ClassVar[tuple[str, ...]] = ("seq_list_filter_file", "seq_order_seq_lens_file")

    seq_ordering: str | None = option("The order of the sequences.", default=None)
    seq_order_seq_lens_file: Any = option("A dict from tag to the length that the order goes by.", default=None)
    seq_list_filter_file: Any = option("Keeps only the tags that it lists.", default=None)
    unique_seq_tags: bool = option("Keeps only the first sequence of each tag.", default=False)
    fixed_random_subset: Count | Rate | None = option("Keeps this many sequences, or this share.", default=None)
    fixed_random_subset_seed: Count = option("Chooses that subset.", default=42)
    epoch_wise_filter: Mapping[tuple[PositiveInt | None, int | None], EpochFilter] | None = option(
        "Filters by (first epoch, last epoch).", default=None
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        try:
            if isinstance(given.get("seq_ordering"), str):
                Ordering.parse(given["seq_ordering"])
        except Error as error:
            yield str(error)

    def idle(self) -> Iterable[str]:
        yield from super().idle()
        if not self.fixed_random_subset:
            yield from self.left_idle("fixed_random_subset_seed", "without 'fixed_random_subset'")

    def tag_files(self) -> dict[str, Any]:
        """The options that name a list of tags to keep."""
        return {"seq_list_filter_file": self.seq_list_filter_file}
