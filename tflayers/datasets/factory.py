"""From a config's dataset dict to a `Dataset`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tflayers.datasets.base import Dataset
from tflayers.datasets.options import file_entries, file_paths, whole_number
from tflayers.datasets.ordering import Ordering
from tflayers.errors import Error, listing, located, show, suggest

_CLASSES = ("HDFDataset",)
_UNSUPPORTED_CLASSES = (
    "CombinedDataset",
    "ConcatSeqsDataset",
    "DistributeFilesDataset",
    "DummyDataset",
    "ExternSprintDataset",
    "LibriSpeechCorpus",
    "LmDataset",
    "MetaDataset",
    "MultiProcDataset",
    "NextGenHDFDataset",
    "OggZipDataset",
    "PostprocessingDataset",
    "SprintCacheDataset",
    "StaticDataset",
    "Task12AXDataset",
    "TimitDataset",
    "TranslationDataset",
)

_OPTIONS = ("class", "files", "seq_ordering", "partition_epoch")
_WITHOUT_EFFECT = ("use_cache_manager", "estimated_num_seqs", "cache_byte_size", "name")
# Each with the value at which it does nothing, and so is accepted.
_UNSUPPORTED_OPTIONS = {
    "chunking": None,
    "chunking_variance": 0,
    "context_window": None,
    "fixed_random_seed": None,
    "min_chunk_size": 0,
    "random_seed_offset": None,
    "repeat_epoch": 1,
    "seq_list_filter_file": None,
    "seq_order_seq_lens_file": None,
    "shuffle_frames_of_nseqs": 0,
    "unique_seq_tags": False,
    "window": 1,
}


def check_dataset_options(options: Mapping[str, Any] | Dataset) -> None:
    """Raise an `Error` for any mistake that shows without opening a file or calling a function of the config."""
    if isinstance(options, Dataset):
        return
    if not isinstance(options, Mapping):
        raise Error(f"a dataset is a dict such as {{'class': 'HDFDataset', 'files': [...]}}, not {show(options)}.")
    name = _class_name(options)
    with located(name):
        for option, value in options.items():
            _check_option_is_known(option, value)
        if "files" not in options:
            raise Error("the option 'files' is missing. Give the list of HDF files.")
        file_entries(options["files"])
        if options.get("seq_ordering") is not None:
            Ordering.parse(options["seq_ordering"])
        if options.get("partition_epoch") is not None:
            whole_number("partition_epoch", options["partition_epoch"])


def dataset_from_options(options: Mapping[str, Any] | Dataset, *, default_ordering: str) -> Dataset:
    """Open the dataset that `options` describe. A `Dataset` is returned as it is, with its own ordering."""
    if isinstance(options, Dataset):
        return options
    check_dataset_options(options)
    from tflayers.datasets.hdf import HDFDataset  # here, because h5py is slow to import

    return HDFDataset(
        options["files"],
        seq_ordering=options.get("seq_ordering") or default_ordering,
        partition_epoch=options.get("partition_epoch") or 1,
    )


def dataset_files(options: Mapping[str, Any] | Dataset) -> list[str]:
    """The files that a dataset's options name."""
    return file_paths(options["files"]) if isinstance(options, Mapping) else list(getattr(options, "files", ()))


def _class_name(options: Mapping[str, Any]) -> str:
    if "class" not in options:
        raise Error(f"the dataset has no 'class'. Choose from {listing(_CLASSES)}.")
    name = options["class"]
    if name in _UNSUPPORTED_CLASSES:
        raise Error(
            f"the dataset class {name!r} is not supported. "
            "Write the data to a file with tflayers.datasets.SimpleHDFWriter and use 'HDFDataset'."
        )
    if name not in _CLASSES:
        raise Error(f"unknown dataset class {show(name)}. {suggest(name, _CLASSES)}")
    return str(name)


def _check_option_is_known(option: str, value: object) -> None:
    if option in _UNSUPPORTED_OPTIONS:
        if value is not None and not (isinstance(value, int) and value == _UNSUPPORTED_OPTIONS[option]):
            raise Error(f"the option {option!r} is not supported. Remove it.")
    elif option not in _OPTIONS + _WITHOUT_EFFECT:
        raise Error(f"unknown option {show(option)}. {suggest(option, _OPTIONS + _WITHOUT_EFFECT)}")
