"""The layer classes, one module a family. Importing this package fills the registry."""

from tflayers.layers import (  # noqa: F401
    activation,
    alignment,
    attention,
    batch_ops,
    batch_rows,
    beam,
    combine,
    concat,
    conformer,
    constants,
    constraints,
    containers,
    dot,
    edit_distance,
    filterbank,
    frame_losses,
    gather,
    gradients,
    linear,
    log_mel,
    loop,
    loop_access,
    masked_computation,
    masking,
    multi_head_attention,
    nbest,
    norm,
    positional_encoding,
    randomness,
    recurrent,
    reduce,
    reinterpret,
    reshape,
    run_state,
    scatter,
    search,
    slicing,
    specaugment,
    transducer,
    transformer,
    twod_lstm,
    unsupported,
    weighting,
)
from tflayers.layers.conv import ConvLayer
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Layer, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value
from tflayers.layers.losses import Loss, sampled  # noqa: F401
from tflayers.layers.pad import PadLayer
from tflayers.layers.pool import PoolLayer
from tflayers.layers.transposed_conv import TransposedConvLayer
from tflayers.layers.window import WindowLayer
from tflayers.options import option

__all__ = [
    "BuildContext",
    "ConvLayer",
    "InferContext",
    "Layer",
    "LayerRef",
    "Loss",
    "PadLayer",
    "PoolLayer",
    "Reach",
    "ReachContext",
    "TransposedConvLayer",
    "Value",
    "WindowLayer",
    "option",
]
