"""Layers whose values come from the run: its mode, its progress and its random numbers."""

from __future__ import annotations

from typing import Literal

from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim


class RunStateLayer(Builtin, name="run_state"):
    """Returns the train flag, the training step (from 0) or the epoch. Outside training these are False, 0 and 1."""

    takes = "none"

    key: Literal["train_flag", "step", "epoch"] = option("The value to return.")

    def infer(self, ctx: InferContext) -> Data:
        return Data(ctx.path, [], "bool" if self.key == "train_flag" else "int32")

    def known_truth(self, *sources: bool | None) -> bool:
        return False  # the train flag

    def build(self, ctx: BuildContext) -> tf.Tensor:
        if self.key == "step":
            return tf.cast(ctx.trace.seed[1], tf.int32) if ctx.training else tf.constant(0)
        return ctx.trace.epoch if self.key == "epoch" else tf.constant(ctx.training)


class RandomLayer(Builtin, name="random"):
    """Random numbers, new in each run, in training and outside it."""

    takes = "none"
    unsupported = ("mean", "stddev", "bound", "minval", "maxval", "seed", "static", "explicit_state", "algorithm")

    shape: tuple[Dim, ...] = option("The axes. Without `batch_dim` or a dynamic one, all sequences share the numbers.")
    distribution: Literal["uniform", "normal", "truncated_normal"] = option(
        "Uniform in [0, 1), standard normal, or standard normal truncated at -2 and 2."
    )

    def infer(self, ctx: InferContext) -> Data:
        return with_batch_if_dynamic(Data(ctx.path, self.shape))

    def is_random(self, *, training: bool) -> bool:
        return True

    def build(self, ctx: BuildContext) -> tf.Tensor:
        shape = tf.convert_to_tensor(ctx.layout.shape(ctx.out.dims, False), tf.int32)
        return getattr(tf.random, f"stateless_{self.distribution}")(shape, ctx.seed("random"))
