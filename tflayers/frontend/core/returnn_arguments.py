"""The arguments of RETURNN's functions that ours lack. Each is accepted where it changes nothing, or else refused."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tflayers.errors import show
from tflayers.frontend.core.errors import named, user_error

_F = TypeVar("_F", bound=Callable[..., Any])

# They say how RETURNN computes, and not what.
_WITHOUT_EFFECT = ("capacity", "use_native_op", "keep_scalar_on_cpu", "version")
_ALWAYS_ALLOWED = ("allow_int", "allow_missing_implicit_dims", "unbroadcast")
_SEEDED = "Random numbers follow from the setting 'random_seed' and the step."
# By name: the value that is accepted beside None, and the advice for any other.
_REFUSED: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("seed", "algorithm", "explicit_state", "auto_update_state"), (None, _SEEDED)),
    "static": (False, "For values that stay, give an rf.Parameter a random 'initial'."),
    "out": (None, "Use the result."),
    "like": (None, "Remove it, and give a 'dtype' if you need one."),
    "distributed": (False, "Each worker has its own batch."),
    "max_approx": (False, "Sum the log probabilities along rf.ctc_best_path."),
    "label_loop": (True, "In a network dict, the layer 'ctc_loss' has this option."),
    "dilation_rate": (1, "A transposed convolution has no dilation."),
    "stop_on_failed_check": (True, "To skip the check, set 'check_dims' to False."),
    "causal": (
        False,
        "Remove it. The table then also has rows for later frames, which causal attention leaves unused.",
    ),
    "input_embedding": (True, "Call the decoder's 'layers' yourself."),
    "non_critical_for_restore": (False, "Use 'ignore_missing' in the setting 'preload_from_files'."),
    "dims": (None, "Give a Tensor, which has its dims."),
    "shape": (None, "Give 'dims'."),
    "dtype": ("float32", "Parameters have their own dtype, by default float32."),
    "sparse_dim": (None, "Draw classes with rf.random_uniform."),
    "source": (None, "Remove it: the dims give their lengths."),
    "add_dims": (True, "Use copy_transpose, which adds no dims."),
    "feature_dim_axis": (None, "Give 'feature_dim'."),
    "dims_or_tensor": (None, "Give it as the first argument, or as 'dims'."),
    "raw_tensor": (None, "Give it as 'initial'."),
    "memo": (None, "Filter the result."),
    "stage": (None, "Remove it: 'train_flag' says whether this is training."),
    "expected_outputs": (None, "Give each output its 'shape' when you mark it."),
    **dict.fromkeys(("minval", "maxval"), (None, "The distribution is cut at twice 'stddev'.")),
}
OF_RANDOM = "seed algorithm explicit_state auto_update_state static out like"


def returnn_arguments(names: str) -> Callable[[_F], _F]:
    """Lets a function take these keywords."""

    def decorate(function: _F) -> _F:
        def call(*args: Any, **options: Any) -> Any:
            for name in filter(options.__contains__, names.split()):
                if (value := options.pop(name)) is not None and name not in _WITHOUT_EFFECT + _ALWAYS_ALLOWED:
                    accepted, advice = _REFUSED[name]
                    if type(value) is not type(accepted) or value != accepted:
                        raise user_error(f"the argument {name!r} cannot be {show(value)}. {advice}")
            return function(*args, **options)

        return cast(_F, functools.wraps(function)(named(call, function.__qualname__)))

    return decorate
