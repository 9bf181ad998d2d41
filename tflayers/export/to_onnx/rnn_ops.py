"""The LSTM and the GRU as the ops of ONNX. The graph marks them as functions that implement those."""

from __future__ import annotations

import numpy as np

from tflayers.export.to_onnx.builder import Builder, OnnxValue


def recurrence(b: Builder, op: str, direction: str, *inputs: OnnxValue) -> list[OnnxValue]:
    """The inputs are those of `tflayers.layers.kernels.padded_scan`, with the gates in the order of ONNX."""
    x, input_weights, state_weights, bias, lengths, *initial = inputs
    assert state_weights.shape is not None

    def for_one_direction(tensor: OnnxValue) -> OnnxValue:
        return b("Unsqueeze", tensor, [0])

    weights = [for_one_direction(b("Transpose", matrix, perm=[1, 0])) for matrix in (input_weights, state_weights)]
    biases = for_one_direction(b.joined(bias, b.constant(np.zeros(state_weights.shape[1] or 0), bias.dtype)))
    initial.reverse()  # h comes first
    y, *last = b.several(
        op,
        [b("Transpose", x, perm=[1, 0, 2]), *weights, biases, lengths, *map(for_one_direction, initial)],
        [x.dtype] * (1 + len(initial)),
        direction=direction,
        hidden_size=state_weights.shape[0],
    )
    # For a sequence without frames, ONNX Runtime gives zeros and not the initial state.
    has_frames = b("Unsqueeze", b("Greater", lengths, b.like(lengths, 0)), [1])
    last = [b("Where", has_frames, b("Squeeze", new, [0]), old) for new, old in zip(last, initial, strict=True)]
    return [b("Transpose", b("Squeeze", y, [1]), perm=[1, 0, 2]), *reversed(last)]
