"""The workloads in eager PyTorch: channels last, masked before each conv, fused Adam."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional

from tools.benchmark.workload import CLASSES, LEARNING_RATE, LSTM_LAYERS, LSTM_SIZE, Batch, System, Weights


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


def build_blstm(weights: Weights) -> System:
    """Reverses each sequence and calls the fused kernel once a direction, which beats `pack_padded_sequence`."""
    torch.set_flush_denormal(True)
    output = [torch.tensor(array.T.copy(), requires_grad=True) for array in weights["output"]]
    lstms = {name: _lstm(*map(torch.tensor, arrays)) for name, arrays in weights.items() if name != "output"}
    tensors = [*output, *(tensor for lstm in lstms.values() for tensor in lstm.parameters() if tensor.requires_grad)]
    optimizer = torch.optim.Adam(tensors, LEARNING_RATE, fused=True)

    def step(features: torch.Tensor, lengths: torch.Tensor, labels: torch.Tensor, counts: torch.Tensor) -> float:
        time, size = torch.arange(features.shape[1])[:, None], len(lengths)
        mirror = (torch.where(time < lengths, lengths - 1 - time, time) * size + torch.arange(size)).flatten()

        def flipped(x: torch.Tensor) -> torch.Tensor:
            return x.flatten(0, 1).index_select(0, mirror).view(x.shape)

        hidden = features.transpose(0, 1).contiguous()
        for n in range(LSTM_LAYERS):
            hidden = torch.cat([lstms[f"fw{n}"](hidden)[0], flipped(lstms[f"bw{n}"](flipped(hidden))[0])], -1)
        scores = functional.linear(hidden, *output).log_softmax(-1)
        loss = functional.ctc_loss(scores, labels, lengths, counts, blank=CLASSES - 1, reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    def prepare(batch: Batch) -> Callable[[], float]:
        ints = [torch.tensor(array).long() for array in (batch.lengths, *batch.ctc_targets())]
        features = torch.tensor(batch.features)
        return lambda: step(features, *ints)

    return System(sum(tensor.numel() for tensor in tensors), prepare)


def _lstm(for_input: torch.Tensor, for_state: torch.Tensor, bias: torch.Tensor) -> torch.nn.LSTM:
    lstm = torch.nn.LSTM(len(for_input), LSTM_SIZE)
    values = for_input.T, for_state.T, bias, torch.zeros_like(bias)
    lstm.load_state_dict(dict(zip(("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"), values, strict=True)))
    lstm.bias_hh_l0.requires_grad_(False)  # the others have one bias
    return lstm
