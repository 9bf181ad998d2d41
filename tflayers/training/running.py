"""A whole run, for `tf-train` and for `tflayers.train`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tflayers.compiler.infer import warn_all
from tflayers.config.loading import Config, config_from_settings, load_config
from tflayers.datasets.description import DataDescription
from tflayers.errors import Error, located, show
from tflayers.runtime.network import Network
from tflayers.training import loop
from tflayers.training.checkpoints import load_network
from tflayers.training.cluster import find_cluster
from tflayers.training.display import Display, logging_to
from tflayers.training.history import History
from tflayers.training.logs import log_files
from tflayers.training.protected_files import refuse_overwriting
from tflayers.training.record import check_record, read_record
from tflayers.training.resuming import Partials

__all__ = ["Run", "train"]

DEFAULT_BEHAVIOR_VERSION = 24  # as for `tflayers.compile`. A config file that sets none is 0, as in RETURNN.


@dataclass(frozen=True)
class Run:
    """The result of `tflayers.train`."""

    best_epoch: int  # by dev score, or else the last
    checkpoint: str  # that epoch's prefix
    scores: Mapping[int, Mapping[str, float | None]]  # by epoch; None where one was not finite
    _config: Config = field(repr=False)

    def load(self, epoch: int | None = None) -> Network:
        """The network with the parameters of that epoch, or of the best."""
        history = History.of(self._config)
        stage = self._config.stage(epoch := history.choose(epoch))
        if record := read_record(history.checkpoint(epoch)):
            check_record(history.checkpoint(epoch), record, stage, DataDescription())
        with stage.active():
            return load_network(stage, history.checkpoint(epoch))


def train(config: str | os.PathLike[str] | Mapping[str, Any] | None = None, /, **settings: Any) -> Run:
    """Does what `tf-train` does, for a config's path or a dict of settings. Keywords replace settings."""
    if isinstance(config, str | os.PathLike):
        loaded = load_config(config, settings)
    elif config is None or isinstance(config, Mapping):
        given = {**(config or {}), **settings}
        loaded = config_from_settings({"behavior_version": DEFAULT_BEHAVIOR_VERSION} | given)
        if given.get("behavior_version") is None:
            _refuse_unknown_version(loaded)
    else:
        raise Error(f"train takes a config's path or a dict of settings, not {show(config)}")
    loaded.refuse_unread(settings)
    warn_all(loaded.warnings)
    with logged(loaded):
        run_training(loaded)
    history = History.of(loaded)
    best = history.choose(None)
    return Run(best, history.checkpoint(best), history.scores, loaded)


def _refuse_unknown_version(config: Config) -> None:
    """Checkpoints without a record are from a release in which `train` assumed version 0."""
    history = History.of(config)
    partials = Partials(config.model).of_epoch(history.last_epoch + 1)
    for prefix in partials[-1:] or [history.checkpoint(history.last_epoch)] * bool(history.epochs):
        if read_record(prefix) is None:
            raise Error(
                f"the checkpoint {prefix} does not say its behavior_version. If it was trained without one, pass "
                "behavior_version=0 to go on. Otherwise pass the version that it was trained with."
            )


def run_training(config: Config) -> None:
    if (epoch := config.settings.load_epoch or 0) > 0 and epoch != History.of(config).last_epoch:
        raise Error(
            f"{config.path}: the setting 'load_epoch' is {epoch}, but training continues after the last checkpoint. "
            "Remove it. To branch off, give that checkpoint as 'load', with another 'model'."
        )
    loop.train(config, Display())


def logged(config: Config) -> AbstractContextManager[None]:
    """Within it, what is printed also goes to the files of the setting `log`. Of several workers, the first writes."""
    with located(config.path):
        paths = log_files(config)
    with located(f"{config.path}: setting 'log'"):
        for path in paths:
            refuse_overwriting(config, path, is_log=True)
    return logging_to([] if not paths or find_cluster(os.environ).worker else paths)
