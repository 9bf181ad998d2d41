"""The network of a config that has `get_model`, `train_step` and `forward_step`."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Mapping
from typing import Any

from tflayers.config.settings.schema import Settings
from tflayers.errors import Error

STEPS = ("train_step", "forward_step")


class ModelNetworks:
    def __init__(self, settings: Settings, names: Mapping[str, Any], extern_data: object) -> None:
        if rivals := [name for name in ("network", "get_network", "pretrain") if vars(settings)[name]]:
            raise Error(f"the settings 'get_model' and {rivals[0]!r} exclude each other. Remove one of them.")
        self._steps = {name: step for name in STEPS if (step := vars(settings)[name])}
        if not self._steps:
            raise Error("the setting 'get_model' needs 'train_step' or 'forward_step', to say what the model computes")
        self._settings, self._extern_data = settings, extern_data
        self._flags = {  # every setting of the frontend is a bool, so `rf_size = 5` is the user's own
            name: value
            for name, value in names.items()
            if (name.startswith("rf_") and isinstance(value, bool))
            or (name.startswith(("rf_use_", "rf_dropout_", "rf_att_")) and isinstance(value, int | float | str))
        }
        self._last: tuple[int, Any] | None = None

    @property
    def reads_epoch(self) -> bool:
        """If `get_model` does not, one network serves the whole run."""
        if not inspect.isfunction(function := self._settings.get_model):
            return True
        names = {"epoch", inspect.getfullargspec(function).varkw}
        uses = (step.argval for step in dis.get_instructions(function) if step.opname != "LOAD_CONST")
        return any(names.intersection(used if isinstance(used, tuple) else [used]) - {None} for used in uses)

    def of_epoch(self, epoch: int) -> Any:
        from tflayers.frontend.network import network_of  # here, so that a config with a dict does not wait for it

        if self._last is None or self._last[0] != epoch:
            get_model, version = self._settings.get_model, self._settings.behavior_version
            assert get_model is not None
            self._last = epoch, network_of(get_model, self._steps, self._extern_data, version, self._flags, epoch=epoch)
        return self._last[1]
