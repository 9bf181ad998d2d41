"""The names of RETURNN's frontend that are refused, each with what to do instead."""

from __future__ import annotations

from typing import NoReturn

from tflayers.frontend.core.errors import UserError, user_call

_FIXES = {
    "AmpPolicy amp amp_cast_compute amp_cast_float32 get_amp_policy set_amp_policy set_amp_policy_ctx": (
        "Use the setting 'mixed_precision'."
    ),
    "pack unpack packed pack_import packed_flat_content packed_regap is_packed TensorLayout get_tensor_layout": (
        "Remove it: a compiled network packs its sequences by itself."
    ),
    "is_static_traceable set_static_traceable set_static_traceable_ctx static_traceable_generation": (
        "Remove it: one compiled network serves every batch."
    ),
    "select_backend_numpy select_backend_tf get_raw_tensor_type is_backend_raw_tensor_dim_tag_independent "
    "control_flow_ctx get_current_control_flow_ctx get_tensor_consumers get_tensor_dependencies walk_tensor_consumers "
    "batch_norm_distributed_default": "It belongs to RETURNN's own backends.",
    "get_random_state set_random_state reset_step_random_state get_static_step_based_seed": (
        "Remove it: random numbers follow from 'random_seed' and the step."
    ),
    "gradient set_requires_gradient": "On the eager backend, use torch.autograd on the raw tensors.",
    "stop_gradient_scope": "Use rf.stop_gradient on the results.",
    "make_complex real_as_complex complex_as_real": "Keep the real and the imaginary part as two tensors.",
    "set_parameter_copy_behavior_ctx": "To share a parameter, assign it to both modules.",
    "assert_": "Check the outputs after the run.",
}


class _Unsupported(UserError, AttributeError):
    pass


def refuse(name: str) -> NoReturn:
    """The package's `__getattr__`."""
    for names, fix in _FIXES.items():
        if name in names.split():
            raise _Unsupported(f"{user_call()[0]}: rf.{name} is not supported. {fix}")
    raise AttributeError(f"module 'tflayers.frontend' has no attribute {name!r}")
