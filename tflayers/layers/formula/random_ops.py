"""TensorFlow's random ops for users' functions, made stateless so that a resumed run draws the same numbers.

A draw depends on the run's seed, the step, the layer, the op's place in the function, and each enclosing iteration.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from tflayers.errors import NetworkWarning
from tflayers.layers.core.build_context import BuildContext
from tflayers.lazy import tf


@dataclass(frozen=True)
class _Draws:
    ctx: BuildContext
    graph: tf.Graph  # that of the function, or of the loop body that it is in
    ops: Iterator[int]
    iterations: tuple[tf.Tensor, ...] = ()


# What code gets that has imported TensorFlow itself, outside a config.
_STATEFUL_OPS = frozenset(
    "Multinomial RandomGamma RandomPoissonV2 RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt "
    "TruncatedNormal".split()
)
_DRAWS: ContextVar[_Draws | None] = ContextVar("draws", default=None)


@contextmanager
def _drawing(draws: _Draws | None) -> Iterator[None]:
    token = _DRAWS.set(draws)
    try:
        yield
    finally:
        _DRAWS.reset(token)


@contextmanager
def seeded_random_ops(ctx: BuildContext) -> Iterator[None]:
    """Within this, the ops below draw that layer's random numbers."""
    graph = tf.compat.v1.get_default_graph()
    ops_before = graph.version
    with _drawing(_Draws(ctx, graph, itertools.count())):
        yield
    if ctx.training and (added := graph.version - ops_before):
        for op in graph.get_operations()[-added:]:
            if op.type in _STATEFUL_OPS:
                warnings.warn(
                    f"{ctx.place}: its randomness ({op.type}) does not follow from random_seed, so a resumed run will "
                    "differ. Define it in a config file, or use tf.random.stateless_* with a layer's ctx.seed().",
                    NetworkWarning,
                    stacklevel=3,
                )


def _current() -> _Draws | None:
    """None outside a layer, and in a graph that runs more often than the iterations tell."""
    draws, graph = _DRAWS.get(), tf.compat.v1.get_default_graph()
    while draws and graph is not draws.graph and type(graph).__name__.startswith("CondBranch"):
        graph = graph.outer_graph
    return draws if draws and graph is draws.graph else None


def _seed() -> tf.Tensor:
    if (draws := _current()) is None:
        if outer := _DRAWS.get():
            warnings.warn(
                f"{outer.ctx.place}: randomness inside tf.function, tf.scan or tf.foldl does not follow from "
                "random_seed, so a resumed run will differ. Use a plain function and tf.while_loop.",
                NetworkWarning,
                stacklevel=2,
            )
        return tf.random.uniform([2], maxval=2**62, dtype=tf.int64)
    seed = draws.ctx.seed(f"noise {next(draws.ops)}")
    for iteration in draws.iterations:
        # Hashing first keeps iteration 1 of one step apart from iteration 0 of the next.
        seed = tf.random.stateless_uniform([2], seed, maxval=2**62, dtype=tf.int64) + tf.cast(iteration, tf.int64)
    return seed


def _iteration(draws: _Draws | None, index: tf.Tensor, run: Callable[[], Any]) -> Any:
    if draws is None:
        return run()
    with _drawing(replace(draws, graph=tf.compat.v1.get_default_graph(), iterations=(*draws.iterations, index))):
        return run()


def _while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = True,
) -> Any:
    draws = _current()

    def step(index: tf.Tensor, values: list[Any]) -> tuple[tf.Tensor, list[Any]]:
        result = _iteration(draws, index, lambda: body(*values))
        is_bare = not isinstance(result, list | tuple) or (len(values) == 1 and len(result) != 1)
        return index + 1, [result] if is_bare else list(result)

    _, values = tf.while_loop(
        lambda index, values: _iteration(draws, index, lambda: cond(*values)),
        step,
        (tf.constant(0), list(loop_vars)),
        None if shape_invariants is None else (tf.TensorShape([]), list(shape_invariants)),
        parallel_iterations,
        swap_memory=swap_memory,
        maximum_iterations=maximum_iterations,
        name=name,
    )
    leaves = tf.nest.flatten(values)
    if not back_prop:
        leaves = [tf.stop_gradient(leaf) if tf.is_tensor(leaf) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(loop_vars, leaves) if return_same_structure or len(leaves) > 1 else leaves[0]


def _old_while_loop(*args: Any, **options: Any) -> Any:
    """TensorFlow 1 returns a single loop variable bare."""
    return _while_loop(*args, **{"return_same_structure": False, **options})


def _map_fn(fn: Callable[[Any], Any], elems: Any, dtype: Any = None, **options: Any) -> Any:
    draws = _current()
    elems = tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else tf.convert_to_tensor(x), elems)
    if options.get("fn_output_signature") is None:
        options["fn_output_signature"] = dtype or tf.nest.map_structure(lambda x: x.dtype, elems)
    indices = tf.range(tf.shape(tf.nest.flatten(elems)[0])[0])
    return tf.map_fn(lambda pair: _iteration(draws, pair[0], lambda: fn(pair[1])), (indices, elems), **options)


# A `seed` of the user's has nothing to add: the numbers are repeatable already, and each op has its own.
def _uniform(
    shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = "float32", seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, _seed(), minval, maxval, dtype, name)


def _normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = "float32", seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_normal(shape, _seed(), mean, stddev, dtype, name)


def _truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = "float32", seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_truncated_normal(shape, _seed(), mean, stddev, dtype, name)


def _categorical(logits: Any, num_samples: Any, dtype: Any = None, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, num_samples, _seed(), dtype or tf.int64, name)


def _multinomial(logits: Any, num_samples: Any, seed: Any = None, name: Any = None, output_dtype: Any = None) -> Any:
    return _categorical(logits, num_samples, output_dtype, name=name)


def _gamma(
    shape: Any, alpha: Any, beta: Any = None, dtype: Any = "float32", seed: Any = None, name: Any = None
) -> tf.Tensor:
    each = tf.broadcast_dynamic_shape(tf.shape(alpha), tf.shape(1 if beta is None else beta))
    return tf.random.stateless_gamma(tf.concat([tf.cast(shape, tf.int32), each], 0), _seed(), alpha, beta, dtype, name)


def _poisson(shape: Any, lam: Any, dtype: Any = "float32", seed: Any = None, name: Any = None) -> tf.Tensor:
    whole = tf.concat([tf.cast(shape, tf.int32), tf.shape(lam)], 0)
    return tf.random.stateless_poisson(whole, _seed(), tf.cast(lam, tf.float64), dtype, name)


def _old_poisson(lam: Any, shape: Any, *args: Any, **options: Any) -> tf.Tensor:
    return _poisson(shape, lam, *args, **options)


def _shuffle(value: Any, seed: Any = None, name: Any = None) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    order = tf.argsort(_uniform(tf.shape(value)[:1], dtype=tf.float64))
    return tf.ensure_shape(tf.gather(value, order), value.shape, name)


def _dropout(x: Any, rate: Any, noise_shape: Any = None, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.nn.experimental.stateless_dropout(x, rate, _seed(), noise_shape=noise_shape, name=name)


def _old_dropout(
    x: Any, keep_prob: Any = None, noise_shape: Any = None, seed: Any = None, name: Any = None, rate: Any = None
) -> tf.Tensor:
    return _dropout(x, 1 - keep_prob if rate is None else rate, noise_shape, name=name)


def _image_op(name: str, arguments: int) -> Callable[..., tf.Tensor]:
    def op(*args: Any, seed: Any = None, **options: Any) -> tf.Tensor:
        return getattr(tf.image, f"stateless_{name}")(*args[:arguments], **options, seed=_seed())

    return op


_IMAGE_OPS = {  # with the number of arguments before the seed
    "random_brightness": 2,
    "random_contrast": 3,
    "random_crop": 2,
    "random_flip_left_right": 1,
    "random_flip_up_down": 1,
    "random_hue": 2,
    "random_saturation": 3,
}

# By their paths below `tf`.
SEEDED: dict[str, Callable[..., Any]] = {
    "while_loop": _while_loop,
    "map_fn": _map_fn,
    "nn.dropout": _dropout,
    "random.poisson": _poisson,
    "random_poisson": _old_poisson,
    "random_crop": _image_op("random_crop", 2),
    **dict.fromkeys(("random.uniform", "random_uniform"), _uniform),
    **dict.fromkeys(("random.normal", "random_normal"), _normal),
    **dict.fromkeys(("random.truncated_normal", "truncated_normal"), _truncated_normal),
    **dict.fromkeys(("random.gamma", "random_gamma"), _gamma),
    **dict.fromkeys(("random.shuffle", "random_shuffle"), _shuffle),
    **dict.fromkeys(("random.multinomial", "multinomial"), _multinomial),
    "random.categorical": _categorical,
    **{f"image.{name}": _image_op(name, count) for name, count in _IMAGE_OPS.items()},
}
SEEDED_IN_VERSION_1: dict[str, Callable[..., Any]] = {
    "while_loop": _old_while_loop,
    "nn.dropout": _old_dropout,
    "random.poisson": _old_poisson,
}
