"""What each command does. Every one finds the mistakes that it can before TensorFlow loads."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from dataclasses import replace

from tflayers.cli.table import plan_table
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.export.verified import export_frozen
from tflayers.options import PositiveInt, convert_option
from tflayers.runtime.hypotheses import Search, with_decoded_ctc
from tflayers.training import loop
from tflayers.training.checkpoints import load_network
from tflayers.training.display import Display
from tflayers.training.forward import forward_to_hdf
from tflayers.training.history import History, as_json
from tflayers.training.reading import Reader
from tflayers.training.scoring import score_dataset, scoring_reader, spell_scores
from tflayers.training.searching import search_to_file

_COMPARED_SEQUENCES = 8


def train(config: Config, args: Namespace) -> None:
    loop.train(config, Display())


def check(config: Config, args: Namespace) -> None:
    """Print every layer's dims and parameters, or the mistake."""
    print(plan_table(config.plan))


def evaluate(config: Config, args: Namespace) -> None:
    """Print the scores and errors of a dataset."""
    history = History(config.model)
    epoch, reader = history.choose(args.epoch), scoring_reader(config, args.dataset, search=args.search)
    display = Display(sys.stderr if args.json else sys.stdout)
    scores = score_dataset(load_network(config, history.checkpoint(epoch)), reader, display)
    print(json.dumps({"epoch": epoch, **as_json(scores)}) if args.json else f"epoch {epoch}: {spell_scores(scores)}")


def forward(config: Config, args: Namespace) -> None:
    """Write a layer's output for each sequence to an HDF file."""
    history = History(config.model)
    epoch = history.choose(args.epoch)
    count = forward_to_hdf(config, history.checkpoint(epoch), args.dataset, args.layer, args.output, Display())
    print(f"Wrote {args.layer!r} of epoch {epoch} for {count:,} sequences to {args.output}.")


def search(config: Config, args: Namespace) -> None:
    """Write each sequence's best hypotheses, and print the error rates."""
    how = Search(config.search_plan, args.layer or config.settings.search_output_layer, args.beam)
    history, nbest = History(config.model), convert_option("--nbest", args.nbest, PositiveInt)
    epoch = history.choose(args.epoch)
    errors = search_to_file(config, history.checkpoint(epoch), args.dataset, how, args.output, nbest, Display())
    print(f"Wrote the hypotheses of epoch {epoch} to {args.output}.")
    for unit, counts in errors.items():
        print(
            f"{unit} error rate {counts.rate:.2%}: {counts.substitutions:,} substitutions, {counts.deletions:,} "
            f"deletions and {counts.insertions:,} insertions in {counts.length:,} {unit}s"
        )


def export(config: Config, args: Namespace) -> None:
    """Write a frozen graph, once it has been loaded again and compared with the trained network."""
    plan, default = (
        (config.search_plan, config.settings.search_output_layer) if args.search else (config.plan, "output")
    )
    history, layers = History(config.model), list(dict.fromkeys(args.layer or [default]))
    if args.search:
        plan = with_decoded_ctc(plan, layers)
        config = replace(config, search_plan=plan)
    ports = [plan.port(name) for name in layers]
    epoch, samples = history.choose(args.epoch), None
    if "dev" in config.datasets:
        try:
            reader = Reader(config, "dev", ports, search=args.search)
            samples = reader.sample(_COMPARED_SEQUENCES)
        except Error as error:  # an export must not need the data
            Display().warn(f"comparing on random sequences, because of {error}")
    net = load_network(config, history.checkpoint(epoch))
    difference = export_frozen(net, layers, args.output, samples, search=args.search)
    print(
        f"Exported epoch {epoch} to {args.output}. Loaded again, it equals the trained network on "
        f"{'dev' if samples else 'random'} sequences (largest difference {difference:.1e})."
    )
