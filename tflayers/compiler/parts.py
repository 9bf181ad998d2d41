"""Finds the parameters of a part of a network, which a user names by a layer's path or by a glob pattern."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tflayers.compiler.plan import Node, Plan, Port
from tflayers.errors import Error, closest, listing, show


def parameter_at(plan: Plan, port: Port) -> str | None:
    """The parameter that the value at `port` is, if it comes from a `variable` layer."""
    node = plan.nodes[plan.origin(port).node]
    return next(iter(node.params.values())) if len(node.params) == 1 and not node.ports else None


def _weight_matrix(plan: Plan, node: Node) -> str | None:
    given = node.layer.weight_matrix(*map(plan.template, node.sources)) if node.layer else None
    if given is None:
        return None
    return node.params.get(given) if isinstance(given, str) else parameter_at(plan, node.refs[given])


def _with_prefixes(name: str) -> list[str]:
    """A dict's layers are nested with "/", and modules with "."."""
    return [name, *(name[: separator.start()] for separator in re.finditer("[/.]", name))]


class Parts:
    """A parameter goes by its own name, by the path of each layer that uses it, and by the start of either.

    Unless it is `strict`, a pattern may match nothing, as in an early stage of a network that grows.
    """

    def __init__(self, plans: Sequence[Plan], *, strict: bool) -> None:
        self._strict = strict
        self._parameters: dict[str, dict[str, None]] = {}  # by the name of a part
        self._matrices: dict[str, dict[str, None]] = {}
        for plan in plans:
            for node in plan.nodes:
                matrix = _weight_matrix(plan, node)
                for name in (*node.params.values(), *(parameter_at(plan, port) for port in node.refs.values())):
                    if name is not None and name in plan.params:
                        for part in (*_with_prefixes(node.path), *_with_prefixes(name)):
                            self._parameters.setdefault(part, {})[name] = None
                            if name == matrix:
                                self._matrices.setdefault(part, {})[name] = None

    def parameters(self, patterns: str | Iterable[str]) -> list[str]:
        return self._matched(patterns, self._parameters, "layer with parameters")

    def matrices(self, patterns: str | Iterable[str]) -> list[str]:
        """The weights of the linear layers in these parts."""
        return self._matched(patterns, self._matrices, "linear layer")

    def _matched(self, patterns: str | Iterable[str], known: dict[str, dict[str, None]], what: str) -> list[str]:
        found: dict[str, None] = {}
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            parts = [part for part in known if part == pattern or fnmatchcase(part, pattern)]
            if self._strict and not parts:
                raise Error(f"{show(pattern)} matches no {what}. {_hint(pattern, list(known))}")
            for part in parts:
                found |= known[part]
        return list(found)


def _hint(pattern: str, parts: Sequence[str]) -> str:
    for nested in (f"*/{pattern}", f"*.{pattern}"):
        if any(fnmatchcase(part, nested) for part in parts):
            return f"Did you mean {nested!r}?"
    if near := closest(pattern, parts):
        return f"Did you mean {near!r}?"
    outermost = [part for part in parts if not re.search("[/.]", part)]
    return f"The outermost parts with one are {listing(outermost)}." if outermost else "The network has none."
