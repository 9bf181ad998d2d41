"""What a step knows of the run, and the losses and outputs that it marks."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tflayers.errors import show
from tflayers.frontend.core.dims import batched_for, has_ragged_lengths
from tflayers.frontend.core.errors import UserTypeError, checked, user_call, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend, session
from tflayers.frontend.core.tensor import Tensor, TensorDict, as_dims, broadcast_to, need_tensor, with_dims
from tflayers.frontend.ops.creation import as_number, cast, constant, convert_to_tensor
from tflayers.frontend.ops.elementwise import maximum
from tflayers.frontend.ops.losses import best_hypothesis
from tflayers.frontend.ops.masks import mask_ragged, size_tensor
from tflayers.frontend.ops.reduce import num_elements_of_shape, reduce_sum
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import spell

Flag: TypeAlias = bool | Tensor
Functions: TypeAlias = Callable[..., Any] | Sequence[Callable[..., Any]] | None


@dataclass(frozen=True)
class MarkedLoss:
    values: Tensor
    scale: float
    as_error: bool
    use_normalized_loss: bool
    count: Tensor | None  # its sum divides the score, if that is not the number of the frames
    origin: str

    def get_summed_loss(self) -> Tensor:
        return reduce_sum(self.values, axis=self.values.dims)

    def get_mean_loss(self) -> Tensor:
        count = self.count
        frames = num_elements_of_shape(self.values.dims) if count is None else reduce_sum(count, axis=count.dims)
        mean: Tensor = self.get_summed_loss() / maximum(frames, 1)
        return mean


class MarkedHypotheses(NamedTuple):
    labels: Tensor
    scores: Tensor
    lengths: Tensor


def _real(x: Tensor) -> Tensor:
    """With zeros wherever the backend does not know that it is padding."""
    return mask_ragged(batched_for(x, x.dims), x.dims, False if x.dtype == "bool" else 0)


def _as_flag(flag: object) -> Flag:
    if isinstance(flag, Tensor) and flag.dtype == "bool" and not flag.dims:
        return flag
    if not isinstance(truth := as_number(flag), bool):
        raise user_error(f"a train flag is True, False or a bool tensor without dims, not {show(flag)}", UserTypeError)
    return truth


def _need_function(func: object) -> None:
    if not inspect.isfunction(func):
        examples = "such as rf.dropout or rf.BatchNorm.__call__"
        raise user_error(f"'func' must be a function, {examples}, not {show(func)}", UserTypeError)


class RunCtx:
    """For a compiled network, `train_flag`, `step` and `epoch` are tensors: one dict serves the whole run."""

    @returnn_arguments("stage expected_outputs")
    def __init__(self, *, train_flag: Flag = False, step: int | Tensor = 0, epoch: int | Tensor = 1) -> None:
        self.step, self.epoch = step, epoch
        self.losses: dict[str, MarkedLoss] = {}
        self.outputs = TensorDict()
        self.hypotheses: dict[str, MarkedHypotheses] = {}
        self.output_origins: dict[str, str] = {}
        self._flags: dict[object, Flag] = {None: _as_flag(train_flag)}

    @property
    def train_flag(self) -> Flag:
        return self._flags[None]

    @contextlib.contextmanager
    def _flagged(self, flags: dict[object, Flag]) -> Iterator[None]:
        outer, self._flags = self._flags, self._flags | flags
        try:
            yield
        finally:
            self._flags = outer

    def train_flag_ctx(
        self, flag: Flag | None = None, *, func: Functions = None, train_flag: Flag | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Within, that is the flag of those functions, or without `func` the global one. None changes nothing.

        `train_flag` is RETURNN's word for `flag`.
        """
        flag = train_flag if flag is None else flag
        functions = func if isinstance(func, list | tuple) else [func]
        for one in () if func is None else functions:
            _need_function(one)
        return self._flagged({} if flag is None else dict.fromkeys(functions, _as_flag(flag)))

    def is_train_flag_enabled(self, *, func: Callable[..., Any] | None) -> Flag:
        """The function's own flag if it has one, else the global one."""
        if func is not None:
            _need_function(func)
        return self._flags.get(func, self.train_flag)

    def get_step_tensor(self) -> Tensor:
        return convert_to_tensor(self.step)

    def get_epoch_tensor(self) -> Tensor:
        return convert_to_tensor(self.epoch)

    def _need_new(self, x: Tensor, name: str, marked: dict[str, Any]) -> None:
        if not checked("name", name, str) or name in marked:
            raise user_error(f"the name {name!r} is {'marked already' if name else 'empty'}. Choose another.")
        if backend().is_nested or not backend().holds(x.raw_tensor):
            raise user_error("what is inside a branch or a loop cannot be marked. Return it, and mark it outside.")
        if any(dim.dimension == 0 for dim in x.dims):
            raise user_error(f"{x} has an axis of size 0, so there is nothing to mark")

    @returnn_arguments("dims")
    def mark_as_loss(
        self,
        loss: Tensor | float,
        name: str,
        *,
        scale: float = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        custom_inv_norm_factor: Tensor | float | None = None,
        use_flatten_frames: bool = True,
    ) -> None:
        """See `Tensor.mark_as_loss`."""
        x = need_tensor(convert_to_tensor(loss), "loss")
        self._need_new(x, name, self.losses)
        count = None if custom_inv_norm_factor is None else convert_to_tensor(custom_inv_norm_factor)
        if count is None and any(dim.is_static() or has_ragged_lengths(dim) for dim in x.dims):
            count = constant(1, dims=x.dims)
        self.losses[name] = MarkedLoss(
            _real(cast(x, "float32")),
            checked("scale", scale, float),
            checked("as_error", as_error, bool),
            checked("use_normalized_loss", use_normalized_loss, bool),
            None if count is None else _real(count),
            user_call()[0],
        )

    def mark_as_output(self, tensor: Tensor, name: str, *, dims: Sequence[Dim] | None = None) -> None:
        """See `Tensor.mark_as_output`."""
        x = need_tensor(convert_to_tensor(tensor), "tensor")
        self._need_new(x, name, self.outputs)
        if "/" in name or name.startswith(("#", "data:", "base:", "prev:")):
            raise user_error(f"{name!r} cannot name a layer. Use text without '/', '#', 'data:', 'base:' or 'prev:'.")
        usual = sorted(x.dims, key=lambda dim: (dim != batch_dim, dim.is_static(), dim == x.feature_dim))
        order = usual if dims is None else as_dims(dims, "shape")
        if {batch_dim, *order} != {batch_dim, *x.dims}:
            raise user_error(f"the shape {spell(order)} does not list the dims of {x}")
        x = _real(x)
        self.outputs[name] = broadcast_to(x, [*x.remaining_dims(order), *order]).copy()
        self.output_origins[name] = user_call()[0]

    def mark_as_default_output(self, tensor: Tensor, *, shape: Sequence[Dim] | None = None) -> None:
        self.mark_as_output(tensor, "output", dims=shape)

    def mark_as_hypotheses(self, labels: Tensor, *, scores: Tensor, name: str = "output") -> None:
        """See `Tensor.mark_as_hypotheses`."""
        self.mark_as_output(best_hypothesis(labels, scores), name)
        (time,) = labels.remaining_dims([batch_dim, *scores.dims])
        self.hypotheses[name] = MarkedHypotheses(
            labels, cast(scores, "float32"), with_dims(size_tensor(time), scores.dims)
        )

    def total_loss(self) -> Tensor:
        """What training minimises. On the eager backend, call `.raw_tensor.backward()` on it."""
        total = convert_to_tensor(0.0)
        for loss in self.losses.values():
            if loss.scale and not loss.as_error:
                total += (loss.get_mean_loss() if loss.use_normalized_loss else loss.get_summed_loss()) * loss.scale
        return total


def get_run_ctx() -> RunCtx:
    own = session()
    own.run_ctx = own.run_ctx or RunCtx()
    return own.run_ctx


def get_run_ctx_step() -> Tensor:
    """The number of the training step."""
    return get_run_ctx().get_step_tensor()


def init_train_step_run_ctx(*, train_flag: Flag = True, step: int | Tensor = 0, epoch: int | Tensor = 1) -> None:
    """On the eager backend, begins a training step, with nothing marked yet."""
    session().run_ctx = RunCtx(train_flag=train_flag, step=step, epoch=epoch)


@returnn_arguments("expected_outputs")
def init_forward_step_run_ctx(*, step: int | Tensor = 0, epoch: int | Tensor = 1) -> None:
    init_train_step_run_ctx(train_flag=False, step=step, epoch=epoch)
