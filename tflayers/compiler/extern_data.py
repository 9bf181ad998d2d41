"""Reads `extern_data` into templates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.datasets.text.vocabulary import Vocabulary, VocabularyOptions, opened
from tflayers.errors import Error, located, show
from tflayers.layers.core.checks import dtype_of, need_fits_dtype, with_batch
from tflayers.layers.out_type import OutType
from tflayers.options import from_mapping, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import DType, renamed
from tflayers.tensor.dim import owned_dim


class DataKeyOptions(OutType):
    """One entry of `extern_data`."""

    dtype: DType | None = option("By default float32, or int32 if sparse.", default=None)
    vocab: Vocabulary | VocabularyOptions | None = option(
        "The [vocabulary](data.md#vocabularies) of the labels. It implies `sparse` and `dim`.", default=None
    )
    same_dim_tags_as: Mapping[Axes, Dim] | None = option(
        'Maps axes to Dims, as in `{"T": time}`. Keys with the same time Dim must have equal lengths.', default=None
    )
    default: Any = option(
        "For a key of a fixed shape: its value where a sequence, or the whole dataset, lacks it.", default=None
    )
    available_for_inference: bool = option("No effect: a layer reads the keys that it needs.", default=True)


def read_extern_data(extern_data: object) -> dict[str, Data]:
    if not isinstance(extern_data, Mapping) or not all(isinstance(key, str) for key in extern_data):
        raise Error(f'extern_data must be a dict such as {{"data": {{"dim": 40}}}}, not {show(extern_data)}')
    templates = {}
    for key, entry in extern_data.items():
        with located(f"extern_data {key!r}"):
            data = with_batch(_template(key, entry))  # each sequence brings its own value
            if 0 in data.shape:
                raise Error(f"{data} has an axis of size 0")
            templates[key] = renamed(data, "data" if key == "data" else f"data:{key}")
    return templates


def defaults_of(extern_data: object, templates: Mapping[str, Data]) -> dict[str, Any]:
    """The `default` of each key that has one, as a number or nested lists."""
    defaults = {}
    for key, entry in extern_data.items() if isinstance(extern_data, Mapping) else ():
        if isinstance(entry, Mapping) and (value := entry.get("default")) is not None:
            with located(f"extern_data {key!r}"):
                with located("option 'default'"):
                    dtype_of(value)
                need_fits_dtype(value, templates[key], "default")
                if np.shape(value) != (shape := templates[key].shape):
                    raise Error(f"option 'default' has the shape {np.shape(value)}, but the key has {shape}")
            defaults[key] = np.asarray(value).astype(templates[key].dtype).tolist()
    return defaults


def vocabularies_of(extern_data: object) -> dict[str, Vocabulary]:
    """Opens the `vocab` of each key that has one."""
    vocabularies = {}
    for key, entry in extern_data.items() if isinstance(extern_data, Mapping) else ():
        if isinstance(entry, Mapping) and entry.get("vocab") is not None:
            with located(f"extern_data {key!r}"):
                source = from_mapping(DataKeyOptions, entry)
                assert source.vocab is not None
                vocabulary = vocabularies[key] = opened(source.vocab)
                size = source.dim or (source.sparse_dim and source.sparse_dim.dimension)
                if size and size < vocabulary.num_labels:
                    raise Error(f"it has {size} classes, but {vocabulary.name} has {vocabulary.num_labels} labels")
    return vocabularies


def _template(key: str, entry: object) -> Data:
    if isinstance(entry, Data):
        return entry
    if Dim._frontend is not None and Dim._frontend.is_tensor(entry):
        parts = {name: getattr(entry, name) for name in ("dims", "dtype", "sparse_dim", "feature_dim")}
        entry = {name: value for name, value in parts.items() if value is not None}
    if isinstance(entry, list | tuple) and len(entry) == 2 and entry[1] in (1, 2):  # the old form (dim, ndim)
        entry = {"dim": entry[0], "sparse": entry[1] == 1}
    if not isinstance(entry, Mapping):
        raise Error(f'an entry is a dict such as {{"dim": 40}}, not {show(entry)}', value=entry)
    source = from_mapping(DataKeyOptions, entry)
    if source.vocab is not None:
        size = source.dim or (None if source.sparse_dim else opened(source.vocab).num_labels)
        source = from_mapping(DataKeyOptions, {"sparse": True, **entry, "dim": size})
    if not source.sparse and (source.dims, source.dim_tags, source.shape, source.dim, source.sparse_dim) == (None,) * 5:
        raise Error("give 'dim', 'shape' or 'dims'")
    data = source.applied_to(
        Data(key, [batch_dim, owned_dim(None, key, "time")]), lambda n, role: owned_dim(n, key, role)
    )
    shared = {find_axis(data, axis): dim for axis, dim in (source.same_dim_tags_as or {}).items()}
    for own, dim in shared.items():
        if own.dimension != dim.dimension:
            raise Error(f"option 'same_dim_tags_as': the axis {own} of {data} cannot be {dim!r}")
    data = data.replacing(shared) if shared else data  # that would bring back a time or feature axis that is None
    if source.dims is not None and source.dim_tags not in (None, source.dims):
        raise Error("'dims' and 'dim_tags' are two names of one option, but differ. Remove one.")
    if source.shape not in (None, data.shape):
        raise Error(f"its 'shape' does not agree with {data}. Correct or remove it.")
    source.check(data)
    return data
