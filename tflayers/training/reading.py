"""From a config's dataset to padded batches, prepared in the background. No TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

from tflayers.compiler.plan import Port
from tflayers.config.loading import Config
from tflayers.datasets.base import KeyInfo
from tflayers.datasets.batching import make_batches
from tflayers.datasets.factory import dataset_from_options
from tflayers.datasets.ordering import Ints
from tflayers.datasets.prefetch import prefetched
from tflayers.errors import Error, located, show, suggest
from tflayers.runtime.feeding import Batch, Seq, make_batch
from tflayers.runtime.program import input_signatures


class Reader:
    """One dataset, checked against the keys that a part of the network reads."""

    def __init__(self, config: Config, name: str, ports: Sequence[Port], *, search: bool = False) -> None:
        if name not in config.datasets:
            raise Error(f"{config.path} has no dataset {show(name)}. {suggest(name, config.datasets)}")
        self.name, self.search, self._settings = name, search, config.settings
        plan = config.search_plan if search else config.plan
        self.inputs, templates = input_signatures(plan, ports), plan.needed_inputs(ports)
        self._fixed_shapes = {
            key: [size or 0 for size in x.shape] for key, x in templates.items() if None not in x.shape
        }
        with located(f"dataset {name!r}"):
            ordering = config.settings.batching if name == "train" else "sorted"
            self.dataset = dataset_from_options(config.datasets[name], default_ordering=ordering)
            if not len(self.dataset):
                raise Error("it has no sequences")
            self.dataset.check_fits({key: KeyInfo(x.shape, x.dtype, x.dim, x.sparse) for key, x in templates.items()})

    def epoch(self, epoch: int) -> list[Ints]:
        """The batches of a training epoch. They depend on the seed and the epoch alone."""
        return self.split(self.dataset.epoch_order(epoch, self._settings.random_seed))

    def describe(self) -> str:
        return f"{len(self.dataset):,} sequences"

    def empty_batch(self) -> Batch:
        return make_batch(self.inputs, [])

    def training_batches(
        self, epoch: int, *, skip: int = 0, worker: int = 0, workers: int = 1
    ) -> AbstractContextManager[Iterator[tuple[Batch, float]]]:
        """This worker's batches after its first `skip`, each with the share of the epoch that is done after it."""
        groups = self.epoch(epoch)
        done = list(accumulate(map(len, groups)))
        own = list(zip(groups, done, strict=True))[worker::workers][skip:]
        return prefetched((self.batch(group), count / done[-1]) for group, count in own)

    def whole(self) -> list[Ints]:
        return self.split(self.dataset.full_order())

    def split(self, order: Ints, *, keep_order: bool = False) -> list[Ints]:
        size = None if self._settings.batch_size in (0, -1) else self._settings.batch_size
        count = None if self._settings.max_seqs in (0, -1) else self._settings.max_seqs
        keys = [signature.name for signature in self.inputs]
        return make_batches(
            self.dataset,
            order,
            keys=keys,
            batch_size=size,
            max_seqs=count,
            seed=self._settings.random_seed,
            keep_order=keep_order,
        )

    def read(self, index: int) -> Seq:
        seq = self.dataset.read(index, [signature.name for signature in self.inputs])
        return seq | {key: seq[key].reshape(shape) for key, shape in self._fixed_shapes.items()}

    def batch(self, indices: Ints) -> Batch:
        numbers = indices.tolist()
        return make_batch(
            self.inputs, [self.read(index) for index in numbers], lambda row: self.dataset.origin(numbers[row])
        )

    def batches(self, groups: Iterable[Ints]) -> AbstractContextManager[Iterator[Batch]]:
        return prefetched(map(self.batch, groups))
