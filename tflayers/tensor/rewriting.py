"""Dims as expressions: copies, substitutions and their source code."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tflayers.tensor.dim import Dim, _make, _rebuilt, alias, batch_dim
from tflayers.tensor.staircase import Staircase


def detached(dim: Dim) -> Dim:
    """An equal dim that keeps neither `dim` nor its parts alive."""
    if dim == batch_dim:
        return batch_dim
    simpler = dim._plain and detached(dim._plain)
    operands = tuple(map(detached, dim._operands))
    return _make(dim.dimension, dim.name, dim._key, dim._rule, operands, dim._least, simpler, by_user=dim._by_user)


def pairing_by_size(dim: Dim) -> Dim:
    """An equal dim that pairs with every other of its size, as users' dims do below behavior_version 16."""
    if not dim._by_user or not dim.is_static():
        return dim
    operands = tuple(map(pairing_by_size, dim._operands))
    return _make(
        dim.dimension, dim.name, dim._key, dim._rule, operands, dim._least, dim._plain, feature_kind=dim._feature_kind
    )


def unaliased(dim: Dim) -> Dim:
    """The dim whose lengths `dim` has under another name, or `dim` itself."""
    while dim._rule == "alias":
        dim = dim._operands[0]
    return dim


def atoms(dim: Dim) -> list[Dim]:
    """The leaves, static ones too, and the aliases that `dim` is made of. An alias comes after what it stands for."""
    parts = [atom for operand in dim._operands for atom in atoms(operand)]
    return [*parts, dim] if dim._rule in ("leaf", "alias") else parts


def as_staircase(dim: Dim) -> tuple[Dim, Staircase]:
    """Another dim, or `dim` itself, and the function of its length that gives that of `dim`."""
    return (dim._operands[0], dim._rule) if isinstance(dim._rule, Staircase) else (dim, Staircase())


def substituted(dim: Dim, pairs: Mapping[Dim, Dim]) -> Dim:
    """The same expression of other dims."""
    if dim in pairs:
        return pairs[dim]
    operands = tuple(substituted(part, pairs) for part in dim._operands)
    if operands == dim._operands or dim._rule == "leaf" or dim._rule == "constant" or dim._rule == "batch":
        return dim
    return alias(operands[0], dim._key.hex()) if dim._rule == "alias" else _rebuilt(dim._rule, operands)


def source_of(dim: Dim, name_of: Callable[[Dim], str]) -> str:
    """A Python expression for `dim`, in which `name_of` gives each of its parts. A part that is new makes a new Dim."""
    rule, parts = dim._rule, list(map(name_of, dim._operands))
    if rule == "batch":
        return "batch_dim"
    if rule == "leaf":
        return f"{repr(dim)[:-1]}, kind=Dim.Types.Feature)" if dim._feature_kind else repr(dim)
    if rule == "constant":
        return f"Dim(1) * 0 + {dim.dimension}"
    if rule == "alias":
        return f"{parts[0]}.alias({dim._key.hex()[:6]!r})"
    if isinstance(rule, Staircase):
        return _staircase_source(rule, parts[0], dim._operands[0]._least)
    return "{}.ceildiv_right({})".format(*parts) if rule == "ceil/" else f" {rule} ".join(parts)


def _staircase_source(steps: Staircase, x: str, least_x: int) -> str:
    text = x if steps.slope == 1 else f"({x} * {steps.slope})"
    if steps.run > 1 and steps.phase == steps.run - 1:
        text = f"{text}.ceildiv_right({steps.run})"
    elif steps.run > 1:
        text = f"({text} + {steps.phase}) // {steps.run}" if steps.phase else f"{text} // {steps.run}"
    text = text if steps.height == 1 else f"{text} * {steps.height}"
    # A difference never goes below 0, so that a floor above the plain value is a subtraction and an addition.
    floor = steps.least if steps.least > steps.unclamped(least_x) else 0
    return text + "".join(f" {'-' if n < 0 else '+'} {abs(n)}" for n in (steps.offset - floor, floor) if n)
