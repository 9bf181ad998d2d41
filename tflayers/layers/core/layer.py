"""`Layer`, the base of every layer class, and the registry of class names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from tflayers.errors import Error
from tflayers.fingerprint import recorded_options
from tflayers.layers.core.checks import feature_of, own_axis
from tflayers.layers.core.properties import LayerProperties
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.options import Mismatch, Parsed
from tflayers.tensor import Data, Dim
from tflayers.tensor.axes import Axes

if TYPE_CHECKING:
    from tflayers.layers.core.build_context import BuildContext
    from tflayers.layers.core.infer_context import InferContext
    from tflayers.layers.core.value import Value

InputFormat = Literal["logical", "uniform", "own"]

State = dict[str, Any]
"""Tensors whose first axis is the batch. An axis that starts at size 0 may grow from step to step."""

LAYERS: dict[str, type[Layer]] = {}


@dataclass(frozen=True)
class LayerRef(Parsed):
    """An option that names another layer. `ctx.input(ref)` gives that layer's template or value."""

    name: str
    expected = "a layer's name"
    part: ClassVar[str | None] = None  # in a subclass: the sub-output that is meant

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, str):
            raise Mismatch
        return cls(value)


class ParamRef(LayerRef):
    """Stands for the value that `reuse_params` puts in the place of the parameter with this name."""


class LayerFinder(Protocol):
    def __call__(self, name: str, through_copies: bool, *, in_loops: bool = True) -> Layer | None:
        """The layer of that name, or None. It can look through copies and subnetworks, and leave out loops' layers."""


class SourcePart(LayerRef):
    """The sub-layer of that name of a layer's first source."""


class Layer(LayerProperties):
    """One entry of a network dict. `class MyLayer(Layer, name="my")` registers it; its fields are its options."""

    class_name: ClassVar[str] = ""

    takes: ClassVar[Literal["joined", "each", "pairs", "none"]] = "joined"
    """How `from` reaches the layer: as one source, joined on the feature axis; one by one; or not at all."""

    input_format: ClassVar[InputFormat] = "logical"
    """What `build` is given. "logical": axes in the template's order, and zeros in the padding. "uniform": axes in
    any order, anything in the padding, and all values padded or all packed. "own": values as they come."""

    prefers_packed: ClassVar[bool] = False
    """Whether the work per frame is heavy enough to pay for packing a padded source."""

    stream_obstacle: ClassVar[str | None] = "its class does not say which frames it reads. Give it a method reach()."
    """Why it cannot stream if it reads along time, and what to use instead. With None, it streams frame by frame."""

    def __init_subclass__(cls, name: str | None = None, aliases: tuple[str, ...] = ()) -> None:
        super().__init_subclass__()
        if name is None:
            return
        cls.class_name = name
        for key in (name.lower(), *aliases):
            # A user's class may be defined again, as when a config is loaded twice. Ours stay.
            if key in LAYERS and is_builtin(LAYERS[key]):
                raise Error(f"the layer class name {key!r} is taken by a built-in layer. Choose another.")
            LAYERS[key] = cls

    def infer(self, ctx: InferContext, /, *sources: Any, **_: Any) -> Data:
        """The output's template, from a `Data` for each source. Also declares parameters. Never uses TensorFlow."""
        if not sources:
            raise Error(f"{type(self).__name__} takes no source, so it must define infer()")
        first: Data = sources[0]
        return first

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """`build(ctx, *values)` returns the output: a tensor in the order of `ctx.out.dims`, or a `Value`."""
        raise Error(f"{type(self).__name__} must define build()")

    def reads_along(self, *sources: Any, **_: Any) -> Collection[Dim] | None:
        """The dims along which a result depends on other positions, or on its own index. None means any.

        A layer that does not read along time is frame-wise, and may be given frames packed into rows.
        """
        return None

    def reach(self, ctx: ReachContext, /, *sources: Any, **_: Any) -> Reach:
        """Which frames along `ctx.time` each output frame reads. By default `reads_along` decides: one, or all."""
        if self.stream_obstacle is None:
            return Reach()
        along = self.reads_along(*sources)
        is_frame_wise = along is not None and all(dim.is_static() for dim in along)
        return Reach() if is_frame_wise else Reach.everything(self.stream_obstacle)

    def source_part(self) -> str | None:
        """The sub-output of its sources that the layer reads, if not their main one."""
        return None

    def with_named_layers(self, find: LayerFinder) -> Layer:
        """The layer that takes this one's place, if an option's meaning depends on the layer that it names."""
        return self

    def further_refs(self) -> Collection[LayerRef]:
        """The layers that it reads, besides those that an option holds as a `LayerRef`."""
        return ()

    def first_state(self, ctx: BuildContext, /, *sources: Any, **_: Any) -> State:
        """For a layer that called `ctx.keeps_state()`: its first state, given the sources' templates."""
        return {}

    def step(self, ctx: BuildContext, state: State, /, *sources: Any, **_: Any) -> tuple[Any, State]:
        """One step of such a layer: its output and its next state. Step by step it must equal `build` over time."""
        raise Error(f"{type(self).__name__} keeps state, so it must define step()")

    def resume(self, ctx: BuildContext, state: State, /, *sources: Any, **_: Any) -> tuple[Any, State]:
        """For a `Reach` that resumes: as `step`, but on one or more frames of one sequence, which has no padding."""
        raise Error(f"the reach of {type(self).__name__} resumes, so it must define resume()")

    def idle_options(self) -> Mapping[str, str]:
        """The options that the others leave without effect, each with words to follow "has no effect"."""
        return {}

    def in_loop(self) -> Layer:
        """The layer that takes this one's place in the unit of a loop."""
        return self

    def initial_parts(self, part: str | None) -> tuple[float | LayerRef | str, ...]:
        """For such a layer: its output or sub-output before the first step, as equal pieces of the features.

        A string is the name of one of its parameters.
        """
        return ()

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        """What checkpoints call a parameter that `infer` declared, below the layer's scope."""
        return name

    def runs_users_code(self) -> bool:
        return super().runs_users_code() or not is_builtin(type(self))

    def recorded_options(self) -> dict[str, Any]:
        """What a checkpoint notes of the layer, so that a change which would alter its results is noticed."""
        return recorded_options(self) | ({} if is_builtin(type(self)) else {"build()": self.build})

    def followers(self) -> tuple[Layer, ...]:
        """Layers to apply to the output, such as an activation."""
        return ()


def idle_if(condition: object, where: str, *names: str) -> dict[str, str]:
    """A part of the result of `idle_options`."""
    return dict.fromkeys(names, where) if condition else {}


def is_builtin(cls: type) -> bool:
    return cls.__module__.startswith("tflayers.")


class Builtin(Layer):
    """A layer that masks for itself, and only where it must."""

    input_format: ClassVar[InputFormat] = "uniform"
    stream_obstacle: ClassVar[str | None] = (
        "it may read the whole time axis. Stream the layers before it, or use a window layer."
    )


class Pointwise(Builtin):
    """A layer in which no result depends on other positions of an axis."""

    def reads_along(self, *sources: Data) -> Collection[Dim] | None:
        return []


class AlongFeatures(Builtin):
    """A layer that reads all features of a frame, and no other frame."""

    def reads_along(self, *sources: Data) -> list[Dim]:
        return [feature_of(x)[0] for x in sources]


class AlongAxis(Builtin):
    """A layer that reads along the one axis that its option `axis` names."""

    axis: Axes

    def reads_along(self, x: Data) -> Collection[Dim]:
        return [own_axis(x, self.axis)]


class Identity(Builtin):
    """A layer that passes its source on as it is."""

    stream_obstacle = None
    input_format = "own"

    def is_identity(self) -> bool:
        return True

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x
