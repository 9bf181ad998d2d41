"""Writes the reference of the layers, the settings and the Python API from the source. A test keeps it current."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tflayers.compiler.common_options import CommonOptions, InputOptions
from tflayers.compiler.extern_data import DataKeyOptions
from tflayers.config.pretraining import Pretrain
from tflayers.config.settings.decoding import DecodingOptions
from tflayers.config.settings.fine_tuning import Lora
from tflayers.config.settings.optimizers import OPTIMIZERS
from tflayers.config.settings.schedule import Cleanup, Preload
from tflayers.config.settings.schema import IGNORED, UNSUPPORTED, WARNED, Settings
from tflayers.layers.core.activations import FUNCTIONS
from tflayers.layers.core.initializers import NAMED, Initializer
from tflayers.layers.core.layer import LAYERS, is_builtin
from tflayers.layers.loop import LoopLayer
from tflayers.layers.losses import LOSSES
from tflayers.layers.recurrent import UNITS
from tflayers.options import Options, describe, field_types
from tflayers.tensor.data import UNSET
from tools.api_reference import api_page

DOCS = Path(__file__).resolve().parents[1] / "docs"
_NOTICE = "<!-- Written by `python -m tools.write_reference`. Edit the source, not this page. -->"
_REFUSED = (
    'A list headed "Refused by name" has the options of RETURNN\'s that tflayers does not implement. Using one is an '
    "error that names it, unless its value turns it off, as `None` does."
)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(cls: Any, first_column: str = "Option") -> str:
    rows = [f"| {first_column} | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, field in cls.fields.items():
        default = "required" if field.required else "" if field.default in (None, UNSET) else f"`{field.default!r}`"
        takes = describe(field_types(cls)[name]).removesuffix(" or None")
        rows.append(f"| `{name}` | {takes} | {default} | {field.doc} |")
    refused = f"\n\nRefused by name: {_names(cls.unsupported)}." if cls.unsupported else ""
    return ("\n".join(rows) if cls.fields else "It has no options of its own.") + refused


def _sections(classes: Mapping[str, type[Options]]) -> list[str]:
    return [f"### {name}\n\n{inspect.cleandoc(cls.__doc__ or '')}\n\n{_table(cls)}" for name, cls in classes.items()]


def layers_page() -> str:
    builtin = {name: cls for name, cls in sorted(LAYERS.items()) if is_builtin(cls)}
    layers = {name: cls for name, cls in builtin.items() if name == cls.class_name}
    units = {cls: name for name, cls in reversed(UNITS.items())}
    aliases = [
        f"`{name}` is another name for `{cls.class_name}`." for name, cls in builtin.items() if name not in layers
    ]
    parts = [
        f"{_NOTICE}\n\n# Layer reference",
        "This page lists each layer class with its options. [Writing networks](networks.md) explains sources, axes and "
        "padding.",
        "Some layers have *sub-layers*: further outputs, or layers inside them. Other layers read one as "
        "`<layer>/<name>`. For example, `lstm/c` is the final cell state of a layer named `lstm`.",
        _REFUSED,
        " · ".join(f"[{name}](#{name})" for name in layers),
        "## Common options",
        "`class` names the layer's class, and `from` its source or a list of them (by default `data`).",
        _table(CommonOptions),
        "Most classes join their sources on the feature axis, and then take these options too. The exceptions are "
        + _names(name for name, cls in layers.items() if cls.takes != "joined")
        + ".",
        _table(InputOptions),
        f"Activations: {_names(FUNCTIONS)}.",
        f"Initializers: {_names(NAMED)}. {Initializer.__doc__} Arguments and their defaults are TensorFlow 1's.",
        "## Layers",
        *aliases,
        *_sections(layers),
        "## Loops",
        *_sections({"rec with a network": LoopLayer}),
        "## Cells",
        "These are the `unit` of `rec` and `rnn_cell`. Their options go into `unit_opts`.",
        *(f"`{name}` is another name for `{first}`." for name, cls in UNITS.items() if name != (first := units[cls])),
        *_sections({name: cls for name, cls in UNITS.items() if name == units[cls]}),
        "## Losses",
        "Each loss is summed over real frames and sequences. These options go into `loss_opts`.",
        *_sections({name: cls for name, cls in LOSSES.items() if is_builtin(cls)}),
    ]
    return "\n\n".join(parts) + "\n"


def settings_page() -> str:
    parts = [
        f"{_NOTICE}\n\n# Settings reference",
        "A config is a Python module, and these of its globals are settings. See [Training](training.md).",
        _REFUSED,
        _table(Settings, "Setting"),
        "## extern_data",
        "Each key has a dict of these options. By default a key is [batch, time, dim], or [batch, time] if sparse.",
        _table(DataKeyOptions),
        "## Optimizers",
        *_sections(OPTIMIZERS),
        "## decoding",
        "The flags of `tflayers search` override these options. See [Decoding](decoding.md).",
        _table(DecodingOptions),
        "## lora",
        "See [LoRA](fine-tuning.md#lora).",
        _table(Lora),
        "## pretrain",
        "As a dict, it has these options. See [Moving from RETURNN](from-returnn.md).",
        _table(Pretrain),
        "## preload_from_files",
        "Each entry has these options. See [Preloading](experiments.md#preloading).",
        _table(Preload),
        "## cleanup_old_models",
        "The last checkpoint and the best always stay. See [Clean-up](experiments.md#clean-up).",
        _table(Cleanup),
        "## Other settings of RETURNN",
        f"Refused unless they are off, because they would change the result: {_names(sorted(UNSUPPORTED))}.",
        f"Skipped with a warning: {_names(sorted(WARNED))}.",
        f"Accepted, and without effect: {_names(sorted(IGNORED))}.",
    ]
    return "\n\n".join(parts) + "\n"


PAGES: dict[str, Callable[[], str]] = {
    "layers.md": layers_page,
    "settings.md": settings_page,
    "api.md": lambda: api_page(_NOTICE),
}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write(), encoding="utf-8")
