"""RETURNN's module names, and what each of them offers here."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tflayers.errors import closest


def _from(module: str, names: str) -> dict[str, str]:
    """Each name is ours too, or is written `theirs=ours`. They are resolved on first use."""
    pairs = (name.partition("=") for name in names.split())
    return {theirs: f"tflayers{module}:{ours or theirs}" for theirs, _, ours in pairs}


_HELPERS = ".config.returnn.helpers"
_DIMS = _from("", "batch_dim single_step_dim")
_OLD_DATA = _DIMS | _from(
    _HELPERS, "Data=template Dim=DimensionTag DimensionTag SpatialDim=spatial_dim FeatureDim=feature_dim"
)
_TF_UTIL = {
    **_OLD_DATA,
    **_from(_HELPERS, "where_bc get_shape get_shape_dim dropout nd_indices tile_transposed"),
    **_from(_HELPERS, "check_input_dim get_shared_vocab"),
    **_from(".layers.formula.scope", "safe_log safe_exp"),
}
_UTIL = _from(_HELPERS, "PY3 cf=unchanged py2_utf8_str_to_unicode=unchanged cleanup_env_var_path")
_VOCABULARY = _from(".datasets", "Vocabulary")

_OFFERED: dict[str, dict[str, str]] = {
    name: offers
    for names, offers in (
        ("Config returnn.config", _from(_HELPERS, "get_global_config")),
        ("GeneratingDataset returnn.datasets.generating returnn.datasets.util.vocabulary", _VOCABULARY),
        ("HDFDataset returnn.datasets.hdf", _from(".datasets", "HDFDataset SimpleHDFWriter")),
        ("Log returnn.log", _from(_HELPERS, "log")),
        ("Pretrain returnn.pretrain", _from(".config.pretraining", "WrapEpochValue")),
        ("TFCompat returnn.tf.compat", _from(_HELPERS, "v1 v2")),
        ("TFUtil returnn.tf.util.basic", _TF_UTIL),
        ("Util returnn.util returnn.util.basic", _UTIL),
        ("returnn.extern.HawkAaronWarpTransducer", _from(_HELPERS, "rnnt_loss")),
        ("returnn.forward_iface", _from(".datasets", "ForwardCallbackIface=ForwardCallback")),
        ("returnn.tensor", _DIMS | _from("", "Dim") | _from(".frontend", "Tensor TensorDict")),
        ("returnn.tensor.dim", _DIMS | _from("", "Dim")),
        ("returnn.tf.util.data", _OLD_DATA),
    )
    for name in names.split()
}
_PACKAGES = {name.rsplit(".", cut)[0] for name in _OFFERED for cut in range(1, name.count(".") + 1)}
MOVED = {"extern.HawkAaronWarpTransducer": "returnn.extern.HawkAaronWarpTransducer"}
"""Older names whose first part may well be another package's."""
_FRONTEND = "returnn.frontend"
# RETURNN's submodules whose names `tflayers.frontend` offers itself.
_IN_FRONTEND = frozenset(
    "array_ attention backend build_from_dict cond const container conv device dims dropout dtype gradient "
    "label_smoothing linear loop loss math_ matmul module normalization parameter parametrizations parametrize "
    "piecewise_linear rand rec reduce signal state stepwise_scheduler".split()
)
_IN_AUDIO = ("audio.mel", "audio.specaugment")

# The first parts of RETURNN's module names. Those with nothing on offer get a refusal, and never the real one.
ROOTS = frozenset(name.partition(".")[0] for name in _OFFERED) | frozenset(
    "CachedDataset CachedDataset2 Dataset Debug EngineUtil LmDataset MetaDataset NativeOp SprintCache SprintDataset "
    "TFEngine TFKenLM TFNativeOp TFNetwork TFNetworkLayer TFNetworkRecLayer TFNetworkSigProcLayer TFSprint "
    "TFUpdater".split()
)


class _StandIn(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []
        self.__all__ = [*_OFFERED.get(name, ())]

    def __getattr__(self, name: str) -> Any:
        if target := _OFFERED.get(self.__name__, {}).get(name):
            try:
                return pkgutil.resolve_name(target)
            except ImportError as error:
                raise AttributeError(f"{self.__name__}.{name} cannot be loaded: {error}") from error
        if (module := find(f"{self.__name__}.{name}")) is None:
            raise AttributeError(refusal(self.__name__, name))
        return module


_stand_in = functools.cache(_StandIn)


def find(name: str) -> ModuleType | None:
    """Our module for that name of RETURNN's."""
    if name in _OFFERED or name in _PACKAGES:
        return _stand_in(name)
    if f"{name}.".startswith(f"{_FRONTEND}."):
        part = name.removeprefix(_FRONTEND).removeprefix(".")
        part = "audio" if part in _IN_AUDIO else part
        ours = "tflayers.frontend" if not part or part in _IN_FRONTEND else f"tflayers.frontend.{part}"
        try:
            return importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if not f"{ours}.".startswith(f"{error.name}."):
                raise
    return None


def lacking(module: str, names: Iterable[str]) -> list[str]:
    """A refusal for each part of `from module import names`, or of `import module`, that is not offered."""
    found, names = find(module), [name for name in names if name != "*"]
    if found is None and not names:
        return [refusal(module)]
    return [refusal(module, name) for name in names if not (find(f"{module}.{name}") or hasattr(found, name))]


def refusal(module: str, name: str | None = None) -> str:
    what = f"the import '{module}.{name}' is not supported." if name else f"the import {module!r} is not supported."
    if "NetworkLayer" in module or "RecLayer" in module or module.startswith("returnn.tf.layers"):
        return f"{what} Write a layer class with tflayers.layers.Layer."
    if name == "OpCodeCompiler":
        return (
            f"{what} No C++ is compiled. If the op merges a transducer's equal hypotheses, give the choice "
            "'custom_score_combine': 'merge_equal' in place of the function."
        )
    near = name and closest(name, _OFFERED.get(module, ()), 0.85)
    return f"{what} Did you mean {near!r}?" if near and near != name else f"{what} Remove it, or write your own."
