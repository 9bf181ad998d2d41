"""`tflayers vocab`."""

from __future__ import annotations

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from tflayers.cli.common import active_config, add_dataset, add_output
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.datasets.vocab_building import VocabUnits, vocab_options, write_vocab
from tflayers.errors import Error, suggest


def add_text_source(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs=1, metavar="SOURCE", help="a config (.py or .config), a corpus of audio, or a text (.txt)"
    )
    add_dataset(parser, "train")


def add_arguments(parser: ArgumentParser) -> None:
    add_text_source(parser)
    add_output(parser)
    parser.add_argument(
        "--units", choices=get_args(VocabUnits), default="characters", help="the last two are SentencePiece models"
    )
    parser.add_argument("--size", type=int, metavar="N", help="the number of labels; by default all that occur")


def run(args: Namespace) -> None:
    with text_source(args) as dataset:
        _write(dataset, args)


@contextmanager
def text_source(args: Namespace) -> Iterator[Any]:
    if args.config[0].endswith((".py", ".config")):
        with active_config(args, data_only=True) as config:
            if args.dataset not in config.datasets:
                raise Error(f"{config.path} has no dataset {args.dataset!r}. {suggest(args.dataset, config.datasets)}")
            yield config.datasets[args.dataset]
    elif args.overrides or args.dataset != "train":
        raise Error("--dataset and ++key are for a config, whose name ends in .py or .config.")
    else:
        yield args.config[0]


def _write(dataset: Any, args: Namespace) -> None:
    if os.path.exists(args.output):
        raise Error(f"{args.output} exists, and a trained model may depend on it. Remove it, or write to another name.")
    write_vocab(dataset, args.output, args.units, args.size)
    options = vocab_options(args.output, args.units)
    print(
        f"Wrote {Vocabulary.create_vocab(**options).num_labels:,} labels to {args.output}. Give a dataset this option:"
    )
    print(f'"targets": {json.dumps(options, ensure_ascii=False)}')
