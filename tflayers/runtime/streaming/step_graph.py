"""All that one call of a stream computes: the network's step, perhaps with features before it and a search after it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming.plan import StreamPlan
from tflayers.compiler.streaming.search import plan_search_stream
from tflayers.layers.core.build_context import Check, Trace
from tflayers.layers.core.target import Target
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.runtime.batch import Signature
from tflayers.runtime.streaming.features import ChunkFeatures
from tflayers.runtime.streaming.search import ChunkSearch, chunk_search
from tflayers.runtime.streaming.state import Slot, slots_of, stand_in_trace, trace_for
from tflayers.runtime.streaming.step import Step
from tflayers.tensor.data import outer_order

SAMPLES = Signature("samples", (None,), "float32")
SEARCH_RESULTS = (
    Signature("labels", (None,), "int32"),
    Signature("label_frames", (None,), "int64"),
    Signature("label_probabilities", (None,), "float32"),
    Signature("frame_count", (), "int64"),
)

_STARTED = "search"  # the key of the last slot

Slotted = Mapping[Hashable, "tf.Tensor"]


@dataclass(frozen=True)
class StepGraph:
    """With a search, the outputs are `SEARCH_RESULTS` and then the frames that it has read.

    The last slot then says whether the search has begun. Setting it to zero again restarts only the search.
    """

    stream: StreamPlan
    search: ChunkSearch | None = None
    features: ChunkFeatures | None = None

    @classmethod
    def searching(cls, plan: Plan, layer: str) -> StepGraph:
        return cls(plan_search_stream(plan, layer), chunk_search(plan, layer))

    @property
    def inputs(self) -> list[Signature]:
        return [SAMPLES] if self.features else [Signature.of(key, data) for key, data in self.stream.inputs.items()]

    @property
    def outputs(self) -> list[str]:
        if self.search is None:
            return list(self.stream.outputs)
        encoded = (f"encoded_{n}" if n else "encoded" for n in range(len(self.search.ports)))
        return [*(one.name for one in SEARCH_RESULTS), *encoded]

    @property
    def nodes(self) -> list[int]:
        return [*self.stream.nodes, *self.stream.inner, *(self.search.nodes if self.search else ())]

    @functools.cached_property
    def slots(self) -> dict[Hashable, Slot]:
        slots = slots_of(self.stream)
        if self.features:
            slots |= {("features", name): slot for name, slot in self.features.slots.items()}
        if self.search:
            with tf.Graph().as_default():
                first = self.search.first_state(stand_in_trace(self.stream, self.search.nodes))
            slots |= {
                ("search", name): Slot("state of the search", tuple(x.shape), x.dtype.name) for name, x in first.items()
            }
            slots[_STARTED] = Slot("whether the search has begun", (1,), "int32")
        return slots

    def build(
        self,
        params: Mapping[str, tf.Tensor],
        target: Target,
        chunks: Sequence[tf.Tensor],
        last: tf.Tensor,
        state: Sequence[tf.Tensor],
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], Sequence[Check]]:
        """The outputs, the next state, and the conditions on the data."""
        stream, before, after = self.stream, dict(zip(self.slots, state, strict=True)), dict[Hashable, "tf.Tensor"]()
        if self.features:
            own = {name: before["features", name] for name in self.features.slots}
            frames, own = self.features.resume(own, chunks[0], last)
            after |= {("features", name): x for name, x in own.items()}
            chunks = [tf.reshape(frames, [1, -1, *stream.inputs[stream.clock].shape[1:]])]
        trace = trace_for(stream, params, target)
        step = Step(stream, trace, dict(zip(stream.inputs, chunks, strict=True)), last, before)
        outputs, after = step.outputs, after | step.next_state
        if self.search:
            found, searched = _searched(self.search, stream.plan, trace, step, before)
            outputs, after = [*found, *outputs], after | searched
        return outputs, [after[key] for key in self.slots], trace.checks


def _searched(
    search: ChunkSearch, plan: Plan, trace: Trace, step: Step, before: Slotted
) -> tuple[list[tf.Tensor], dict[Hashable, tf.Tensor]]:
    has_begun = before[_STARTED][0] > 0
    state = {name: tf.where(has_begun, before["search", name], x) for name, x in search.first_state(trace).items()}
    templates = map(plan.template, search.ports)
    frames = [Value(x, data, outer_order(data)) for x, data in zip(step.outputs, templates, strict=True)]
    found, state = search.resume(trace, state, frames)
    span = step.span(search.ports[0])
    results = found.labels, tf.cast(found.frames, tf.int64) + span[0], found.probabilities, span[1]
    after: dict[Hashable, tf.Tensor] = {("search", name): x for name, x in state.items()}
    return [x[None] for x in results], after | {_STARTED: tf.maximum(before[_STARTED], 1)}
