"""Makes sure that a label or a feature means the same in every dataset, in `extern_data` and in the model."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from tflayers.compiler.extern_data import vocabularies_of
from tflayers.compiler.labels import check_labels
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.description import DataDescription, audio_differences, label_difference, splitting_difference
from tflayers.datasets.factory import describe_dataset
from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import Error, located, show


def data_of_config(config: Config, train: DataDescription | None = None) -> DataDescription:
    """What `extern_data` and the training set say. Outside training, the training set need not be there."""
    if train is None and "train" in config.datasets:
        with contextlib.suppress(Error), config.active():
            train = describe_dataset(config.datasets["train"])
    declared = DataDescription.of_labels({}, vocabularies_of(config.settings.extern_data))
    if train is None:  # so the vocabulary of `extern_data` need not be the one that encoded the training set
        return DataDescription({key: replace(one, is_guessed=True) for key, one in declared.spellings.items()})
    for key, own in train.spellings.items():
        other = declared.spellings.get(key, own)
        if key not in config.settings.allow_mismatch and (text := _clash(other, own)):
            raise Error(
                f"{config.path}: for the key {key!r}, the dataset 'train' has {text} as in the 'vocab' of extern_data. "
                f"Give both the same vocabulary. {_by_number(key)}"
            )
    longer = [key for key, one in declared.spellings.items() if one.labels != train.spellings.get(key, one).labels]
    return declared | train | declared.only(longer)


def _clash(expected: Spelling, found: Spelling) -> str | None:
    """Further labels at the end of `expected`, such as a blank, do no harm."""
    return label_difference(expected.labels[: len(found.labels)], found.labels)


def _by_number(key: str) -> str:
    return f"To take the labels by their numbers, unchecked, set allow_mismatch = [{key!r}]."


class Relabeling:
    """Gives a dataset's labels the numbers that their names have in the model."""

    def __init__(self, key: str, expected: Spelling, found: Spelling) -> None:
        self._key, self._names = key, found.labels
        if len(expected.ids) < len(expected.labels):
            raise Error(
                f"the key {key!r} has {_clash(expected, found)} as in the model, whose labels' names repeat and so "
                f"cannot be matched. Write it with the same labels. {_by_number(key)}"
            )
        self._ids = np.array([expected.ids.get(name, -1) for name in found.labels], np.int32)
        self.is_complete = bool((self._ids >= 0).all())

    def __call__(self, labels: Array) -> Array:
        if labels.size and not 0 <= labels.min() <= labels.max() < len(self._ids):
            raise Error(f"the key {self._key!r} has a label outside its {len(self._ids):,} classes")
        matched: Array = self._ids[labels]
        if (matched < 0).any():
            raise Error(
                f"the key {self._key!r} has the label {show(self._names[labels[matched < 0][0]])}, which the model's "
                f"vocabulary lacks. Give every dataset the same vocabulary. {_by_number(self._key)}"
            )
        return matched


def match_dataset(
    config: Config,
    expected: DataDescription,
    found: DataDescription,
    infos: Mapping[str, KeyInfo],
    keys: Collection[str],
) -> dict[str, Relabeling]:
    """Stops if the dataset's `keys` do not fit. Returns how to match those whose labels have other numbers."""
    relabelings = {}
    for key in keys:
        if key in config.settings.allow_mismatch or key not in config.plan.inputs:
            continue
        if texts := audio_differences(expected.audio.get(key, {}), found.audio.get(key, {})):
            raise Error(
                f"it has {', and '.join(texts)}. Make its features like the training set's. "
                f"If that is meant, set allow_mismatch = [{key!r}]."
            )
        wanted, own = expected.spellings.get(key), found.spellings.get(key)
        if wanted and own and (text := splitting_difference(wanted, own)):
            raise Error(f"its vocabulary for {key!r} has {text}. Give it the training set's. {_by_number(key)}")
        if wanted and own and _clash(wanted, own):
            relabelings[key] = Relabeling(key, wanted, own)
        with located(f"key {key!r}"):
            _check_size(config, key, wanted, own, infos.get(key))
        for objective in config.plan.objectives:
            if (named := wanted or own) and config.plan.targets.get(objective.path) == key:
                check_labels(config.plan, objective, named.labels)
    return relabelings


def _check_size(config: Config, key: str, wanted: Spelling | None, own: Spelling | None, info: KeyInfo | None) -> None:
    template = config.plan.nodes[config.plan.inputs[key]].out
    if not template.sparse or not template.dim:
        return
    sizes = {template.dim, template.dim - _includes_blank(config.plan, key)}
    entry = config.settings.extern_data[key]
    if wanted and isinstance(entry, Mapping) and entry.get("vocab") is not None:  # beside which 'dim' may be larger
        sizes.add(len(wanted.labels))
    named = own and (wanted or own)
    size = len(named.labels) if named else info.dim if info and info.sparse else None
    if size not in (None, 1, *sizes):  # HDF files say 1 where they do not know
        raise Error(
            f"the data has {size:,} classes, but extern_data declares {template.dim:,}. Correct its 'dim', or the "
            f"data's vocabulary. {_by_number(key)}"
        )


def _includes_blank(plan: Plan, key: str) -> bool:
    """Whether the key's last class is one that a loss adds, as CTC does its blank."""
    return any(
        one.loss.has_blank and one.target and plan.template(one.output).dim == plan.template(one.target).dim
        for one in plan.objectives
        if plan.targets.get(one.path) == key
    )
