"""`Dim`: one axis of a tensor, and the algebra that derives new axes from it."""

from __future__ import annotations

import copy
import enum
import functools
import hashlib
import math
import numbers
import os
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, final

from tflayers.errors import Error, show, suggest
from tflayers.tensor.staircase import Staircase

_Operator = Literal["+", "*", "-", "//", "ceil/", "alias"]
_Rule = Staircase | _Operator | Literal["leaf", "constant", "batch"]
_MAX_NAME = 80
# RETURNN's further arguments of a Dim. The first bound its lengths, for backends that need static shapes.
_NOT_NEEDED = ("capacity", "bounded_by")
_REFUSED = {
    "vocab": "Give 'vocab' to the key of extern_data.",
    "match_priority": "Give each axis of a tensor its own Dim.",
    **dict.fromkeys(("derived_from_tag", "derived_from_op"), "Remove it, or derive the Dim, as in `time + 1`."),
    **dict.fromkeys(
        ("undefined", "special", "auto_generated", "batch", "control_flow_ctx", "src_data", "src_axis"), "Remove it."
    ),
}


@final
class Dim:
    """An axis: static (`dimension` is its size), dynamic (a length per sequence) or the batch.

    A dim is an immutable value and holds no tensor. Two dims that you create are never equal; derived dims are equal
    when their expressions are, after constants are folded: `(2 + time) - 2 == time`.
    """

    __slots__ = (
        "__weakref__", "_by_user", "_feature_kind", "_key", "_least", "_maker", "_operands", "_plain", "_rule",
        "dimension", "name",
    )  # fmt: skip

    dimension: int | None
    name: str
    _key: bytes  # a digest of the expression, so that comparing never recurses
    _rule: _Rule
    _operands: tuple[Dim, ...]
    _least: int  # the value when every leaf is 0
    _plain: Dim | None
    _by_user: bool  # whether it is made of dims that a user created, and so pairs with no other such dim by size
    _feature_kind: bool
    _maker: str  # the path of the layer that has made it, if known. Like the name, it is no part of its identity.

    _frontend: ClassVar[Any] = None  # it owns the lengths of a model's dims, and sets this as it loads

    Types = enum.Enum("Types", "Unspecified Spatial Time Feature")

    def __init__(
        self,
        dimension: Any = None,
        *,
        name: str | None = None,
        description: str | None = None,
        kind: object = None,
        dyn_size_ext: Any = None,
        **others: Any,
    ) -> None:
        """`dimension` is a size, None, or a frontend tensor of lengths, which `dyn_size_ext` takes too.

        `description` is RETURNN's older word for `name`. The `kind` Feature matters only to `split_dims`. Of RETURNN's
        other arguments, `capacity` and `bounded_by` are accepted and not needed.
        """
        _check_arguments(others)
        if dyn_size_ext is not None:
            if dimension is not None or Dim._frontend is None or not Dim._frontend.is_tensor(dyn_size_ext):
                raise Error("a Dim's 'dyn_size_ext' is a frontend tensor of lengths, and needs the size None")
            dimension = dyn_size_ext
        name = description if name is None else name
        has_lengths = Dim._frontend is not None and Dim._frontend.is_tensor(dimension)
        if dimension is not None and not has_lengths and not (_is_int(dimension) and dimension >= 0):
            raise Error(f"a Dim's size is a whole number from 0, or None for a dynamic one; got {show(dimension)}")
        size = None if dimension is None or has_lengths else int(dimension)
        name, is_feature = "unnamed" if name is None else str(name), kind is Dim.Types.Feature
        _fill(self, size, name, os.urandom(16), "leaf", (), 0, None, by_user=True, feature_kind=is_feature)
        if has_lengths:
            Dim._frontend.set_lengths(self, dimension)

    def alias(self, name: str) -> Dim:
        """Another axis with the same lengths. The same `name` gives the same dim."""
        return alias(self, name)

    def get_size_tensor(self, device: object = None) -> Any:
        """In a model of the frontend: each sequence's length, as a tensor."""
        return _frontend().size_tensor(self)

    def get_dim_value_tensor(self) -> Any:
        """In a model of the frontend: the size of a static dim, or else the batch's largest length as a tensor."""
        return _frontend().width_of(self)

    def get_dim_value(self) -> Any:
        """As `get_dim_value_tensor`, but on the eager backend a number."""
        return _frontend().width_as_number(self) if self.dimension is None else self.dimension

    @property
    def dyn_size_ext(self) -> Any:
        """`get_size_tensor()` of a dynamic dim, and None for another. Assign to its `raw_tensor` to set the lengths."""
        return _frontend().assignable_lengths(self) if self.is_dynamic() else None

    def is_batch_dim(self) -> bool:
        """Whether this is the axis that counts sequences."""
        return self._rule == "batch"

    def is_static(self) -> bool:
        """Whether the size is known before any data is seen."""
        return self.dimension is not None

    def is_dynamic(self) -> bool:
        """Whether each sequence has its own length on this axis."""
        return self.dimension is None and self._rule != "batch"

    def __add__(self, other: Dim | int) -> Dim:
        return _sum(self, other)

    def __radd__(self, other: int) -> Dim:
        return _sum(self, other)

    def __sub__(self, other: Dim | int) -> Dim:
        """The difference, but never below 0."""
        other = _operand(other)
        if isinstance(other, int):
            return _sum(self, -other)
        (terms, count), (removed, removed_count) = _terms(self), _terms(other)
        if (rest := _without(terms, removed)) is not None:
            return _sum(_joined("+", rest), count - removed_count)
        return _derived("-", (self, other))

    def __mul__(self, other: Dim | int) -> Dim:
        return _product(self, other)

    def __rmul__(self, other: int) -> Dim:
        return _product(self, other)

    def __floordiv__(self, other: Dim | int) -> Dim:
        return _quotient(self, other, "//")

    def ceildiv_right(self, other: Dim | int) -> Dim:
        """The quotient, rounded up."""
        return _quotient(self, other, "ceil/")

    div_left = div_right = __floordiv__
    ceildiv_left = ceildiv_right  # the side matters only where a Dim divisor cancels, and there both are tried

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Dim is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Dim is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.dimension, self.name, self._key, self._rule, self._operands, self._least, self._plain
        return functools.partial(_make, by_user=self._by_user, feature_kind=self._feature_kind), values

    def __deepcopy__(self, memo: object) -> Dim:
        return self

    def __str__(self) -> str:
        return self.name if self.dimension is None else str(self.dimension)

    def __repr__(self) -> str:
        return "batch_dim" if self.is_batch_dim() else f"Dim({self.dimension}, name={self.name!r})"


def _check_arguments(others: dict[str, Any]) -> None:
    for name, value in others.items():
        is_default = value is None or (isinstance(value, int) and not value)
        if name not in _NOT_NEEDED and not (name in _REFUSED and is_default):
            advice = _REFUSED.get(name) or suggest(name, ["dimension", "name", "description", "kind", "dyn_size_ext"])
            raise Error(f"a Dim does not take the argument {name!r}. {advice}")


def owned_dim(size: int | None, owner: str, role: str) -> Dim:
    """A new axis of a layer or a data key. It is the same dim each time that network is inferred."""
    return _make(size, f"{owner}:{role}", _digest("owned", size, owner, role), "leaf", (), 0, None)


def alias(dim: Dim, owner: str) -> Dim:
    """Another axis with the lengths of `dim`, for a tensor that would otherwise have `dim` twice."""
    return _make(dim.dimension, f"{dim.name}'", _digest("alias", dim._key, owner), "alias", (dim,), 0, None)


def in_batch(dim: Dim) -> Dim:
    """`dim` once it is merged into the batch. Each sequence keeps its own rows, so it stays an axis."""
    return alias(dim, "the batch")


def is_in_batch(dim: Dim) -> bool:
    return dim._rule == "alias" and dim == in_batch(dim._operands[0])


def out_of_batch(dim: Dim) -> Dim:
    """The inverse of `in_batch`."""
    return dim._operands[0]


def unaliased(dim: Dim) -> Dim:
    while dim._rule == "alias":
        (dim,) = dim._operands
    return dim


def sized(dim: Dim, size: int) -> Dim:
    """What stands for a `Dim(None)` that a user has given to a static axis."""
    return _make(size, dim.name, _digest("sized", dim._key, size), "leaf", (), 0, None, by_user=dim._by_user)


def made_by(dim: Dim, path: str) -> Dim:
    """The same dim, which "stag:" also finds by the name of that layer."""
    same = copy.copy(dim)
    object.__setattr__(same, "_maker", path)
    return same


def names_of(dim: Dim) -> tuple[str, str]:
    """What "stag:" finds it by: its own name, and that of the layer that has made it."""
    return dim.name, dim._maker


def is_by_user(dim: Dim) -> bool:
    """Two such dims never pair up by their size."""
    return dim._by_user


def has_feature_kind(dim: Dim) -> bool:
    """Whether a user has made it as a `FeatureDim`."""
    return dim._feature_kind


def constant_dim(size: int) -> Dim:
    return _make(size, str(size), _digest("constant", size), "constant", (), size, None)


def plain(dim: Dim) -> Dim:
    """`dim` with its static parts as numbers, so that `time + Dim(2)` and `time + 2` compare equal."""
    return constant_dim(dim.dimension) if dim.dimension is not None else dim._plain or dim


def leaves(dim: Dim) -> list[Dim]:
    """The dynamic dims that `dim` is an expression of."""
    seen, todo = {dim: None}, [dim]
    while todo:
        new = [part for part in todo.pop()._operands if part.dimension is None and part not in seen]
        seen.update(dict.fromkeys(new))
        todo += new
    return [part for part in seen if part._rule == "leaf" and part.dimension is None]


def is_made_of(dim: Dim, parts: Collection[Dim]) -> bool:
    """Whether `dim` is one of `parts`, or an expression with one."""
    seen, todo = {dim}, [dim]
    for one in todo:  # which grows meanwhile
        todo += set(one._operands) - seen
        seen.update(one._operands)
    return not seen.isdisjoint(parts)


def evaluate(dim: Dim, known: MutableMapping[Dim, Any], maximum: Callable[[Any, Any], Any] = max) -> Any:
    """The lengths of `dim`, from those of its leaves in `known`: ints, arrays or tensors. Adds the steps to `known`."""
    todo = [dim]
    while todo:
        top = todo[-1]
        if top.dimension is not None:
            known[top] = top.dimension
        elif top not in known:
            if not top._operands:
                raise Error(f"no input or earlier layer gives the lengths of the dynamic dim {top.name!r}")
            if missing := [part for part in top._operands if part not in known]:
                todo += missing
                continue
            known[top] = _compute(top._rule, [known[part] for part in top._operands], maximum)
        todo.pop()
    return known[dim]


def _compute(rule: _Rule, values: Sequence[Any], maximum: Callable[[Any, Any], Any]) -> Any:
    first, *rest = values
    if isinstance(rule, Staircase):
        return rule(first, maximum)
    if rule in ("+", "alias"):
        return sum(rest, first)
    if rule == "*":
        return math.prod(rest, start=first)
    if rule == "-":
        return maximum(first - rest[0], 0)
    divisor = maximum(rest[0], 1)
    return (first if rule == "//" else first + divisor - 1) // divisor


def _frontend() -> Any:
    if Dim._frontend is None:
        raise Error("a Dim holds no tensor. It has lengths only in a model of tflayers.frontend.")
    return Dim._frontend


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _fill(dim: Dim, *values: object, by_user: bool, feature_kind: bool = False) -> None:
    object.__setattr__(dim, "_feature_kind", feature_kind)
    object.__setattr__(dim, "_by_user", by_user)
    object.__setattr__(dim, "_maker", "")
    for slot, value in zip(
        ("dimension", "name", "_key", "_rule", "_operands", "_least", "_plain"), values, strict=True
    ):
        object.__setattr__(dim, slot, value)


def _make(*values: object, by_user: bool = False, feature_kind: bool = False) -> Dim:
    dim = object.__new__(Dim)
    _fill(dim, *values, by_user=by_user, feature_kind=feature_kind)
    return dim


def _derived(rule: Staircase | _Operator, operands: tuple[Dim, ...]) -> Dim:
    if any(part.is_batch_dim() for part in operands):
        raise Error("the batch dim cannot be part of a dim expression: a sequence's result must not depend on it")
    sizes = [part.dimension for part in operands]
    size = None if None in sizes else _compute(rule, sizes, max)
    # Only where the value never falls as a leaf grows is it least at 0.
    monotonic = isinstance(rule, Staircase) or rule in ("+", "*")
    least = _compute(rule, [part._least for part in operands], max) if monotonic else 0
    names = [f"({part.name})" if part._operands else part.name for part in operands]
    if isinstance(rule, Staircase):
        name = rule.spell(names[0])
    else:
        name = "ceil({}/{})".format(*names) if rule == "ceil/" else rule.join(names)
    name = name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 3]}..."
    simpler = None
    if size is None and (parts := tuple(map(plain, operands))) != operands:
        simpler = _rebuilt(rule, parts)
    key, by_user = _digest(rule, *(part._key for part in operands)), all(part._by_user for part in operands)
    return _make(size, name, key, rule, operands, least, simpler, by_user=by_user)


def _rebuilt(rule: Staircase | _Operator, operands: tuple[Dim, ...]) -> Dim:
    first, *rest = operands
    if isinstance(rule, Staircase):
        return (first * rule.slope + rule.phase) // rule.run * rule.height + (rule.offset - rule.least) + rule.least
    for part in rest:
        if rule == "//" or rule == "ceil/":
            first = _quotient(first, part, rule)
        else:
            first = first + part if rule == "+" else first * part if rule == "*" else first - part
    return first


def _operand(value: object) -> Dim | int:
    if isinstance(value, Dim):
        return value._least if value._rule == "constant" else value
    if not _is_int(value):
        raise Error(f"a Dim combines with a Dim or a whole number, not with {show(value)}")
    return int(value)  # type: ignore[call-overload,no-any-return]


def _steps(dim: Dim) -> tuple[Dim, Staircase]:
    return (dim._operands[0], dim._rule) if isinstance(dim._rule, Staircase) else (dim, Staircase(least=dim._least))


def _stepped(base: Dim, steps: Staircase) -> Dim:
    if base._rule == "constant":
        return constant_dim(steps(base._least))
    steps = steps.normalised(base._least)
    return base if steps == Staircase(least=base._least) else _derived(steps, (base,))


def _terms(dim: Dim) -> tuple[list[Dim], int]:
    """`dim` as a sum: dims in their order, and a constant."""
    if dim._rule == "constant":
        return [], dim._least
    count = dim._least if isinstance(dim._rule, Staircase) else 0
    rest = dim - count
    return list(rest._operands) if rest._rule == "+" else [rest], count


def _factors(dim: Dim) -> tuple[list[Dim], int]:
    """`dim` as a product: dims in their order, and a constant."""
    if dim._rule == "constant":
        return [], dim._least
    count = math.gcd(dim._rule.height, dim._rule.offset, dim._least) if isinstance(dim._rule, Staircase) else 1
    rest = dim // count
    return list(rest._operands) if rest._rule == "*" else [rest], count


def _joined(rule: Literal["+", "*"], parts: list[Dim]) -> Dim:
    if not parts:
        return constant_dim(int(rule == "*"))
    return parts[0] if len(parts) == 1 else _derived(rule, tuple(parts))


def _without(parts: list[Dim], removed: list[Dim]) -> list[Dim] | None:
    """`parts` less a run at either end, or None if `removed` is no such run."""
    keep = len(parts) - len(removed)
    if keep >= 0 and parts[keep:] == removed:
        return parts[:keep]
    return parts[len(removed) :] if parts[: len(removed)] == removed else None


def _sum(left: Dim, other: object) -> Dim:
    right = _operand(other)
    if isinstance(right, int):
        base, steps = _steps(left)
        return left if right == 0 else _stepped(base, steps.plus(right))
    (head, head_count), (tail, tail_count) = _terms(left), _terms(right)
    if head and tail:
        (last, last_count), (first, first_count) = _factors(head[-1]), _factors(tail[0])
        if last == first:
            head, tail = [*head[:-1], _joined("*", last) * (last_count + first_count)], tail[1:]
    return _joined("+", head + tail) + (head_count + tail_count)


def _product(left: Dim, other: object) -> Dim:
    right = _operand(other)
    if isinstance(right, Dim):
        (head, head_count), (tail, tail_count) = _factors(left), _factors(right)
        return _joined("*", head + tail) * (head_count * tail_count)
    if right < 0:
        raise Error(f"a Dim cannot be multiplied by the negative number {right}")
    base, steps = _steps(left)
    return left if right == 1 else constant_dim(0) if right == 0 else _stepped(base, steps.times(right))


def _quotient(left: Dim, other: object, rule: Literal["//", "ceil/"]) -> Dim:
    right = _operand(other)
    if isinstance(right, Dim):
        if right.dimension == 0:
            raise Error(f"a Dim cannot be divided by {right!r}")
        (factors, count), (removed, removed_count) = _factors(left), _factors(right)
        # A dynamic divisor does not cancel, because it may be 0.
        if right.is_static() and (rest := _without(factors, removed)) is not None:
            return _quotient(_joined("*", rest) * count, removed_count, rule)
        return _derived(rule, (left, right))
    if right < 1:
        raise Error(f"a Dim can be divided by a number from 1, not by {right}")
    if right == 1:
        return left
    base, steps = _steps(left if rule == "//" else left + (right - 1))
    for step in steps.floordiv(right):
        base = _stepped(base, step)
    return base


batch_dim: Dim = _make(None, "batch", _digest("batch"), "batch", (), 0, None)
single_step_dim: Dim = owned_dim(1, "frontend", "single_step")
