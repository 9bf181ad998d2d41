"""What each command does. Every one finds the mistakes that it can before TensorFlow loads."""

from __future__ import annotations

import json
import sys
from argparse import Namespace

import numpy as np

from tflayers.cli.table import plan_table
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.export.verified import export_frozen
from tflayers.training import loop
from tflayers.training.checkpoints import load_network
from tflayers.training.display import Display
from tflayers.training.forward import forward_to_hdf
from tflayers.training.history import History, as_json
from tflayers.training.reading import Reader
from tflayers.training.scoring import score_dataset, scoring_reader, spell_scores

_COMPARED_SEQUENCES = 8


def train(config: Config, args: Namespace) -> None:
    loop.train(config, Display())


def check(config: Config, args: Namespace) -> None:
    """Print every layer's dims and parameters, or the mistake."""
    print(plan_table(config.plan))


def evaluate(config: Config, args: Namespace) -> None:
    """Print the scores and errors of a dataset."""
    history = History(config.model)
    epoch, reader = history.choose(args.epoch), scoring_reader(config, args.dataset)
    display = Display(sys.stderr if args.json else sys.stdout)
    scores = score_dataset(load_network(config, history.checkpoint(epoch)), reader, display)
    print(json.dumps({"epoch": epoch, **as_json(scores)}) if args.json else f"epoch {epoch}: {spell_scores(scores)}")


def forward(config: Config, args: Namespace) -> None:
    """Write a layer's output for each sequence to an HDF file."""
    history = History(config.model)
    epoch = history.choose(args.epoch)
    count = forward_to_hdf(config, history.checkpoint(epoch), args.dataset, args.layer, args.output, Display())
    print(f"Wrote {args.layer!r} of epoch {epoch} for {count:,} sequences to {args.output}.")


def export(config: Config, args: Namespace) -> None:
    """Write a frozen graph, once it has been loaded again and compared with the trained network."""
    history, layers = History(config.model), list(dict.fromkeys(args.layer or ["output"]))
    ports = [config.plan.port(name) for name in layers]
    epoch, samples = history.choose(args.epoch), None
    if "dev" in config.datasets:
        try:
            reader = Reader(config, "dev", ports)
            spread = np.linspace(0, len(reader.dataset) - 1, _COMPARED_SEQUENCES).astype(np.int64)
            samples = reader.batch(np.unique(spread))
        except Error as error:  # an export must not need the data
            Display().warn(f"comparing on random sequences, because of {error}")
    difference = export_frozen(load_network(config, history.checkpoint(epoch)), layers, args.output, samples)
    print(
        f"Exported epoch {epoch} to {args.output}. Loaded again, it equals the trained network on "
        f"{'dev' if samples else 'random'} sequences (largest difference {difference:.1e})."
    )
