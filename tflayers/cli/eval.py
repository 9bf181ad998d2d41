"""`tflayers eval`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace

from tflayers.checkpoints.history import as_json
from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.score_names import with_exp
from tflayers.cli.common import add_dataset, add_model, trained_model
from tflayers.reporting.display import Display
from tflayers.training.validation import format_scores, score_dataset, scoring_loader


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--search", action="store_true", help="score the results of search, as by edit_distance")


def run(args: Namespace) -> None:
    with trained_model(args) as model:
        loader = scoring_loader(model.config, args.dataset, model.data, search=args.search)
        display = Display(sys.stderr if args.json else None)
        if args.search and model.config.settings.decoding.given():
            display.warn("eval --search scores the network alone. `tflayers search` applies the setting 'decoding'.")
        scores = score_dataset(load_network(model.config, model.checkpoint), loader, display)
    scores = scores if args.search else with_exp(model.config, scores)
    which = {"epoch": model.epoch} if model.epoch else {"checkpoint": model.checkpoint}
    print(json.dumps({**which, **as_json(scores)}) if args.json else f"{model}: {format_scores(scores)}")
