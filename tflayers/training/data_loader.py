"""From a config's dataset to padded batches, prepared in the background. No TensorFlow."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.checkpoints.data_matching import Relabeling, data_of_config, match_dataset
from tflayers.compiler.extern_data import vocabularies_of
from tflayers.compiler.plan import Port
from tflayers.config.loading import Config
from tflayers.config.settings.data import LengthLimit
from tflayers.datasets.base import Dataset, Example, KeyInfo
from tflayers.datasets.chunking import Chunker, Chunking
from tflayers.datasets.common_options import DatasetOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.epoch_iterator import BatchingRules, EpochCounts, Group, planned, records_of, streamed
from tflayers.datasets.factory import dataset_from_options, parsed_options, resolved
from tflayers.datasets.iterables import IterableDataset
from tflayers.datasets.prefetch import prefetched
from tflayers.datasets.text.spelling import Spelling
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, located, show, suggest
from tflayers.lazy import core_count
from tflayers.reporting.display import Display
from tflayers.reporting.out_of_memory import note_batches
from tflayers.runtime.batch import Batch, Seq, make_batch
from tflayers.runtime.program import input_signatures

_SAMPLED_OF_A_STREAM = 100


def open_named(
    config: Config, name: str, vocabularies: Mapping[str, Vocabulary]
) -> tuple[Dataset | IterableDataset, DatasetOptions]:
    """One of the config's datasets, and its options."""
    if name not in config.datasets:
        fix = suggest(name, config.datasets) if config.datasets else f"Give one with ++{name}, or in a second config."
        raise Error(f"{config.path} has no dataset {show(name)}. {fix}")
    with located(f"dataset {name!r}"):
        options = resolved(config.datasets[name])
        ordering = config.settings.ordering_of(name)
        dataset = dataset_from_options(options, default_ordering=ordering, vocabularies=vocabularies)
        if isinstance(dataset, Dataset) and not len(dataset):
            raise Error("it has no sequences")
        return dataset, parsed_options(options) or DatasetOptions()


class DataLoader:
    """One dataset, checked against the keys that a part of the network reads, and against what they should mean."""

    def __init__(
        self,
        config: Config,
        name: str,
        ports: Sequence[Port],
        expected: DataDescription | None = None,
        *,
        search: bool = False,
        also: Sequence[str] = (),
        earlier: DataLoader | None = None,
    ) -> None:
        """`expected` is by default what the config says. The keys in `also` are read too, where they exist.

        The dataset of an `earlier` stage's reader stays open, unless this stage has its own.
        """
        self.name, self.search, self._settings = name, search, config.settings
        self._vocabularies = vocabularies_of(config.settings.extern_data)
        self._given = config.datasets.get(name), config.settings.batching
        reusable = earlier is not None and earlier._given[0] is self._given[0] and earlier._given[1] == self._given[1]
        self._opened: tuple[Dataset | IterableDataset, DatasetOptions]
        self._opened = (
            earlier._opened if earlier is not None and reusable else open_named(config, name, self._vocabularies)
        )
        self.dataset, self.options = self._opened
        plan = config.search_plan if search else config.plan
        self.inputs, templates = input_signatures(plan, ports), plan.needed_inputs(ports)
        self._fixed_shapes = {
            key: [size or 0 for size in x.shape] for key, x in templates.items() if None not in x.shape
        }
        given = self.dataset.keys if isinstance(self.dataset, Dataset) else ()
        templates = {key: x for key, x in templates.items() if key in given or key not in plan.defaults}
        self._keys, self._optional = list(templates), [one.name for one in self.inputs if one.name not in templates]
        self._timed = [key for key, x in templates.items() if x.shape[:1] == (None,)]
        self._declared = list(plan.inputs)
        self._length_limits = [
            (key, limit, node.place)
            for node in (plan.nodes[index] for index in plan.needed(ports))
            if node.layer and (limit := node.layer.longest_source())
            for key in self._timed
            if plan.origin(node.sources[0]).node == plan.inputs[key]
        ]
        self._counts: dict[int, EpochCounts] = {}
        self._max_threads = core_count() if isinstance(self.dataset, Dataset) and self.dataset.reads_in_parallel else 1
        self._also, self._relabelings = also, dict[str, Relabeling]()
        if name != "train":
            expected = expected or data_of_config(config)
        with located(f"dataset {name!r}"):
            if isinstance(self.dataset, Dataset):
                self.dataset = self.dataset.at_rates(expected.rates if expected else {})
                declared = {key: KeyInfo(x.shape, x.dtype, x.dim, x.sparse) for key, x in templates.items()}
                self.dataset.check_fits(declared)
                if name != "train" and not self.options.chunking:
                    self._refuse_too_long(self.dataset, {})
            elif self.dataset.may_be_sampled:
                self.sample(1)  # so that most errors show before TensorFlow loads
            self.own = self.dataset.description()
        self.expected = expected or data_of_config(config, self.own)
        with located(f"dataset {name!r}"):
            infos = self.dataset.keys if isinstance(self.dataset, Dataset) else {}
            self._relabelings = match_dataset(config, self.expected, self.own, infos, [*templates, *also])
        if doubtful := [key for key, one in self._relabelings.items() if not one.is_complete]:
            deque(self.sample_records(self.size or 0, doubtful), 0)  # now, and not after an epoch

    def resample_to(self, rates: Mapping[str, int]) -> None:
        """For a training set, which is opened before the model's rates are known."""
        if isinstance(self.dataset, Dataset) and self.own.any_rate:
            self.dataset = self.dataset.at_rates(rates)
            self.own, self.expected = self.own.at_rates(rates), self.expected.at_rates(rates)

    @property
    def size(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Dataset) else self.dataset.size

    def describe(self) -> str:
        return "an unknown number of sequences" if self.size is None else f"{self.size:,} sequences"

    @property
    def frame_seconds(self) -> dict[str, float]:
        """How long a frame lasts, for each input that is audio."""
        known = self.expected.frame_seconds | self.own.frame_seconds
        return {key: known[key] for key in self._timed if key in known}

    def spelling_of(self, key: str) -> Spelling | None:
        """That of the labels as they are read, which have the model's numbers."""
        own, expected = self.own.spellings.get(key), self.expected.spellings.get(key)
        is_enough = own and not own.is_guessed and key not in self._relabelings
        return own if is_enough else expected or own

    def transcript(self, record: Example, key: str) -> str | None:
        return self.dataset.transcript(record.position, key) if isinstance(self.dataset, Dataset) else None

    def sample(self, count: int) -> Batch:
        """A few sequences: spread over the dataset, or the first of an iterable."""
        rules = self._rules(training=False, chunks=False)
        if not (records := list(self._sampled(count, rules.keys))):
            raise Error("it has no sequences")
        return self._padded([one._replace(arrays=rules.cutter.piece(one.arrays, 0)) for one in records])

    def sample_records(self, count: int, keys: Sequence[str]) -> Iterator[Example]:
        """Of an iterable it takes few, because its code may be slow, and none if that would use them up."""
        if isinstance(self.dataset, Dataset):
            return self._sampled(count, keys)
        return self._sampled(min(count, _SAMPLED_OF_A_STREAM), keys) if self.dataset.may_be_sampled else iter(())

    def _sampled(self, count: int, keys: Sequence[str]) -> Iterator[Example]:
        if isinstance(self.dataset, Dataset):
            size = len(self.dataset)
            spread = np.arange(size) if count >= size else np.linspace(0, size - 1, count).astype(np.int64)
            return map(self._relabeled, records_of(self.dataset, spread, keys))
        return map(self._relabeled, itertools.islice(self.dataset.records(keys, self._optional), count))

    def check_training(self, epoch: int) -> None:
        """Plans an epoch's first batch, so that errors in `chunking` and the like show before TensorFlow loads."""
        if isinstance(self.dataset, Dataset) or self.dataset.may_be_sampled:
            next(self._training_groups(epoch))

    def training_batches(
        self, epoch: int, *, skip: int = 0, worker: int = 0, workers: int = 1
    ) -> AbstractContextManager[Iterator[tuple[Batch, float | None]]]:
        """This worker's batches after its first `skip`, each with the share of the epoch that is done after it.

        They depend on the seed and the epoch alone. The share is None if the dataset cannot tell it.
        """
        own = itertools.islice(self._training_groups(epoch), worker + skip * workers, None, workers)

        def prepare(read: Group) -> tuple[Batch, float | None]:
            batch, records = self._prepared(read)
            return batch, records[-1].fraction

        return prefetched(own, prepare, max_threads=self._max_threads)

    def notes(self, epoch: int) -> list[str]:
        """What a user should know of an epoch whose batches have been read."""
        counts = self._counts.get(epoch, EpochCounts())
        note = f"max_seq_length and min_seq_length left out {counts.left_out:,} of {counts.seen:,} sequences."
        return [note] if counts.left_out else []

    def batch_size_note(self) -> str | None:
        """For a `batch_size` that was meant as a number of sequences, as it is in Keras and PyTorch."""
        rules = self._rules(training=True, chunks=True)
        limits = {key: limit for key, limit in rules.frame_limits.items() if key in rules.keys}
        if rules.max_seqs == 1 or rules.cutter.makes_chunks or not limits:
            return None
        if isinstance(self.dataset, Dataset):
            lengths = {key: np.asarray(self.dataset.lengths(key)) for key in limits}
        else:
            sampled = list(self.sample_records(_SAMPLED_OF_A_STREAM, list(limits)))
            lengths = {key: np.array([len(record.arrays[key]) for record in sampled]) for key in limits}
        is_alone = np.any([2 * lengths[key] > limit for key, limit in limits.items()], 0)
        if len(is_alone) < 2 or not is_alone.all():
            return None
        if self._settings.batch_seconds:
            return "each batch holds one sequence. Raise batch_seconds, which counts the audio of a whole batch."
        count = min(*limits.values(), 32)
        return (
            f"batch_size is {show(rules.batch_size)}, so each batch holds one sequence: batch_size counts frames. "
            f"For {count} sequences a batch, set max_seqs = {count} and batch_size = None."
        )

    def whole_pass(self, display: Display, *, in_file_order: bool = False, chunks: bool = False) -> FullPass:
        """Every sequence once, whatever `partition_epoch` is."""
        prepare = functools.partial(self._prepared, also=self._also)
        reading = prefetched(self._whole(in_file_order, chunks), prepare, max_threads=self._max_threads)
        return FullPass(self.name, display, reading)

    def _whole(self, in_file_order: bool, chunks: bool) -> Iterator[Group]:
        rules, dataset = self._rules(training=False, chunks=chunks), self.dataset
        if isinstance(dataset, Dataset):
            order = np.arange(len(dataset)) if in_file_order else dataset.full_order()
            yield from planned(dataset, order, rules, EpochCounts(), epoch=1, seed=0, keep_order=in_file_order)
        else:
            yield from streamed(
                dataset.records(rules.measured_keys, [*self._also, *self._optional]), rules, EpochCounts()
            )

    def _prepared(self, read: Group, also: Sequence[str] = ()) -> tuple[Batch, list[Example]]:
        records, dataset = read(), self.dataset
        if also and isinstance(dataset, Dataset):
            for record in records:
                record.arrays.update(dataset.read(record.position, [key for key in also if key in dataset.keys]))
        records = list(map(self._relabeled, records))
        return self._padded(records), records

    def _relabeled(self, record: Example) -> Example:
        if not self._relabelings:
            return record
        with located(f"dataset {self.name!r}: {record.origin}"):
            matched = {
                key: match(record.arrays[key]) for key, match in self._relabelings.items() if key in record.arrays
            }
        return record._replace(arrays=record.arrays | matched)

    def _training_groups(self, epoch: int) -> Iterator[Group]:
        seed, counts = self._settings.random_seed, EpochCounts()
        self._counts = {epoch: counts}
        with located(f"dataset {self.name!r}"):
            rules = self._rules(training=True, chunks=True)
            if isinstance(self.dataset, Dataset):
                self.dataset.known(rules.shortest.keys() | rules.longest.keys())
                order = self.dataset.epoch_order(epoch, seed)
                augmented = self.dataset.for_training(epoch, seed)
                if not rules.cutter.makes_chunks:
                    self._refuse_too_long(augmented, rules.longest)
                yield from planned(augmented, order, rules, counts, epoch=epoch, seed=seed, keep_order=False)
            else:
                records = self.dataset.records(rules.measured_keys, self._optional, epoch=epoch, seed=seed)
                yield from streamed(records, rules, counts)
            if counts.left_out == counts.seen:
                raise Error(" ".join([f"epoch {epoch} has no sequences.", *self.notes(epoch)]))

    def _refuse_too_long(self, dataset: Dataset, left_out_above: Mapping[str, float]) -> None:
        """Now, and not when the layer meets the sequence. A length that is only estimated must be clearly too long."""
        for key, limit, place in self._length_limits:
            lengths, margin = np.asarray(dataset.lengths(key)), 1 if dataset.exact_lengths else 1.01
            if len(rows := np.flatnonzero((lengths > limit * margin) & (lengths <= left_out_above.get(key, math.inf)))):
                skip = f", or skip them with max_seq_length = {{{key!r}: {limit}}}" if self.name == "train" else ""
                raise Error(
                    f"{place} reads at most {limit:,} frames of {key!r}. {len(rows):,} of the sequences have more, "
                    f"such as {dataset.origin(int(rows[0]))} with {lengths[rows[0]]:,}. Cut them into segments{skip}."
                )

    def _rules(self, *, training: bool, chunks: bool) -> BatchingRules:
        settings, own = self._settings, self.options
        chunking = (own.chunking or (settings.chunking if training else None)) if chunks else None
        context = settings.context_window if own.context_window is None else own.context_window
        context = context if isinstance(context, Mapping) else {"data": context} if context else {}
        for option, by_key in (("chunking", chunking and chunking.size), ("context_window", context)):
            for key in by_key.keys() - set(self._declared) if isinstance(by_key, Mapping) else ():
                raise Error(
                    f"{option!r} is for the key {show(key)}, which extern_data lacks. {suggest(key, self._declared)}"
                )
        least = settings.min_chunk_size if own.min_chunk_size is None else own.min_chunk_size
        cutter = Chunker(self._timed, chunking or Chunking(), least, context)
        is_for_dev = not training and settings.batch_size_dev is not None
        size = _unless_off(settings.batch_size_dev if is_for_dev else settings.batch_size)
        rules = BatchingRules(self._keys, size, _unless_off(settings.max_seqs), cutter)
        if settings.batch_seconds and not is_for_dev:
            rules = replace(rules, batch_size=self._within_seconds(rules.frame_limits, settings.batch_seconds))
        if not training:
            return rules
        return replace(
            rules, shortest=self._by_key(settings.min_seq_length), longest=self._by_key(settings.max_seq_length)
        )

    def _within_seconds(self, frame_limits: Mapping[str, int], seconds: float) -> dict[str, int]:
        if not self.frame_seconds:
            raise Error(
                "'batch_seconds' needs audio, but no key that the network reads is known to hold any. It works with "
                "AudioDataset, OggZipDataset and their dumps. For other data, give 'batch_size' in frames."
            )
        limits = dict(frame_limits)
        for key, frame in self.frame_seconds.items():
            limits[key] = max(int(min(seconds / frame + 1e-6, limits.get(key, 2**62))), 1)
        return limits

    def _by_key(self, limit: LengthLimit) -> dict[str, float]:
        if not isinstance(limit, Mapping):
            number = limit or 0
            limit = {self._settings.target: -number} if number < -1 else dict.fromkeys(self._timed, number)
        return {key: value for key, value in limit.items() if 0 < value < math.inf}

    def _padded(self, records: list[Example]) -> Batch:
        origins = [record.origin for record in records]  # the batch must not keep the unpadded arrays alive
        return make_batch(self.inputs, [self._shaped(record.arrays) for record in records], origins.__getitem__)

    def _shaped(self, seq: Seq) -> Seq:
        """A value without a time axis is stored as one frame, or flat."""
        shapes = {key: shape for key, shape in self._fixed_shapes.items() if key in seq}
        fitting = {key: shape for key, shape in shapes.items() if _is_stored_as(seq[key].shape, shape)}
        return {**seq, **{key: seq[key].reshape(shape) for key, shape in fitting.items()}}


def _is_stored_as(stored: tuple[int, ...], shape: list[int]) -> bool:
    frame = list(stored[1:])
    same_frames = math.prod(frame) == 1 or shape[max(len(shape) - len(frame), 0) :] == frame
    return same_frames and math.prod(stored) == math.prod(shape)


def _unless_off(limit: Any) -> Any:
    return None if limit in (0, -1) else limit


class FullPass:
    """Iterates over each batch with its records, and shows the progress. `note` is shown beside that."""

    def __init__(
        self, title: str, display: Display, batches: AbstractContextManager[Iterator[tuple[Batch, list[Example]]]]
    ) -> None:
        self._title, self._display, self._batches = title, display, batches
        self.count = 0
        self.note = ""

    def __enter__(self) -> Iterator[tuple[Batch, list[Example]]]:
        self._running = self._run()
        return self._running

    def __exit__(self, *exception: object) -> None:
        self._running.close()

    def _run(self) -> Generator[tuple[Batch, list[Example]], None, None]:
        with self._display.fractions(self._title) as report, self._batches as batches:
            for batch, records in batches:
                note_batches([batch])
                yield batch, records
                note_batches([])
                self.count += batch.size
                report(records[-1].fraction, f"{self.count:,} sequences, {self.note}".rstrip(", "))
