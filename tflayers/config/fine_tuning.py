"""Applies the settings `freeze`, `learning_rate_multipliers` and `lora` to a network's plans."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from tflayers.compiler.parts import Parts
from tflayers.compiler.plan import LowRankUpdate, ParamInfo, Plan
from tflayers.compiler.variable_updates import check_updates
from tflayers.config.settings.fine_tuning import FineTuningSettings, Lora
from tflayers.errors import Error, located, show
from tflayers.layers.core.infer_context import ParamSpec
from tflayers.layers.core.initializers import Initializer
from tflayers.options import convert_option


def same_fine_tuning(a: FineTuningSettings, b: FineTuningSettings) -> bool:
    return all(vars(a)[name] == vars(b)[name] for name in FineTuningSettings.fields)


def fine_tuned(plans: tuple[Plan, Plan], settings: FineTuningSettings, *, strict: bool) -> tuple[Plan, Plan]:
    """`plans` are for training and for search. If it is `strict`, every pattern must match."""
    if same_fine_tuning(settings, FineTuningSettings()):
        return plans
    plan, search_plan = plans
    parts, parameters = Parts(plans, strict=strict), {**search_plan.parameters, **plan.parameters}
    with located("setting 'freeze'"):
        frozen, adapted = set(parts.parameters(settings.freeze)), list[str]()
    if lora := settings.lora:
        with located("setting 'lora': option 'also_train'"):
            in_full = set(parts.parameters(lora.also_train))
        with located("setting 'lora': option 'layers'"):
            adapted = [name for name in parts.matrices(lora.layers) if name not in in_full]
            if strict and not adapted:
                raise Error("no linear layer is left to update. Name one that is not in 'also_train'.")
        frozen |= parameters.keys() - in_full
    parameters |= {name: replace(parameters[name], trainable=False, frozen=True, l2=0.0) for name in frozen}
    updates = {name: LowRankUpdate.of(name, lora.rank, lora.alpha or lora.rank) for name in adapted if lora}
    for name, update in updates.items():
        assert lora
        parameters |= _factors(parameters[name], update, lora)
    if settings.freeze and strict and not any(one.trainable for one in parameters.values()):
        raise Error("setting 'freeze': it leaves no parameter to train. Name fewer parts.")
    entries: dict[str, tuple[str, float]] = {}
    for pattern, factor in (settings.learning_rate_multipliers or {}).items():
        with located("setting 'learning_rate_multipliers'"):
            for name in parts.parameters(pattern):
                trained = updates[name].factors if name in updates else [name] * parameters[name].trainable
                entries |= dict.fromkeys(trained, (pattern, factor))
    parameters |= {name: replace(parameters[name], learning_rate_multiplier=one[1]) for name, one in entries.items()}
    effective = {pattern for pattern, _ in entries.values()}
    notes = [
        f"setting 'learning_rate_multipliers': {show(pattern)} has no effect: it is frozen, or a later entry covers it"
        for pattern in settings.learning_rate_multipliers or ()
        if strict and pattern not in effective
    ]
    tuned = replace(_with_parameters(plan, parameters, updates), warnings=(*plan.warnings, *notes))
    check_updates(tuned)
    return tuned, tuned if search_plan is plan else _with_parameters(search_plan, parameters, updates)


def _factors(weights: ParamInfo, update: LowRankUpdate, lora: Lora) -> dict[str, ParamInfo]:
    """The second starts at zero, so the network starts as it was."""
    rows, columns = weights.spec.shape
    bound = 1 / math.sqrt(rows)
    starts = {"class": "random_uniform", "minval": -bound, "maxval": bound}, 0.0
    return {
        name: ParamInfo(
            ParamSpec(shape, convert_option("init", start, Initializer)),
            weights.layer,
            trainable=True,
            l2=0.0,
            device=weights.device,
            stored_as=None,
            former_name=name,
        )
        for name, shape, start in zip(update.factors, [(rows, lora.rank), (lora.rank, columns)], starts, strict=True)
    }


def _with_parameters(plan: Plan, parameters: Mapping[str, ParamInfo], updates: Mapping[str, LowRankUpdate]) -> Plan:
    own = {name: update for name, update in updates.items() if name in plan.params}
    names = [one for name in plan.parameters for one in (name, *(own[name].factors if name in own else ()))]
    return replace(
        plan,
        parameters=MappingProxyType({name: parameters[name] for name in names}),
        params=MappingProxyType({name: parameters[name].spec.shape for name in names}),
        low_rank=MappingProxyType(own),
    )
