"""From what a config gives as a dataset to an open one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tflayers.datasets.arrays import ArraySequences, is_arrays
from tflayers.datasets.audio.dataset import AudioDataset, AudioFileOptions
from tflayers.datasets.audio.librispeech import LibriSpeechCorpus, LibriSpeechOptions
from tflayers.datasets.audio.ogg_zip import OggZipDataset, OggZipOptions
from tflayers.datasets.base import Dataset
from tflayers.datasets.combined import CombinedDataset, CombinedOptions
from tflayers.datasets.common_options import DatasetOptions, IndexedOptions
from tflayers.datasets.concat_seqs import ConcatSeqsDataset, ConcatSeqsOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.iterables import IterableDataset, IterableOptions, ListDataset, ListOptions, is_source
from tflayers.datasets.meta import MetaDataset, MetaOptions
from tflayers.datasets.meta_parts import PASSED_TO_CONTROL, OptionTree, idle_options, part_errors
from tflayers.datasets.options import file_paths
from tflayers.datasets.static import StaticDataset, StaticOptions
from tflayers.datasets.subset import selected
from tflayers.datasets.text.lm import LmDataset, LmOptions
from tflayers.datasets.text.translation import TranslationDataset, TranslationOptions
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, ErrorList, listing, located, show, suggest
from tflayers.options import option

_MAX_DEPTH = 8


class HDFOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "files")

    files: Any = option("Give the list of HDF files.")

    def description(self) -> DataDescription:
        """The files must agree, so the first one tells."""
        return _open_hdf(HDFOptions(files=file_paths(self.files)[0])).description()


def _open_hdf(options: HDFOptions) -> Dataset:
    from tflayers.datasets.hdf.dataset import HDFDataset  # here, because h5py is slow to import

    return HDFDataset(options.files)


_CLASSES: dict[str, type[DatasetOptions]] = {
    "HDFDataset": HDFOptions,
    "OggZipDataset": OggZipOptions,
    "AudioDataset": AudioFileOptions,
    "LibriSpeechCorpus": LibriSpeechOptions,
    "LmDataset": LmOptions,
    "TranslationDataset": TranslationOptions,
    "MetaDataset": MetaOptions,
    "CombinedDataset": CombinedOptions,
    "ConcatSeqsDataset": ConcatSeqsOptions,
    "StaticDataset": StaticOptions,
    "IterableDataset": IterableOptions,
}
_OPENERS: dict[type[DatasetOptions], Any] = {
    HDFOptions: _open_hdf,
    OggZipOptions: OggZipDataset,
    AudioFileOptions: AudioDataset,
    LibriSpeechOptions: LibriSpeechCorpus,
    LmOptions: LmDataset,
    TranslationOptions: TranslationDataset,
}
_UNSUPPORTED_CLASSES = {
    **dict.fromkeys(
        "DummyDataset NextGenHDFDataset PostprocessingDataset SprintCacheDataset ExternSprintDataset "
        "Task12AXDataset TimitDataset".split(),
        "Write the data to a file for 'HDFDataset', or give a function that yields the sequences.",
    ),
    "DistributeFilesDataset": "Give all the files to one 'HDFDataset', with 'partition_epoch'.",
    "MultiProcDataset": "Give its 'dataset' in its place.",
}


def check_dataset_options(options: Any, default_ordering: str = "default") -> None:
    """Raise an `Error` with a part for each error that shows without opening a file or calling a function."""
    _checked_tree(options, default_ordering)


def idle_dataset_options(options: Any, default_ordering: str) -> list[str]:
    """A sentence for each option that is set, but that another leaves without effect."""
    return list(idle_options(_checked_tree(options, default_ordering), default_ordering))


def own_ordering(options: Any, default_ordering: str) -> str | None:
    """The order that a dataset keeps whatever the default is, as far as it shows without calling a function."""
    tree = _checked_tree(options, default_ordering)
    return "default" if isinstance(tree.own, IterableOptions) else tree.order().get("seq_ordering")


def _checked_tree(options: Any, default_ordering: str) -> OptionTree:
    parsed, parts, errors = parsed_options(options), {}, ErrorList()
    for name, part in parsed.parts().items() if parsed else ():
        with errors.collecting(f"its dataset {name!r}"):
            parts[name] = _checked_tree(part, default_ordering)
    errors.raise_any()
    tree = OptionTree(parsed or options, parts)
    errors.add(*part_errors(tree, default_ordering))
    errors.raise_any()
    return tree


def parsed_options(options: Any, depth: int = 0) -> DatasetOptions | None:
    """None for a `Dataset`, which has its own."""
    if isinstance(options, Dataset):
        return None
    if is_arrays(options):
        return ListOptions(source=ArraySequences(options))
    if isinstance(options, Mapping) and is_arrays(options.get("source")):
        options = {**options, "source": list(ArraySequences(options["source"]))}
    if is_source(options):
        return (ListOptions if isinstance(options, list | tuple) else IterableOptions).parse({"source": options})
    if not isinstance(options, Mapping):
        raise Error(f"a dataset is a dict such as {{'class': 'HDFDataset', 'files': [...]}}, not {show(options)}.")
    name = _class_name(options)
    kind = _CLASSES[name]
    if kind is IterableOptions and isinstance(options.get("source"), list | tuple):
        kind = ListOptions
    errors = ErrorList()
    with errors.collecting(name):
        parsed = kind.parse({key: value for key, value in options.items() if key != "class"})
    parts = {"dataset": options["dataset"]} if "dataset" in options else options.get("datasets")
    if kind in (MetaOptions, CombinedOptions, ConcatSeqsOptions) and isinstance(parts, Mapping):
        if depth >= _MAX_DEPTH:
            raise Error(f"datasets are nested more than {_MAX_DEPTH} deep.")
        for part_name, part in parts.items():
            with errors.collecting(f"its dataset {show(part_name)}"):
                parsed_options(part, depth + 1)
    errors.raise_any()
    return parsed


def open_dataset(options: Any) -> Dataset | IterableDataset:
    """Opens anything that a config may give as a dataset. Iterating over the result gives each sequence once."""
    return dataset_from_options(options, default_ordering="default")


def dataset_from_options(
    options: Any, *, default_ordering: str, vocabularies: Mapping[str, Vocabulary] | None = None
) -> Dataset | IterableDataset:
    """A `Dataset` is returned as it is, with its own ordering. `vocabularies` are for text that Python code gives."""
    parsed = parsed_options(options)
    if parsed is None:
        assert isinstance(options, Dataset)
        return options
    if isinstance(parsed, IterableOptions):
        return IterableDataset(parsed, vocabularies or {})
    assert isinstance(parsed, IndexedOptions)
    ordering, parts = parsed.seq_ordering or default_ordering, parsed.partition_epoch
    dataset: Dataset
    if isinstance(parsed, CombinedOptions):  # it orders its parts' epochs itself, and each keeps its own order
        return CombinedDataset(parsed, _open_parts(parsed, options, "default"), ordering)
    if isinstance(parsed, MetaOptions):
        opened = _open_parts(parsed, options, default_ordering)
        dataset = MetaDataset(parsed, opened)
        if control := opened.get(parsed.seq_order_control_dataset or ""):
            ordering, parts = control.seq_ordering, control.partition_epoch
    elif isinstance(parsed, ConcatSeqsOptions):
        dataset = ConcatSeqsDataset(parsed, _open_parts(parsed, options, default_ordering)["dataset"])
    elif isinstance(parsed, StaticOptions):
        dataset = StaticDataset(parsed, vocabularies or {})
    elif isinstance(parsed, ListOptions):
        dataset = ListDataset(parsed.source, vocabularies or {})
    else:
        dataset = _OPENERS[type(parsed)](parsed)
    dataset.seq_ordering, dataset.partition_epoch = ordering, parts
    return selected(dataset, parsed)


def resolved(options: Any) -> Any:
    """What a function returns, if that is a dataset's dict or a `Dataset`. Anything else is left as it is."""
    if callable(options) and isinstance(parsed := parsed_options(options), IterableOptions):
        result = IterableDataset(parsed, {}).start()
        if isinstance(result, Dataset) or (isinstance(result, Mapping) and "class" in result):
            return result
    return options


def _open_parts(parsed: DatasetOptions, given: Mapping[str, Any], default_ordering: str) -> dict[str, Dataset]:
    control, parts, datasets = given.get("seq_order_control_dataset"), {}, {}
    for name, options in parsed.parts().items():
        with located(f"its dataset {name!r}"):
            datasets[name] = resolved(options)
    called = datasets if isinstance(parsed, ConcatSeqsOptions) else {"datasets": datasets}
    _checked_tree({**given, **called}, default_ordering)  # only now is it known what the functions give
    own = OptionTree(parsed, {}).order()
    for name, options in datasets.items():
        with located(f"its dataset {name!r}"):
            if name == control and not isinstance(options, Dataset):
                options = options if isinstance(options, Mapping) else {"class": "IterableDataset", "source": options}
                options = {**options, **{key: given[key] for key in PASSED_TO_CONTROL if key in own}}
            part = dataset_from_options(options, default_ordering=default_ordering)
            if not isinstance(part, Dataset):
                raise Error("an iterable cannot be a part. Give a list, or write it with `tflayers dump`.")
            parts[name] = part
    return parts


def describe_dataset(options: Any) -> DataDescription:
    """Reads as little as it can, so the sample rate of a zip is missing unless its options give one."""
    parsed = parsed_options(options := resolved(options))
    if isinstance(parsed, MetaOptions):
        parts = {name: describe_dataset(parsed.datasets[name]) for name in dict(parsed.data_map.values())}
        return DataDescription.of_parts(parts, parsed.data_map)
    if isinstance(parsed, CombinedOptions):
        return parsed.described({name: describe_dataset(part) for name, part in parsed.parts().items()})
    if isinstance(parsed, ConcatSeqsOptions):
        return describe_dataset(parsed.dataset)
    if isinstance(parsed, ListOptions | IterableOptions | StaticOptions):
        return DataDescription()
    return (parsed and parsed.description()) or open_dataset(options).description()


def dataset_files(options: Any) -> list[str]:
    """The files that a dataset's options name."""
    parsed = parsed_options(options := resolved(options))
    if parsed is None:
        return [os.fspath(file) for file in getattr(options, "files", ())]
    parts = parsed.datasets.values() if isinstance(parsed, MetaOptions) else parsed.parts().values()
    return parsed.named_files() + [file for part in parts for file in dataset_files(part)]


def _class_name(options: Mapping[str, Any]) -> str:
    if "class" not in options:
        raise Error(f"the dataset has no 'class'. Choose from {listing(_CLASSES)}.")
    name = options["class"]
    if isinstance(name, str) and name in _UNSUPPORTED_CLASSES:
        raise Error(f"the dataset class {name!r} is not supported. {_UNSUPPORTED_CLASSES[name]}")
    if not isinstance(name, str) or name not in _CLASSES:
        raise Error(f"unknown dataset class {show(name)}. {suggest(name, _CLASSES)}", value=name)
    return name
