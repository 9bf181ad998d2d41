"""Everything that a user can see of a network, from the cheapest to find to the dearest."""

import functools
import zlib

import numpy as np

from tests.layers.case import Case
from tflayers import Dim, Error, batch_dim
from tflayers.compiler.build_plan import make_plans
from tflayers.runtime.batch import check_sequences, make_batch
from tflayers.runtime.network import CompiledNetwork, first_values
from tflayers.runtime.objective import loss_and_gradients, objectives_of, ports_of, scores_of

TIME, STEPS = Dim(None, name="time"), Dim(None, name="steps")
FEATURES, ROWS, COLUMNS = Dim(4, name="features"), Dim(3, name="rows"), Dim(4, name="columns")
_FRAMES = {"same_dim_tags_as": {"T": TIME}}
EXTERN_DATA = {
    "data": {"dims": [batch_dim, TIME, FEATURES]},
    "other": {"dim": 4, **_FRAMES},
    "grid": {"dims": [batch_dim, TIME, ROWS, COLUMNS]},
    "vector": {"shape": (4,)},
    "classes": {"dim": 4, "sparse": True, **_FRAMES},
    "tags": {"dim": 4, "sparse": True, **_FRAMES},
    "words": {"dim": 4, "sparse": True, "same_dim_tags_as": {"T": STEPS}},
    "label": {"dim": 4, "sparse": True, "shape": ()},
    "keep": {"shape": (None,), "dtype": "bool", **_FRAMES},
    "skip": {"shape": (None,), "dtype": "bool", **_FRAMES},
}
SEQUENCES = [
    seq | {"words": np.repeat(seq["words"][: 1 + row % 2], 2)}
    for row, seq in enumerate(Case("", {}, None, extern_data=EXTERN_DATA, lengths=(9, 6, 7, 12)).sequences())
]


class Observed:
    """Only the layer "output" counts, so that naming a further layer is no change yet."""

    def __init__(self, network):
        self.plan, self.search_plan = make_plans(network, EXTERN_DATA, 24)
        self.has_failed = False

    def differs_from(self, other):
        runs = ("scores", "training", "outputs") if self.plan.objectives else ("outputs", "training")
        views = ("templates", "parameters", *runs, "search")
        return any(not _same(getattr(self, view), getattr(other, view)) for view in views)

    @functools.cached_property
    def templates(self):
        return [
            (_own(plan.layers), {one.path: one.scale for one in plan.objectives})
            for plan in (self.plan, self.search_plan)
        ]

    @functools.cached_property
    def parameters(self):
        own = {name: one for name, one in self.plan.parameters.items() if one.layer.startswith("output")}
        return {name: (one.trainable, one.l2, one.device) for name, one in own.items()}, first_values(own, 1)

    @functools.cached_property
    def _net(self):
        values = {
            name: np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape) + 2 * ("variance" in name)
            for name, shape in {**self.search_plan.params, **self.plan.params}.items()
        }
        return CompiledNetwork(self.plan, self.search_plan, 1, params=values)

    def _run(self, plan, ports, finish, **modes):
        program = self._net.program(finish, plan, ports, finish, **modes)
        try:
            return program(make_batch(program.inputs, check_sequences(SEQUENCES)), (1, 3))
        except Error as error:
            self.has_failed = True
            return str(error)

    @functools.cached_property
    def outputs(self):
        port = self.plan.port("output")
        return self._run(self.plan, [port], lambda lowering: lowering.result(port, zero_padded=True))

    @functools.cached_property
    def training(self):
        port, objectives = self.plan.port("output"), [one for one in self.plan.objectives if not one.only_on_eval]

        def finish(lowering):
            loss, gradients = loss_and_gradients(lowering, objectives, scores_of(lowering, objectives))
            return lowering.result(port, zero_padded=True), loss, _own(gradients), lowering.trace.updates

        return self._run(self.plan, [port, *ports_of(objectives)], finish, training=True, differentiating=True)

    @functools.cached_property
    def scores(self):
        objectives = objectives_of(self.plan, for_training=False)
        return self._run(
            self.plan, ports_of(objectives), lambda lowering: [one._asdict() for one in scores_of(lowering, objectives)]
        )

    @functools.cached_property
    def search(self):
        if self.search_plan is self.plan:
            return None
        port = self.search_plan.port("output")

        def finish(lowering):
            if self.search_plan.nodes[port.node].beam is None:
                return lowering.result(port, zero_padded=True)
            return lowering.hypotheses(port)[1:]

        return self._run(self.search_plan, [port], finish)


def _own(by_name):
    return {name: value for name, value in by_name.items() if name.startswith("output")}


def _same(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | np.generic) and isinstance(b, np.ndarray | np.generic):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
    return type(a) is type(b) and a == b
