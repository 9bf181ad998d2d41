"""Matrix multiplication of two layers over any of their axes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from tflayers.errors import Error, in_option
from tflayers.layers.containers import Composite, Spec
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float, need_same_dtype, own_axes
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, without
from tflayers.layers.gather import GatherLayer
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import UNSET, Unset, batch_first, spell
from tflayers.tensor.dim import alias, owned_dim, plain
from tflayers.tensor.matching import match_dims

_LABELS = LayerRef("labels")


@dataclass(frozen=True)
class _Contraction:
    reduced: tuple[Dim, ...]  # as the first source has them
    second: dict[Dim, Dim]  # what each dim of the second source is called in the matrix multiplication
    out: tuple[Dim, ...]
    by_size: tuple[Dim, ...]  # the first source's static dims whose partner is another dim


class DotLayer(Builtin, name="dot"):
    """Multiplies two sources and sums over some axes, like a batched matrix multiplication or `einsum`.

    The output has the axes that both sources share, then `var1`, then `var2`. Below behavior_version 3 the defaults are
    `red1=-1`, `red2=-2`, `var1=-2` and `var2=-1`. To sum over the class Dim of a sparse source is a `gather`.
    """

    takes = "each"

    reduce: Axes | None = option("The axes to sum over, in both sources.", default=None)
    red1: Axes | Unset | None = option("The first source's axes to sum over, instead of `reduce`.", default=UNSET)
    red2: Axes | Unset | None = option("The second source's axes to sum over, instead of `reduce`.", default=UNSET)
    var1: Axes | Unset | None = option(
        "The output's axes that come only from the first source. By default, those that the second lacks.",
        default=UNSET,
    )
    var2: Axes | Unset | None = option("The output's axes that come only from the second source.", default=UNSET)
    add_var2_if_empty: bool | None = option(
        'Adds an axis of size 1 if `var2` is empty. On by default below behavior_version 3, unless `var2` is "auto", '
        "or is left out beside `reduce`.",
        default=None,
    )
    use_mask: bool = option("No effect: padding never counts.", default=True, recorded=False)

    debug: bool = option("No effect: `tflayers check` prints all shapes.", default=False, recorded=False)

    def _lookup(self, *sources: Data) -> tuple[int, GatherLayer] | None:
        """If it sums over the classes of a sparse source: which source that is, and what it does to the other."""
        given = [self.reduce if red is UNSET else red for red in (self.red1, self.red2)]
        for index, x in enumerate(sources):
            if x.sparse and given[index] in (x.sparse_dim, (x.sparse_dim,)) and (axis := given[1 - index]) is not None:
                return index, GatherLayer(axis=axis, position=_LABELS)
        return None

    def _contraction(self, path: str, behavior_version: int, a: Data, b: Data) -> _Contraction:
        if behavior_version < 3 and self.reduce is not None and (self.var1, self.var2) == (UNSET, UNSET):
            with contextlib.suppress(Error):  # where the old defaults do not fit, the axes are matched
                explicit = DotLayer(reduce=self.reduce, red1=self.red1, red2=self.red2, var1=-2, var2=-1)
                return explicit._contraction(path, behavior_version, a, b)
        old = behavior_version < 3 and self.reduce is None
        if self.reduce is not None and (self.red1, self.red2) != (UNSET, UNSET):
            raise Error("give 'reduce', or 'red1' and 'red2', but not both")
        if not old and self.reduce is None and UNSET in (self.red1, self.red2):
            raise Error("the option 'reduce' is missing. Give it, or 'red1' and 'red2'.")

        if "auto" in (self.reduce, self.red1, self.red2):
            raise Error("only 'var1' and 'var2' can be \"auto\". Name the axes to sum over.")

        def axes(name: str, x: Data, given: Axes | Unset | None, default: Axes | None) -> tuple[Dim, ...]:
            with in_option(name):
                return own_axes(x, default if given is UNSET else None if given == "auto" else given)

        red1 = axes("red1", a, self.red1, -1 if old else self.reduce)
        red2 = axes("red2", b, self.red2, -2 if old else self.reduce)
        var1, var2 = axes("var1", a, self.var1, -2 if old else None), axes("var2", b, self.var2, -1 if old else None)
        if list(map(plain, red1)) != list(map(plain, red2)):
            raise Error(
                f"the axes to sum over differ: {spell(red1)} of {a.name!r} {a}, {spell(red2)} of {b.name!r} {b}"
            )
        if set(red1) & set(var1) or set(red2) & set(var2):
            raise Error("an axis cannot be both summed over and kept. Check 'red1', 'red2', 'var1' and 'var2'.")
        rest1, rest2 = a.with_dims(without(a.dims, *red1, *var1)), b.with_dims(without(b.dims, *red2, *var2))
        pairs = match_dims(rest2, rest1)
        only1, only2 = without(rest1.dims, batch_dim, *pairs.values()), without(rest2.dims, batch_dim, *pairs)
        for name, given, x, only in (("var1", self.var1, a, only1), ("var2", self.var2, b, only2)):
            if only and given not in (UNSET, "auto"):
                raise Error(
                    f"the axis {only[0]} of {x.name!r} {x} has no partner in the other source. Add it to {name!r}."
                )
        common = [dim for dim in rest1.dims if dim not in only1]
        common = [batch_dim, *common] if batch_dim in b.dims and batch_dim not in common else common
        own = {dim: alias(dim, path) if dim in a.dims else dim for dim in (*var2, *only2)}
        out = [*common, *var1, *only1, *own.values()]
        adds_axis = behavior_version < 3 and self.var2 not in (UNSET, "auto")
        if not own and (adds_axis if self.add_var2_if_empty is None else self.add_var2_if_empty):
            out.append(owned_dim(1, path, "feature"))
        second = {batch_dim: batch_dim} | pairs | own | dict(zip(red2, red1, strict=True))
        by_size = tuple(dim for other, dim in pairs.items() if dim != other and dim.is_static())
        return _Contraction(red1, second, tuple(out), by_size)

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if len(sources) != 2:
            raise Error(f"dot takes two sources, but 'from' gives {len(sources)}")
        if lookup := self._lookup(*sources):
            return lookup[1].infer(replace(ctx, inputs={_LABELS: sources[lookup[0]]}), sources[1 - lookup[0]])
        need_float(sources[0])
        need_same_dtype(sources)
        contraction = self._contraction(ctx.path, ctx.behavior_version, *sources)
        if contraction.by_size and ctx.behavior_version >= 14 and {self.var1, self.var2} <= {UNSET, "auto"}:
            ctx.warn(
                f"it matches the axis {contraction.by_size[0]} of {sources[0].name!r} {sources[0]} with one of "
                f"{sources[1].name!r} {sources[1]} only by size, where RETURNN may take every pair of both. "
                "Give 'var1' and 'var2': with these axes for every pair, or without them to match."
            )
        return Data(ctx.path, contraction.out, sources[0].dtype)

    def reach(self, ctx: ReachContext, a: Data, b: Data) -> Reach:
        if lookup := self._lookup(a, b):
            return lookup[1].reach(ctx, (b, a)[lookup[0]])
        if all(dim.is_static() for dim in self._contraction(ctx.path, ctx.behavior_version, a, b).reduced):
            return Reach()
        return Reach.everything("it sums over the whole time axis. Sum over the axis of a window layer instead.")

    def build(self, ctx: BuildContext, a: Value, b: Value) -> Value:
        if lookup := self._lookup(a.data, b.data):
            return lookup[1].build(replace(ctx, inputs={_LABELS: (a, b)[lookup[0]]}), (b, a)[lookup[0]])
        contraction = self._contraction(ctx.path, ctx.behavior_version, a.data, b.data)
        if any(dim.is_dynamic() for dim in contraction.reduced):
            a, b = ctx.layout.masked(a), ctx.layout.masked(b)
        b = b.like(b.tensor, [contraction.second[dim] for dim in b.dims])
        y = ctx.shared_einsum(a, b, batch_first(dim for dim in contraction.out if dim in (*a.dims, *b.dims)))
        return ctx.value(y.spread_over(contraction.out), contraction.out)


class DotAttentionLayer(Composite, name="dot_attention"):
    """Attention with the source as the query: a `dot`, a `softmax_over_spatial` and a `generic_attention`."""

    base: str = option("The layer with the values.")
    base_ctx: str = option("The layer with the keys, which have as many features as the source.")
    energy_factor: float | None = option("Multiplies the dot products.", default=None)

    def network(self) -> dict[str, Spec]:
        return {
            "energy": {"class": "dot", "from": [f"base:{self.base_ctx}", "data"], "reduce": "F", "var1": "T"},
            "weights": {"class": "softmax_over_spatial", "from": "energy", "energy_factor": self.energy_factor},
            "output": {"class": "generic_attention", "weights": "weights", "base": f"base:{self.base}"},
        }
