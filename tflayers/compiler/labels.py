"""Whose labels a layer's classes are, and what their names say about a loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tflayers.compiler.extern_data import vocabularies_of
from tflayers.compiler.plan import Objective, Plan, Port
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, located
from tflayers.layers.reinterpret import ReinterpretDataLayer
from tflayers.layers.reshape import TransposeLayer
from tflayers.tensor import Data, Dim


def labels_key(plan: Plan, port: Port) -> str | None:
    """The key of `extern_data` whose classes a value scores or gives.

    The `Dim` of the classes tells, because it passes from layer to layer. It comes from a layer that has the key as
    its target, or it is the key's own.
    """
    if (node := plan.nodes[port.node]).layer is None:
        return node.path
    if (classes := classes_of(plan.template(port))) is None:
        return None
    inputs = {key: plan.nodes[index].out for key, index in plan.inputs.items()}
    for layer, key in sorted(plan.targets.items(), key=lambda item: item[0] != node.path):  # its own target first
        ports = [plan.ports[name] for name in (layer, f"{layer}/labels") if name in plan.ports]
        # A layer may have a target for another reason, as a loop has for its steps. The sizes then differ.
        fits = key is not None and abs((classes.dimension or 0) - (inputs[key].dim or 0)) <= 1
        if fits and any(classes_of(plan.template(one)) == classes for one in ports):
            return key
    # Modules name no target. They use the key's Dim, with one more class if there is a blank.
    own = {key: x.sparse_dim for key, x in inputs.items() if x.sparse_dim}
    return next((key for key, dim in own.items() if classes in (dim, dim + 1)), None)


def same_labels(plan: Plan, port: Port) -> Port:
    """Goes back through the layers that change no label, such as those that modules put after an output."""
    layer = plan.nodes[(port := plan.origin(port)).node].layer
    if isinstance(layer, TransposeLayer) or (isinstance(layer, ReinterpretDataLayer) and not layer.size_base):
        return same_labels(plan, plan.nodes[port.node].sources[0])
    return port


def classes_of(x: Data) -> Dim | None:
    dim = x.sparse_dim or x.feature_dim
    return dim if dim is not None and dim.is_static() else None


def check_labels(plan: Plan, objective: Objective, names: Sequence[str]) -> list[str]:
    """Holds a loss against the names of its target's classes. Returns warnings."""
    if objective.target is None:
        return []
    with located(objective.place):
        output, target = map(plan.template, (objective.output, objective.target))
        return [f"{objective.place}: {text}" for text in objective.loss.check_labels(output, target, names)]


def with_spellings(plan: Plan, extern_data: object) -> Plan:
    """Gives each loss that counts words its target's vocabulary."""

    def spelled(objective: Objective) -> Objective:
        if not objective.loss.spells_words or objective.target is None:
            return objective
        key = plan.targets.get(objective.path) or labels_key(plan, objective.target)
        if key is None or (vocabulary := _declared_vocabulary(extern_data, key)) is None:
            raise Error(
                f"{objective.place}: with the 'unit' of words, the loss needs the vocabulary of its target. "
                f"Give {repr(key) if key else 'that key'} in extern_data the option 'vocab'."
            )
        return replace(objective, spelling=vocabulary.spelling)

    return replace(plan, objectives=tuple(map(spelled, plan.objectives)))


def _declared_vocabulary(extern_data: object, key: str | None) -> Vocabulary | None:
    return vocabularies_of({key: extern_data[key]}).get(key) if key and isinstance(extern_data, Mapping) else None


def check_declared_labels(plan: Plan, extern_data: object) -> list[str]:
    """The same for all losses with a blank, with the `vocab` of `extern_data` where there is one."""
    warnings = []
    for objective in (one for one in plan.objectives if one.loss.has_blank):
        vocabulary = _declared_vocabulary(extern_data, plan.targets.get(objective.path))
        warnings += check_labels(plan, objective, vocabulary.spelling.labels if vocabulary else ())
    return warnings
