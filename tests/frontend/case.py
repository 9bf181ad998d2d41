"""What the contract suite knows of one use of the frontend."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tflayers.frontend as rf
from tests.frontend.running import feat

CASES = []


@dataclass(frozen=True)
class Case:
    function: Callable
    """(model, x, data) -> one tensor or several. `x` is the key "data" after a trained offset."""
    reference: Callable | None = None
    """(x, sequence, parameters in their order) -> the same in NumPy, for one sequence."""
    whole_batch: bool = False  # whether it asks for an exception to the alone rule
    options: dict = field(default_factory=dict)

    def __str__(self):
        return self.function.__name__

    def __call__(self, model, data):
        return self.function(model, data["data"] + model.add(rf.Parameter([feat]), seeded=False), data)


def case(reference=None, *, whole_batch=False, **options):
    return lambda function: CASES.append(Case(function, reference, whole_batch, options))
