"""`extern_data` for a config that has none, from its datasets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tflayers.datasets.arrays import in_memory, infer_extern_data
from tflayers.datasets.base import Dataset, KeyInfo
from tflayers.datasets.factory import open_dataset, parsed_options, resolved
from tflayers.errors import Error, ErrorList, located, show


def implied_extern_data(names: Mapping[str, Any]) -> dict[str, Any]:
    """The setting, unless the config has its own. All arrays are looked at, and of other datasets the first."""
    if any(names.get(name) is not None for name in ("extern_data", "num_outputs", "get_model")):
        return {}
    further = names.get("eval_datasets")
    given = {name: names.get(name) for name in ("train", "dev", "eval")}
    given |= further if isinstance(further, Mapping) else {}
    if not (given := {name: one for name, one in given.items() if one is not None}):
        return {}
    name, first = next(iter(given.items()))
    with located(f"the dataset {name!r}"):
        if in_memory(first):
            return {"extern_data": infer_extern_data(filter(None, map(in_memory, given.values())))}
        return {"extern_data": _of_dataset(resolved(first))}


def note_implied(extern_data: Mapping[str, Any], problems: ErrorList) -> None:
    """A target that does not fit its loss may have been read otherwise than it was meant."""
    for error in problems.errors.values():
        if any(place.startswith("loss ") for place in error.places):
            note = (
                f"From the data, extern_data was taken to be {show(extern_data)}. If that is wrong, give it yourself."
            )
            error.args = (f"{error}\n{note}",)


def _of_dataset(options: Any) -> dict[str, Any]:
    """A corpus is not opened where its options tell enough, so that a model works without it."""
    parsed = parsed_options(options)
    if parsed and (declared := parsed.declared_keys()):
        keys, vocabularies = declared
    elif isinstance(dataset := open_dataset(options), Dataset):
        keys, vocabularies = dataset.keys, dataset.vocabularies
    else:
        raise Error("an iterable does not tell its shapes. Add extern_data.")
    return {key: _entry(key, info, vocabularies.get(key)) for key, info in keys.items()}


def _entry(key: str, info: KeyInfo, vocabulary: object) -> dict[str, Any]:
    if not info.sparse:
        return {"shape": info.shape, "dtype": "float32" if info.dtype.startswith("float") else info.dtype}
    if (info.dim or 1) == 1:  # HDF files say 1 where they do not know
        raise Error(f"it does not say how many classes {key!r} has. Add extern_data.")
    return {"shape": info.shape, "dim": info.dim, "sparse": True} | ({"vocab": vocabulary} if vocabulary else {})
