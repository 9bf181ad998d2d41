"""Checks of option values that several parts of the package share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeAlias

from tflayers.errors import Error, show, suggest
from tflayers.options import Mismatch, Options, Parsed, convert_option, field_types
from tflayers.users_code import describe_failure

PathName: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = PathName | Sequence[PathName | Callable[[], PathName]] | Callable[[], PathName | Sequence[PathName]]


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, or an error about the option `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise Error(f"{name} must be a whole number of at least {minimum}, not {show(value)}.")
    return int(value)


def file_entries(files: object, name: str = "files") -> list[object]:
    """The paths and functions that the option `name` lists. No function is called."""
    entries = list(files) if isinstance(files, list | tuple) else [files]
    if not entries:
        raise Error(f"{name!r} is empty. Name at least one file; if the list comes from a pattern, nothing matched it.")
    for entry in entries:
        if not (isinstance(entry, str | os.PathLike) or callable(entry)):
            raise Error(f"{name!r} must be a path, a list of paths or a function that returns them, not {show(entry)}.")
    return entries


def file_paths(files: object, name: str = "files") -> list[str]:
    """The paths that the option `name` stands for."""
    paths: list[str] = []
    for entry in file_entries(files, name):
        if isinstance(entry, str | os.PathLike):
            paths.append(os.fsdecode(entry))
        elif callable(entry):
            try:
                result = entry()
            except Error:
                raise
            except Exception as error:
                raise Error(f"the function given as {name!r} raised {describe_failure(error)}") from error
            paths += file_paths(result, name)
    return paths


def one_path(file: object, name: str) -> str:
    first, *others = file_paths(file, name)
    if others:
        raise Error(f"{name!r} must be one path, not a list of {len(others) + 1}.")
    return first


class OptionErrors(Error):
    """Several mistakes, one a line."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = list(lines)
        super().__init__("\n".join(self.lines))


@contextmanager
def collected(problems: list[str], place: str = "") -> Iterator[None]:
    """Adds an `Error` to `problems` instead of raising it. Each line of `OptionErrors` gets `place` in front."""
    try:
        yield
    except OptionErrors as error:
        problems += [f"{place}: {line}" if place else line for line in error.lines]
    except Error as error:
        problems.append(str(error))


class DictOptions(Options, Parsed):
    """A dict of options whose mistakes are all reported at once."""

    expected = "a dict"
    paths: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a path, a list of paths or a function that returns them."""
    without_effect: ClassVar[tuple[str, ...]] = ()
    refused: ClassVar[Mapping[str, object]] = MappingProxyType({})
    """Options that are not implemented, each with the value besides None at which it does nothing."""
    advice: ClassVar[Mapping[str, str]] = MappingProxyType({})

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, Mapping):
            raise Mismatch
        problems: list[str] = []
        values: dict[str, Any] = {}
        for name, given in value.items():
            with collected(problems, f"option {show(name)}"):
                values |= cls._checked(name, given)
        for name, field in cls.fields.items():
            if field.required and name not in value:
                problems.append(f"the option {name!r} is missing. {field.doc}")
        if problems := problems + list(cls.conflicts(value)):
            raise OptionErrors(problems)
        return cls(**values)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        """Mistakes that lie in no single option."""
        return ()

    @classmethod
    def _checked(cls: Any, name: str, given: object) -> dict[str, Any]:
        if name in cls.fields:
            field = cls.fields[name]
            if name in cls.paths and (given is not None or field.required):
                file_entries(given, name)
            try:
                return {name: convert_option(name, given, field_types(cls)[name])}
            except Error:
                if given is not None or field.required:  # None stands for the default, unless it means something
                    raise
        elif name in cls.refused:
            if given is not None and not (isinstance(given, int | float | str | dict) and given == cls.refused[name]):
                raise Error(f"the option {name!r} is not supported. {cls.advice.get(name, 'Remove it.')}")
        elif name not in cls.without_effect:
            raise Error(f"unknown option {show(name)}. {suggest(name, ['class', *cls.fields, *cls.without_effect])}")
        return {}

    def idle(self) -> Iterable[str]:
        """A sentence for each option that is set, but that another leaves without effect, as it does in RETURNN."""
        return [text for value in vars(self).values() if isinstance(value, DictOptions) for text in value.idle()]

    def left_idle(self, names: str, cause: str) -> list[str]:
        changed = [name for name in names.split() if vars(self)[name] not in (None, self.fields[name].default)]
        return [f"the option {name!r} has no effect {cause}" for name in changed]

    def named_files(self) -> list[str]:
        """The paths that these options name. Functions are called."""
        own = [path for name in self.paths if vars(self)[name] for path in file_paths(vars(self)[name], name)]
        return own + [
            path for value in vars(self).values() if isinstance(value, DictOptions) for path in value.named_files()
        ]
