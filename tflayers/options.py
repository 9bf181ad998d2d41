"""Frozen objects whose typed fields are a user's options. Parsing, messages and the reference all read the fields."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, TypeAlias, dataclass_transform

from tflayers.errors import Error, ErrorList, closest, listing, show, suggest

_REQUIRED: Any = object()
_MISSPELT = 0.8


@dataclass(frozen=True)
class Field:
    doc: str
    default: Any
    recorded: bool = True

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED


@dataclass(frozen=True)
class Limit:
    """Names a type, and may narrow it, as in `Annotated[int, Limit("a whole number from 1", lambda n: n >= 1)]`."""

    text: str
    holds: Callable[[Any], bool] = lambda value: True


# Far above any real size, yet low enough for length arithmetic in int32.
_MAX_COUNT = 2**30

PositiveInt: TypeAlias = Annotated[int, Limit("a whole number from 1", lambda n: 1 <= n <= _MAX_COUNT)]
Count: TypeAlias = Annotated[int, Limit("a whole number from 0", lambda n: 0 <= n <= _MAX_COUNT)]
Offset: TypeAlias = Annotated[int, Limit("a whole number", lambda n: abs(n) <= _MAX_COUNT)]
Seed: TypeAlias = Annotated[int, Limit("a whole number from 0", lambda n: 0 <= n < 2**62)]
Positive: TypeAlias = Annotated[float, Limit("a number above 0", lambda x: 0 < x < math.inf)]
NonNegative: TypeAlias = Annotated[float, Limit("a number from 0", lambda x: 0 <= x < math.inf)]
Rate: TypeAlias = Annotated[float, Limit("a number from 0 to below 1", lambda x: 0 <= x < 1)]
Share: TypeAlias = Annotated[float, Limit("a number from 0 to 1", lambda x: 0 <= x <= 1)]


def option(doc: str, *, default: Any = _REQUIRED, recorded: bool = True) -> Any:
    """Declares a field. Its annotation is the type that users' values are checked against and converted to.

    A layer's option is not `recorded` in checkpoints if it cannot change a trained network's results, as with dropout.
    """
    return Field(doc, default, recorded)


class Mismatch(Exception):
    """A value is not of the type asked for; another member of a union may still take it."""


class Parsed:
    """A field type that converts users' values itself."""

    expected: ClassVar[str]

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Raises `Mismatch` for a value of another kind, and `Error` for a bad value of this kind."""
        raise NotImplementedError


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
class Options:
    """Keyword-only and frozen. Reports all wrong options at once.

    Not a dataclass, because making sixty of those would slow every start.
    """

    fields: ClassVar[dict[str, Field]] = {}
    unsupported: ClassVar[Collection[str]] = ()
    """RETURNN's options that are refused by name unless they are off: None, False or empty.

    A dict gives for each the one value, besides None, that counts as off.
    """

    def __init_subclass__(cls) -> None:
        own = {name: value for name, value in vars(cls).items() if isinstance(value, Field)}
        inherited = {name: field for base in cls.__bases__ for name, field in getattr(base, "fields", {}).items()}
        cls.fields = own | {name: field for name, field in inherited.items() if name not in own}

    def __init__(self, /, **values: Any) -> None:
        errors = ErrorList()
        self._read(values, errors)
        errors.raise_any()

    def _read(self, values: Mapping[str, Any], errors: ErrorList) -> None:
        cls: Any = type(self)
        own = vars(self)
        unknown = [name for name in values if name not in cls.fields]
        errors.add(*self._refusals({name: values[name] for name in unknown}))
        for name, field in cls.fields.items():
            if name in values:
                try:
                    own[name] = self._converted(name, values[name])
                except Error as error:
                    errors.add(error)
            elif not field.required:
                own[name] = None if field.default is None else _default(cls, name)
            elif not closest(name, unknown, _MISSPELT):  # else the error about the misspelling says it
                errors.add(Error(f"the option {name!r} is missing. {self._how_to_give(name)}", option=name))

    @classmethod
    def _type_of(cls: Any, name: str) -> Any:
        return field_types(cls)[name]

    def _refusals(self, others: Mapping[str, Any]) -> Iterable[Error]:
        return refusals(others, self.fields, self.unsupported)

    def _converted(self, name: str, value: Any) -> Any:
        return convert_option(name, value, self._type_of(name))

    def _how_to_give(self, name: str) -> str:
        return f"Give {describe(self._type_of(name))}."

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def refusals(
    given: Mapping[Any, Any], known: Collection[str], unsupported: Collection[str], advice: Mapping[str, str] = {}
) -> Iterator[Error]:
    """An error for each option that is unknown, or unsupported and not off."""
    for name, value in given.items():
        if name in known:
            continue
        if name not in unsupported:
            yield Error(f"unknown option {show(name)}. {suggest(name, known)}", option=name)
        elif not _is_off(value, unsupported, name):
            yield Error(f"the option {name!r} is not supported. {advice.get(name, 'Remove it.')}", option=name)


def _is_off(value: object, unsupported: Collection[str], name: str) -> bool:
    if isinstance(unsupported, Mapping):
        return value is None or (isinstance(value, int | float | str | dict) and value == unsupported[name])
    return value is None or value is False or (isinstance(value, dict | list | tuple) and not value)


def from_mapping(cls: type[_T], values: Mapping[Any, Any]) -> _T:
    return cls(**{str(name): value for name, value in values.items()})


_T = typing.TypeVar("_T", bound=Options)


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise Error(f"an annotation of {cls.__name__} cannot be resolved: {error}. Import it at the top.") from None
    return {name: hints.get(name, Any) for name in cls.fields}


@functools.cache
def _default(cls: Any, name: str) -> Any:
    return convert_option(name, cls.fields[name].default, field_types(cls)[name])


def convert_option(name: str, value: Any, kind: Any, noun: str = "option") -> Any:
    try:
        return _convert(value, kind)
    except Error as error:  # not `located`, because this runs for every option of every layer
        error.at(f"{noun} {name!r}", name)
        raise
    except Mismatch:
        near = closest(value, _words(kind)) if isinstance(value, str) else None
        hint = f" Did you mean {near!r}?" if near else _wrong_entry(value, kind)
        message = f"{noun} {name!r} must be {describe(kind)}, not {show(value)}.{hint}"
        raise Error(message, option=name, value=value) from None


def _wrong_entry(value: Any, kind: Any) -> str:
    """Why a dict is not the dict that is asked for."""
    for member in _members(kind) if isinstance(value, Mapping) else ():
        for pair in value.items() if typing.get_origin(member) in (dict, Mapping) else ():
            for what, part, wanted in zip(("key", "entry"), pair, typing.get_args(member), strict=True):
                try:
                    _convert(part, wanted)
                except Mismatch:
                    return f" Its {what} {show(pair[0])} must be {describe(wanted)}."
    return ""


def _members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _words(kind: Any) -> list[str]:
    literals = [member for member in _members(kind) if typing.get_origin(member) is Literal]
    return [word for literal in literals for word in typing.get_args(literal) if isinstance(word, str)]


def _convert(value: Any, kind: Any) -> Any:
    if kind is Any:
        return value
    if type(kind) is type or (origin := typing.get_origin(kind)) is None:
        return _convert_plain(value, kind)
    args = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if float in args and isinstance(value, float):  # 1e4 is a whole number only where no float may stand
            return float(value)
        for member in args:
            try:
                return _convert(value, member)
            except Mismatch:
                continue
    elif origin is Annotated:
        value = _convert(value, args[0])
        if all(limit.holds(value) for limit in args[1:] if isinstance(limit, Limit)):
            return value
    elif origin is Literal:
        for choice in args:
            # The dialect takes "SAME" and "same" alike.
            if type(value) is type(choice) and str(value).lower() == str(choice).lower():
                return choice
    elif origin in (tuple, list):
        value = value.tolist() if getattr(value, "ndim", 0) else value  # a NumPy array
        if isinstance(value, list | tuple):
            kinds = [args[0]] * len(value) if origin is list or args[-1] is ... else args
            if len(kinds) == len(value):
                return origin(map(_convert, value, kinds))
    elif origin in (dict, Mapping):
        if isinstance(value, Mapping):
            return {_convert(key, args[0]): _convert(item, args[1]) for key, item in value.items()}
    elif isinstance(value, origin):
        return value
    raise Mismatch


def _convert_plain(value: Any, kind: Any) -> Any:
    if kind in (int, float):
        if isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool):
            return kind(value)
        if isinstance(value, float) and value.is_integer() and abs(value) >= 1000:  # as in 3e3
            return int(value)
    elif isinstance(value, kind):
        return value
    elif kind is bool:
        if isinstance(value, numbers.Integral) and value in (0, 1):
            return bool(value)
    elif issubclass(kind, Parsed):
        return kind.parse(value)
    elif issubclass(kind, Options) and isinstance(value, Mapping):
        return from_mapping(kind, value)
    raise Mismatch


_PLAIN = {int: "a whole number", float: "a number", str: "a string", bool: "True or False", type(None): "None"}


def _is_marker(kind: Any) -> bool:
    """An enum stands for "left out", which no user writes."""
    return isinstance(kind, enum.EnumType)


def describe(kind: Any) -> str:
    """A type in words."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return "anything"
    if len(_members(kind)) > 1:
        return " or ".join(dict.fromkeys(describe(member) for member in args if not _is_marker(member)))
    if origin is Annotated:
        return next((limit.text for limit in reversed(args) if isinstance(limit, Limit)), None) or describe(args[0])
    if origin is Literal:
        return f"one of {listing(args)}" if len(args) > 1 else repr(args[0])
    if origin in (tuple, list):
        kind = (
            "list" if origin is list or args[-1] is ... else "pair" if len(args) == 2 else f"list of length {len(args)}"
        )
        return f"a {kind} of ({describe(args[0])})"
    if origin in (dict, Mapping) or (origin is None and issubclass(kind, Options)):
        return "a dict"
    if origin is not None:
        return {"Callable": "a function", "PathLike": "a path"}.get(origin.__name__, f"a {origin.__name__.lower()}")
    return kind.expected if issubclass(kind, Parsed) else _PLAIN.get(kind, f"a {kind.__name__}")
