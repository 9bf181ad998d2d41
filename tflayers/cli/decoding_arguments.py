"""The flags that `search` and `transcribe` share. They override the setting `decoding`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from tflayers.config.settings.decoding import FILES, DecodingOptions, flag
from tflayers.options import convert_option, field_types

_KINDS: dict[str, tuple[type, str]] = {
    "beam": (int, "N"),
    "lm_units": (str, "UNITS"),
    **dict.fromkeys(FILES, (str, "FILE")),
}


def add_decoding(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "decoding", "These override the config's setting `decoding`. In place of a file, `none` switches it off."
    )
    for name, field in DecodingOptions.fields.items():
        kind, metavar = _KINDS.get(name, (float, "W"))
        group.add_argument(flag(name), type=kind, metavar=metavar, help=field.doc)


def read_decoding(args: Namespace) -> dict[str, Any]:
    """The flags that were given, for `DecodingOptions.overridden`."""
    given = {name: vars(args)[name] for name in DecodingOptions.fields if vars(args)[name] is not None}
    kinds = field_types(DecodingOptions)
    return {
        name: None if value in ("none", "None") else convert_option(flag(name), value, kinds[name])
        for name, value in given.items()
    }
