"""The backend that computes at once, with PyTorch on the CPU. It is for debugging, so it puts clarity before speed."""

from __future__ import annotations

import contextlib
import math
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from tflayers.frontend.backends.eager_checkpoint import CheckpointTape
from tflayers.frontend.backends.eager_lengths import EagerLengths, at_least, fitted, spread
from tflayers.frontend.backends.eager_transducer import transducer_losses
from tflayers.frontend.core.backend import Backend, Outside, Slides
from tflayers.frontend.core.dims import is_per_sequence
from tflayers.frontend.core.errors import placed, user_error
from tflayers.frontend.core.tensor import Operand, Tensor, is_float
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.masks import mask_ragged
from tflayers.frontend.ops.reduce import extreme
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss
from tflayers.layers.reduce import NEUTRAL
from tflayers.layers.transposed_conv import Stretch
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import leaves
from tflayers.tensor.rewriting import detached

# What torch has under another name, or defines otherwise: at a tie, the layers give the gradient to the first operand.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(functional, name) for name in ("elu", "selu", "gelu", "silu", "softplus")},
    "log_sigmoid": functional.logsigmoid,
    "stop_gradient": torch.detach,
    "truediv": torch.true_divide,
    "floordiv": lambda a, b: torch.floor_divide(a.detach(), b.detach()),
    "mod": torch.remainder,
    "maximum": lambda a, b: torch.where(a < b, b, a),
    "minimum": lambda a, b: torch.where(a > b, b, a),
    "squared_difference": lambda a, b: (a - b) ** 2,
    "equal": torch.eq,
}
_T = TypeVar("_T")
_REDUCTIONS = {"max": "amax", "min": "amin", "mean": "sum"}


class TorchBackend(Backend):
    """Its values exist at once, so the frontend runs branches and loops in Python."""

    eager = True

    def __init__(self) -> None:
        self._generator = torch.Generator()
        self.set_seed(0)
        self.forget_batch()

    def set_seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)
        self._seeds = np.random.default_rng(seed)

    def forget_batch(self) -> None:
        """Afterwards no dim has lengths."""
        super().__init__()
        self.layout = EagerLengths()
        self._implied: set[Dim] = set()  # dims whose lengths nobody gave, and so are as long as the last array

    def array(self, x: Tensor) -> Any:
        """The values in NumPy."""
        return self.layout.read(x).detach().numpy()

    @contextlib.contextmanager
    def _changed(self, name: str, value: Any) -> Iterator[None]:
        layout, before = self.layout, getattr(self.layout, name)
        setattr(layout, name, value)
        try:
            yield
        finally:
            setattr(layout, name, before)

    def only_for(self, live: Tensor) -> contextlib.AbstractContextManager[None]:
        """Inside, a sequence that is not live fails no check."""
        own = self.layout.read(live)
        return self._changed("live", own if self.layout.live is None else own & self.layout.live)

    def unmasked(self) -> contextlib.AbstractContextManager[None]:
        return self._changed("masks", False)

    def checkpoint_scope(self) -> CheckpointTape:
        return CheckpointTape()

    def has_lengths(self, leaf: Dim) -> bool:
        return leaf in self.layout.known

    def set_lengths(self, leaf: Dim, lengths: Tensor) -> None:
        values = self.layout.read(lengths).long().clamp(min=0)
        self._define(leaf, values if values.ndim else int(values))

    def _define(self, leaf: Dim, lengths: Any) -> None:
        if leaf in self.layout.known:
            self.generation = object()
            self.widths.clear()
        self._implied.discard(leaf)
        self.layout.known[detached(leaf)] = lengths

    def lengths(self, dim: Dim, out: Tensor) -> torch.Tensor:
        return torch.as_tensor(self.layout.length(dim), dtype=torch.int32).expand(self.layout.shape(out.dims))

    def positions(self, dim: Dim, out: Tensor) -> torch.Tensor:
        return torch.arange(self.layout.width(dim), dtype=torch.int32)

    def holds(self, raw: Any) -> bool:
        return isinstance(raw, torch.Tensor)

    def constant(self, value: Any, out: Tensor) -> torch.Tensor:
        dtype = getattr(torch, out.dtype)
        if isinstance(value, int | float):
            return torch.full(self.layout.shape(out.dims), value, dtype=dtype)
        raw = (value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))).to(dtype)
        if raw.ndim != len(out.dims):
            raise user_error(f"the value has the shape {tuple(raw.shape)}, which is not that of {out}")
        if batch_dim in out.dims and (size := raw.shape[out.dims.index(batch_dim)]) != self.layout.batch_size:
            if self.layout.batch_size is not None:
                self.forget_batch()
            self.layout.batch_size = size
        for axis, dim in enumerate(out.dims):
            if leaves(dim) == [dim] and (not self.has_lengths(dim) or dim in self._implied):
                if self.layout.known.get(dim) != raw.shape[axis]:
                    self._define(dim, raw.shape[axis])
                self._implied.add(detached(dim))
            if not all(map(self.has_lengths, leaves(dim))):
                raise user_error(f"nothing gives the lengths of {dim!r}. Use rf.feed, or rf.set_lengths.")
            if raw.shape[axis] < (width := self.layout.width(dim)) or dim.dimension not in (None, raw.shape[axis]):
                raise user_error(f"the value has {raw.shape[axis]} positions along {dim!r}, but needs {width}")
            raw = raw.narrow(axis, 0, width) if raw.shape[axis] > width else raw
        return raw

    def random(self, distribution: str, out: Tensor) -> torch.Tensor:
        raw = torch.empty(self.layout.shape(out.dims))
        if distribution == "truncated_normal":
            return torch.nn.init.trunc_normal_(raw, generator=self._generator)
        return getattr(raw, f"{distribution}_")(generator=self._generator)

    def parameter(self, parameter: Parameter) -> torch.Tensor:
        if parameter.value is None:
            shape, seed = tuple(self.layout.shape(parameter.dims)), int(self._seeds.integers(2**31))
            with placed():
                start = Initializer.parse(0 if parameter.initializer is None else parameter.initializer)
                parameter.value = torch.from_numpy(start.draw("", shape, parameter.dtype, seed))
        return parameter.value.requires_grad_(parameter.is_trained) if parameter.value.is_leaf else parameter.value

    def assign(self, parameter: Parameter, value: Tensor) -> None:
        # Not in place: earlier results, and their gradients, still need the old values.
        self.parameter(parameter).data = self.layout.read(value, parameter.dims).detach().clone()

    def _tidy(self, x: _T, fill: float = 0) -> _T | Tensor:
        """With `fill` in the padding of ragged dims too, from where a NaN would reach the gradients."""
        if not (self.ragged and self.layout.masks and isinstance(x, Tensor) and is_float(x.dtype)):
            return x
        return mask_ragged(x, [dim for dim in x.dims if self._varies_along(dim) <= x.dims_set], fill)

    def _varies_along(self, dim: Dim) -> set[Dim]:
        own = {other for leaf in leaves(dim) if leaf in self.ragged for other in self.ragged[leaf].dims}
        return own | ({batch_dim} if is_per_sequence(dim) else set())

    def unary(self, name: str, x: Tensor, out: Tensor) -> torch.Tensor:
        return (_FUNCTIONS.get(name) or getattr(torch, name))(self.layout.read(self._tidy(x)))

    def _operand(self, operand: Operand, dtype: str, out: Tensor, fill: float = 0) -> torch.Tensor:
        if isinstance(operand, Tensor):
            return self.layout.read(operand, out.dims, fill)
        return torch.tensor(operand, dtype=getattr(torch, dtype))

    def binary(self, kind: str, a: Operand, b: Operand, out: Tensor) -> torch.Tensor:
        dtype = next(one.dtype for one in (a, b) if isinstance(one, Tensor))
        divides = kind in ("truediv", "floordiv", "mod")
        fill = int(divides or kind == "pow")
        first, second = (self._operand(self._tidy(one, fill), dtype, out, fill) for one in (a, b))
        if divides and not is_float(dtype) and dtype != "complex64":
            self.layout.require_none(second == 0, out.dims, "a whole number is divided by 0")
            second = torch.where(second == 0, 1, second)
        return (_FUNCTIONS.get(kind) or getattr(torch, kind))(first, second).expand(self.layout.shape(out.dims))

    def where(self, condition: Tensor, a: Operand, b: Operand, out: Tensor) -> torch.Tensor:
        # The condition is not masked, so that it can fill the padding itself.
        chooser = spread(condition.raw_tensor, condition.dims, out.dims)
        return torch.where(chooser, *(self._operand(one, out.dtype, out) for one in (a, b)))

    def cast(self, x: Tensor, out: Tensor) -> torch.Tensor:
        raw = self.layout.read(x)
        return (raw.real if raw.is_complex() else raw).to(getattr(torch, out.dtype))

    def broadcast(self, x: Tensor, out: Tensor) -> torch.Tensor:
        return self.layout.read(x, out.dims).expand(self.layout.shape(out.dims))

    def rename(self, x: Tensor, old: Dim, new: Dim, out: Tensor) -> torch.Tensor:
        order = [batch_dim] if batch_dim in x.dims else []
        differs = torch.as_tensor(self.layout.length_over(old, order) != self.layout.length_over(new, order))
        self.layout.require_none(differs, order, f"the lengths of {old!r} and {new!r} differ. Give the axis a new Dim.")
        return fitted(self.layout.read(x), x.dims.index(old), self.layout.width(new))

    def merge(self, x: Tensor, dims: Sequence[Dim], out: Tensor) -> torch.Tensor:
        order = [part for dim in out.dims for part in ([dim] if dim in x.remaining_dims(dims) else dims)]
        return self.layout.read(x, order).reshape(self.layout.shape(out.dims))

    def unmerge(self, x: Tensor, dim: Dim, parts: Sequence[Dim], out: Tensor) -> torch.Tensor:
        return self.layout.read(x).reshape(self.layout.shape(out.dims))

    def _real_frames(self, dim: Dim) -> torch.Tensor:
        return self.layout.real([batch_dim, dim]).expand(self.layout.shape([batch_dim, dim]))

    def join_batch(self, x: Tensor, dim: Dim, joined: Dim, out: Tensor) -> torch.Tensor:
        raw = self.layout.read(x, [batch_dim, dim, *out.dims[1:]])[self._real_frames(dim)]
        if not self.has_lengths(joined):
            self._define(joined, len(raw))
        elif len(raw) != self.layout.width(joined):
            raise user_error(f"{x} has {len(raw)} positions to pack, but {joined!r} has {self.layout.width(joined)}")
        return raw

    def split_batch(self, x: Tensor, joined: Dim, dim: Dim, out: Tensor) -> torch.Tensor:
        raw = self.layout.read(x, [joined, *out.dims[2:]])
        return raw.new_zeros(self.layout.shape(out.dims)).index_put([self._real_frames(dim)], raw)

    def concat(self, parts: Sequence[tuple[Tensor, Dim]], out: Tensor) -> torch.Tensor | None:
        if not all(isinstance(self.layout.length(dim), int) for _, dim in parts[:-1]):
            return None
        first, axis = parts[0][0], parts[0][0].dims.index(parts[0][1])
        raws = [self.layout.read(x, [*first.dims[:axis], dim, *first.dims[axis + 1 :]]) for x, dim in parts]
        return torch.cat(raws, axis)

    def _inside(self, index: torch.Tensor, dim: Dim, order: Sequence[Dim], *, required: bool) -> torch.Tensor:
        inside = (index >= 0) & (index < self.layout.length_over(dim, order))
        if required:
            self.layout.require_none(~inside, order, f"a position is outside the axis {dim!r}")
        return inside

    def gather(self, x: Tensor, dim: Dim, index: Tensor | int, outside: Outside, out: Tensor) -> torch.Tensor:
        layout = self.layout
        at = (
            layout.read(index, out.dims).long() if isinstance(index, Tensor) else torch.full([1] * len(out.dims), index)
        )
        if outside == "clip":
            at = torch.minimum(at, torch.as_tensor(layout.length_over(dim, out.dims) - 1)).clamp(min=0)
        inside = self._inside(at, dim, out.dims, required=outside == "error")
        raw = fitted(layout.read(x), x.dims.index(dim), layout.width(dim) or 1)
        taken = raw[
            tuple(torch.where(inside, at, 0) if own == dim else layout.positions(own, out.dims) for own in x.dims)
        ]
        fill = torch.tensor(0 if isinstance(outside, str) else outside, dtype=raw.dtype)
        return torch.where(inside, taken, fill).expand(layout.shape(out.dims))

    def scatter(
        self, x: Tensor, index: Tensor, dims: Sequence[Dim], new: Dim, mode: str, drop_outside: bool, out: Tensor
    ) -> torch.Tensor:
        layout, order = self.layout, [*index.dims, *x.remaining_dims(index.dims)]
        at = layout.read(index, order).long()
        counts = self._inside(at, new, order, required=not drop_outside) & layout.real(order)
        cell = torch.tensor(0)
        for dim in out.dims:
            cell = cell * layout.width(dim) + (at if dim == new else layout.positions(dim, order))
        counts = counts.expand(layout.shape(order))
        cells, values = (one.expand(counts.shape)[counts] for one in (cell, layout.read(x, order)))
        slots = values.new_full([math.prod(layout.shape(out.dims))], extreme(NEUTRAL.get(mode, 0), x.dtype))
        reached = torch.zeros_like(slots, dtype=torch.bool).index_fill(0, cells, True)
        y = slots.scatter_reduce(0, cells, values, _REDUCTIONS.get(mode, mode))
        return torch.where(reached, y, 0).reshape(layout.shape(out.dims))

    def reduce(self, x: Tensor, mode: str, dims: Sequence[Dim], out: Tensor) -> torch.Tensor:
        neutral, order, shape = NEUTRAL.get(mode, 0), [*out.dims, *dims], self.layout.shape(out.dims)
        flat = [*shape, math.prod(self.layout.shape(dims))]
        raw = self.layout.read(x, order, neutral).reshape(flat)
        count = self.layout.real(order).expand(self.layout.shape(order)).reshape(flat).sum(-1)
        if math.isinf(neutral):  # what has no values gives 0, with no infinity on the way
            raw = torch.where(count[..., None] > 0, fitted(raw, -1, flat[-1] or 1), 0)
        y = getattr(torch, _REDUCTIONS.get(mode, mode))(raw, -1)
        y = y / at_least(count, 1) if mode == "mean" else torch.where(count > 0, y, 0) if mode == "logsumexp" else y
        return y.to(getattr(torch, out.dtype))

    def cumsum(self, x: Tensor, dim: Dim, out: Tensor) -> torch.Tensor:
        return self.layout.read(x).cumsum(x.dims.index(dim), dtype=getattr(torch, x.dtype))

    def top_k(self, x: Tensor, dim: Dim, k: int | None, out: Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = self.layout.read(x, [*out.dims[:-1], dim], -math.inf).sort(descending=True, stable=True)
        return values[..., :k], indices[..., :k].int()

    def scaled_gradient(self, x: Tensor, scale: Tensor, shift: Tensor, dim: Dim | None, out: Tensor) -> torch.Tensor:
        a, b = (self.layout.read(one, x.dims).detach() for one in (scale, shift))
        if (raw := self.layout.read(x).clone()).requires_grad:
            raw.register_hook(lambda g: g * a + b * (g.abs().sum(x.dims.index(dim), keepdim=True) if dim else 1))
        return raw

    def matmul(self, a: Tensor, b: Tensor, dims: Sequence[Dim], out: Tensor) -> torch.Tensor:
        letters = dict(zip(dict.fromkeys([*a.dims, *b.dims]), string.ascii_letters, strict=False))
        first, second, result = ("".join(letters[dim] for dim in x.dims) for x in (a, b, out))
        return torch.einsum(f"{first},{second}->{result}", *(self.layout.read(self._tidy(x)) for x in (a, b)))

    def conv(
        self, x: Tensor, in_dim: Dim, slides: Slides, weights: Tensor, bias: Tensor | None, out: Tensor
    ) -> torch.Tensor:
        layout, x = self.layout, self._tidy(x)
        spatial, strides = [one.dim for one in slides], [one.stride for one in slides]
        outer = x.remaining_dims([in_dim, *spatial])
        order = [*outer, in_dim, *spatial]
        raw, kernel = layout.read(x, order), layout.read(weights)
        for one in slides:
            axis = order.index(one.dim)
            raw = (
                layout.laid_out(raw, order, one) if isinstance(one, Window) else fitted(raw, axis, raw.shape[axis] or 1)
            )
        rows = raw.reshape([math.prod(layout.shape(outer)), *raw.shape[len(outer) :]])
        if windows := [one for one in slides if isinstance(one, Window)]:
            rates, groups = [one.dilation for one in windows], rows.shape[1] // kernel.shape[1]
            y = getattr(functional, f"conv{len(slides)}d")(rows, kernel, None, strides, 0, rates, groups)
        else:
            y = getattr(functional, f"conv_transpose{len(slides)}d")(rows, kernel, None, strides)
        for one in slides:
            y = fitted(
                y, 2 + spatial.index(one.dim), layout.width(one.out_dim), one.crop if isinstance(one, Stretch) else 0
            )
        y = y.movedim(1, -1).reshape(layout.shape(out.dims))
        return y if bias is None else y + layout.read(bias)

    def stft(
        self, x: Tensor, window: Window, fft_length: int, weights: list[float] | None, out: Tensor
    ) -> torch.Tensor:
        layout, order = self.layout, [*x.remaining_dims(window.dim), window.dim]
        frames = layout.laid_out(layout.read(x, order), order, window).unfold(-1, window.size, window.stride)
        if not frames.numel():
            return torch.zeros(layout.shape(out.dims), dtype=torch.complex64)
        factors = torch.tensor(weights) if weights else torch.hann_window(window.size, periodic=window.size % 2 == 0)
        return torch.fft.rfft(frames * factors, fft_length)[..., : layout.width(window.out_dim), :]

    def ctc_loss(self, logits: Tensor, classes: Dim, targets: Tensor, blank: int, out: Tensor) -> torch.Tensor:
        layout, blank = self.layout, blank % (classes.dimension or 1)
        (time,), (places,) = logits.remaining_dims([batch_dim, classes]), targets.remaining_dims(batch_dim)
        rows = [batch_dim] if batch_dim in logits.dims else []
        scores, labels = layout.read(logits, [time, *rows, classes]), layout.read(targets, [*rows, places]).long()
        wrong = (labels < 0) | (labels >= scores.shape[-1]) | (labels == blank)
        message = f"a target is the blank, {blank}, or outside the {scores.shape[-1]} classes"
        layout.require_none(wrong, [*rows, places], message)
        if not scores.numel():
            return scores.sum([0, -1])
        scores, labels, wrong = (scores, labels, wrong) if rows else (scores[:, None], labels[None], wrong[None])
        frames, counts = (torch.as_tensor(layout.length(dim)).expand(len(labels)) for dim in (time, places))
        labels = fitted(torch.where(wrong, int(blank == 0), labels), 1, labels.shape[1] or 1)
        losses = functional.ctc_loss(scores.log_softmax(-1), labels, frames.clamp(min=1), counts, blank, "none", True)
        return torch.where(frames > 0, losses, 0.0).reshape(layout.shape(rows))

    def transducer_loss(
        self,
        logits: Tensor,
        axes: LatticeAxes,
        targets: Tensor,
        loss: TransducerLoss,
        simple: Sequence[Tensor],
        out: Tensor,
    ) -> torch.Tensor:
        return transducer_losses(self.layout, logits, axes, targets, loss, simple)
