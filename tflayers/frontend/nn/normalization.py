"""Normalisation. Statistics count real positions only."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflayers.frontend.core.dims import batched_for, has_ragged_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend, masking, session, setting
from tflayers.frontend.core.tensor import Tensor, as_dims, axes_of, axis_of, like, need_float, static_size, with_feature
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.cond import cond
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import rsqrt, square, stop_gradient, where
from tflayers.frontend.ops.reduce import Axes, crosses_batch, moments, num_elements_of_shape, reduce_mean
from tflayers.frontend.ops.reshape import merge_dims, split_dims
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.options import NonNegative, PositiveInt, Share
from tflayers.tensor import Dim, batch_dim


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _normalised(source: Tensor, axis: Axes, epsilon: float, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = need_float(source)
    x = batched_for(x, dims := axes_of(x, axis))
    axes_of(x, () if scale is None else scale.dims, "in_dim")
    if x.dtype == "float32" and not crosses_batch(dims) and not any(map(has_ragged_lengths, dims)):
        out = like(x)
        if (raw := backend().fused("norm", x, dims, epsilon, scale, bias, out)) is not None:
            return out.holding(raw)
    mean, variance = moments(x, dims)
    return _affine((x - mean) * rsqrt(variance + epsilon), scale, bias)


def normalize(a: Tensor, *, axis: Axes, epsilon: float = 1e-6) -> Tensor:
    """To mean 0 and variance 1 over the axes."""
    return _normalised(a, axis, checked("epsilon", epsilon, NonNegative), None, None)


class Normalize(Module):
    """`normalize`, then a `scale` and a `bias` that have `param_dims`."""

    def __init__(self, *, param_dims: Axes, epsilon: float = 1e-6, scale: bool = True, bias: bool = True) -> None:
        self.epsilon, dims = checked("epsilon", epsilon, NonNegative), as_dims(param_dims, "param_dims")
        self.scale = Parameter(dims, initial=1.0) if scale else None
        self.bias = Parameter(dims) if bias else None

    def __call__(self, a: Tensor, *, axis: Axes) -> Tensor:
        return _normalised(a, axis, self.epsilon, self.scale, self.bias)


class _FeatureNorm(Module):
    def __init__(self, in_dim: Axes, eps: float, with_bias: bool) -> None:
        self.in_dim, self.eps = in_dim, checked("eps", eps, NonNegative)
        self.scale = Parameter(as_dims(in_dim, "in_dim"), initial=1.0)
        self.bias = Parameter(self.scale.dims) if checked("with_bias", with_bias, bool) else None

    def _finished(self, x: Tensor, y: Tensor) -> Tensor:
        y = cast(y, x.dtype) if setting("rf_module_output_keep_dtype", session().behavior_version >= 27) else y
        return with_feature(y, self.in_dim if isinstance(self.in_dim, Dim) else y.feature_dim or self.in_dim[-1])


class LayerNorm(_FeatureNorm):
    """Normalises each frame over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = True) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: Tensor) -> Tensor:
        dims = axes_of(need_float(x, "x"), self.in_dim, "in_dim")
        return self._finished(x, _normalised(x, dims, self.eps, self.scale, self.bias))


class RMSNorm(_FeatureNorm):
    """Divides each frame by its root mean square over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = False) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: Tensor) -> Tensor:
        power = reduce_mean(square(x), axis=axes_of(need_float(x, "x"), self.in_dim, "in_dim"))
        return self._finished(x, _affine(x * rsqrt(power + self.eps), self.scale, self.bias))


class _GroupNorm(_FeatureNorm):
    def __init__(self, in_dim: Dim, *, num_groups: int | Dim, eps: float = 1e-6) -> None:
        count = checked("num_groups", num_groups.dimension if isinstance(num_groups, Dim) else num_groups, PositiveInt)
        if (size := static_size(in_dim, "in_dim")) % count:
            raise user_error(f"'num_groups' is {count}, which must divide the {size} features")
        super().__init__(in_dim, eps, True)
        self.num_groups, self.in_group_dim = Dim(count, name="groups"), Dim(size // count, name="in_group")

    def _over(self, x: Tensor, spatial: Sequence[Dim]) -> Tensor:
        dim, parts = axis_of(need_float(x, "x"), self.in_dim, "in_dim"), [self.num_groups, self.in_group_dim]
        y = _normalised(split_dims(x, axis=dim, dims=parts), [*spatial, self.in_group_dim], self.eps, None, None)
        return self._finished(x, _affine(merge_dims(y, dims=parts, out_dim=dim)[0], self.scale, self.bias))


class GroupNorm(_GroupNorm):
    """Normalises each frame's features in `num_groups` runs of neighbours."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._over(x, [])


class GroupNormSpatial(_GroupNorm):
    """Normalises each of `num_groups` runs of features over `spatial_dim` too, as PyTorch's `GroupNorm` does."""

    def __call__(self, x: Tensor, *, spatial_dim: Axes) -> Tensor:
        return self._over(x, axes_of(need_float(x, "x"), spatial_dim, "spatial_dim"))


def _move_towards(running: Parameter, new: Tensor, share: float, dims: Sequence[Dim]) -> None:
    """`new` is a statistic over `dims`. A batch without any position there changes nothing."""
    change = (cast(stop_gradient(new), running.dtype) - running) * share
    count = num_elements_of_shape(dims)
    running.assign_add(change if isinstance(count, int) else where(count > 0, change, 0.0))


class BatchNorm(Module):
    """Normalises each feature: in training by the batch's real frames, otherwise by running statistics.

    Without `track_running_stats`, a sequence goes by its own statistics outside training.
    """

    @returnn_arguments("distributed")
    def __init__(
        self,
        in_dim: Dim,
        *,
        affine: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-3,
        track_running_stats: bool = True,
        use_mask: bool | None = None,
    ) -> None:
        static_size(in_dim, "in_dim")
        self.in_dim, self.affine, self.use_mask = in_dim, affine, checked("use_mask", use_mask, bool | None)
        self.momentum, self.eps = checked("momentum", momentum, Share), checked("eps", eps, NonNegative)
        self.running_mean, self.running_variance = (
            Parameter([in_dim], auxiliary=True, initial=start) if track_running_stats else None for start in (0.0, 1.0)
        )
        self.gamma, self.beta = (Parameter([in_dim], initial=start) if affine else None for start in (1.0, 0.0))

    def __call__(self, source: Tensor) -> Tensor:
        x, flag = need_float(source), get_run_ctx().is_train_flag_enabled(func=BatchNorm.__call__)
        x = batched_for(x, others := x.remaining_dims(axis_of(x, self.in_dim, "in_dim")))
        others, mean, variance = x.remaining_dims(self.in_dim), self.running_mean, self.running_variance

        def by(mean: Tensor, variance: Tensor) -> Tensor:
            return _affine((x - mean) * rsqrt(variance + self.eps), self.gamma, self.beta)

        def by_batch() -> Tensor:
            own = moments(x, others)
            for running, new in zip((mean, variance), own, strict=True):
                if running is not None:
                    _move_towards(running, new, self.momentum, others)
            return by(*own)

        def by_itself() -> Tensor:
            if crosses_batch(own := [dim for dim in others if dim != batch_dim]):
                raise user_error(f"{x} is packed, so a sequence has no statistics of its own. Set track_running_stats.")
            return by(*moments(x, own))

        with masking(self.use_mask, "BatchNorm"):
            if mean is None or variance is None:
                return with_feature(cond(flag, by_batch, by_itself), self.in_dim)
            affine = {"gamma": self.gamma, "beta": self.beta} if self.affine else {}
            weights = {"mean": mean, "variance": variance, **affine}
            fits = x.dtype == "float32" and crosses_batch(others) and not any(map(has_ragged_lengths, others))
            raws = fits and backend().fused("batch_norm", x, self.in_dim, flag, weights, self.momentum, self.eps)
            if not raws:
                return with_feature(cond(flag, by_batch, lambda: by(mean, variance)), self.in_dim)
        for running, raw in zip((mean, variance), raws[1:], strict=True):
            if flag is not False:
                running.assign(like(running).holding(raw))
        return like(x, feature_dim=self.in_dim).holding(raws[0])


class RunningMean(Module):
    """An average that each training step moves by `alpha` towards its batch's mean. A call returns it."""

    def __init__(
        self,
        in_dim: Axes,
        *,
        alpha: float,
        dtype: str | None = None,
        is_prob_distribution: bool | None = None,
        update_only_in_train: bool = True,
    ) -> None:
        self.in_dim, self.alpha = in_dim, checked("alpha", alpha, Share)
        self.update_only_in_train = checked("update_only_in_train", update_only_in_train, bool)
        self.mean = Parameter(as_dims(in_dim, "in_dim"), dtype, auxiliary=True)
        self.mean.initial = 1 / math.prod(self.mean.shape) if is_prob_distribution else 0.0

    def __call__(self, x: Tensor) -> Tensor:
        x = batched_for(need_float(x, "x"), x.dims)
        others = x.remaining_dims(axes_of(x, self.in_dim, "in_dim"))
        flag = not self.update_only_in_train or get_run_ctx().is_train_flag_enabled(func=RunningMean.__call__)
        cond(flag, lambda: _move_towards(self.mean, reduce_mean(x, axis=others), self.alpha, others), lambda: None)
        return with_feature(self.mean, self.mean.dims[-1] if self.mean.dims else None)
