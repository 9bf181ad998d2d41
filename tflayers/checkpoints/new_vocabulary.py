"""Fine-tuning with other labels than those of the checkpoint that training starts from. No TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass, field

from tflayers.checkpoints.record import ModelRecord
from tflayers.compiler.label_parameters import label_dependents
from tflayers.config.loading import Config
from tflayers.datasets.description import DataDescription, label_difference, splitting_difference
from tflayers.errors import Error, listing


@dataclass
class VocabularyChange:
    changed: set[str] = field(default_factory=set)  # the data keys and layers that differ from the record's for it
    fresh: set[str] = field(default_factory=set)  # the parameters that are not loaded
    notes: list[str] = field(default_factory=list)


def vocabulary_change(stored: ModelRecord, stage: Config, data: DataDescription) -> VocabularyChange:
    """A key in `allow_mismatch` keeps its parameters."""
    change, plan = VocabularyChange(), stage.plan
    for key in (key for key in plan.inputs if key not in stage.settings.allow_mismatch):
        if not (difference := _difference(stored, stage, data, key)):
            if _splits_alike(stored, data, key):  # it may have another prompt before each text, as for a language
                change.changed.add(key)
            continue
        layers, parameters = label_dependents([plan, stage.search_plan], key)
        names = [name for name in plan.params if name in parameters]
        if not names:  # so the record's check speaks
            continue
        start = f"vocabulary of {key!r} is new: it has {difference}. So {listing(names)} start afresh"
        if frozen := [name for name in names if plan.parameters[name].frozen]:
            fix = "Name it in 'also_train' of 'lora'" if stage.settings.lora else "Take it out of 'freeze'"
            layer = plan.parameters[frozen[0]].layer
            raise Error(f"{stage.path}: the {start}, but the layer {layer!r} is frozen, and would stay random. {fix}.")
        change.changed |= {key, *layers, *parameters}
        change.fresh |= parameters
        change.notes.append(f"The {start}.")
    return change


def _splits_alike(stored: ModelRecord, data: DataDescription, key: str) -> bool:
    old, new = stored.data.spellings.get(key), data.spellings.get(key)
    return old is not None and new is not None and not splitting_difference(old, new)


def _difference(stored: ModelRecord, stage: Config, data: DataDescription, key: str) -> str | None:
    old, new = stored.data.spellings.get(key), data.spellings.get(key)
    if old and new and (text := label_difference(old.labels, new.labels)):
        return text
    now = stage.plan.nodes[stage.plan.inputs[key]].out
    if stored.classes is None or not now.sparse or (before := stored.classes.get(key)) == now.dim:
        return None
    return f"{now.dim or 0:,} labels, in place of {f'{before:,}' if before else 'none'}"
