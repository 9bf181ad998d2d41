"""What `tflayers dump` does: writes a whole dataset to an HDF file. No TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tflayers.checkpoints.data_matching import data_of_config
from tflayers.compiler.extern_data import read_extern_data, vocabularies_of
from tflayers.config.loading import Config
from tflayers.datasets.base import Array, Dataset, Example, KeyInfo
from tflayers.datasets.epoch_iterator import records_of
from tflayers.datasets.iterables import info_of
from tflayers.errors import Error, listing, located
from tflayers.reporting.display import Display
from tflayers.training.data_loader import open_named

_NO_DATA = np.zeros(0, np.float32)  # the layout needs the key "data"


def dump_to_hdf(config: Config, dataset: str, path: str, display: Display) -> int:
    """Every sequence in the order of its files, whatever `partition_epoch` is. Returns their number."""
    # Here, because h5py is slow to import.
    from tflayers.datasets.hdf.insert_batch import by_key, conform, texts
    from tflayers.datasets.hdf.output_file import HDFOutput, Joined

    source, _ = open_named(config, dataset, vocabularies_of(config.settings.extern_data))
    classes = _declared_classes(config) | {key: len(names) for key, names in source.labels.items() if names}
    records: Iterator[Example]
    if isinstance(source, Dataset):
        if dataset != "train" and source.description().any_rate:
            source = source.at_rates(data_of_config(config).rates)
        records = records_of(source, np.arange(len(source)), list(source.keys))
    else:
        records = source.records()
    labels = {key: texts(f"the labels of {key!r}", names) for key, names in source.labels.items()}
    output = HDFOutput(path, labels, source.description())
    keys = dict(source.keys) if isinstance(source, Dataset) else {}
    try:
        with display.fractions(dataset) as report:
            for record in records:
                arrays = {"data": _NO_DATA, **record.arrays}
                with located(record.origin):
                    if not output.num_seqs:
                        by_key("the sequence", {key: None for key in arrays if key != "data"})
                        keys = {key: _info(array, keys.get(key), classes.get(key)) for key, array in arrays.items()}
                    tags = texts("the tag", [record.tag])
                    joined = {key: Joined(array, [len(array)]) for key, array in _like(keys, arrays).items()}
                    checked = {key: conform(key, one, keys[key], tags) for key, one in joined.items()}
                output.append(tags, checked)
                report(record.fraction, f"{output.num_seqs:,} sequences")
        if not output.num_seqs:
            raise Error(f"dataset {dataset!r}: it has no sequences")
        output.finish(keys, output.path)
    finally:
        output.discard()
    return output.num_seqs


def _declared_classes(config: Config) -> dict[str, int]:
    """Labels from Python code do not tell how many classes there are, but RETURNN reads that from the file."""
    templates = read_extern_data(config.settings.extern_data or {})
    return {key: data.dim for key, data in templates.items() if data.sparse and data.dim}


def _info(first: Array, known: KeyInfo | None, classes: int | None) -> KeyInfo:
    if first.dtype.kind == "c":
        raise Error("it is complex, which HDF files cannot hold.")
    info = known or info_of(first)
    return replace(info, dim=classes) if classes and info.sparse and info.dim is None else info


def _like(keys: Mapping[str, KeyInfo], arrays: Mapping[str, Array]) -> dict[str, Array]:
    if arrays.keys() != keys.keys():
        raise Error(f"it has the keys {listing(arrays)}, but the first sequence has {listing(keys)}.")
    # An empty list does not know the shape of a frame.
    return {
        key: array if len(array) else array.reshape([size or 0 for size in keys[key].shape])
        for key, array in arrays.items()
    }
