"""Works out each value's receptive field, look-ahead and frame rate, and what keeps it from streaming."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tflayers.compiler.dependencies import Dependencies, reads_of
from tflayers.compiler.optimize import decided
from tflayers.compiler.plan import Loop, Node, Plan, Port, origins
from tflayers.compiler.streaming.timing import ReceptiveField, Timing, common_field, common_timing
from tflayers.errors import Error, located, show
from tflayers.layers.core.layer import is_builtin
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.loop import Stacked
from tflayers.layers.target_labels import TargetLabel, TargetLabels
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import dynamic_dims, spell
from tflayers.tensor.dim import plain
from tflayers.tensor.rewriting import as_staircase, substituted, unaliased
from tflayers.users_code import run_users_code


class Flow(NamedTuple):
    """A value that streams has a timing, or else is the same for the whole stream. Any other has an obstacle."""

    field: ReceptiveField | None = None
    timing: Timing | None = None
    clock: str | None = None  # the data key whose frames the field and the timing count
    obstacle: str | None = None
    at_end: bool = False  # a last state, which is no obstacle until a layer reads it

    @property
    def is_constant(self) -> bool:
        return self.timing is None and self.obstacle is None


class Stage(NamedTuple):
    """How a node with frames runs in a stream."""

    reach: Reach
    fed: Timing  # that of the frames which it is given
    made: Timing
    expected: Dim | None = None  # a length that only the end of the stream can show it to have


def lengths_key(dim: Dim) -> Dim:
    return plain(unaliased(dim))


def time_of(data: Data) -> Dim | None:
    dims = dynamic_dims(data)
    return dims[0] if len(dims) == 1 else None


class Flows:
    """`of` holds every port outside loops, and `stages` each node that streams and has frames."""

    def __init__(self, plan: Plan, wanted: Iterable[Port] = ()) -> None:
        self.plan = plan = decided(plan, range(len(plan.nodes)))
        self.reads = reads_of(plan, wanted)
        self.of: dict[Port, Flow] = {}
        self.stages: dict[int, Stage] = {}
        self._first_with: dict[Dim, Flow] = {}
        for index, reads in self.reads.items():
            if not all(port in self.of for port in reads.ports):
                continue  # it updates a batch norm that an export has folded away
            node = plan.nodes[index]
            flow = self._input(node) if node.layer is None else self._layer(index, node, reads)
            for part, data in ((None, node.out), *node.parts.items()):
                self.of[Port(index, part)] = own = self._output(index, part, data, flow)
                if own.field is not None and (time := time_of(data)) is not None:
                    self._first_with.setdefault(lengths_key(time), own)

    def _input(self, node: Node) -> Flow:
        if (time := time_of(node.out)) is None:
            return Flow(obstacle=_several_axes(node, node.out))
        return self._first_with.get(lengths_key(time), Flow(ReceptiveField(), Timing(), node.path))

    def _layer(self, index: int, node: Node, reads: Dependencies) -> Flow:
        given = [self.of[port] for port in reads.ports]
        timed = [port for port in reads.ports if self.of[port].field is not None]
        time, obstacle = time_of(node.out), self._inherited(node, reads.ports) or self._randomness(index, reads)
        counted = Flow() if time is None else self._counted(time)
        if not timed and counted.field is None:
            unknown = time and f"{node.place}: a stream cannot count the frames of {time}. Read a layer that has them."
            return Flow(obstacle=obstacle or unknown)
        flows = [self.of[port] for port in timed] or [counted]
        source_time = time_of(self.plan.template(timed[0])) if timed else time
        assert source_time is not None
        reach = _fitted(self._reach(node, reads, source_time), node, source_time)
        if mismatch := _mismatch(flows):
            reach = Reach.everything(reach.obstacle or mismatch)
        own = reach.obstacle and f"{node.place}: {reach.obstacle}"
        obstacle = obstacle or flows[0].obstacle or own
        field = common_field(flow.field for flow in flows if flow.field).through(reach)
        if reach.before is reach.after is None or any(flow.obstacle and not flow.field for flow in given):
            unlimited = counted.field and ReceptiveField(counted.field.step, math.inf, math.inf, math.inf)
            return Flow(unlimited, None, counted.clock, obstacle)
        if obstacle:
            return Flow(field.in_chunks(reach.chunk, waits=True), None, flows[0].clock, obstacle)
        ready = common_timing(flow.timing for flow in flows if flow.timing)
        fed = ready._replace(pace=ready.pace.in_chunks(reach.chunk))
        field = field.in_chunks(reach.chunk, waits=fed != ready)
        timing = fed.through(reach)
        expected = counted.timing.length if counted.timing and _renames(node) else None
        self.stages[index] = Stage(reach, fed, timing, None if expected == timing.length else expected)
        return Flow(field, timing, flows[0].clock)

    def _counted(self, time: Dim) -> Flow:
        """For a value that has this dim but reads no frame: each of its own is ready as soon as it is sure to exist."""
        base, steps = as_staircase(lengths_key(time))
        flow = self._first_with.get(lengths_key(time))
        if flow is None and (flow := self._first_with.get(base)) and flow.field:
            field, timing = flow.field, flow.timing
            for stride, factor, extra in (
                (steps.run, steps.slope, steps.phase - steps.run + 1),
                (1, steps.height, steps.offset),
            ):
                reach = Reach(before=extra, after=-extra, stride=stride, factor=factor, extra=extra)
                field, timing = field.through(reach), timing and timing.through(reach)
            if timing and flow.timing:  # the two steps leave out the staircase's floor
                timing = timing._replace(length=substituted(lengths_key(time), {base: flow.timing.length}))
            flow = flow._replace(field=field, timing=timing)
        if flow is None or flow.field is None:
            return Flow()
        return flow._replace(field=flow.field._replace(before=-math.inf, after=-math.inf))

    def _output(self, index: int, part: str | None, data: Data, flow: Flow) -> Flow:
        node = self.plan.nodes[index]
        if time_of(data) is not None or (flow.is_constant and not dynamic_dims(data)):
            return flow
        if flow.obstacle or dynamic_dims(data):
            return Flow(obstacle=flow.obstacle or _several_axes(node, data))
        if self.stages[index].reach.constant_parts:
            return Flow()
        late = f"{node.place}: {data.name!r} is known only once the sequence has ended. Keep the time axis."
        return Flow(obstacle=late, at_end=part is not None)

    def _inherited(self, node: Node, ports: Sequence[Port]) -> str | None:
        for port in ports:
            if self.of[port].at_end:
                return (
                    f"{node.place}: it reads {self.plan.template(port).name!r}, which is known only once the sequence "
                    f"has ended. Read the frames of {self.plan.nodes[port.node].path!r} instead."
                )
            if self.of[port].obstacle:
                return self.of[port].obstacle
        return None

    def _randomness(self, index: int, reads: Dependencies) -> str | None:
        for node in (self.plan.nodes[other] for other in (index, *reads.inner)):
            if node.layer is not None and node.layer.is_random(training=False):
                fix = "Remove 'dropout_on_forward', or put a random layer in a cond on the train flag."
                return f"{node.place}: its random numbers would depend on the chunks. {fix}"
        return None

    def _reach(self, node: Node, reads: Dependencies, time: Dim) -> Reach:
        layer = node.layer
        assert layer is not None
        if node.result_of is not None:
            return self._loop_reach(node, self.plan.loops[node.result_of], reads)
        ctx = ReachContext(node.path, self.plan.behavior_version, time, node.out)
        with located(node.place):
            reach = run_users_code("reach()", lambda: layer.reach(ctx, *map(self.plan.template, node.sources)))
            if not isinstance(reach, Reach):
                raise Error(f"reach() must return a Reach, not {show(reach)}")
        return reach

    def _loop_reach(self, node: Node, loop: Loop, reads: Dependencies) -> Reach:
        if not isinstance(node.layer, Stacked):
            return Reach.everything(f"{node.out.name!r} is known only once the loop has ended. Read its steps instead.")
        # Outside search a choice just repeats its target, which is not what anyone wants of a stream.
        passed = (self.plan.nodes[port.node] for port in origins(self.plan.nodes, node.sources[0]))
        if loop.free or any(isinstance(one.layer, TargetLabel | TargetLabels) for one in passed):
            return Reach.everything(
                f"the loop {loop.path!r} decides its own labels or steps. Stream its encoder, or use 'ctc'."
            )
        if whole := [port for port in reads.whole if not self.of[port].is_constant]:
            return Reach.everything(
                f"each step of the loop {loop.path!r} reads all of {self.plan.template(whole[0]).name!r}. "
                "Give that to the loop frame by frame (as its 'from', or as 'xs'), or stream the layers before it."
            )
        if loop.time.is_static():  # its steps are not the stream's
            return Reach.everything(f"the loop {loop.path!r} runs along {loop.time!r}, and reads all of the time axis")
        inner = [self.plan.nodes[index] for index in reads.inner]
        return Reach(before=None if any(one.keeps_state or one.feedback for one in inner) else 0, resumes=True)


def _renames(node: Node) -> bool:
    return node.layer is not None and node.layer.renamed_dims() is not None


def _fitted(reach: Reach, node: Node, source_time: Dim) -> Reach:
    """`reach`, with the obstacles that it does not state itself."""
    if reach.obstacle:
        return reach
    time = time_of(node.out)
    if reach.after is None:
        return replace(reach, obstacle="it reads all later frames")
    if reach.before is None and not reach.resumes:
        return replace(reach, obstacle="it reads all earlier frames. Let it resume, or limit 'before' in reach().")
    made = reach.out_dim(lengths_key(source_time))
    if time is not None and not _renames(node) and lengths_key(time) != made:
        fix = "" if node.layer is None or is_builtin(type(node.layer)) else " Correct its reach()."
        return Reach.everything(f"a stream would give it {made} frames, but it has {time}.{fix}")
    return reach


def _mismatch(flows: Sequence[Flow]) -> str | None:
    for other in flows[1:]:
        if other.clock != flows[0].clock:
            return separate_clocks(flows[0].clock, other.clock)
        if other.field and flows[0].field and other.field.step != flows[0].field.step:
            return "it reads layers of different frame rates. Bring them to one with pool or resize."
    return None


def separate_clocks(first: str | None, second: str | None) -> str:
    return f"the keys {first!r} and {second!r} each have their own time axis. Give them one Dim in extern_data."


def _several_axes(node: Node, data: Data) -> str | None:
    if len(dims := dynamic_dims(data)) < 2:
        return None
    return (
        f"{node.place}: {data} has the dynamic axes {spell(dims)}, and a stream has one. "
        "For attention, use self_attention with 'attention_left_only' or 'chunk_size', or a window layer, or "
        "rf.CausalSelfAttention with its default state and att_dropout_broadcast=False."
    )
