"""What the options of datasets, vocabularies and audio features have in common."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from tflayers.errors import Error, ErrorList, show
from tflayers.options import Mismatch, Options, Parsed, from_mapping, refusals
from tflayers.users_code import run_users_code

PathName: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = PathName | Sequence[PathName | Callable[[], PathName]] | Callable[[], PathName | Sequence[PathName]]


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
            paths += file_paths(run_users_code(f"the function given as {name!r}", entry), name)
    return paths


def one_path(file: object, name: str) -> str:
    first, *others = file_paths(file, name)
    if others:
        raise Error(f"{name!r} must be one path, not a list of {len(others) + 1}.")
    return first


class DataOptions(Options, Parsed):
    """The options of a dataset or a part of one. They know the files that they name, and None means the default."""

    expected = "a dict"
    paths: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a path, a list of paths or a function that returns them."""
    without_effect: ClassVar[tuple[str, ...]] = ()
    """RETURNN's options that are accepted and ignored, because they cannot change the data."""
    unsupported: ClassVar[Mapping[str, object]] = {}
    advice: ClassVar[Mapping[str, str]] = {}
    """What to use in place of an unsupported option."""

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, Mapping):
            raise Mismatch
        return from_mapping(cls, value)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        """Errors that lie in no single option. `given` is as the user wrote it, so its values may have any type."""
        return ()

    def _read(self, values: Mapping[str, Any], errors: ErrorList) -> None:
        super()._read(values, errors)
        errors.add(*self.conflicts(values))

    def _refusals(self, others: Mapping[str, Any]) -> Iterable[Error]:
        suggested = {"class"} - others.keys()  # the caller has taken it out, unless it is misspelt
        return refusals(others, [*self.fields, *self.without_effect, *suggested], self.unsupported, self.advice)

    def _converted(self, name: str, value: Any) -> Any:
        field = self.fields[name]
        if value is None and not field.required:
            with contextlib.suppress(Error):  # where None has a meaning of its own, it stays
                return super()._converted(name, None)
            value = field.default
        elif name in self.paths:
            file_entries(value, name)
        return super()._converted(name, value)

    def _how_to_give(self, name: str) -> str:
        return self.fields[name].doc

    def idle(self) -> Iterable[str]:
        """A sentence for each option that is set, but that another leaves without effect, as it does in RETURNN."""
        return [text for value in vars(self).values() if isinstance(value, DataOptions) for text in value.idle()]

    def left_idle(self, names: str, cause: str) -> list[str]:
        changed = [name for name in names.split() if vars(self)[name] not in (None, self.fields[name].default)]
        return [f"the option {name!r} has no effect {cause}" for name in changed]

    def named_files(self) -> list[str]:
        """The paths that these options name. Functions are called."""
        own = [path for name in self.paths if vars(self)[name] for path in file_paths(vars(self)[name], name)]
        return own + [
            path for value in vars(self).values() if isinstance(value, DataOptions) for path in value.named_files()
        ]
