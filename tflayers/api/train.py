"""A whole run, for `tf-train` and for `tflayers.train`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

from tflayers.api.network import Network, load_selected
from tflayers.checkpoints.history import History
from tflayers.checkpoints.record import read_record
from tflayers.checkpoints.select_checkpoint import select_checkpoint
from tflayers.compiler.build_plan import warn_all
from tflayers.config.loading import Config, ConfigPaths, config_from_settings, load_config
from tflayers.errors import Error, show
from tflayers.reporting.display import Display
from tflayers.training import train_loop
from tflayers.training.resuming import MidEpochCheckpoints
from tflayers.training.text_log import logged

__all__ = ["Run", "train"]

DEFAULT_BEHAVIOR_VERSION = 24  # as for `tflayers.compile`. A config file that sets none is 0, as in RETURNN.


@dataclass(frozen=True)
class Run:
    """The result of `tflayers.train`.

    `best_epoch` has the best score on `dev`, or else is the last, and `checkpoint` is its prefix. `scores` holds each
    epoch's scores by name, with None for one that was not finite.
    """

    best_epoch: int
    checkpoint: str
    scores: Mapping[int, Mapping[str, float | None]]
    _config: Config = field(repr=False)
    _folder: TemporaryDirectory[str] | None = field(repr=False)  # lasts as long as this, if no `model` was given

    def load(self, epoch: int | None = None) -> Network:
        """The network with the parameters of that epoch, or of the best."""
        history = History.of(self._config)
        epoch = history.choose(epoch)
        return load_selected(select_checkpoint(self._config, epoch, history.checkpoint(epoch)))


def train(config: ConfigPaths | Mapping[str, Any] | None = None, /, **settings: Any) -> Run:
    """Does what `tf-train` does, resuming included. Keywords are settings, and replace those of `config`.

    `config` is a config's path, a model folder, a list of these, or a dict of settings. `train` and `dev` may be
    `(X, y)`, and `extern_data` then follows from them. Without `model`, the checkpoints last as long as the result
    does.
    """
    folder = None
    if isinstance(config, str | os.PathLike | list | tuple):
        loaded = load_config(config, settings)
    elif config is None or isinstance(config, Mapping):
        given = {**(config or {}), **settings}
        if given.get("model") is None:
            folder = TemporaryDirectory(prefix="tflayers-")
            given |= {"model": os.path.join(folder.name, "net")}
        is_assumed = given.get("behavior_version") is None
        loaded = config_from_settings(given | ({"behavior_version": DEFAULT_BEHAVIOR_VERSION} if is_assumed else {}))
        if is_assumed:
            _refuse_unknown_version(loaded)
    else:
        raise Error(f"train takes a config's path or a dict of settings, not {show(config)}")
    if "epoch" in settings or "epochs" in settings:
        raise Error("the number of epochs is the keyword 'num_epochs'. To use one epoch's parameters: run.load(epoch)")
    loaded.refuse_unread(settings)
    warn_all(loaded.warnings)
    with logged(loaded):
        train_loop.train(loaded, Display())
    history = History.of(loaded)
    best = history.choose(None)
    return Run(best, history.checkpoint(best), history.scores, loaded, folder)


def _refuse_unknown_version(config: Config) -> None:
    """Checkpoints without a record are from a release in which `train` assumed version 0."""
    history = History.of(config)
    partials = MidEpochCheckpoints(config.model).of_epoch(history.last_epoch + 1)
    for prefix in partials[-1:] or [history.checkpoint(history.last_epoch)] * bool(history.epochs):
        if read_record(prefix) is None:
            raise Error(
                f"the checkpoint {prefix} does not say its behavior_version. If it was trained without one, pass "
                "behavior_version=0 to go on. Otherwise pass the version that it was trained with."
            )
