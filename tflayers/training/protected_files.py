"""No output takes the place of a file that the config reads, or that its run writes. No TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from tflayers.checkpoints.history import checkpoint_prefix
from tflayers.checkpoints.preloading import checkpoints_read_by
from tflayers.config.loading import Config
from tflayers.datasets.audio.manifests import AUDIO_ENDINGS
from tflayers.datasets.factory import dataset_files
from tflayers.datasets.text.vocabulary import VocabularyOptions
from tflayers.errors import Error
from tflayers.files import TORCH_SUFFIX
from tflayers.reporting.logs import log_files
from tflayers.runtime.checkpoint_reader import SUFFIXES, is_torch
from tflayers.users_code import is_users_file

_OF_THE_MODEL = (
    rf"(\.(pretrain\.|partial\.\d+\.)?\d+({SUFFIXES}|(\.opt)?{re.escape(TORCH_SUFFIX)})"
    r"|\.(scores|errors\.[^/]+)\.json|\.log\.jsonl|\.tensorboard(/.*)?)"
)
_outputs: list[str] = []  # existing files that the running command will replace


class _ReadsOutput(Error):
    pass


def refuse_overwriting(config: Config, path: str, checkpoint: str | None = None, *, is_log: bool = False) -> None:
    """`checkpoint` is one that the command reads."""
    refuse_overwriting_any(config, [path], checkpoint, is_log=is_log)


def refuse_overwriting_any(
    config: Config, paths: Iterable[str], checkpoint: str | None = None, *, is_log: bool = False
) -> None:
    """The config's files, which may be a whole corpus, are listed at most once."""
    existing = {}
    for path in paths:
        if owner := _owner(config, path, checkpoint, is_log):
            raise Error(f"{path} is {owner}. Write to another name.")
        if os.path.exists(path):
            existing[file_identity(path)] = path
    read = list(_read_files(config)) if existing else []
    recordings = ((path, "a recording") for path in existing.values() if path.lower().endswith(AUDIO_ENDINGS))
    for file, owner in itertools.chain(read, recordings):
        if (key := file_identity(file)) in existing:
            raise Error(f"{existing[key]} is {owner}. Write to another name.")


@contextmanager
def never_reading(path: str) -> Iterator[None]:
    """Within it, opening `path` is an error. So a file is safe that only the user's own code knows to read."""
    if not os.path.isfile(path):
        yield
        return
    _listen_to_opens()
    _outputs.append(os.path.abspath(path))
    try:
        yield
    except Error as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, _ReadsOutput):  # it comes wrapped as a failure of the user's code
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise cause from None
        raise
    finally:
        _outputs.pop()


@contextmanager
def replacing_output() -> Iterator[None]:
    """Lifts `never_reading`, for a writer that must look into the file that it replaces."""
    guarded, _outputs[:] = list(_outputs), []
    try:
        yield
    finally:
        _outputs[:] = guarded


@functools.cache
def _listen_to_opens() -> None:
    """Once, because an audit hook cannot be removed."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _outputs or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        if _is_same(file := os.fsdecode(arguments[0]), _outputs[-1]):
            raise _ReadsOutput(f"{file} is a file that the config reads. Write to another name.")

    sys.addaudithook(refuse)


def _owner(config: Config, path: str, checkpoint: str | None, is_log: bool) -> str | None:
    settings, target = config.settings, os.path.realpath(path)

    def continues(prefix: str | os.PathLike[str], ending: str) -> bool:
        folder, name = os.path.split(prefix)
        own = re.escape(os.path.join(os.path.realpath(folder), name)) + ending
        return any(re.fullmatch(own, one) for one in (target, os.path.abspath(path)))

    if settings.model and continues(settings.model, _OF_THE_MODEL):
        return "a file of the model"
    for prefix in [*checkpoints_read_by(config), *([checkpoint_prefix(checkpoint)] if checkpoint else [])]:
        if continues(prefix, "" if is_torch(prefix) else SUFFIXES):
            return f"a file of the checkpoint {prefix}"
    if settings.tf_log_dir and continues(settings.tf_log_dir, r"(/events\.out\..*)?"):
        return "of the setting 'tf_log_dir'"
    written = {os.fspath(settings.learning_rate_file): "the learning_rate_file"} if settings.learning_rate_file else {}
    written |= {} if is_log else dict.fromkeys(log_files(config), "the run's log")
    return next((owner for file, owner in written.items() if _is_same(file, path)), None)


def _read_files(config: Config) -> Iterator[tuple[str, str]]:
    """Each with what it is."""
    yield from ((path, "the config") for path in config.script.paths)
    seen: list[object] = []
    for stage in config.stages():
        datasets = {f"the dataset {name!r}": options for name, options in stage.datasets.items()}
        for name in ("forward_data", "search_data"):
            with contextlib.suppress(Error), stage.active():  # each error is reported where the data is read
                datasets[f"the setting {name!r}"] = stage.dataset_of_task(name)[1]
        for name, options in datasets.items():
            if not any(options is other for other in seen):
                seen.append(options)
                with contextlib.suppress(Error), stage.active():
                    yield from ((file, f"a file of {name}") for file in dataset_files(options))
    extern_data = config.settings.extern_data
    for key, entry in extern_data.items() if isinstance(extern_data, Mapping) else ():
        if isinstance(entry, Mapping) and isinstance(entry.get("vocab"), Mapping):
            files = VocabularyOptions.parse(entry["vocab"]).named_files()
            yield from ((file, f"the vocabulary of {key!r}") for file in files)
    modules = [vars(one).get("__file__") for one in [*sys.modules.values()] if type(one) is ModuleType]
    yield from ((file, "a module of yours") for file in modules if isinstance(file, str) and is_users_file(file))
    outputs = [vars(config.settings)[name] for name in ("output_file", "search_output_file", "eval_output_file", "log")]
    written = {os.fspath(one) for given in outputs for one in (given if isinstance(given, tuple) else [given]) if one}
    texts = (text for text in config.script.texts() - written if "\0" not in text and os.path.isfile(text))
    yield from ((text, "a file that the config names") for text in texts)


def _is_same(a: str, b: str) -> bool:
    return file_identity(a) == file_identity(b)


def file_identity(path: str) -> object:
    """It is the same for a hard link, and for another letter case where the file system ignores that."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
