"""The steps of one epoch. All workers take them together, from wherever the last run stopped."""

from __future__ import annotations

import signal
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from tflayers.config.loading import Config
from tflayers.datasets.combined import CombinedDataset
from tflayers.errors import Error
from tflayers.reporting.display import Display
from tflayers.reporting.out_of_memory import note_batches
from tflayers.reporting.throughput import Throughput, count_audio_seconds, count_frames, format_throughput
from tflayers.runtime.batch import Batch
from tflayers.training.chief import Chief
from tflayers.training.data_loader import DataLoader
from tflayers.training.resuming import EpochPosition
from tflayers.training.signals import StopRequest, stop_by
from tflayers.training.trainer import NonFiniteLoss, Trainer
from tflayers.training.validation import ScoreAccumulator

_BATCHING = (
    "batch_size batch_seconds max_seqs batching chunking min_chunk_size context_window max_seq_length min_seq_length "
    "random_seed"
).split()
_BATCHING_OF_A_DATASET = (
    "seq_ordering partition_epoch chunking min_chunk_size context_window epoch_wise_filter fixed_random_seed "
    "random_seed_offset fixed_random_subset_seed speed_perturbation sampling_sizes"
).split()


class _Offer(NamedTuple):
    """What a worker tells the others before each step. For the last two fields, the chief's values are used."""

    batches: int
    fraction: float | None
    frames: int
    padded_frames: int
    audio_seconds: float
    seconds_waiting: float
    signal: int
    lr: float
    save_is_due: bool


class Epoch:
    def __init__(
        self,
        stage: Config,
        trainer: Trainer,
        loader: DataLoader,
        position: EpochPosition,
        chief: Chief | None,
        display: Display,
    ) -> None:
        self._settings, self._trainer, self._replicas = stage.settings, trainer, trainer.replicas
        self._loader, self._chief, self._display = loader, chief, display
        self.figures, self._accumulator = Throughput(), ScoreAccumulator(trainer.objectives)
        self._filler: Batch | None = None
        self._failure: NonFiniteLoss | None = None
        self._saved_at, self._saved_batches = time.monotonic(), position.batches
        batching = _batching_of(stage, loader, position.epoch)
        if position.batches and (changed := position.changed(batching)):
            display.warn(f"{changed[0]} has changed, so epoch {position.epoch} reads its data from the start")
            position, self._saved_batches = EpochPosition(position.epoch), 0
        self._position, position.batching, trainer.epoch = position, batching, position.epoch
        for state in position.tallies[self._replicas.worker :: self._replicas.workers]:
            self._accumulator.add_state(state)

    def run(self, title: str, stop: StopRequest) -> dict[str, float]:
        """Returns the training scores."""
        position, workers = self._position, self._replicas.workers
        # The chief takes the next batch, so it has one whenever any worker has.
        skip, share = divmod(position.batches + self._replicas.worker, workers)
        reading = self._loader.training_batches(position.epoch, skip=skip, worker=share, workers=workers)
        with self._display.fractions(title) as report, reading as stream:
            while self._step(stream, stop):
                report(
                    position.fraction,
                    f"score {self._accumulator.score:.4f}, {format_throughput(self.figures.values())}",
                )
        if not position.batches:
            raise Error(f"epoch {position.epoch} has no batch. Does max_seq_length leave out every sequence?")
        accumulator = ScoreAccumulator(self._trainer.objectives)
        for state in self._replicas.gathered(self._accumulator.state()):
            accumulator.add_state(state)
        for line in self._loader.notes(position.epoch):
            self._display.say(line)
        for line in accumulator.reports():
            self._display.warn(line)
        return accumulator.results("train") | ({"train_skipped_batches": position.skipped} if position.skipped else {})

    def _step(self, stream: Iterator[tuple[Batch, float | None]], stop: StopRequest) -> bool:
        """Takes one step. Returns False if the epoch had no batch left."""
        trainer, position, start = self._trainer, self._position, time.monotonic()
        taken = list(islice(stream, self._replicas.devices))
        batches, now, interval = [batch for batch, _ in taken], time.monotonic(), self._settings.save_interval_seconds
        own = _Offer(
            len(batches),
            taken[-1][1] if taken else None,
            *count_frames(trainer.program.inputs, batches),
            audio_seconds=count_audio_seconds(trainer.program.inputs, batches, self._loader.frame_seconds),
            seconds_waiting=now - start,
            signal=stop.signal,
            lr=self._chief.lr_of_step(position, trainer.steps_done) if self._chief and batches else 0.0,
            save_is_due=0 < interval <= now - self._saved_at,
        )
        offers = [_Offer(*offer) for offer in self._replicas.gathered(own)]
        if not (count := sum(offer.batches for offer in offers)):
            if self._failure and position.skipped == position.batches:
                raise self._failure
            return False
        if number := max(offer.signal for offer in offers):
            stop.signal = number
        if number or offers[0].save_is_due:
            self._save()
        if number:
            place = f"after {position.batches:,} batches of" if position.batches else "before"
            name = signal.Signals(number).name
            self._display.say(f"Stopped by {name} {place} epoch {position.epoch}. The same command continues there.")
            stop_by(number)

        trainer.learning_rate = offers[0].lr
        note_batches(batches, training=True)
        score = self._learn(batches, count)
        note_batches([])
        position.batches += count
        position.fraction = max((offer.fraction for offer in offers if offer.fraction is not None), default=None)
        norm = None if score is None else trainer.gradient_norm
        figures = Throughput(
            sum(offer.frames for offer in offers),
            sum(offer.padded_frames for offer in offers),
            time.monotonic() - start,
            max(offer.seconds_waiting for offer in offers),
            norm or 0.0,
            norm is not None,
            sum(offer.audio_seconds for offer in offers),
        )
        self.figures.add(figures)
        if self._chief and score is not None:
            values = {"score": score, "learning_rate": trainer.learning_rate, **figures.values()}
            self._chief.log.step(position.epoch, trainer.steps_done, values)
        return True

    def _learn(self, batches: Sequence[Batch], count: int) -> float | None:
        """Returns the score of `batches`, or None if the step, which has `count` in all, is skipped."""
        self._filler = batches[0] if batches else self._filler or self._first_batch()
        try:
            _, results = self._trainer.step_on_devices(batches, self._filler)
        except NonFiniteLoss as error:
            if self._settings.stop_on_nonfinite_train_score:
                raise
            self._failure = error
            self._position.skipped += count
            self._display.warn(f"a batch is skipped: {error}")
            return None
        accumulator = ScoreAccumulator(self._trainer.objectives)
        for scores, batch in zip(results, batches, strict=True):
            accumulator.add(scores, batch)
            self._accumulator.add(scores, batch)
        return accumulator.score

    def _first_batch(self) -> Batch:
        with self._loader.training_batches(self._position.epoch) as stream:
            return next(stream)[0]

    def _save(self) -> None:
        position, chief = self._position, self._chief
        if position.batches > self._saved_batches:
            position.tallies = self._replicas.gathered(self._accumulator.state())
            self._replicas.by_chief(lambda: chief.save_partial(self._trainer, position) if chief else None)
            self._saved_at, self._saved_batches = time.monotonic(), position.batches


def _batching_of(stage: Config, loader: DataLoader, epoch: int) -> dict[str, str]:
    """What decides which batches an epoch has, and which scores. Not the data's paths: a job may get its own copy."""
    values = {name: getattr(stage.settings, name) for name in _BATCHING}
    for name in _BATCHING_OF_A_DATASET:
        values[f"the dataset's {name}"] = getattr(loader.dataset, name, getattr(loader.options, name, None))
    values["the number of sequences"] = loader.describe()
    if isinstance(loader.dataset, CombinedDataset):  # the options of its parts decide too
        values["the mix of the parts"] = zlib.crc32(loader.dataset.epoch_order(epoch, 0).tobytes())
    values["the set of losses"] = [objective.path for objective in stage.plan.objectives]
    return {name: _spelled(value) for name, value in values.items()}


def _spelled(value: object) -> str:
    return repr(sorted(map(repr, value.items())) if isinstance(value, Mapping) else value)
