"""`Trainer`: one training step at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.build_plan import warn_all
from tflayers.config.settings.optimizers import Adam, Sgd, parse_optimizer
from tflayers.errors import Error
from tflayers.layers.core.build_context import Precision
from tflayers.layers.losses import Score
from tflayers.lazy import tf
from tflayers.options import Count, NonNegative, convert_option
from tflayers.runtime.batch import Batch, Seq, check_sequences, make_batch
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork, infeasible_reports
from tflayers.runtime.objective import objectives_of, ports_of, scores_of
from tflayers.runtime.program import Program, named
from tflayers.training.carried_states import CarriedStates
from tflayers.training.distributed.replicas import ALONE, Replicas
from tflayers.training.optimizers import (
    apply_updates,
    assign,
    global_norm,
    rough_norm,
    scaled_down,
    slot_names,
    with_noise,
)
from tflayers.training.step_result import step_result
from tflayers.training.update_cond import replaced_if

_SEEDS_APART = 2**40 + 15  # so that each replica has its own dropout


class NonFiniteLoss(Error):
    """The step was not applied."""


class Trainer:
    """Updates a network's parameters. `learning_rate` and `epoch` may be changed between steps.

    The keyword options are the settings of those names.
    """

    def __init__(
        self,
        net: CompiledNetwork,
        optimizer: Mapping[str, Any] | str | Sgd | Adam = "adam",
        learning_rate: float = 1e-3,
        *,
        gradient_clip: float = 0.0,
        gradient_clip_norm: float = 0.0,
        gradient_clip_global_norm: float = 0.0,
        gradient_noise: float = 0.0,
        accum_grad_multiple_step: int = 1,
        mixed_precision: Precision | None = None,
        recompute_activations: bool = False,
        replicas: Replicas = ALONE,
        unknown_labels: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(net, CompiledNetwork):
            raise Error(f"a Trainer takes what tflayers.compile returns, not a {type(net).__name__}")
        self.net, self.replicas, self._unknown_labels = net, replicas, unknown_labels
        self.learning_rate: float = convert_option("learning_rate", learning_rate, NonNegative)
        self.optimizer = optimizer if isinstance(optimizer, Sgd | Adam) else parse_optimizer(optimizer)
        self.objectives = objectives_of(net.plan, for_training=True)
        self.epoch = 1  # which the graph can read
        self.steps_done = 0  # which seeds the random ops
        self.updates_done = 0  # since the optimizer's state began
        self.steps_accumulated = 0  # since the last update
        self.gradient_norm: float | None = None  # before noise and clipping; None if the last step only accumulated
        self._clip_value: float = convert_option("gradient_clip", gradient_clip, NonNegative)
        self._clip_each: float = convert_option("gradient_clip_norm", gradient_clip_norm, NonNegative)
        self._clip_norm: float = convert_option("gradient_clip_global_norm", gradient_clip_global_norm, NonNegative)
        self._noise: float = convert_option("gradient_noise", gradient_noise, NonNegative)
        self._steps_per_update = max(convert_option("accum_grad_multiple_step", accum_grad_multiple_step, Count), 1)
        trainable = [name for name, parameter in net.plan.parameters.items() if parameter.trainable]
        if not trainable:
            raise Error(
                "the network has no trainable parameter. Remove a 'trainable': False or a part from 'freeze', "
                "or add a layer that has one."
            )

        def zeros(name: str) -> tf.Variable:
            with replicas.scope():
                return tf.Variable(np.zeros(net.plan.params[name], np.float32), trainable=False)

        self.slots = {name: [zeros(name) for _ in slot_names(self.optimizer)] for name in trainable}
        self.accumulated = {name: zeros(name) for name in trainable if self._steps_per_update > 1}
        self.carried = CarriedStates(net.plan)
        if self.carried.variables and replicas.strategy is not None:
            raise Error(
                f"the state {next(iter(self.carried.variables))!r} has the 'initial_state' \"keep_over_epoch\", which "
                "needs all rows of a batch in one place. Train on one device."
            )
        is_one_cpu = net.target.processor != "gpu" and replicas.strategy is None
        self._has_rough_norm = self._updates_in_function = is_one_cpu and net.target.uses("update_function")
        self._new_program = functools.partial(
            Program,
            net.plan,
            net.variables,
            ports_of(self.objectives),
            arguments=[tf.float32, tf.int64, *[tf.bool] * bool(self.accumulated)],
            training=True,
            carried=self.carried.variables,
            differentiating=True,
            target=net.target,
            strategy=replicas.strategy,
            mixed_precision=convert_option("mixed_precision", mixed_precision, Precision | None),
            recompute_activations=convert_option("recompute_activations", recompute_activations, bool),
        )
        self.program = self._new_program(self._finish)

    def step(self, seqs: Iterable[Seq]) -> float:
        """One step on these sequences. Returns the loss before it, as `Network.gradients` defines it.

        If the loss or a gradient is not finite, this raises an `Error` and changes nothing.
        """
        batch = make_batch(self.program.inputs, check_sequences(seqs))
        if not batch.size:
            return 0.0
        loss, (scores,) = self.step_on_devices([batch], batch)
        warn_all(infeasible_reports(self.objectives, [score.infeasible for score in scores], batch))
        return loss

    def step_on_devices(self, batches: Sequence[Batch], filler: Batch) -> tuple[float, list[list[Score]]]:
        """One step on the batches of all workers, joined. Returns its loss, and the scores of each of `batches`.

        A device of this worker that gets none runs on `filler`, which counts for nothing.
        """
        lr = convert_option("learning_rate", self.learning_rate, NonNegative)
        self.carried.enter(self.epoch)
        is_update = self.steps_accumulated + 1 >= self._steps_per_update
        arguments = (lr, self.updates_done, *[is_update] * bool(self.accumulated))
        if self.replicas.strategy is None:
            results = [self.program(batches[0], (self.net.seed, self.steps_done), *arguments, epoch=self.epoch)]
        else:
            seeds = [(self.net.seed + index * _SEEDS_APART, self.steps_done) for index in self.replicas.own]
            results = self.program.on_replicas(batches, filler, seeds, *arguments, epoch=self.epoch)
        loss, norm, applied, _ = results[0]
        if np.isinf(norm) and np.isfinite(loss) and self._has_rough_norm:
            # The graph for this rare case takes longer to build. The step has changed nothing, and is taken again.
            self._has_rough_norm = False
            self.program = self._new_program(self._finish)
            return self.step_on_devices(batches, filler)
        if not applied:
            what = "a gradient is non-finite" if np.isfinite(loss) else f"the loss is non-finite ({loss})"
            names = "; ".join(filter(None, self.replicas.gathered("; ".join(map(named, batches)))))
            raise NonFiniteLoss(
                f"{what} at step {self.steps_done}, on the batch of: {names}. "
                "Look for NaN or inf in these sequences, lower learning_rate, or set gradient_clip_global_norm."
            )
        self.steps_done += 1
        self.updates_done += is_update
        self.steps_accumulated = 0 if is_update else self.steps_accumulated + 1
        self.gradient_norm = float(norm) if is_update else None
        return float(loss), [result[-1] for result in results[: len(batches)]]

    def _finish(
        self, lowering: Lowering, lr: tf.Tensor, updates_done: tf.Tensor, is_update: tf.Tensor | None = None
    ) -> object:
        scores = scores_of(lowering, self.objectives, self._unknown_labels)
        loss, gradients, statistics, checks_hold = step_result(lowering, self.objectives, scores)
        gradients |= {name: gradients[name] + so_far for name, so_far in self.accumulated.items()}
        norm = rough_norm(gradients) if self._has_rough_norm else global_norm(gradients)
        finite = [
            tf.reduce_all(tf.math.is_finite(x)) for x in (loss, norm, *statistics.values()) if x.dtype.is_floating
        ]

        def update() -> None:
            final = self._noisy_and_clipped(gradients, norm, lowering.trace.seed[1])
            factors = {name: self.net.plan.parameters[name].learning_rate_multiplier for name in final}
            lrs = {name: lr if factor == 1 else lr * factor for name, factor in factors.items()}
            apply_updates(self.optimizer, self.net.variables, self.slots, final, lrs, updates_done)
            assign(self.accumulated, {name: tf.zeros_like(gradients[name]) for name in self.accumulated})

        def apply() -> tf.Tensor:
            if is_update is None:
                update()
            else:
                tf.cond(is_update, update, lambda: assign(self.accumulated, gradients))
            assign(self.net.variables, statistics)
            assign(self.carried.variables, lowering.trace.to_carry)
            return tf.constant(True)

        is_sound = tf.reduce_all([checks_hold, *finite])
        applied = replaced_if(is_sound, apply, tf.constant(False), whole=self._updates_in_function)
        return loss, norm, applied, scores

    def _noisy_and_clipped(
        self, gradients: dict[str, tf.Tensor], norm: tf.Tensor, step: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """In RETURNN's order. As there, the last factor follows from `norm`, the one before all of this."""
        if self._noise:
            gradients = with_noise(gradients, self._noise, self.net.seed, step)
        if self._clip_value:
            gradients = {
                name: tf.clip_by_value(x, -self._clip_value, self._clip_value) for name, x in gradients.items()
            }
        if self._clip_each:
            alone = [{name: gradient} for name, gradient in gradients.items()]
            gradients = {name: scaled_down(x, global_norm(x), self._clip_each)[name] for x in alone for name in x}
        return scaled_down(gradients, norm, self._clip_norm) if self._clip_norm else gradients
