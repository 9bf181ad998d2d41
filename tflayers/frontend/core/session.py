"""The backend in use, and the settings that a model reads."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from tflayers.compiler.build_plan import check_behavior_version
from tflayers.errors import show, suggest
from tflayers.frontend.core.errors import checked, placed, user_error
from tflayers.options import Seed

if TYPE_CHECKING:
    from tflayers.frontend.backends.eager import TorchBackend
    from tflayers.frontend.core.backend import Backend
    from tflayers.frontend.run_ctx import RunCtx

_DEFAULT_VERSION = 24
# With False, these bring back results that depend on the padding or on the rest of the batch.
_ALWAYS_ON = (
    "rf_scatter_use_fixed_masking",
    "rf_specaugment_num_masks_per_seq",
    "rf_conformer_conv_norm_use_mask",
    "rf_moments_use_fixed_masking",
)
_MASKING = ("conv", "transposed_conv", "pool", "window", "stft", "scatter", "BatchNorm")
SETTINGS = (
    "rf_use_mask",
    *(f"rf_use_mask_{name}" for name in _MASKING),
    "rf_use_consistent_same_padding",
    "rf_dropout_broadcast",
    "rf_att_dropout_broadcast",
    "rf_moments_float32",
    "rf_module_output_keep_dtype",
    *_ALWAYS_ON,
)
_BACKENDS = dict.fromkeys(("layers", "returnn_layers_tf"), "fused_layers:FusingBackend") | {
    "torch": "eager:TorchBackend"
}


@dataclass
class Session:
    backend: Backend
    behavior_version: int = _DEFAULT_VERSION
    settings: Mapping[str, bool] = field(default_factory=dict)
    run_ctx: RunCtx | None = None


_sessions: list[Session] = []


def new_session(name: str, behavior_version: int, settings: Mapping[str, Any] | None) -> Session:
    if not isinstance(name, str) or name not in _BACKENDS:
        raise user_error(f"unknown backend {show(name)}. {suggest(name, ['layers', 'torch'])}")
    with placed():
        check_behavior_version(behavior_version, "argument")
    given = checked("settings", settings or {}, Mapping[str, Any])
    for key in given:
        if key not in SETTINGS and not key.startswith("rf_use_mask_"):  # users' own functions may ask by their name
            raise user_error(f"the setting {key!r} is not supported. {suggest(key, SETTINGS)}")
    try:
        cls = pkgutil.resolve_name(f"tflayers.frontend.backends.{_BACKENDS[name]}")
    except ImportError as error:
        if error.name != "torch":
            raise
        raise user_error('the eager backend needs PyTorch. In a clone, run: pip install ".[torch]"') from None
    flags = {key: checked(key, value, bool) for key, value in given.items() if value is not None}
    if off := [key for key in _ALWAYS_ON if flags.get(key) is False]:
        raise user_error(f"{off[0]} = False is not supported: no result depends on the rest of the batch. Remove it.")
    return Session(cls(), behavior_version, flags)


def session() -> Session:
    if not _sessions:
        _sessions.append(new_session("layers", _DEFAULT_VERSION, None))
    return _sessions[-1]


def backend() -> Backend:
    return session().backend


def eager_backend() -> TorchBackend:
    if not backend().eager:
        raise user_error('this needs values, which the layers backend has not. Call rf.select_backend("torch") first.')
    return cast("TorchBackend", backend())


@contextlib.contextmanager
def within(own: Session) -> Iterator[None]:
    session()
    _sessions.append(own)
    try:
        yield
    finally:
        _sessions.pop()


def select_backend(
    name: str, *, behavior_version: int = _DEFAULT_VERSION, settings: Mapping[str, Any] | None = None
) -> None:
    """Switches to "torch", which computes at once, or back to "layers". `settings` stands for a config's `rf_…`."""
    own = new_session(name, behavior_version, settings)
    if len(_sessions) < 2:  # a model that selects a backend for itself is still built for the dict that is asked for
        _sessions[:] = [own]


def select_backend_torch() -> None:
    select_backend("torch")


def select_backend_returnn_layers_tf() -> None:
    select_backend("layers")


def get_selected_backend() -> str:
    """RETURNN's name for it: "torch" or "returnn_layers_tf"."""
    return "torch" if backend().eager else "returnn_layers_tf"


def is_executing_eagerly() -> bool:
    """Whether tensors hold values."""
    return backend().eager


def set_random_seed(seed: int) -> None:
    """For the eager backend. A compiled network takes its seed from `random_seed`."""
    backend().set_seed(checked("seed", seed, Seed))


def setting(name: str, default: bool) -> bool:
    return session().settings.get(name, default)


def use_mask_default(
    *, default: bool = True, func_name: str | None = None, default_false_for_behavior_version_up_to: int | None = None
) -> bool:
    """What `use_mask=None` means: the setting `rf_use_mask`, or else `rf_use_mask_<func_name>`, or else `default`.

    RETURNN's `default_false_for_behavior_version_up_to` has no effect: the alone rule holds at every version.
    """
    return setting("rf_use_mask", setting(f"rf_use_mask_{func_name}", default))


def masking(use_mask: bool | None, func_name: str) -> contextlib.AbstractContextManager[None]:
    wanted = checked("use_mask", use_mask, bool | None)
    on = use_mask_default(func_name=func_name) if wanted is None else wanted
    return contextlib.nullcontext() if on else backend().unmasked()
