"""No output takes the place of a file that the config reads, or that its run writes. No TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tflayers.checkpoints.history import checkpoint_prefix
from tflayers.checkpoints.preloading import checkpoints_read_by
from tflayers.config.loading import Config
from tflayers.datasets.audio.manifests import AUDIO_ENDINGS
from tflayers.datasets.factory import dataset_files
from tflayers.datasets.text.vocabulary import VocabularyOptions
from tflayers.errors import Error
from tflayers.fingerprint import constants_of, is_users_function, values_read_by
from tflayers.reporting.logs import log_files
from tflayers.runtime.checkpoint_reader import SUFFIXES

_OF_THE_MODEL = rf"(\.(pretrain\.|partial\.\d+\.)?\d+{SUFFIXES}|\.scores\.json|\.log\.jsonl|\.tensorboard(/.*)?)"
_MAX_DEPTH = 6


def refuse_overwriting(config: Config, path: str, checkpoint: str | None = None, *, is_log: bool = False) -> None:
    """`checkpoint` is one that the command reads."""
    if owner := _owner(config, path, checkpoint, is_log):
        raise Error(f"{path} is {owner}. Write to another name.")


def _owner(config: Config, path: str, checkpoint: str | None, is_log: bool) -> str | None:
    settings, target = config.settings, os.path.realpath(path)

    def continues(prefix: str | os.PathLike[str], ending: str) -> bool:
        folder, name = os.path.split(prefix)
        own = re.escape(os.path.join(os.path.realpath(folder), name)) + ending
        return any(re.fullmatch(own, one) for one in (target, os.path.abspath(path)))

    if settings.model and continues(settings.model, _OF_THE_MODEL):
        return "a file of the model"
    for prefix in [*checkpoints_read_by(config), *([checkpoint_prefix(checkpoint)] if checkpoint else [])]:
        if continues(prefix, SUFFIXES):
            return f"a file of the checkpoint {prefix}"
    if settings.tf_log_dir and continues(settings.tf_log_dir, r"(/events\.out\..*)?"):
        return "of the setting 'tf_log_dir'"
    written = {os.fspath(settings.learning_rate_file): "the learning_rate_file"} if settings.learning_rate_file else {}
    written |= {} if is_log else dict.fromkeys(log_files(config), "the run's log")
    exists = os.path.exists(path)
    for file, owner in itertools.chain(written.items(), _read_files(config) if exists else ()):
        if _is_same(file, path):
            return owner
    return "a recording" if exists and path.lower().endswith(AUDIO_ENDINGS) else None


def _read_files(config: Config) -> Iterator[tuple[str, str]]:
    """Each with what it is."""
    yield from ((path, "the config") for path in config.script.paths)
    seen: list[object] = []
    for stage in config.stages():
        datasets = {f"the dataset {name!r}": options for name, options in stage.datasets.items()}
        for name in ("forward_data", "search_data"):
            with contextlib.suppress(Error), stage.active():  # each mistake is reported where the data is read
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
    yield from ((file, "a file that the config reads") for file in config.script.files_read)
    yield from ((file, "a file that a dataset's code names") for file in _texts(seen, 0, is_in_code=False))


def _texts(values: Iterable[Any], depth: int, *, is_in_code: bool) -> Iterator[str]:
    """The strings that the user's functions among `values` can see."""
    for value in values if depth < _MAX_DEPTH else ():
        if isinstance(value, str | os.PathLike):
            if is_in_code and os.path.isfile(value):
                yield os.fspath(value)
        elif is_users_function(value):
            yield from _texts([*constants_of(value), *values_read_by(value).values()], depth + 1, is_in_code=True)
        elif isinstance(value, Mapping) or (is_in_code and isinstance(value, list | tuple)):
            yield from _texts(value.values() if isinstance(value, Mapping) else value, depth + 1, is_in_code=is_in_code)


def _is_same(a: str, b: str) -> bool:
    """Also by a hard link, or by another letter case where the file system ignores that."""
    try:
        return os.path.samefile(a, b)
    except OSError:
        return os.path.realpath(a) == os.path.realpath(b)
