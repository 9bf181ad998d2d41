"""Which network each epoch has, and the data that it reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from tflayers.config.module_networks import STEPS, ModelNetworks
from tflayers.config.pretraining import CopyMode, Pretrain, Pretraining, copied
from tflayers.config.settings.schema import Settings
from tflayers.errors import Error, located, show
from tflayers.options import PositiveInt, convert_option
from tflayers.tensor import Dim
from tflayers.users_code import run_users_code

_REMARKS = ("#config", "#copy_param_mode", "#info", "#repetition")


@dataclass(frozen=True, eq=False)
class EpochNetwork:
    layers: Any
    changes: Mapping[str, Any]  # its `#config`
    copy_param_mode: str

    def is_like(self, other: EpochNetwork) -> bool:
        return _Comparison().same(list(vars(self).values()), list(vars(other).values()))


class Networks:
    """Makes each epoch's network from `network`, `get_network`, `pretrain` or `get_model`."""

    def __init__(self, settings: Settings, names: Mapping[str, Any]) -> None:
        self._settings, self._pretraining, self._mode = settings, None, "ifpossible"
        self._model = None if settings.get_model is None else ModelNetworks(settings, names, extern_data_of(settings))
        if self._model is None and (idle := [name for name in STEPS if vars(settings)[name]]):
            raise Error(f"the setting {idle[0]!r} needs 'get_model'. A dict has its losses and outputs in itself.")
        if not settings.pretrain:
            return
        with located("setting 'pretrain'"):
            if settings.get_network is not None:
                raise Error("it cannot be used with 'get_network'. Remove one of them.")
            if not isinstance(settings.network, Mapping):
                raise Error(f"the network must be a dict of layers, not {show(settings.network)}")
            how = settings.pretrain if isinstance(settings.pretrain, Pretrain) else Pretrain()
            algorithm = how.construction_algo or settings.pretrain_construction_algo
            self._pretraining = Pretraining(
                settings.network, how, algorithm, how.repetitions or settings.pretrain_repetitions
            )
            self._mode = how.copy_param_mode or self._mode

    @property
    def pretrain_epochs(self) -> int:
        return self._pretraining.epochs if self._pretraining else 0

    @property
    def last_change(self) -> int | None:
        """From this epoch on the network stays the same. None if that cannot be known."""
        varies = self._settings.get_network is not None or (self._model is not None and self._model.reads_epoch)
        return None if varies else self.pretrain_epochs + 1

    @property
    def last_checked(self) -> int | None:
        """Loading looks no further. A model is built once: that takes far longer than a dict."""
        return 1 if self._model else self.last_change

    def of_epoch(self, epoch: int) -> EpochNetwork:
        network = self._dict(epoch)
        if not isinstance(network, Mapping):  # the compiler says so
            return EpochNetwork(network, {}, self._mode)
        changes = convert_option("#config", network.get("#config") or {}, Mapping[str, Any], "the entry")
        mode = convert_option("#copy_param_mode", network.get("#copy_param_mode") or self._mode, CopyMode, "the entry")
        if any(name in network for name in _REMARKS):
            network = {name: layer for name, layer in network.items() if name not in _REMARKS}
        return EpochNetwork(network, changes, mode)

    def _dict(self, epoch: int) -> Any:
        """The one place where an epoch's network dict comes from."""
        if self._model is not None:
            return self._model.of_epoch(epoch)
        if (get_network := self._settings.get_network) is not None:
            network = run_users_code(f"get_network(epoch={epoch})", lambda: get_network(epoch=epoch))
            if not isinstance(network, Mapping):
                raise Error(f"get_network(epoch={epoch}) must return a dict of layers, not {show(network)}")
            return copied(network, epoch)
        if self._pretraining is None:
            return self._settings.network
        if epoch <= self.pretrain_epochs:
            return copied(self._pretraining.network(epoch), epoch)
        return copied(self._settings.network, max(self.pretrain_epochs, 1))


def extern_data_of(settings: Settings) -> Any:
    """`extern_data`, or else what `num_inputs` and `num_outputs` say. None without either."""
    if settings.extern_data is not None or (outputs := settings.num_outputs) is None:
        return settings.extern_data
    entries = dict(outputs) if isinstance(outputs, Mapping) else {settings.target: outputs}
    found = {}
    if "data" not in entries and (settings.num_inputs or not isinstance(outputs, Mapping)):
        if settings.num_inputs is None:
            raise Error("the setting 'num_inputs' is missing. Give the number of features, or use 'extern_data'.")
        found["data"] = _entry("num_inputs", settings.num_inputs, settings.sparse_input)
    for key, entry in entries.items():
        found[key] = _entry("num_outputs", entry, key != "data" or settings.sparse_input)
    return found


def _entry(setting: str, entry: Any, is_sparse: bool) -> Any:
    size = convert_option(
        setting, entry, PositiveInt | tuple[PositiveInt, PositiveInt] | Mapping[str, Any], "an entry of the setting"
    )
    if isinstance(size, Mapping):
        return size
    dim, axes = (size, 1 if is_sparse else 2) if isinstance(size, int) else size
    if axes > 8:
        raise Error(f"setting {setting!r}: {show(entry)} is (dim, number of axes), and there are at most 8 axes")
    return {"dim": dim, "sparse": True} if axes == 1 else {"dim": dim, "shape": (*[None] * (axes - 1), dim)}


class _Comparison:
    """Equality for what two calls of a function have built. Their new functions and dims may stand for each other."""

    def __init__(self) -> None:
        self._pairs: tuple[dict[Dim, Dim], dict[Dim, Dim]] = ({}, {})
        self._functions: set[tuple[int, int]] = set()

    def same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Dim) and isinstance(b, Dim):
            is_paired = self._pairs[0].setdefault(a, b) == b and self._pairs[1].setdefault(b, a) == a
            return is_paired and repr(a) == repr(b)
        if a is b or type(a) is not type(b):
            return a is b
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(self.same(value, b[key]) for key, value in a.items())
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(self.same, a, b))
        if isinstance(a, set | frozenset):
            return self.same(sorted(a, key=repr), sorted(b, key=repr))
        if isinstance(a, functools.partial):
            return self.same([a.func, a.args, a.keywords], [b.func, b.args, b.keywords])
        if isinstance(a, FunctionType):
            is_under_way = (id(a), id(b)) in self._functions
            self._functions.add((id(a), id(b)))
            return is_under_way or (a.__code__ is b.__code__ and self.same(_captured(a), _captured(b)))
        try:
            return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)
        except (TypeError, ValueError):
            return False


def _captured(function: FunctionType) -> list[Any]:
    def content(cell: Any) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # a variable that was never set
            return None

    return [function.__defaults__, function.__kwdefaults__, *map(content, function.__closure__ or ())]
