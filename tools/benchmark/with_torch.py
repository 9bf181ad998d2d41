"""The workload in eager PyTorch: channels last, masked before each conv, fused Adam."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional

from tools.benchmark.workload import LEARNING_RATE, Batch, System, Weights


def build(weights: Weights) -> System:
    torch.set_flush_denormal(True)
    params = {}
    for name, (kernel, bias) in weights.items():
        weight = torch.tensor(kernel).permute(-1, -2, *range(kernel.ndim - 2))
        # Every conv runs as a 2D one, because only those have a channels-last layout.
        weight = weight.unsqueeze(-1) if kernel.ndim == 3 else weight
        layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
        params[name] = weight.clone(memory_format=layout).requires_grad_(), torch.tensor(bias, requires_grad=True)
    tensors = [tensor for pair in params.values() for tensor in pair]
    optimizer = torch.optim.Adam(tensors, LEARNING_RATE, fused=True)

    def step(features: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor) -> float:
        real = torch.arange(features.shape[1]) < lengths[:, None]
        mask = real[:, None, :, None]
        hidden = functional.conv2d(features[..., None].permute(0, 3, 1, 2), *params["image1"], padding=1).relu_()
        hidden = functional.conv2d(hidden * mask, *params["image2"], padding=1).relu_()
        hidden = functional.max_pool2d(hidden, (1, 2)).permute(0, 2, 3, 1).flatten(2)[:, :, None].permute(0, 3, 1, 2)
        for name in ("time1", "time2", "time3"):
            hidden = functional.conv2d(hidden * mask, *params[name], padding=(2, 0)).relu_()
        logits = functional.linear(hidden[..., 0].transpose(1, 2)[real], *params["output"])
        loss = functional.cross_entropy(logits, labels[real], reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    def prepare(batch: Batch) -> Callable[[], float]:
        arguments = torch.tensor(batch.features), torch.tensor(batch.labels).long(), torch.tensor(batch.lengths)
        return lambda: step(*arguments)

    return System(sum(tensor.numel() for tensor in tensors), prepare)
