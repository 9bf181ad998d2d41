"""`Plan`: everything about a network that is known before TensorFlow loads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tflayers.compiler.traversal import reachable
from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import Error, show, suggest
from tflayers.layers.core.infer_context import ParamSpec
from tflayers.layers.core.layer import Layer, LayerRef, ParamRef
from tflayers.layers.loop import LoopResult, StepOf
from tflayers.layers.losses import Loss
from tflayers.tensor import Data, Dim


class Port(NamedTuple):
    """A node's output, or one of its sub-outputs."""

    node: int
    part: str | None = None


@dataclass(frozen=True)
class Node:
    """One step of the graph. A dict entry becomes several where it joins sources, drops out or activates."""

    path: str
    place: str  # how messages name it
    layer: Layer | None  # None for an input
    out: Data
    sources: tuple[Port, ...] = ()
    refs: Mapping[LayerRef, Port] = field(default_factory=dict)
    parts: Mapping[str, Data] = field(default_factory=dict)
    new_dims: tuple[Dim, ...] = ()  # the dynamic dims whose lengths it gives
    after: tuple[int, ...] = ()  # further nodes that must run first, mostly for the lengths of its dims
    branch: str | None = None  # the path of the cond branch that holds it
    params: Mapping[str, str] = field(default_factory=dict)  # its own name for a parameter -> the network's
    param_dropout: Mapping[str, float] = field(default_factory=dict)  # the rate, by its own name for a parameter
    param_noise: Mapping[str, float] = field(default_factory=dict)  # the standard deviation, in the same way
    recompute_scope: str | None = None  # that option of its entry, or of the outermost one around that
    finishes: bool = False  # whether a common option, such as `batch_norm`, has put it after the activation

    loop: str | None = None  # the innermost loop in which its value changes from step to step
    keeps_state: bool = False
    hoistable: bool = True
    mask: Port | None = None  # its state changes only at the steps where this is true
    feedback: Port | None = None  # for a loop's state: its next value, which may be a later node
    beam: str | None = None  # outside a loop: it has a value for each hypothesis of that loop

    @property
    def block(self) -> str:
        """The innermost branch or loop that builds it, or "" for the network itself. Inner ones have longer paths."""
        return max(self.branch or "", self.loop or "", key=len)

    @property
    def is_frame(self) -> bool:
        """Whether it is a loop's current frame of its source, which is outside."""
        return isinstance(self.layer, StepOf)

    @property
    def derived_params(self) -> list[str]:
        """The parameters that `reuse_params` has replaced by the values of other nodes."""
        return [ref.name for ref in self.refs if isinstance(ref, ParamRef)]

    @property
    def result_of(self) -> str | None:
        """The loop that must run to give its value."""
        return self.layer.loop if isinstance(self.layer, LoopResult) else None

    @property
    def ports(self) -> list[Port]:
        return [*self.sources, *self.refs.values(), *(port for port in (self.mask, self.feedback) if port)]

    @property
    def needs(self) -> list[int]:
        return [*(port.node for port in self.ports), *self.after]


@dataclass(frozen=True)
class Loop:
    """What decides a loop's steps. Its body is the nodes that name it as their `loop`.

    Its state is the nodes of the body that have a `feedback` or that `keeps_state`.
    """

    key: str  # what its nodes call it
    path: str  # of its layer
    place: str
    time: Dim  # the steps that each sequence takes
    frames: Port | None  # a value that has `frames_time`
    frames_time: Dim | None  # the frames that it steps through, if any. It may end before they do.
    hoists: bool
    back_prop: bool = True
    include_eos: bool = True  # whether the step that ends a sequence counts
    holds_state: bool = False  # whether an ended sequence's state must stay as it is

    start: Port | None = None  # whether a sequence takes the first step
    end: Port | None = None  # a sequence ends after the step at which this is `ends_on`
    ends_on: bool = True
    limit: Port | None = None  # each sequence's most steps
    choices: tuple[int, ...] = ()  # the nodes that prune its hypotheses, in their order
    scores: tuple[Port, ...] = ()  # what the choices that do not search add to a hypothesis's score
    within: str | None = None  # an earlier search, for each of whose hypotheses it runs
    outer: str | None = None  # the innermost loop around it
    branch: str | None = None  # the branch of a cond that holds it

    @property
    def choice(self) -> int | None:
        """The last of `choices`, whose beam is that of the loop's results."""
        return self.choices[-1] if self.choices else None

    @property
    def beam(self) -> str | None:
        """The search for whose hypotheses its results have a value."""
        return self.key if self.choices else self.within

    @property
    def free(self) -> bool:
        """Whether it must run before its lengths or its labels are known."""
        return self.time != self.frames_time or any(one is not None for one in (self.start, self.end, self.choice))

    @property
    def ports(self) -> list[Port]:
        own = (self.frames, self.start, self.end, self.limit)
        return [*filter(None, own), *map(Port, self.choices), *self.scores]


@dataclass(frozen=True)
class Objective:
    """A layer's loss."""

    path: str
    place: str
    loss: Loss
    scale: float
    output: Port
    logits: Port | None
    normalised: bool
    target: Port | None
    only_on_eval: bool
    agreements: tuple[tuple[Dim, Dim], ...]  # dims whose lengths each batch must show to be equal
    inputs: Mapping[LayerRef, Port]  # the layers that its options name
    spelling: Spelling | None = None  # of its target, if it counts words

    @property
    def ports(self) -> list[Port]:
        return [port for port in (self.logits or self.output, self.target, *self.inputs.values()) if port is not None]


@dataclass(frozen=True)
class ParamInfo:
    spec: ParamSpec
    layer: str
    trainable: bool
    l2: float
    device: str | None
    stored_as: tuple[str, tuple[str, ...]] | None  # for `load_on_init`: a checkpoint, and the names to try in it
    former_name: str
    frozen: bool = False  # not trainable, and no layer updates it either, as batch norm does its statistics
    learning_rate_multiplier: float = 1.0


class LowRankUpdate(NamedTuple):
    """Layers see a weight matrix plus `scale` times the product of the parameters `a` and `b`."""

    a: str
    b: str
    rank: int
    scale: float

    @classmethod
    def of(cls, weights: str, rank: int, alpha: float) -> LowRankUpdate:
        return cls(f"{weights}/lora_a", f"{weights}/lora_b", rank, alpha / rank)

    @property
    def factors(self) -> tuple[str, str]:
        return self.a, self.b


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `tflayers.infer`. `layers`, `params` and `warnings` are for users; the rest is the compiler's."""

    layers: Mapping[str, Data]
    params: Mapping[str, tuple[int, ...]]
    warnings: tuple[str, ...]

    behavior_version: int
    nodes: tuple[Node, ...]  # each after all that it needs in the same step; also those of layers that nothing needs
    ports: Mapping[str, Port]
    classes: Mapping[str, str]
    inputs: Mapping[str, int]  # extern_data key -> node
    targets: Mapping[str, str | None]  # layer -> the extern_data key of its target, or None if that is a layer
    loops: Mapping[str, Loop]
    objectives: tuple[Objective, ...]
    parameters: Mapping[str, ParamInfo]
    gaps: Mapping[Dim, int]
    dim_origins: Mapping[Dim, str]
    differs_in_search: bool
    # A parameter's name -> the name that older checkpoints have for it. Only for those that were renamed.
    former_param_names: Mapping[str, str]
    defaults: Mapping[str, object] = field(default_factory=dict)  # for the extern_data keys that a sequence may lack
    low_rank: Mapping[str, LowRankUpdate] = field(default_factory=dict)  # by the name of the weights
    refusal: str | None = None  # why the network cannot run in this mode. The plan is then that of the other mode.

    def __repr__(self) -> str:
        return f"Plan({len(self.layers)} layers, {self.num_params:,} parameters)"

    @property
    def num_params(self) -> int:
        return sum(map(math.prod, self.params.values()))

    @property
    def num_trainable(self) -> int:
        return sum(math.prod(one.spec.shape) for one in self.parameters.values() if one.trainable)

    @property
    def low_rank_factors(self) -> set[str]:
        return {name for update in self.low_rank.values() for name in update.factors}

    def template(self, port: Port) -> Data:
        return template_of(self.nodes, port)

    def port(self, name: str) -> Port:
        """The layer that a user asks for by name."""
        if self.refusal is not None:
            raise Error(self.refusal)
        if name not in self.ports:
            raise Error(f"there is no layer {show(name)} to compute. {suggest(name, self.ports)}")
        for index in self.needed([self.ports[name]]):
            if missing := [param for param in self.nodes[index].params.values() if param not in self.params]:
                raise Error(
                    f"the layer {name!r} needs the parameter {missing[0]!r}, which is not part of the network because "
                    f"no output or loss uses it. Give {name!r} the option 'is_output_layer': True."
                )
        return self.ports[name]

    def end_label(self, port: Port) -> int | None:
        """The label that ends the hypotheses at `port`, where their loop's `end` compares with one."""
        loop = self.loops.get(self.nodes[port.node].beam or "")
        if loop is None or loop.end is None:
            return None
        node = self.nodes[self.origin(loop.end).node]
        reads_labels = any(self.template(source).sparse for source in node.sources)  # and not the step's number
        return node.layer.constant_where(loop.ends_on) if node.layer and reads_labels else None

    def origin(self, port: Port) -> Port:
        """The value that `port` merely passes on outside training, or else `port`."""
        return [*origins(self.nodes, port)][-1]

    def needed(self, ports: Iterable[Port]) -> list[int]:
        """The nodes that these ports depend on, in order."""
        return sorted(reachable((port.node for port in ports), lambda index: self.nodes[index].needs))

    def params_of(self, nodes: Iterable[int]) -> list[str]:
        return sorted({name for index in nodes for name in self.nodes[index].params.values()})

    def needed_inputs(self, ports: Iterable[Port]) -> dict[str, Data]:
        needed = set(self.needed(ports))
        return {key: self.nodes[index].out for key, index in self.inputs.items() if index in needed}


def origins(nodes: Sequence[Node], port: Port) -> Iterator[Port]:
    """`port`, and then each value that it merely passes on outside training."""
    yield port
    while (node := nodes[port.node]).layer is not None and node.layer.is_identity():
        yield (port := node.sources[[None, *node.parts].index(port.part)])


def template_of(nodes: Sequence[Node], port: Port) -> Data:
    return nodes[port.node].out if port.part is None else nodes[port.node].parts[port.part]
