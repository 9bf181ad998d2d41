"""Finds ordering and chunking options that cannot act in a part, because the whole orders and chunks the data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tflayers.datasets.base import Dataset
from tflayers.datasets.combined import CombinedOptions
from tflayers.datasets.common_options import DatasetOptions
from tflayers.datasets.iterables import IterableOptions
from tflayers.datasets.meta import MetaOptions

PASSED_TO_CONTROL = ("seq_ordering", "partition_epoch")
_SEEDS = ("fixed_random_seed", "random_seed_offset")
_ORDER_OPTIONS = (*PASSED_TO_CONTROL, "epoch_wise_filter", "seq_order_seq_lens_file", *_SEEDS)


class OptionTree(NamedTuple):
    """A dataset's options, or the dataset where it was given open, with the same for each part that it uses."""

    own: DatasetOptions | Dataset
    parts: Mapping[str, OptionTree]

    @property
    def control(self) -> OptionTree | None:
        return self.parts.get(self.own.seq_order_control_dataset or "") if isinstance(self.own, MetaOptions) else None

    @property
    def kind(self) -> str:
        return type(self.own).__name__.replace("Options", "Dataset")

    @property
    def is_known(self) -> bool:
        """False while the order is up to a function that has not been called."""
        return not isinstance(self.own, IterableOptions) and (self.control is None or self.control.is_known)

    @property
    def is_augmented(self) -> bool:
        own = isinstance(self.own, DatasetOptions) and self.own.is_augmented
        return own or any(part.is_augmented for part in self.parts.values())

    def order(self) -> dict[str, Any]:
        """The options for the order that are set here, or in the part that controls it."""
        values = {name: getattr(self.own, name, None) for name in _ORDER_OPTIONS}
        off = {"partition_epoch": 1, "random_seed_offset": 0, "epoch_wise_filter": {}}
        own = {name: value for name, value in values.items() if value not in (None, off.get(name))}
        return (self.control.order() if self.control else {}) | own


def part_errors(tree: OptionTree, default_ordering: str) -> Iterator[str]:
    for name, part in tree.parts.items():
        if part.kind == "CombinedDataset":
            yield f"its dataset {name!r}: a CombinedDataset cannot be a part. Make it the outermost dataset."
        if isinstance(tree.own, CombinedOptions) and tree.own.sampling_sizes and "epoch_wise_filter" in part.order():
            yield f"its dataset {name!r}: 'epoch_wise_filter' cannot act beside 'sampling_sizes'. Remove one."
        if isinstance(own := part.own, DatasetOptions):
            cutting = {**vars(own), "chunking": own.chunking and own.chunking.size}
            for option in filter(cutting.get, ("chunking", "min_chunk_size", "context_window")):
                yield f"its dataset {name!r}: give {option!r} not to a part, but to the {tree.kind} itself."
    leader, whole = getattr(tree.own, "seq_order_control_dataset", None), tree.order()
    for name, option in _ignored_order_options(tree, default_ordering):
        if option not in whole:
            fix = f"Give it to {leader!r}, which controls the order" if leader else f"Give it to the {tree.kind} itself"
            yield f"its dataset {name!r}: the option {option!r} cannot act in this part. {fix}, or remove it."
    if control := tree.control:
        theirs, is_open = control.order(), isinstance(control.own, Dataset)  # an open one keeps what it was made with
        for option in PASSED_TO_CONTROL:
            if whole.get(option) != theirs.get(option) and (option in theirs or is_open):
                yield f"{option!r} differs from that of {leader!r}, which controls the order. Give it only there."


def idle_options(tree: OptionTree, default_ordering: str) -> Iterator[str]:
    yield from tree.own.idle() if isinstance(tree.own, DatasetOptions) else ()
    for name, option in _ignored_order_options(tree, default_ordering):
        yield f"its dataset {name!r}: the option {option!r} has no effect, because the {tree.kind} follows another"
    for name, part in tree.parts.items():
        yield from (f"its dataset {name!r}: {text}" for text in idle_options(part, default_ordering))


def _ignored_order_options(tree: OptionTree, default_ordering: str) -> Iterator[tuple[str, str]]:
    """Each part and option that asks for another order than the whole has."""
    whole = {"seq_ordering": default_ordering} | tree.order()
    for name, part in tree.parts.items() if tree.is_known and not isinstance(tree.own, CombinedOptions) else ():
        for option, value in () if part is tree.control else part.order().items():
            if value not in ("default", whole.get(option)) and not (option in _SEEDS and part.is_augmented):
                yield name, option
