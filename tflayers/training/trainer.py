"""`Trainer`: one training step at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflayers.compiler.infer import warn_all
from tflayers.config.optimizer_options import Adam, Sgd, parse_optimizer
from tflayers.errors import Error
from tflayers.layers.losses import Score
from tflayers.lazy import tf
from tflayers.options import NonNegative, convert_option
from tflayers.runtime.feeding import Array, Batch, Seq, check_sequences, make_batch
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import Network, infeasible_reports
from tflayers.runtime.objective import loss_and_gradients, objectives_of, ports_of, scores_of
from tflayers.runtime.program import Program, named
from tflayers.training.optimizers import apply_updates, clipped, slot_names


class NonFiniteLoss(Error):
    """The step was not applied."""


@dataclass(frozen=True)
class BatchScore:
    """A `Score` after the run."""

    total: float
    count: float
    errors: float | None
    infeasible: Array | None
    error_count: float | None


class Trainer:
    """Updates a network's parameters. `learning_rate` may be changed between steps."""

    def __init__(
        self,
        net: Network,
        optimizer: Mapping[str, Any] | str | Sgd | Adam = "adam",
        learning_rate: float = 1e-3,
        *,
        gradient_clip: float = 0.0,
        gradient_clip_global_norm: float = 0.0,
    ) -> None:
        if not isinstance(net, Network):
            raise Error(f"a Trainer takes what tflayers.compile returns, not a {type(net).__name__}")
        self.net = net
        self.learning_rate: float = convert_option("learning_rate", learning_rate, NonNegative)
        self.optimizer = optimizer if isinstance(optimizer, Sgd | Adam) else parse_optimizer(optimizer)
        self.objectives = objectives_of(net.plan, for_training=True)
        self.epoch = 1  # which the graph can read
        self.steps_done = 0  # which decides the noise
        self.updates_done = 0  # since the optimizer's state began
        self._clip_value: float = convert_option("gradient_clip", gradient_clip, NonNegative)
        self._clip_norm: float = convert_option("gradient_clip_global_norm", gradient_clip_global_norm, NonNegative)
        self.slots = {
            name: [
                tf.Variable(np.zeros(parameter.spec.shape, np.float32), trainable=False)
                for _ in slot_names(self.optimizer)
            ]
            for name, parameter in net.plan.parameters.items()
            if parameter.trainable
        }
        if not self.slots:
            raise Error(
                "the network has no trainable parameter. Remove a 'trainable': False, or add a layer that has one."
            )
        self.program = Program(
            net.plan,
            net.variables,
            ports_of(self.objectives),
            self._finish,
            arguments=[tf.float32, tf.int64],
            training=True,
            differentiating=True,
            packing=net.packing,
        )

    def step(self, seqs: Iterable[Seq]) -> float:
        """One update on these sequences. Returns the loss before it, as `Network.gradients` defines it.

        If the loss or a gradient is not finite, this raises an `Error` and changes nothing.
        """
        batch = make_batch(self.program.inputs, check_sequences(seqs))
        if not batch.size:
            return 0.0
        loss, scores = self.step_on(batch)
        warn_all(infeasible_reports(self.objectives, [score.infeasible for score in scores], batch))
        return loss

    def step_on(self, batch: Batch) -> tuple[float, list[BatchScore]]:
        rate = convert_option("learning_rate", self.learning_rate, NonNegative)
        loss, applied, scores = self.program(
            batch, (self.net.seed, self.steps_done), rate, self.updates_done, epoch=self.epoch
        )
        if not applied:
            what = "a gradient is non-finite" if np.isfinite(loss) else f"the loss is non-finite ({loss})"
            raise NonFiniteLoss(
                f"{what} at step {self.steps_done}, on the batch of: {named(batch)}. "
                "Look for NaN or inf in these sequences, lower learning_rate, or set gradient_clip_global_norm."
            )
        self.steps_done += 1
        self.updates_done += 1
        return float(loss), [BatchScore(*score) for score in scores]

    def _finish(self, lowering: Lowering, rate: tf.Tensor, updates_done: tf.Tensor) -> object:
        scores = scores_of(lowering, self.objectives)
        loss, gradients = loss_and_gradients(lowering, self.objectives, scores)
        gradients, finite = clipped(gradients, self._clip_value, self._clip_norm)
        statistics = lowering.trace.updates
        conditions = [tf.reduce_all(check.holds) for check in lowering.trace.checks]
        conditions += [tf.reduce_all(tf.math.is_finite(value)) for value in statistics.values()]

        def update() -> tf.Tensor:
            apply_updates(self.optimizer, self.net.variables, self.slots, gradients, rate, updates_done)
            for name, value in statistics.items():
                self.net.variables[name].assign(value, read_value=False)
            return tf.constant(True)

        applied = tf.cond(
            tf.reduce_all([finite, tf.math.is_finite(loss), *conditions]), update, lambda: tf.constant(False)
        )
        return loss, applied, as_tuples(scores)


def as_tuples(scores: Iterable[Score]) -> list[tuple[tf.Tensor | None, ...]]:
    return [(score.total, score.count, score.errors, score.infeasible, score.error_count) for score in scores]
