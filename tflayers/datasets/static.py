"""RETURNN's name for a list of sequences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.iterables import ListDataset
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error
from tflayers.options import Count, PositiveInt, option


class StaticOptions(IndexedOptions):
    without_effect = (*IndexedOptions.without_effect, "target_list")  # the network says which keys are targets

    data: tuple[Mapping[str, Any], ...] = option("Give a list with a dict of arrays for each sequence.")
    input_dim: PositiveInt | None = option('The number of features or classes of "data".', default=None)
    output_dim: PositiveInt | Mapping[str, PositiveInt | tuple[PositiveInt, Count]] | None = option(
        'That of "classes", or by key that number and the number of axes.', default=None
    )


class StaticDataset(ListDataset):
    def __init__(self, options: StaticOptions, vocabularies: Mapping[str, Vocabulary]) -> None:
        super().__init__(options.data, vocabularies)
        given, keys = options.output_dim, dict(self.keys)
        sizes = {"data": options.input_dim, **(given if isinstance(given, Mapping) else {"classes": given})}
        for key, entry in sizes.items():
            if (size := entry[0] if isinstance(entry, tuple) else entry) and keys:
                info = keys[self.known([key])[0]]
                if info.dim not in (None, size):
                    raise Error(f"{key!r} holds {info}, but 'input_dim' or 'output_dim' says {size}. Correct that.")
                keys[key] = replace(info, dim=size) if info.sparse else info
        self.keys = keys
