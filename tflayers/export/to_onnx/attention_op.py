"""ONNX Runtime's op for attention. The model defines it by standard ops, so that other runtimes can run it too."""

from __future__ import annotations

import onnx
from onnx import parser

from tflayers.export.to_onnx.builder import MICROSOFT, OPSET, Builder, OnnxValue

_DEFINITION = f"""
<domain: "{MICROSOFT}", opset_import: ["": {OPSET}]>
MultiHeadAttention <num_heads, scale> (queries, keys, values) => (result) {{
    count = Constant <value_int: int = @num_heads> ()
    factor = Constant <value_float: float = @scale> ()
    first = Constant <value_ints = [0]> ()
    kept = Constant <value_ints = [0, 0]> ()
    rest = Constant <value_ints = [-1]> ()
    heads = Unsqueeze (count, first)
    by_head = Concat <axis = 0> (kept, heads, rest)
    joined = Concat <axis = 0> (kept, rest)
    scaled = Mul (queries, factor)
    split_q = Reshape (scaled, by_head)
    split_k = Reshape (keys, by_head)
    split_v = Reshape (values, by_head)
    q = Transpose <perm = [0, 2, 1, 3]> (split_q)
    k = Transpose <perm = [0, 2, 3, 1]> (split_k)
    v = Transpose <perm = [0, 2, 1, 3]> (split_v)
    energy = MatMul (q, k)
    weights = Softmax (energy)
    sums = MatMul (weights, v)
    by_frame = Transpose <perm = [0, 2, 1, 3]> (sums)
    result = Reshape (by_frame, joined)
}}
"""


def attention(b: Builder, *inputs: OnnxValue) -> list[OnnxValue]:
    """The inputs are those that `tflayers.layers.kernels.fused_attention` gives its function."""
    *sources, heads, scale = inputs
    attributes = {"num_heads": heads.constant(), "scale": scale.constant()}
    return b.several("MultiHeadAttention", sources, [sources[0].dtype], domain=MICROSOFT, **attributes)


def attention_definition() -> onnx.FunctionProto:
    return parser.parse_function(_DEFINITION)
