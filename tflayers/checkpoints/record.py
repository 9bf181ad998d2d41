"""The model record: what a checkpoint says it is, and how a config differs from that. No TensorFlow."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tflayers.compiler.network_description import changed_losses, describe_network, network_differences
from tflayers.config.loading import FOLDER_CONFIG, Config
from tflayers.datasets.description import DataDescription, audio_differences, label_difference, splitting_difference
from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import Error, show
from tflayers.runtime.checkpoint_reader import DATA_SUFFIX, DamagedCheckpoint

FORMAT_VERSION = 1
RECORD = "tflayers/record"
_START = b'{"model_record": '
_MAX_BYTES = 2**28
_MAX_LISTED = 20


@dataclass(frozen=True)
class ModelRecord:
    behavior_version: int
    network: Mapping[str, Any]
    data: DataDescription
    context_window: Mapping[str, int]

    @classmethod
    def of(cls, stage: Config, data: DataDescription) -> ModelRecord:
        plan, context = stage.plan, stage.settings.context_window
        network = describe_network(plan, () if stage.settings.get_model else plan.layers)
        by_key = context if isinstance(context, Mapping) else {"data": context or 1}
        return cls(
            plan.behavior_version, network, data.only(plan.inputs), {key: n for key, n in by_key.items() if n > 1}
        )

    @property
    def classes(self) -> Mapping[str, int | None] | None:
        """For each key of class indices, their number. It is known also where the labels have no names."""
        classes: Mapping[str, int | None] | None = self.network.get("classes")
        return classes

    def to_json(self) -> dict[str, Any]:
        return {
            "model_record": FORMAT_VERSION,
            "behavior_version": self.behavior_version,
            **self.data.to_json(),
            "context_window": self.context_window,
            "network": self.network,
        }

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json()).encode() + b"\n"

    def differences(self, given: ModelRecord) -> dict[str, str]:
        """How `given` differs, by the name that `allow_mismatch` takes for it."""
        found = {}
        if self.behavior_version != given.behavior_version:
            versions = f"behavior_version={self.behavior_version}, not {given.behavior_version}"
            found["behavior_version"] = f"it was trained with {versions}"
        for key, spelling in given.data.spellings.items():
            if (own := self.data.spellings.get(key)) and (text := _vocabulary_difference(own, spelling)):
                found[key] = f"the vocabulary of {key!r} has {text}"
        for key in {**self.context_window, **given.context_window}:
            if (old := self.context_window.get(key, 1)) != (new := given.context_window.get(key, 1)):
                found[key] = f"the context_window of {key!r} was {old} and is {new}"
        for key, settings in given.data.audio.items():
            if texts := audio_differences(self.data.audio.get(key, {}), settings):
                found[key] = f"{key!r} has {', and '.join(texts)}"
        layers = network_differences(self.network, given.network)
        return {name: f"layer {name!r}: {text}" for name, text in layers.items()} | found


def _vocabulary_difference(old: Spelling, new: Spelling) -> str | None:
    if text := label_difference(old.labels, new.labels) or splitting_difference(old, new):
        return text
    # One special label may take another's place, as when a prompt names another language.
    prefixes = [[None if label in one.special else label for label in one.prefix] for one in (old, new)]
    if old.is_guessed or new.is_guessed or (prefixes[0], old.postfix) == (prefixes[1], new.postfix):
        return None
    return f"{new.prefix} before and {new.postfix} after each text, in place of {old.prefix} and {old.postfix}"


def read_record(prefix: str) -> ModelRecord | None:
    """None for a checkpoint without one. It is the first tensor that is written, so it starts the data file."""
    try:
        with open(prefix + DATA_SUFFIX, "rb") as file:
            if file.read(len(_START)) != _START:
                return None
            text = _START + file.readline(_MAX_BYTES)
    except OSError:  # reading the parameters tells why
        return None
    try:
        stored = json.loads(text)
        if (version := stored["model_record"]) > FORMAT_VERSION:
            raise Error(f"the checkpoint {prefix} has a record of version {version}, from a newer tflayers. Upgrade.")
        data = DataDescription.from_json(stored)
        record = ModelRecord(stored["behavior_version"], stored["network"], data, dict(stored["context_window"]))
        network_differences(record.network, record.network)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(prefix, "its record cannot be read") from error
    return record


def check_record(
    prefix: str, stored: ModelRecord, stage: Config, data: DataDescription, expected: Collection[str] = ()
) -> bool:
    """Stops if the config differs from the checkpoint. Returns whether its scores would be others all the same.

    They are if the config allows a difference, or has other losses. The keys and layers in `expected` may differ.
    """
    differences = stored.differences(given := ModelRecord.of(stage, data))
    allowed = stage.settings.allow_mismatch
    others = {"behavior_version", *stage.plan.inputs}
    refused = {
        name: text
        for name, text in differences.items()
        if name not in allowed and name not in expected and (name in others or "network" not in allowed)
    }
    if refused:
        rest = [f"and {len(refused) - _MAX_LISTED:,} more"] * (len(refused) > _MAX_LISTED)
        names = list(refused) if len(refused) <= 3 else ["network", *(name for name in refused if name in others)]
        lines = [f"{stage.path} does not fit the checkpoint {prefix}:", *list(refused.values())[:_MAX_LISTED], *rest]
        if os.path.basename(stage.path) == FOLDER_CONFIG and stage.settings.load and len(stage.script.paths) == 1:
            lines[-1] += "\nIf it was fine-tuned with a second config, name that one too."
        raise Error(
            "\n  - ".join(lines) + "\nUndo the change, or choose another 'model' to train anew. If the parameters are "
            f"meant to be used this way, set allow_mismatch = {show([*allowed, *names])}."
        )
    return bool(differences) or changed_losses(stored.network, given.network)
