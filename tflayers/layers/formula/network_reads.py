"""Finds, without running it, what a user's function asks of `self.network` and of its sources."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from tflayers.errors import Error
from tflayers.fingerprint import values_read_by
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.formula.scope import BEST_SCORE, CONFIGS, STEP_INDEX
from tflayers.users_code import is_users_file

_FIXED = {"get_rec_step_index": STEP_INDEX, "search_choices": BEST_SCORE}
_OF_TIME = frozenset(
    "time_dim_axis time_dimension get_sequence_lengths get_sequence_mask copy_as_time_major "
    "get_placeholder_as_time_major".split()
)
_LOOKUPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


def layers_read(given: object, names: Mapping[str, Any]) -> list[LayerRef]:
    """`given` is a function, or the code of an expression that can use `names`. The functions that it calls count."""
    found: list[LayerRef] = []
    for code, variables in _all_code(given, names):
        found += [ref for attribute, ref in _FIXED.items() if attribute in code.co_names]
        if "get_layer" in code.co_names or "extern_data" in code.co_names:
            found += map(LayerRef, _names_asked(list(dis.get_instructions(code)), variables))
    return list(dict.fromkeys(found))


def asks_for_time(given: object, names: Mapping[str, Any]) -> bool:
    """Whether it asks a source for its time axis or its lengths."""
    return any(_OF_TIME.intersection(code.co_names) for code, _ in _all_code(given, names))


def _all_code(given: object, names: Mapping[str, Any]) -> Iterator[tuple[CodeType, Mapping[str, Any]]]:
    """Each with the variables that it reads."""
    todo, seen = [given], set[object]()
    for one in todo:  # which grows meanwhile
        one = one.func if isinstance(one, functools.partial) else getattr(one, "__func__", one)
        code = one.__code__ if isinstance(one, FunctionType) else one
        if isinstance(code, CodeType) and code not in seen:
            seen.add(code)
            variables = values_read_by(one) if isinstance(one, FunctionType) else _with_config(code, names)
            yield from ((part, variables) for part in _with_inner(code))
            functions = (value for value in variables.values() if isinstance(value, FunctionType))
            todo += [function for function in functions if is_users_file(function.__code__.co_filename)]


def _with_config(code: CodeType, names: Mapping[str, Any]) -> Mapping[str, Any]:
    """An expression reaches the config's functions by `typed_value("name")`."""
    config = CONFIGS[-1].typed_dict if CONFIGS and "typed_value" in code.co_names else {}
    return {key: config.get(key) for key in code.co_consts if isinstance(key, str)} | dict(names)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _names_asked(steps: Sequence[dis.Instruction], variables: Mapping[str, Any]) -> Iterator[str]:
    """Those in `get_layer(name)` and `extern_data.data[key]`, with "base:" for each `parent_net` before that."""
    steps = [step for step in steps if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    attributes = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
    for at, attribute in enumerate(attributes):
        is_key = attributes[at : at + 2] == ["extern_data", "data"]
        if is_key or attribute == "get_layer":
            parents = itertools.takewhile("parent_net".__eq__, map(str, reversed(attributes[:at])))
            yield "base:" * len(list(parents)) + "data:" * is_key + _argument(steps[at + 1 + is_key :], variables)


def _argument(steps: Sequence[dis.Instruction], variables: Mapping[str, Any]) -> str:
    """The text that these instructions give to the next call or subscript."""
    stack: list[Any] = []
    for step in steps:
        if step.opname == "LOAD_CONST" or step.opname in _LOOKUPS:
            stack.append(step.argval if step.opname == "LOAD_CONST" else variables.get(step.argval))
        elif not all(isinstance(text, str) for text in stack):
            break
        elif step.opname == "BINARY_OP" and step.argrepr in ("+", "%") and len(stack) > 1:
            last = stack.pop()
            stack[-1] = stack[-1] + last if step.argrepr == "+" else stack[-1].replace("%s", last, 1)
        elif len(stack) == 1 and (step.opname in ("PRECALL", "CALL", "BINARY_SUBSCR") or step.argrepr == "[]"):
            return str(stack[0])
        else:
            break
    raise Error(
        "it asks the network for a layer whose name is computed, but the layers must be known before it runs. "
        "Write the name as a plain string."
    )
