"""`tflayers inspect`."""

from __future__ import annotations

import json
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from tflayers.checkpoints.history import checkpoint_prefix
from tflayers.errors import Error, show
from tflayers.export.formats import described
from tflayers.export.formats.base import reading
from tflayers.files import TORCH_SUFFIX
from tflayers.reporting.layer_table import printable
from tflayers.runtime.checkpoint_reader import SUFFIXES, CheckpointReader, main_file

_KINDS = {"network": "a network", "search": "a search", "step": "one step of a stream"}
_LABELS_SHOWN = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="from `tflayers export`, in any format, or a checkpoint")
    parser.add_argument("--json", action="store_true", help="print it whole, as one JSON object")


def run(args: Namespace) -> None:
    if args.overrides:
        raise Error(f"inspect reads no config, so it has no use for ++{next(iter(args.overrides))}")
    holds = set(os.listdir(args.file) if os.path.isdir(args.file) else ())
    if "config.py" in holds and "saved_model.pb" not in holds:
        raise Error(f"inspect describes an export. For a model folder: tflayers check {args.file}")
    if not os.path.exists(args.file) or re.search(rf"({SUFFIXES}|{re.escape(TORCH_SUFFIX)})$", args.file):
        prefix = checkpoint_prefix(args.file)
        if os.path.isfile(main_file(prefix)):
            shapes = dict(sorted(CheckpointReader(prefix).shapes.items()))
            print(json.dumps(shapes) if args.json else _table([("name", "shape"), *shapes.items()]))
            return
    form, description = described(args.file)
    with reading(args.file):
        text = json.dumps(description) if args.json else _description_text(form.name, description)
    print(text)


def _description_text(format_name: str, description: Mapping[str, Any]) -> str:
    rest = dict(description)
    kind, batch = rest.pop("kind", "network"), rest.pop("batch_size", None)
    head = f"{format_name}, format version {rest.pop('format_version')}: {_KINDS.get(kind, _cell(kind))}"
    sections = [head + (f", for a batch of {_cell(batch)}" if batch else "")]
    rest = {key: value for key, value in rest.items() if key not in ("work", "single")}  # those are for the loader
    vocabularies, record = rest.pop("vocabularies", {}), rest.pop("record", None) or {}
    for side in ("inputs", "outputs"):
        rows = [_endpoint_row(entry, str(batch or "batch")) for entry in rest.pop(side)]
        sections.append(_table([(side[:-1], "dims", "dtype", "tensors", "labels"), *rows]))
    for key, labels in vocabularies.items():
        shown = " ".join(map(repr, labels[:_LABELS_SHOWN])) + " ..." * (len(labels) > _LABELS_SHOWN)
        sections.append(f"vocabulary {key!r}, {len(labels):,} labels: {shown}")
    for key, audio in record.get("audio", {}).items():
        sections.append(f"audio {key!r}: " + ", ".join(f"{name} {show(value)}" for name, value in audio.items()))
    if checks := rest.pop("checks", []):
        lines = [f"{number}. {_cell(text)}" for number, text in enumerate(checks, 1)]
        sections.append("\n".join(["A run stops if:", *lines]))
    for key, value in rest.items():
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            rows = [[entry.get(column, "") for column in value[0]] for entry in value]
            sections.append(f"{_cell(key)}:\n{_table([list(value[0]), *rows])}")
        else:
            sections.append(f"{_cell(key)}: {_cell(value)}")
    return "\n\n".join(sections)


def _endpoint_row(entry: Mapping[str, Any], batch: str) -> Sequence[str]:
    dims = entry.get("dims") or ["?" if size is None else str(size) for size in entry["shape"]]
    classes = f", {entry['classes']:,} classes" if entry.get("classes") else ""
    return (
        entry["name"],
        f"[{', '.join([batch, *dims])}]",
        entry["dtype"] + classes,
        ", ".join(entry["nodes"]),
        entry.get("vocabulary") or "",
    )


def _cell(value: object) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value))


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
