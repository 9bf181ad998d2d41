"""The transducer's loss for the eager backend: on the whole padded lattice, with PyTorch's own gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from tflayers.frontend.backends.eager_lengths import EagerLengths, fitted
from tflayers.frontend.core.tensor import Tensor, feature_of
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.layers.kernels.transducer import BAND_ROUNDING, NEVER
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss
from tflayers.tensor import batch_dim


def transducer_losses(
    layout: EagerLengths,
    logits: Tensor,
    axes: LatticeAxes,
    targets: Tensor,
    loss: TransducerLoss,
    simple: Sequence[Tensor],
) -> torch.Tensor:
    order, (places,) = [batch_dim, *axes, feature_of(logits)], targets.remaining_dims(batch_dim)
    scores, labels = layout.read(logits, order), layout.read(targets, [batch_dim, places]).long()
    size, _, width, classes = scores.shape
    frames, positions, counts = (torch.as_tensor(layout.length(dim)).expand(size) for dim in (*axes, places))
    layout.require_none(positions != counts + 1, [batch_dim], f"{axes.position!r} must be one longer than {places!r}")
    blank = loss.blank_index % classes
    wrong = (labels < 0) | (labels >= classes) | (labels == blank)
    layout.require_none(wrong, [batch_dim, places], f"a target is the blank, {blank}, or outside the {classes} classes")
    following = fitted(labels.clamp(0, classes - 1), 1, width)
    index = torch.stack([torch.full_like(following, blank), following], -1)[:, None]

    def arcs_of(scores: torch.Tensor) -> torch.Tensor:
        return torch.take_along_dim(scores.log_softmax(-1), index, -1)

    arcs, losses = arcs_of(scores), []
    if simple:
        encoder, predictor = (layout.read(x, order) for x in simple)
        simple_arcs = torch.lerp(arcs_of(encoder + predictor), arcs_of(predictor), loss.simple_smoothing)
    for row, (length, count) in enumerate(zip(frames.tolist(), counts.tolist(), strict=True)):
        own = row, slice(length), slice(count + 1)
        if length < max(count * loss.one_label_per_frame, 1):
            losses.append(arcs[row, :0].sum())
        else:
            losses.append(_pruned(loss, arcs[own], simple_arcs[own]) if simple else _over_paths(loss, arcs[own]))
    return torch.stack(losses) if losses else scores.sum([1, 2, 3])


def _over_paths(loss: TransducerLoss, arcs: torch.Tensor) -> torch.Tensor:
    """`arcs` [frames, positions, 2] has the log-probabilities of the blank and of the next label."""
    frames, width, _ = arcs.shape
    early = (frames - 1) / 2 - torch.arange(frames)[:, None]
    penalty = loss.delay_penalty * (_steps_done() >= loss.delay_warmup_steps)
    stay, advance = arcs[..., 0], arcs[..., 1] + penalty * early
    if not loss.one_label_per_frame:  # a step is a diagonal, so each position starts one step later
        stay, advance = (
            torch.stack([functional.pad(x[:, u], [u, width - 1 - u], value=NEVER) for u in range(width)], 1)
            for x in (stay, advance)
        )
    scores = functional.pad(torch.zeros(1), [0, width - 1], value=NEVER)
    for stayed, advanced in zip(stay, advance, strict=True):
        scores = torch.logaddexp(scores + stayed, functional.pad((scores + advanced)[:-1], [1, 0], value=NEVER))
    return -scores[-1]


def _pruned(loss: TransducerLoss, arcs: torch.Tensor, simple_arcs: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        fixed = simple_arcs.detach().requires_grad_()
        visits = -torch.autograd.grad(_over_paths(loss, fixed), fixed)[0].sum(-1)
    pruned = _over_paths(loss, torch.where(_band(loss, visits)[..., None], arcs, NEVER))
    to_go = max(1 - _steps_done() / loss.prune_warmup_steps, 0) if loss.prune_warmup_steps else 0.0
    pruned_scale, simple_scale = loss.scales(to_go)
    return pruned_scale * pruned + simple_scale * _over_paths(loss, simple_arcs)


def _steps_done() -> float:
    """Outside training, every warm-up is over."""
    if not (run := get_run_ctx()).train_flag:
        return math.inf
    return float(run.step.raw_tensor if isinstance(run.step, Tensor) else run.step)


def _band(loss: TransducerLoss, visits: torch.Tensor) -> torch.Tensor:
    """Marks the cells that the layers' kernel `band` lists."""
    (frames, width), position = visits.shape, torch.arange(visits.shape[1])
    needed = 0 if loss.one_label_per_frame else -((1 - width) // frames) + 1
    size = min(max(loss.prune_range or width, needed), width)
    rise, last = 1 if loss.one_label_per_frame else size - 1, width - size
    wanted = ((visits * position).sum(1) / visits.sum(1) - (size - 1) / 2 + BAND_ROUNDING).floor()
    starts, least = [last] * frames, last
    for frame in reversed(range(frames - 1)):
        least = min(least, max(wanted[frame].item(), last - (frames - 1 - frame) * rise, 0), frame * rise)
        starts[frame] = max(least, starts[frame + 1] - rise)
    offset = position - torch.tensor(starts)[:, None]
    return (offset >= 0) & (offset < size)
