"""The recurrent states that one training step hands to the next, for `"initial_state": "keep_over_epoch"`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tflayers.compiler.plan import Plan
from tflayers.lazy import tf
from tflayers.runtime.batch import Array

_EPOCH = "epoch"


class CarriedStates:
    """Each variable has one row for each sequence of the last batch. Rows that it lacks count as zeros."""

    def __init__(self, plan: Plan) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self._for_one_epoch: list[tf.Variable] = []
        self._epoch = 0
        for node in plan.nodes:
            for part, resets in node.layer.carried_states().items() if node.layer else ():
                variable = tf.Variable(tf.zeros([0, node.out.dim]), shape=[None, node.out.dim], trainable=False)
                self.variables[f"{node.path}/{part}"] = variable
                self._for_one_epoch += [variable] * resets

    def enter(self, epoch: int) -> None:
        """Call it before each step."""
        for variable in self._for_one_epoch if epoch != self._epoch else ():
            variable.assign(variable[:0])
        self._epoch = epoch

    def arrays(self, prefix: str) -> dict[str, Array]:
        """For a checkpoint."""
        arrays = {prefix + name: variable.numpy() for name, variable in self.variables.items()}
        return arrays and arrays | {prefix + _EPOCH: np.array(self._epoch, np.int64)}

    def restore(self, arrays: Mapping[str, Array], prefix: str) -> None:
        """A state that is missing, or is that of a layer of another size, stays empty."""
        self._epoch = int(arrays.get(prefix + _EPOCH, 0))
        for name, variable in self.variables.items():
            if prefix + name in arrays and variable.shape.is_compatible_with(arrays[prefix + name].shape):
                variable.assign(arrays[prefix + name])
