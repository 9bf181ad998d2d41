"""The workloads in PyTorch: channels last, masked where frames mix, with fused LSTM, attention and Adam."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tflayers.lazy import core_count
from tools.benchmark.workload import (
    CLASSES,
    DEPTHWISE,
    HEADS,
    LEARNING_RATE,
    LSTM_SIZE,
    NORM_EPSILON,
    Array,
    Batch,
    Inference,
    Training,
    Weights,
    Workload,
    lstm_weights,
    output_lengths,
)

PACKAGES = ("torch",)
torch.set_flush_denormal(True)
if "OMP_NUM_THREADS" not in os.environ:
    torch.set_num_threads(core_count())  # as many as TensorFlow takes


def training(workload: Workload, weights: Weights) -> Training:
    model = Model(workload, weights, workload.dropout)
    optimizer = torch.optim.Adam(model.tensors, LEARNING_RATE, fused=True)

    def step(features: Tensor, lengths: Tensor, labels: Tensor, counts: Tensor) -> float:
        logits = model.logits(features, lengths)
        if workload.name == "conv":
            real = _real(lengths, features)
            loss = functional.cross_entropy(logits[real], labels[real], reduction="sum")
        else:
            scores, frames = logits.transpose(0, 1).log_softmax(-1), output_lengths(workload.name, lengths)
            loss = functional.ctc_loss(scores, labels, frames, counts, blank=CLASSES - 1, reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    def prepare(batch: Batch) -> Callable[[], float]:
        ints = [torch.tensor(array).long() for array in (batch.lengths, *batch.targets(workload.name))]
        features = torch.tensor(batch.features)
        return lambda: step(features, *ints)

    def reset() -> None:
        for tensor, first in zip(model.tensors, Model(workload, weights, 0).tensors, strict=True):
            tensor.detach().copy_(first.detach())

    return Training(sum(tensor.numel() for tensor in model.tensors), prepare, reset)


def inference(workload: Workload, weights: Weights) -> Inference:
    model = Model(workload, weights, 0)

    def prepare(batch: Batch) -> Callable[[], Array]:
        features = torch.tensor(batch.features)
        lengths = torch.tensor(batch.lengths).long() if len(features) > 1 else None

        def run() -> Any:
            with torch.inference_mode():
                return model.logits(features, lengths).softmax(-1).numpy()

        return run

    return Inference(sum(tensor.numel() for tensor in model.tensors), prepare)


class Model:
    """`logits` takes and gives batch, time, features. Without lengths it masks nothing."""

    def __init__(self, workload: Workload, weights: Weights, dropout: float) -> None:
        self._dropout, self._blocks = dropout, workload.blocks
        self._params = {name: _parameter(array) for name, array in weights.items() if "/rec/" not in name}
        layers = (name.removesuffix("/rec/W") for name in weights if name.endswith("/rec/W"))
        self._lstms = {name: _lstm(*map(torch.tensor, lstm_weights(weights, name))) for name in layers}
        of_lstms = (tensor for lstm in self._lstms.values() for tensor in lstm.parameters() if tensor.requires_grad)
        self.tensors = [*self._params.values(), *of_lstms]
        logits = {"conv": self._convs, "blstm": self._blstms, "conformer": self._conformer}[workload.name]
        self.logits = torch.compile(logits) if workload.compiled else logits

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._params[f"{name}/W"], self._params[f"{name}/b"])

    def _conv(self, name: str, x: Tensor, real: Tensor | None, **options: Any) -> Tensor:
        """On batch, channels, time, frequency. Only 2D convs have a channels-last layout, so every conv is one."""
        x = x if real is None else x * real[:, None, :, None]
        return functional.conv2d(x, self._params[f"{name}/W"], self._params[f"{name}/bias"], **options)

    def _convs(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        real = _real(lengths, x)
        x = self._conv("image1", x[..., None].permute(0, 3, 1, 2), None, padding=1).relu_()
        x = self._conv("image2", x, real, padding=1).relu_()
        x = _as_image(functional.max_pool2d(x, (1, 2)).permute(0, 2, 3, 1).flatten(2))
        for name in ("time1", "time2", "time3"):
            x = self._conv(name, x, real, padding=(2, 0)).relu_()
        return self._linear("output", _as_frames(x))

    def _blstms(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """Reverses each sequence and calls the fused kernel once a direction, which beats `pack_padded_sequence`."""
        if lengths is not None:
            time, size = torch.arange(x.shape[1])[:, None], len(lengths)
            mirror = (torch.where(time < lengths, lengths - 1 - time, time) * size + torch.arange(size)).flatten()

        def flipped(x: Tensor) -> Tensor:
            return x.flip(0) if lengths is None else x.flatten(0, 1).index_select(0, mirror).view(x.shape)

        x = x.transpose(0, 1).contiguous()
        for n in range(len(self._lstms) // 2):
            x = torch.cat([self._lstms[f"fw{n}"](x)[0], flipped(self._lstms[f"bw{n}"](flipped(x))[0])], -1)
        return self._linear("output", x).transpose(0, 1)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        scale, bias = self._params[f"{name}_norm/scale"], self._params[f"{name}_norm/bias"]
        return functional.layer_norm(x, scale.shape, scale, bias, NORM_EPSILON)

    def _added(self, name: str, x: Tensor, y: Tensor, scale: float = 1) -> Tensor:
        return x.add(functional.dropout(self._linear(f"{name}_out", y), self._dropout), alpha=scale)

    def _feed_forward(self, name: str, x: Tensor) -> Tensor:
        hidden = functional.silu(self._linear(f"{name}_in", self._norm(name, x)))
        return self._added(name, x, functional.dropout(hidden, self._dropout), 0.5)

    def _conformer(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        real, x = _real(lengths, x), _as_image(x)
        for n in (1, 2):
            x = self._conv(f"strided{n}", x, None if n == 1 else real, stride=(2, 1), padding=(1, 0)).relu_()
            real = None if real is None else real[:, ::2]
        x = _as_frames(x)
        for n in range(self._blocks):
            x = self._feed_forward(f"before{n}", x)
            y = functional.linear(self._norm(f"attention{n}", x), self._params[f"attention{n}_heads/QKV"])
            query, key, value = y.unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
            y = functional.scaled_dot_product_attention(
                query, key, value, None if real is None else real[:, None, None]
            )
            x = self._added(f"attention{n}", x, y.transpose(1, 2).flatten(2))
            y = functional.glu(self._linear(f"conv{n}_in", self._norm(f"conv{n}", x)))
            y = self._conv(f"conv{n}_depthwise", _as_image(y), real, padding=(DEPTHWISE // 2, 0), groups=y.shape[-1])
            x = self._added(f"conv{n}", x, functional.silu(self._norm(f"conv{n}_depthwise", _as_frames(y))))
            x = self._norm(f"block{n}", self._feed_forward(f"after{n}", x))
        return self._linear("output", x)


def _as_image(frames: Tensor) -> Tensor:
    return frames[:, :, None].permute(0, 3, 1, 2)


def _as_frames(image: Tensor) -> Tensor:
    return image.squeeze(3).transpose(1, 2)


def _real(lengths: Tensor | None, x: Tensor) -> Tensor | None:
    return None if lengths is None else torch.arange(x.shape[1]) < lengths[:, None]


def _parameter(array: Array) -> Tensor:
    """From (window..., in, out) to (out, in, window...)."""
    tensor = torch.tensor(array)
    tensor = tensor.permute(-1, -2, *range(array.ndim - 2)) if array.ndim > 1 else tensor
    tensor = tensor.unsqueeze(-1) if array.ndim == 3 else tensor
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return tensor.clone(memory_format=layout).requires_grad_()


def _lstm(for_input: Tensor, for_state: Tensor, bias: Tensor) -> torch.nn.LSTM:
    lstm = torch.nn.LSTM(len(for_input), LSTM_SIZE)
    values = for_input.T, for_state.T, bias, torch.zeros_like(bias)
    lstm.load_state_dict(dict(zip(("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"), values, strict=True)))
    lstm.bias_hh_l0.requires_grad_(False)  # the others have one bias
    return lstm
