"""Layers whose values come from the run: its mode and its progress."""

from __future__ import annotations

from typing import Literal

from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data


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


class TrainFlagLayer(RunStateLayer, name="train_flag"):
    """Whether this is a training step."""

    key: Literal["train_flag"] = option("As in `run_state`.", default="train_flag")


class GlobalTrainStepLayer(RunStateLayer, name="global_train_step"):
    """The number of the training step as int64, from 0. Outside training it is 0."""

    key: Literal["step"] = option("As in `run_state`.", default="step")

    def infer(self, ctx: InferContext) -> Data:
        return Data(ctx.path, [], "int64")

    def build(self, ctx: BuildContext) -> tf.Tensor:
        return tf.cast(super().build(ctx), tf.int64)
