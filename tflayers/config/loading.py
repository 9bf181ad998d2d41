"""Runs a config file, applies `++key value`, and checks everything that needs no data and no TensorFlow."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tflayers.compiler.infer import make_plans
from tflayers.compiler.plan import Plan
from tflayers.config.optimizer_options import Adam, Sgd
from tflayers.config.settings import IGNORED, UNSUPPORTED, WARNED, Settings
from tflayers.datasets.factory import check_dataset_options
from tflayers.datasets.options import file_paths
from tflayers.datasets.ordering import Ordering
from tflayers.errors import Error, closest, listing, located, show
from tflayers.lazy import import_tensorflow, set_tensorflow_defaults
from tflayers.options import convert_option, field_types
from tflayers.users_code import describe_failure

_MAX_BYTES = 64 * 2**20
_NEAR_MISS = 0.85
_MODULE = "__tflayers_config__"
_HINTS = {
    "config": ". RETURNN's `config` object is not provided: assign a default, and replace it with `++key value`.",
    **dict.fromkeys(
        ("returnn", "TFUtil", "Pretrain"), ". RETURNN's modules are not provided. Dim and Data are in tflayers."
    ),
}


@dataclass(frozen=True)
class Config:
    path: str
    settings: Settings
    plan: Plan
    search_plan: Plan
    optimizer: Sgd | Adam
    datasets: Mapping[str, Any]  # name -> options, "train" included
    warnings: tuple[str, ...]
    copy_param_mode: str = "ifpossible"  # how this network takes over the parameters of the epoch before

    def stage(self, epoch: int) -> Config:
        """The config with the network of that epoch. It is the same object for as long as nothing changes."""
        return self

    def is_pretraining(self, epoch: int) -> bool:
        return False

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Within this, the config's functions can run."""
        return contextlib.nullcontext()

    @property
    def model(self) -> str:
        if not self.settings.model:
            raise Error(f"{self.path}: the setting 'model' is missing. Add one, such as model = \"runs/net\".")
        if not os.path.basename(self.settings.model):
            raise Error(f"{self.path}: the setting 'model' must end in a name for the files, as in \"runs/net\".")
        return os.fspath(self.settings.model)

    def refuse_overwriting(self, path: str) -> None:
        """A command's output must not take the place of the config, its data or its checkpoints."""
        target, owners = os.path.realpath(path), {self.path: "the config"}
        for name, options in self.datasets.items():
            with contextlib.suppress(Error):  # a dataset that cannot be listed is reported where it is read
                files = file_paths(options["files"]) if isinstance(options, Mapping) else getattr(options, "files", ())
                owners |= dict.fromkeys(files, f"a file of the dataset {name!r}")
        if re.fullmatch(rf"{re.escape(os.path.realpath(self.model))}\.(\d+\.(index|data-.*)|scores\.json)", target):
            owners[path] = "a file of the model"
        for file, owner in owners.items():
            if os.path.realpath(file) == target:
                raise Error(f"{path} is {owner}. Write to another name.")


def load_config(path: str, overrides: Mapping[str, str] | None = None) -> Config:
    with located(path):
        names, used = _run(path)
    return _checked(path, names, used, overrides)


def config_from_settings(settings: Mapping[str, Any]) -> Config:
    """The config whose globals would be `settings`."""
    return _checked("settings", dict(settings), set(), None)


def _checked(path: str, names: dict[str, Any], used: set[str], overrides: Mapping[str, str] | None) -> Config:
    with located(path):
        known = [*Settings.fields, *UNSUPPORTED, *WARNED, *IGNORED]
        notes = [
            f"{name!r} is no setting. Did you mean {near!r}?"
            for name, value in names.items()
            if name not in known and name not in used and not isinstance(value, types.ModuleType | type)
            if (near := closest(name, known, _NEAR_MISS))
        ]
        for key, text in (overrides or {}).items():
            if key not in known:
                near = closest(key, known)
                notes.append(f"++{key} is no setting, so it has no effect.{f' Did you mean {near!r}?' if near else ''}")
            with located(f"++{key}"):
                names[key] = _override(key, text, names)
        notes += [f"the setting {name!r} is not supported, and is skipped" for name in _active(WARNED, names)]
        settings = _settings(names, notes)
        plan, search_plan = make_plans(
            settings.network, settings.extern_data, settings.behavior_version, settings.target
        )
        datasets = {name: options for name in ("train", "dev", "eval") if (options := vars(settings)[name]) is not None}
        for name, options in (settings.eval_datasets or {}).items():
            if name == "train" or name in datasets:
                raise Error(f"setting 'eval_datasets': the name {name!r} is taken. Use another, such as 'devtrain'.")
            datasets[name] = options
        for name, options in datasets.items():
            with located(f"dataset {name!r}"):
                check_dataset_options(options)
        with located("setting 'batching'"):
            Ordering.parse(settings.batching)
        optimizer = settings.chosen_optimizer()
    notes = [f"{path}: {note}" for note in (*notes, *plan.warnings)]
    return Config(path, settings, plan, search_plan, optimizer, datasets, tuple(notes))


def _run(path: str) -> tuple[dict[str, Any], set[str]]:
    """The config's globals, and the names that it reads itself: those are its own variables."""
    try:
        with open(path, "rb") as file:
            source = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"the config cannot be read: {error.strerror}") from None
    if len(source) > _MAX_BYTES:
        raise Error(f"a config is at most {_MAX_BYTES >> 20} MB. Is this the right file?")
    try:
        # Windows editors and shells save UTF-16, which Python itself does not read.
        text = source.decode("utf-16") if source.startswith((b"\xff\xfe", b"\xfe\xff")) else source
        tree = ast.parse(text, path)
        code = compile(tree, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise Error(f"line {error.lineno or 1}: this is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Error(f"this is not valid Python: {error}") from None
    # A real module, so that the annotations of its layer classes can be resolved.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    # As for a script, files beside it can be imported. They come last, so that none shadows a library.
    if (folder := os.path.dirname(module.__file__)) not in sys.path:
        sys.path.append(folder)
    set_tensorflow_defaults()
    try:
        if any(_imports_tensorflow(statement) for statement in tree.body):
            import_tensorflow()  # quietly, before the config does
        exec(code, vars(module))
    except Exception as error:
        missing = getattr(error, "name", None) if isinstance(error, NameError | ImportError) else None
        raise Error(f"running it failed with {describe_failure(error)}{_HINTS.get(str(missing), '')}") from error
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return vars(module), used


def _imports_tensorflow(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return (statement.module or "").partition(".")[0] == "tensorflow"
    return isinstance(statement, ast.Import) and any(
        one.name.partition(".")[0] == "tensorflow" for one in statement.names
    )


def _override(key: str, text: str, names: dict[str, Any]) -> Any:
    """Text stays text where the setting is text. Anything else is Python, and may use the config's names."""
    if text == "None" and key in Settings.fields:
        return None
    is_text = key in ("model", "target", "batching", "device", "task", "search_output_layer")
    if (isinstance(names.get(key), str | os.PathLike) and not text.startswith("{")) or is_text:
        return text
    try:
        return eval(text, dict(names))
    except Exception as error:
        if text.isidentifier() or key not in Settings.fields:
            return {"true": True, "false": False}.get(text.lower(), text)
        like = " A dataset is a dict, as in \"{'class': 'HDFDataset', 'files': ['a.hdf']}\"." * (
            key in ("train", "dev", "eval")
        )
        raise Error(f"{show(text)} is no Python value: {describe_failure(error)}.{like}") from None


def _active(table: Mapping[str, tuple[object, ...]], names: Mapping[str, Any]) -> list[str]:
    def is_off(value: object, off: tuple[object, ...]) -> bool:
        return value is None or (isinstance(value, int | float | str | dict | list) and value in off)

    return [name for name, off in table.items() if name not in Settings.fields and not is_off(names.get(name), off)]


def _settings(names: Mapping[str, Any], notes: Sequence[str]) -> Settings:
    if refused := _active(UNSUPPORTED, names):
        raise Error(f"these settings are not supported: {listing(refused)}. Remove them.")
    if "extern_data" not in names and "num_outputs" in names:
        raise Error(
            "the settings 'num_inputs' and 'num_outputs' are not supported. Describe the data in 'extern_data'."
        )
    values = {}
    for name, spec in Settings.fields.items():
        if names.get(name) is not None:
            values[name] = convert_option(name, names[name], field_types(Settings)[name], "setting")
        elif spec.required:
            raise Error(
                " ".join([f"the setting {name!r} is missing.", *(note for note in notes if repr(name) in note)])
            )
        elif name == "batch_size" and name in names:
            values[name] = None
    return Settings(**values)
