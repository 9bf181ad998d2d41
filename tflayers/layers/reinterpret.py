"""Layers that change what axes and values mean, and leave the values as they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import own_axis, with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.value import Value, swapped
from tflayers.options import Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import INT_TYPES, UNSET, Unset
from tflayers.tensor.dim import leaves, owned_dim, plain
from tflayers.tensor.rewriting import unaliased


def relabel_template(ctx: InferContext, x: Data, pairs: Mapping[Dim, Dim], *, cut: bool = False) -> Data:
    """`x` with new dims for old ones. A `Dim(None)` that nothing defines yet gets the old one's size or lengths."""
    for old, new in pairs.items():
        if batch_dim in (old, new):
            raise Error("the batch dim cannot be replaced, nor replace another")
        if new != old and new in pairs:
            raise Error(f"{new!r} cannot be replaced and replace another axis at once. Use two layers.")
        if new.is_dynamic() and leaves(new) == [new] and new not in ctx.known_dims:
            ctx.declared.new_dims.append(new)
            if old.dimension is not None:
                ctx.declared.sizes[new] = old.dimension
        elif old.dimension and new.dimension and (old.dimension < new.dimension if cut else plain(old) != plain(new)):
            raise Error(f"the axis {old} of {x} cannot become {new!r}: the sizes differ")
    return with_batch_if_dynamic(x.replacing(pairs))


def relabel(ctx: BuildContext, x: Value, pairs: Mapping[Dim, Dim], *, cut: bool = False) -> Value:
    for old, new in pairs.items():
        if new in ctx.new_dims:
            ctx.set_lengths(new, ctx.lengths(old))
        elif (is_same := plain(old) == plain(new)) or plain(unaliased(old)) == plain(unaliased(new)):
            x = x if is_same else ctx.layout.padded(x)  # an alias packs its frames in its own way
            x = x.like(x.tensor, swapped(x.dims, old, new), fill=x.fill)
            continue
        elif cut:
            have, want = ctx.lengths(old), ctx.lengths(new)
            ctx.require(have >= want, "the source has ", have, " frames, too few to be cut to the base's ", want, "")
        else:
            ctx.require_same_lengths(old, new, "the result", f"the Dim {new.name!r}", "Give the axis a new Dim.")
        x = ctx.layout.remap(x, old, new)
    return x


class Relabel(Builtin):
    """What the compiler puts after a layer whose output dims the user names."""

    stream_obstacle = None
    input_format = "own"

    pairs: Mapping[Dim, Dim] = option("The new dim for each old one.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return relabel_template(ctx, x, self.pairs)

    def is_identity(self) -> bool:
        return True

    def renamed_dims(self) -> Mapping[Dim, Dim]:
        return self.pairs

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return relabel(ctx, x, self.pairs)


class ReinterpretDataLayer(Builtin, name="reinterpret_data"):
    """Changes how a tensor is described: its lengths, its dims, which axes are time and features, or its classes."""

    stream_obstacle = None
    input_format = "own"

    size_base: LayerRef | None = option(
        "A layer whose time dim the output takes. The source is cut to that layer's lengths.", default=None
    )
    set_dim_tags: Mapping[Axes, Dim] | tuple[tuple[Axes, Dim], ...] | None = option(
        "A new Dim for each axis named. The lengths must agree.", default=None
    )
    set_axes: Mapping[Literal["T", "F"], Axes | None] | None = option(
        "Chooses which axis is time and which holds the features.", default=None
    )
    switch_axes: Literal["tf", "ft"] | None = option("Exchanges the roles of time and features.", default=None)
    batch_dim_base: LayerRef | None = option("No effect: there is only one batch dim.", default=None, recorded=False)
    set_sparse: bool | None = option("Whether the values are class indices.", default=None)
    set_sparse_dim: PositiveInt | Dim | None = option("The number of classes.", default=None)
    increase_sparse_dim: Offset | None = option("Adds to the number of classes.", default=None)
    enforce_batch_major: bool = option(
        "Makes the batch the first axis, for options that count axes by number and for `eval`.", default=False
    )
    enforce_time_major: bool = option(
        "Makes the source's time the first axis, for options that count axes by number and for `eval`.", default=False
    )

    def _named(self, x: Data) -> dict[Dim, Dim]:
        return {own_axis(x, axis): dim for axis, dim in dict(self.set_dim_tags or {}).items()}

    def infer(self, ctx: InferContext, x: Data) -> Data:
        with in_option("set_dim_tags"):
            out = relabel_template(ctx, x, self._named(x))
        if self.size_base:
            out = relabel_template(ctx, out, _time_pair(out, ctx.input(self.size_base)), cut=True)
        roles = {role: None if axis is None else own_axis(out, axis) for role, axis in (self.set_axes or {}).items()}
        if self.switch_axes:
            with in_option("switch_axes"):
                roles.setdefault("T", own_axis(out, "F"))
                roles.setdefault("F", own_axis(out, "T"))
        classes = self._classes(ctx, x)
        time = roles.get("T", out.time_dim)
        feature: Dim | Unset | None = roles.get("F", UNSET if x.sparse or out.feature_dim == time else out.feature_dim)
        dims = list(out.dims)
        if self.enforce_batch_major and self.enforce_time_major:
            raise Error("'enforce_batch_major' and 'enforce_time_major' exclude each other")
        if self.enforce_batch_major or self.enforce_time_major:
            dims.sort(key=lambda dim: dim != (batch_dim if self.enforce_batch_major else out.time_dim or time))
        time = None if time == feature else time
        return Data(x.name, dims, x.dtype, feature_dim=None if classes else feature, sparse_dim=classes, time_dim=time)

    def renamed_dims(self) -> Mapping[Dim, Dim]:
        return {}  # which they are depends on the source, so a pass finds them gone

    def _classes(self, ctx: InferContext, x: Data) -> Dim | None:
        sized = self.set_sparse_dim is not None or self.increase_sparse_dim is not None
        if not ((x.sparse or sized) if self.set_sparse is None else self.set_sparse):
            if sized:
                raise Error("a number of classes is given, but 'set_sparse' is False")
            return None
        if x.dtype not in (*INT_TYPES, "bool"):
            name = (
                "set_sparse" if self.set_sparse else "set_sparse_dim" if self.set_sparse_dim else "increase_sparse_dim"
            )
            raise Error(f"option {name!r}: {x.name!r} {x} must hold whole numbers. Put a cast layer after it.")
        given = self.set_sparse_dim
        classes = ctx.new_dim(given, "classes") if isinstance(given, int) else given or x.sparse_dim
        return (classes or owned_dim(None, ctx.path, "classes")) + (self.increase_sparse_dim or 0)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        named = self._named(x.data)
        y = relabel(ctx, x, named)
        if self.size_base:
            y = relabel(ctx, y, _time_pair(x.data.replacing(named), ctx.input(self.size_base).data), cut=True)
        return y


def _time_pair(x: Data, base: Data) -> dict[Dim, Dim]:
    with in_option("size_base"):
        return {find_axis(x, "T"): find_axis(base, "T")}
