"""What a layer may ask and declare while its template is inferred."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tflayers.errors import Error, show
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import LayerRef
from tflayers.options import convert_option
from tflayers.tensor import Data, Dim
from tflayers.tensor.dim import alias, owned_dim

# TensorFlow indexes many kernels with int32.
_MAX_PARAM_SIZE = 2**31 - 1


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]
    init: Initializer
    dtype: str = "float32"
    statistic: bool = False  # updated by the layer, never by a gradient
    stored_as: str | None = None


@dataclass(frozen=True)
class OutputHints:
    """What the common options say of the output. Layers that can choose follow it; the rest are checked against it."""

    size: int | None = None  # n_out, or out_type's dim
    dim: Dim | None = None
    target_size: int | None = None
    out_type: Any = None
    out_shape: tuple[Dim, ...] | None = None
    target_classes: int | None = None  # `target_size` without what a loss adds


@dataclass
class Declared:
    """Everything that one `infer` call declared."""

    params: dict[str, ParamSpec] = field(default_factory=dict)
    sub_outputs: dict[str, Data] = field(default_factory=dict)
    new_dims: list[Dim] = field(default_factory=list)
    renames: dict[Dim, Dim] = field(default_factory=dict)
    renamed_by: list[str] = field(default_factory=list)  # the options that ask for `renames`
    out_dim_for: Dim | None = None
    sizes: dict[Dim, int] = field(default_factory=dict)  # for each `Dim(None)` that was given to a static axis
    keeps_state: bool = False
    hoistable: bool = True
    gaps: dict[Dim, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class InferContext:
    """Given to `Layer.infer`."""

    path: str
    behavior_version: int
    wanted: OutputHints = OutputHints()
    inputs: Mapping[LayerRef, Data] = field(default_factory=dict)
    known_dims: Mapping[Dim, str] = field(default_factory=dict)  # dynamic dim -> what gives its lengths
    in_loop: bool = False  # if so, the templates are those of one step, without the loop's time
    in_body: bool = False  # of a while_loop, where only a layer that says so keeps state of its own
    declared: Declared = field(default_factory=Declared)

    def input(self, ref: LayerRef) -> Data:
        """The template of the layer that an option names."""
        return self.inputs[ref]

    def param(
        self,
        name: str,
        shape: Sequence[int],
        init: Any = 0.0,
        *,
        dtype: str = "float32",
        statistic: bool = False,
        stored_as: str | None = None,
    ) -> None:
        """Declares the parameter `<layer>/<name>`. `init` is anything that `forward_weights_init` takes.

        Checkpoints have it under `stored_as`, if that is given, but may also have it under `name`.
        """
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise Error(f"the parameter {name!r} needs static sizes from 1, but has the shape {show(tuple(shape))}")
        if math.prod(shape) > _MAX_PARAM_SIZE:
            raise Error(f"the parameter {name!r} of shape {tuple(shape)} has more than {_MAX_PARAM_SIZE:,} values")
        initializer: Initializer = convert_option("init", init, Initializer)
        initializer.check(name, tuple(shape))
        self.declared.params[name] = ParamSpec(tuple(shape), initializer, dtype, statistic, stored_as)

    def out_feature(self) -> Dim:
        """The output's feature dim, as `n_out`, `out_dim` or the target gives it."""
        if self.wanted.dim is not None:
            if not self.wanted.dim.is_static():
                raise Error(f"option 'out_dim' must be a static Dim, not {self.wanted.dim!r}")
            return self.wanted.dim
        if (size := self.wanted.size or self.wanted.target_size) is None:
            raise Error("the option 'n_out' is missing. Give the number of output features, or a 'target' that has it.")
        return self.new_dim(size, "feature")

    def new_dim(self, size: int | None, role: str) -> Dim:
        """An axis of this layer's own. For a dynamic one, `build` must call `ctx.set_lengths`."""
        dim = owned_dim(size, self.path, role)
        if size is None:
            self.declared.new_dims.append(dim)
        return dim

    def warn(self, message: str) -> None:
        """Reports something that is legal but probably not meant."""
        self.declared.warnings.append(message)

    def keeps_state(self, *, hoistable: bool = True) -> None:
        """Says, inside a loop, that the layer reads along the loop's time. It then runs by `step`.

        If it is `hoistable` and no cycle holds it, `build` runs instead, once, on sources that have the loop's time as
        their time dim. `ctx.out` then has that dim too.
        """
        self.declared.keeps_state, self.declared.hoistable = True, hoistable

    def distinct(self, dim: Dim, others: Sequence[Dim]) -> Dim:
        return alias(dim, self.path) if dim in others else dim

    def sub_output(self, name: str, data: Data) -> None:
        self.declared.sub_outputs[name] = data

    def rename(self, dims: Sequence[Dim], given: Dim | Sequence[Dim] | None, option: str) -> None:
        """Replaces output dims by the user's own Dim objects, which that option gives."""
        if given is None:
            return
        given = (given,) if isinstance(given, Dim) else given
        if len(given) != len(dims):
            raise Error(f"option {option!r} must hold {len(dims)} dims, one for each axis, but holds {len(given)}")
        self.declared.renamed_by.append(option)
        self.declared.renames.update((old, new) for old, new in zip(dims, given, strict=True) if old != new)

    def rename_to_out_dim(self, dim: Dim) -> None:
        """For layers whose `out_dim` option names the axis that they make, not the features."""
        self.declared.out_dim_for = dim

    def keep_apart(self, dim: Dim, frames: int) -> None:
        """Asks for that many free frames between sequences wherever `dim` is packed."""
        if dim.is_dynamic():
            self.declared.gaps[dim] = max(frames, self.declared.gaps.get(dim, 0))
