"""What `tf-train` does: epochs of steps, each followed by a checkpoint and the scores."""

from __future__ import annotations

import gc
import io
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial

import numpy as np

from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.history import History
from tflayers.checkpoints.io import network_of, shapes_of
from tflayers.checkpoints.score_names import with_exp
from tflayers.compiler.carried_states import check_replicas
from tflayers.config.loading import Config
from tflayers.errors import Error, located
from tflayers.reporting.display import Display, clock, surviving_lost_output
from tflayers.reporting.out_of_memory import reporting_lack_of_memory
from tflayers.reporting.throughput import format_throughput
from tflayers.runtime.checkpoint_reader import is_torch
from tflayers.runtime.devices import describe_devices
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.objective import objectives_of, ports_of
from tflayers.training.chief import Chief, in_charge
from tflayers.training.data_loader import DataLoader
from tflayers.training.distributed.cluster import Cluster, find_cluster, needs_server
from tflayers.training.distributed.multi_host import on_several_hosts
from tflayers.training.distributed.one_host import on_one_host
from tflayers.training.distributed.replicas import ALONE, Replicas, in_one_process
from tflayers.training.epoch import Epoch
from tflayers.training.resuming import EpochPosition, into_stage
from tflayers.training.signals import StopRequest, Terminated, handling
from tflayers.training.trainer import NonFiniteLoss, Trainer
from tflayers.training.trainer_state import TrainerState, share_progress
from tflayers.training.unknown_labels import report_unknown_labels, unknown_labels_of
from tflayers.training.validation import format_scores, score_dataset


def train(config: Config, display: Display) -> None:
    """Trains up to `num_epochs`, from where the last run stopped."""
    settings = config.settings
    with located(config.path):
        if settings.task != "train":
            raise Error(
                f"the setting 'task' is {settings.task!r}, but this trains. Use a `tflayers` command for the rest."
            )
        if settings.num_epochs is None:
            raise Error("the setting 'num_epochs' is missing. Add one, such as num_epochs = 10.")
        if (epoch := settings.load_epoch or 0) > 0 and epoch != History.of(config).last_epoch:
            raise Error(
                f"the setting 'load_epoch' is {epoch}, but training continues after the last checkpoint. "
                "Remove it. To branch off, give that checkpoint as 'load', with another 'model'."
            )
    cluster = find_cluster(os.environ)
    with_server = needs_server(cluster, trusted_network=settings.trusted_network)
    with config.active(), nullcontext() if cluster.worker else in_charge(config, display) as chief:
        stop, display = StopRequest(), display if chief else _Silent(io.StringIO())
        with surviving_lost_output(lambda: bool(stop.signal)), reporting_lack_of_memory():
            _Run(config, settings.num_epochs, chief, display, stop).run(cluster, with_server)


class _Silent(Display):
    """The chief speaks for all workers."""

    def say(self, line: str) -> None:
        pass

    def warn(self, line: str) -> None:
        pass


class _Run:
    """Every worker goes the same way through it. `chief` is None on all but worker 0."""

    def __init__(
        self, config: Config, num_epochs: int, chief: Chief | None, display: Display, stop: StopRequest
    ) -> None:
        self._config, self._num_epochs, self._chief, self._display = config, num_epochs, chief, display
        self._replicas, self._stop = ALONE, stop
        self._loaders: dict[str, tuple[Config, DataLoader]] = {}
        self._snapshot: TrainerState | None = None  # on the chief, what the next trainer starts from
        self._resumed_from: str | None = None
        self._rates: dict[str, int] = {}  # the model's sample rates, which every training set is resampled to

    def run(self, cluster: Cluster, with_server: bool) -> None:
        chief = self._chief
        has_work = chief is None or self._prepare(chief, cluster.size)
        if has_work or cluster.size > 1:
            with self._replicas_of(cluster, with_server) as self._replicas:
                position = EpochPosition(**self._replicas.by_chief(self._resume))
                self._rates = self._replicas.by_chief(lambda: self._rates)
                with handling(self._stop):
                    self._train_from(position)
        elif chief:
            chief.tidy()
        if chief and has_work:
            best = chief.history.choose(None)
            kind = "best" if chief.history.best_epochs() else "last"
            self._display.say(f"Done. The {kind} epoch is {best}: {chief.history.checkpoint(best)}")
        elif chief:
            done = f"{chief.history.checkpoint(last)} exists, and " if (last := chief.history.last_epoch) else ""
            self._display.say(f"Nothing to do: {done}num_epochs is {self._num_epochs}.")

    def _replicas_of(self, cluster: Cluster, with_server: bool) -> AbstractContextManager[Replicas]:
        """Waits for the other workers. Within it, the loss of one is an `Error`."""
        if cluster.size == 1:
            return nullcontext(in_one_process(self._config.settings))
        return (on_several_hosts if with_server else on_one_host)(self._config.settings, cluster)

    def _prepare(self, chief: Chief, workers: int) -> bool:
        """All that needs no TensorFlow. Returns whether there is anything to do."""
        last = chief.history.last_epoch
        unscored = self._unscored(chief)
        if last >= self._num_epochs:
            chief.check_record(data_of_config(self._config.stage(last)), will_train=False)
            return bool(unscored)
        chief.check_start()
        stage = self._config.stage(last + 1)
        with located(stage.path):
            check_replicas(stage.plan, stage.settings.num_devices, workers)
        train = self._loader(stage, "train")
        chief.check_record(train.expected, will_train=True)
        self._rates = chief.data.rates
        with stage.active():
            loaders = [self._loader(stage, name) for name in stage.datasets]
            train.check_training(last + 1)
            for loader in loaders:
                for line in report_unknown_labels(loader, stage.settings.max_unknown_share):
                    self._display.say(line)
            if note := train.batch_size_note():
                self._display.warn(note)
        return True

    def _unscored(self, chief: Chief) -> list[str]:
        """A run that ended between a checkpoint and its scores left them out."""
        last = chief.history.last_epoch
        known = chief.history.scores.get(last, {})
        names = [name for name in self._config.stage(last).datasets if name != "train"] if last else []
        return [name for name in names if not any(key.startswith(f"{name}_score") for key in known)]

    def _loader(self, stage: Config, name: str) -> DataLoader:
        known, loader = self._loaders.get(name, (None, None))
        if loader is None or known is not stage:
            with located(stage.path):
                ports = ports_of(objectives_of(stage.plan, for_training=name == "train"))
            with stage.active():
                expected = self._chief.data if self._chief and name != "train" else None
                loader = DataLoader(stage, name, ports, expected, earlier=loader)
            self._loaders[name] = stage, loader
        loader.resample_to(self._rates)
        return loader

    def _resume(self) -> dict[str, object]:
        chief = self._chief
        assert chief
        last, position = chief.history.last_epoch, EpochPosition(self._num_epochs + 1)
        if last < self._num_epochs:
            stage, count = self._config.stage(last + 1), self._replicas.workers * self._replicas.devices
            audio = "".join(f" at {rate} Hz" for rate in list(self._rates.values())[:1])
            data = self._loader(stage, "train").describe() + audio + f", with {count} replicas" * (count > 1)
            plan = stage.plan
            is_partial = any(parameter.frozen for parameter in plan.parameters.values())
            share = f"{plan.num_trainable:,} of " * is_partial
            self._display.say(f"Training {share}{plan.num_params:,} parameters on {data}.")
            whose = " of worker 0" * (self._replicas.workers > 1)
            self._display.say(f"Device{whose}: {describe_devices(self._replicas.devices)}")
            self._snapshot, position, self._resumed_from = chief.start()
        if names := self._unscored(chief):
            snapshot, stage = chief.read(last, chief.history.checkpoint(last))[0], self._config.stage(last)
            with stage.active():
                scores = self._score(chief, last, network_of(stage, snapshot.params), names, snapshot.steps_done, {})
            self._display.say(f"epoch {last}: {format_scores(scores)}")
        chief.tidy()
        return asdict(position)

    def _train_from(self, position: EpochPosition) -> None:
        trainer: Trainer | None = None
        stage = self._config
        self._start, self._start_epoch = time.monotonic(), position.epoch - 1 + (position.fraction or 0.0)
        for epoch in range(position.epoch, self._num_epochs + 1):
            before, stage = stage, self._config.stage(epoch)
            with stage.active():
                if trainer is not None and stage is not before:
                    self._replicas.by_chief(partial(self._change_stage, before, stage, trainer))
                    trainer = None
                    gc.collect()  # graphs are cycles, and Python cannot see how much memory their kernels hold
                if trainer is None and self._chief:
                    others = [loader.own for name, (_, loader) in self._loaders.items() if name != "train"]
                    self._chief.begin_stage(epoch, self._loader(stage, "train").expected, others)
                trainer = trainer or self._trainer(stage)
                self._train_epoch(stage, trainer, position if position.epoch == epoch else EpochPosition(epoch))

    def _change_stage(self, before: Config, stage: Config, trainer: Trainer) -> None:
        self._snapshot = into_stage(before, stage, TrainerState.of(trainer))
        if stage.plan.params != before.plan.params:
            self._display.say(f"The network now has {stage.plan.num_params:,} parameters.")

    def _trainer(self, stage: Config) -> Trainer:
        settings, snapshot = stage.settings, self._snapshot
        params = snapshot.params if snapshot else {name: np.zeros(shape) for name, shape in shapes_of(stage).items()}
        with self._replicas.scope():
            net = network_of(stage, params)
        self._replicas.copy_from_chief(net.variables.values())
        trainer = Trainer(
            net,
            stage.optimizer,
            gradient_clip=settings.gradient_clip,
            gradient_clip_norm=settings.gradient_clip_norm,
            gradient_clip_global_norm=settings.gradient_clip_global_norm,
            gradient_noise=settings.gradient_noise,
            accum_grad_multiple_step=settings.accum_grad_multiple_step,
            mixed_precision=settings.mixed_precision or None,
            recompute_activations=settings.recompute_activations,
            replicas=self._replicas,
            unknown_labels=unknown_labels_of(self._loader(stage, "train")),
        )
        if snapshot and not snapshot.restore_progress(trainer) and self._resumed_from:
            why = ". PyTorch's .opt.pt files are not read." if is_torch(self._resumed_from) else ""
            self._display.warn(f"{self._resumed_from} has no state for this optimizer, so that starts anew{why}")
        self._snapshot = self._resumed_from = None
        share_progress(trainer)
        return trainer

    def _train_epoch(self, stage: Config, trainer: Trainer, position: EpochPosition) -> None:
        epoch, chief, loader = position.epoch, self._chief, self._loader(stage, "train")
        steps, title = (
            Epoch(stage, trainer, loader, position, chief, self._display),
            f"epoch {epoch}/{self._num_epochs}",
        )
        try:
            train_scores = steps.run(title, self._stop)
        except NonFiniteLoss as error:
            raise Error(f"epoch {epoch}: {error}{chief.what_is_kept() if chief else ''}") from error

        def finish() -> None:
            assert chief
            chief.save_epoch(epoch, trainer, train_scores)
            names, figures = [name for name in stage.datasets if name != "train"], steps.figures.values()
            scores = train_scores | self._score(chief, epoch, trainer.net, names, trainer.steps_done, figures)
            elapsed = time.monotonic() - self._start
            remaining = elapsed / max(epoch - self._start_epoch, 1e-3) * (self._num_epochs - epoch)
            times = f"{clock(elapsed)} elapsed, {clock(remaining)} remaining"
            self._display.say(f"{title}: {format_scores(with_exp(stage, scores))} ({times})")
            rate = f"learning rate {trainer.learning_rate:.3g}"  # the last step's, as it may change within an epoch
            self._display.say(f"  {rate}, {format_throughput(figures)}".rstrip(", "))
            chief.tidy()

        self._replicas.by_chief(finish)

    def _score(
        self,
        chief: Chief,
        epoch: int,
        net: CompiledNetwork,
        names: Sequence[str],
        step: int,
        figures: Mapping[str, float],
    ) -> dict[str, float]:
        stage, scores = self._config.stage(epoch), dict[str, float]()
        for name in names:
            try:
                with self._stop.at_once():
                    scores |= score_dataset(net, self._loader(stage, name), self._display)
            except (KeyboardInterrupt, Terminated):
                self._display.say(f"Stopped while scoring epoch {epoch}. The same command continues there.")
                raise
        earlier = {key: value for key, value in chief.history.scores.get(epoch, {}).items() if value is not None}
        chief.log.epoch(epoch, step, {**earlier, **with_exp(stage, scores), **figures})
        chief.record(epoch, scores)
        return scores
