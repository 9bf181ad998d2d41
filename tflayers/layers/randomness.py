"""Layers that draw random numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.layers.constants import dims_of
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_fits_dtype, need_number, need_subset, with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerFinder, LayerRef, idle_if
from tflayers.lazy import tf
from tflayers.options import PositiveInt, Seed, option
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import FLOAT_TYPES, INT_TYPES, UNSET, DType

_Number: TypeAlias = int | float | LayerRef
_Algorithm: TypeAlias = Literal["philox", "auto-select"]
_PARAMETERS = ("mean", "stddev", "bound", "minval", "maxval")


class _Random(Builtin):
    takes = "none"

    shape: tuple[PositiveInt | Dim, ...] = option(
        "The axes. Without `batch_dim` or a dynamic one, all sequences share the numbers."
    )
    sparse_dim: Dim | None = option("Makes the numbers indices of these classes.", default=None)
    seed: Seed | tuple[Seed, ...] | None = option(
        "Layers with the same seed draw the same numbers. By default each has its own.", default=None
    )


class RandomLayer(_Random, name="random"):
    """Random numbers, new in each run, in training and outside it. Each of their parameters may be a layer."""

    distribution: Literal["uniform", "normal", "truncated_normal"] = option(
        "By default uniform in [0, 1), standard normal, or standard normal truncated at -2 and 2."
    )
    mean: _Number | None = option("The centre.", default=None)
    stddev: _Number | None = option('The standard deviation. For "truncated_normal", before the cut.', default=None)
    bound: _Number | None = option('For "uniform": the range is from -bound to bound.', default=None)
    minval: _Number | None = option('For "uniform": the lowest value.', default=None)
    maxval: _Number | None = option('For "uniform": the end of the range, which is left out.', default=None)
    dtype: DType = option('Whole numbers need "uniform" and `maxval`.', default="float32")
    feature_dim: Dim | None = option("Which of `shape` holds the features.", default=None)
    static: bool | None = option("Draws the same numbers in every run.", default=None)
    explicit_state: LayerRef | None = option(
        "A layer such as `random_state_init`, whose values decide the numbers.", default=None
    )
    auto_update_state: bool | None = option("Draws new numbers from `explicit_state` in each run.", default=None)
    stop_grad: bool = option("Lets no gradient flow to the layers that give its parameters.", default=False)
    shape_deps: tuple[LayerRef, ...] = option("Layers that give the lengths of dynamic axes.", default=())
    algorithm: _Algorithm | None = option("The generator is always Philox.", default=None, recorded=False)

    def infer(self, ctx: InferContext) -> Data:
        dims, feature = dims_of(ctx, self.shape), self.feature_dim or UNSET
        out = with_batch_if_dynamic(Data(ctx.path, dims, self.dtype, sparse_dim=self.sparse_dim, feature_dim=feature))
        given = {name: value for name in _PARAMETERS if (value := getattr(self, name)) is not None}
        kinds = [{"mean", "stddev"}, *[{"mean", "bound"}, {"minval", "maxval"}] * (self.distribution == "uniform")]
        if not any(given.keys() <= kind for kind in kinds):
            raise Error("give 'mean' and 'stddev', or for \"uniform\" either 'bound', or 'minval' and 'maxval'")
        if self.dtype not in (*FLOAT_TYPES, *INT_TYPES * ("maxval" in given)):
            raise Error(f"option 'dtype' is {self.dtype}. Use floats, or give \"uniform\" whole numbers a 'maxval'.")
        for name, value in given.items():
            if isinstance(value, LayerRef):
                need_number(ctx.input(value))
                need_subset(ctx.input(value), out, name)
            else:
                need_fits_dtype(value - (name == "maxval"), out, name)
        low = self.minval or 0
        if not isinstance(low, LayerRef) and isinstance(self.maxval, int | float) and self.maxval <= low:
            raise Error(f"option 'maxval' is {self.maxval}, but must be above the 'minval' {low}")
        if self.explicit_state and ((x := ctx.input(self.explicit_state)).dtype != "int64" or len(x.dims) != 1):
            raise Error(f"option 'explicit_state': {x.name!r} {x} must be a vector of int64. Use random_state_init.")
        return out

    def idle_options(self) -> dict[str, str]:
        if self.explicit_state:
            return idle_if(True, "with 'explicit_state'", "seed", "static")
        return idle_if(True, "without 'explicit_state'", "auto_update_state")

    def is_random(self, *, training: bool) -> bool:
        return True

    def as_initializer(self) -> object:
        if self.dtype not in FLOAT_TYPES or any(isinstance(value, LayerRef) for value in vars(self).values()):
            return None
        start, width = self._start_and_width({name: getattr(self, name) for name in _PARAMETERS})
        seed = None if self.seed is None else hash(self.seed) % 2**30
        if self.distribution == "uniform":
            return {"class": "random_uniform", "minval": start, "maxval": start + width, "seed": seed}
        kind = "random_normal" if self.distribution == "normal" else self.distribution
        return {"class": kind, "mean": start, "stddev": width, "seed": seed}

    def _start_and_width(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """What is added to the standard numbers, and what they are multiplied by."""
        mean, low = (0 if given[name] is None else given[name] for name in ("mean", "minval"))
        stddev, high = (1 if given[name] is None else given[name] for name in ("stddev", "maxval"))
        if self.distribution != "uniform":
            return mean, stddev
        if given["mean"] is None and given["stddev"] is None and given["bound"] is None:
            return low, high - low
        bound = stddev * 3**0.5 if given["bound"] is None else given["bound"]
        return mean - bound, 2 * bound

    def _seed(self, ctx: BuildContext) -> tf.Tensor:
        if self.explicit_state:
            state = ctx.input(self.explicit_state).tensor
            seed = tf.stack([state[0], tf.reduce_sum(state[1:])])
            return seed + ctx.seed("random") if self.auto_update_state else seed
        ctx = ctx if self.seed is None else replace(ctx, path=f"seed {self.seed}")
        return ctx.seed("random", every_step=False) * [1, 0] if self.static else ctx.seed("random")

    def build(self, ctx: BuildContext) -> tf.Tensor:
        dims, is_whole = ctx.out.dims, self.dtype in INT_TYPES
        shape, dtype = (
            tf.convert_to_tensor(ctx.layout.shape(dims, False), tf.int32),
            tf.int64 if is_whole else self.dtype,
        )
        given = {name: getattr(self, name) for name in _PARAMETERS}
        for name, value in given.items():
            if isinstance(value, LayerRef):
                given[name] = tf.cast(ctx.aligned(ctx.input(value), ctx.out, dims), dtype)
        start, width = self._start_and_width(given)
        if is_whole:
            start, width = tf.cast(start, dtype), tf.cast(width, dtype)
            ctx.require_none(ctx.value(ctx.filled_out(width < 1, dims), dims), "'maxval' must be above 'minval'")
            numbers = tf.random.stateless_uniform(shape, self._seed(ctx), 0, tf.int64.max, dtype)
            return tf.cast(start + numbers % tf.maximum(width, 1), self.dtype)
        numbers = getattr(tf.random, f"stateless_{self.distribution}")(shape, self._seed(ctx), dtype=dtype)
        if any(value is not None for value in given.values()):
            numbers = numbers * width + start
        return tf.stop_gradient(numbers) if self.stop_grad else numbers


class RandIntLayer(_Random, name="rand_int"):
    """Uniform random whole numbers: a `random` layer with another default dtype."""

    maxval: _Number = option("The end of the range, which is left out.")
    minval: _Number = option("The lowest value.", default=0)
    dtype: DType = option("The result's dtype.", default="int32")

    def with_named_layers(self, find: LayerFinder) -> Layer:
        return RandomLayer(distribution="uniform", **vars(self))


class RandomStateInitLayer(Builtin, name="random_state_init"):
    """Three int64 values for the `explicit_state` of `random`."""

    takes = "none"

    seed: Seed | tuple[Seed] | tuple[Seed, Seed] | tuple[Seed, Seed, Seed] | None = option(
        "The values. By default they follow from the run's seed and the layer's name.", default=None
    )
    algorithm: _Algorithm | None = option("The generator is always Philox.", default=None, recorded=False)

    def infer(self, ctx: InferContext) -> Data:
        return Data(ctx.path, [ctx.new_dim(3, "state")], "int64")

    def as_initializer(self) -> object:
        if self.seed is None:
            return {"class": "random_uniform", "maxval": 2.0**52}
        return [*(self.seed if isinstance(self.seed, tuple) else [self.seed]), 0, 0][:3]

    def is_random(self, *, training: bool) -> bool:
        return self.seed is None

    def build(self, ctx: BuildContext) -> tf.Tensor:
        if self.seed is None:
            return ctx.seed(every_step=False)[0] * tf.constant([1, 0, 0], tf.int64)
        return tf.constant(self.as_initializer(), tf.int64)
