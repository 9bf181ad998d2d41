"""Recognises the differences that docs/from-returnn.md lists, and those of our own additions."""

from __future__ import annotations

from collections.abc import Callable

from tools.compare_with_returnn.case import TIME, Case, Spec, specs
from tools.compare_with_returnn.comparing import Verdict


def _is_softmax(spec: Spec) -> bool:
    return "softmax" in f"{spec.get('activation')} {spec.get('gate_activation')}"


_OTHER_NORMS = ("split", "slice_nd", "constant", "flatten_batch", "top_k", "relative_positional_encoding")
# A topic, the kinds of difference that it explains, the layer class, and what else must hold of the layer's options.
_TOPICS: list[tuple[str, str, str, Callable[[Spec], object]]] = [
    ("accumulate_mean", "gradient", "accumulate_mean", lambda spec: True),
    ("slice_nd", "shape", "slice_nd", lambda spec: True),
    ("unmask", "values gradient", "unmask", lambda spec: True),
    (
        "an option that takes a layer only in tflayers",
        "parameters",
        "norm",
        lambda spec: str in map(type, [spec.get("scale"), spec.get("bias")]),
    ),
    ("ce and ctc", "loss gradient", "", lambda spec: spec.get("activation") == "log_softmax" and "loss" in spec),
    ("slice", "shape", "slice", lambda spec: (spec.get("slice_step") or 1) < 0),
    ("the feature axis", "feature axis", "", lambda spec: spec["class"] in ("gather", "expand_dims", "slice")),
    ("in_dim", "feature axis", "", lambda spec: "in_dim" in spec),
    ("a softmax as an activation", "values", "combine", _is_softmax),
    ("a softmax as an activation", "values", "eval", _is_softmax),
    ("a softmax as an activation", "values", "gating", _is_softmax),
    ("L2", "gradient", "masked_computation", lambda spec: spec.get("L2")),
    ("L2", "gradient", "cond", lambda spec: "'L2'" in f"{spec['true_layer']} {spec['false_layer']}"),
    ("dot", "shape", "dot", lambda spec: spec.get("add_var2_if_empty") and spec.get("var2") == "auto"),
    ("energy_factor", "values", "softmax_over_spatial", lambda spec: spec.get("energy_factor") == 0),
    ("decide", "shape", "decide", lambda spec: spec.get("length_normalization")),
    (
        "relative_positional_encoding",
        "shape",
        "masked_computation",
        lambda spec: spec["unit"].get("key_value_spatial_dim") == TIME,
    ),
    ("relative_positional_encoding", "shape", "rec", lambda spec: "relative_positional_encoding" in str(spec["unit"])),
    ("top_k", "values gradient", "top_k", lambda spec: spec.get("sorted") is False),
    ("cond", "parameters", "cond", lambda spec: "name_scope" in spec),
    ("name_scope", "parameters", "rec", lambda spec: spec.get("name_scope") == ""),
    ("gather_nd", "shape", "gather_nd", lambda spec: True),
    ("batch norm", "values", "batch_norm", lambda spec: spec.get("update_sample_only_in_training") is False),
    ("batch_norm in a loop", "values", "rec", lambda spec: "'force_sample': True" in str(spec)),
    ("cast", "type", "cast", lambda spec: spec["dtype"] == "bool"),
    ("the option batch_norm", "parameters", "", lambda spec: spec["class"] in _OTHER_NORMS and spec.get("batch_norm")),
    ("length", "type values", "length", lambda spec: "dtype" in spec),
    ("search_sorted", "type", "search_sorted", lambda spec: True),
]


def documented_as(case: Case, verdict: Verdict) -> str | None:
    if verdict.kind == "shape" and any("only by size" in text for text in case.plan().warnings):
        return "dot"
    suspects = list(specs(case.layers[verdict.layer] if verdict.layer else case.layers))
    if verdict.kind == "parameters" and {"relative_positional_encoding", "batch_norm"} <= {
        spec["class"] for spec in suspects
    }:
        return "relative_positional_encoding"
    for topic, kinds, name, holds in _TOPICS:
        if verdict.kind in kinds and any(name in ("", spec["class"]) and holds(spec) for spec in suspects):
            return topic
    return None
