"""The commands for data and checkpoints. Every one finds the mistakes that it can before TensorFlow loads."""

from __future__ import annotations

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.layers.losses.ctc import Ctc
from tflayers.metrics import EditCounts
from tflayers.options import PositiveInt, convert_option
from tflayers.runtime.hypotheses import Search, gives_labels
from tflayers.training import averaging
from tflayers.training.aligning import align_to_hdf
from tflayers.training.checkpoints import load_network
from tflayers.training.choosing import Chosen, choose, named_checkpoint
from tflayers.training.display import Display
from tflayers.training.dumping import dump_to_hdf
from tflayers.training.forward import forward_to_callback, forward_to_hdf, main_output
from tflayers.training.history import History, as_json
from tflayers.training.measures import with_exp
from tflayers.training.protected_files import refuse_overwriting
from tflayers.training.report.page import write_report
from tflayers.training.scoring import score_dataset, scoring_reader, spell_scores
from tflayers.training.searching import search_to_file


@contextmanager
def trained(config: Config, args: Namespace) -> Iterator[Chosen]:
    """The checkpoint that the arguments and settings ask for, within its epoch's config."""
    chosen = choose(config, args.epoch, args.checkpoint)
    with chosen.config.active():
        yield chosen


def evaluate(config: Config, args: Namespace) -> None:
    with trained(config, args) as chosen:
        reader = scoring_reader(chosen.config, args.dataset, chosen.data, search=args.search)
        display = Display(sys.stderr if args.json else None)
        scores = score_dataset(load_network(chosen.config, chosen.checkpoint), reader, display)
    scores = scores if args.search else with_exp(chosen.config, scores)
    which = {"epoch": chosen.epoch} if chosen.epoch else {"checkpoint": chosen.checkpoint}
    print(json.dumps({**which, **as_json(scores)}) if args.json else f"{chosen}: {spell_scores(scores)}")


def forward(config: Config, args: Namespace) -> None:
    if args.output is None and config.settings.forward_callback is None:
        raise Error("give the file to write with -o, or the config a forward_callback.")
    with trained(config, args) as chosen:
        forward_dataset(chosen, args.dataset, args.layer or [], args.output)


def forward_dataset(chosen: Chosen, dataset: str, layers: list[str], path: str | None) -> None:
    """Without `path`, to the callback."""
    config, display = chosen.config, Display()
    layers = layers or [name for name in [config.settings.forward_output_layer] if name]
    if path is None:
        count = forward_to_callback(chosen, dataset, layers or None, display)
        display.say(f"Gave forward_callback the outputs of {chosen} for {count:,} sequences.")
        return
    if len(layers) > 1:
        raise Error("an HDF file takes one --layer. Several are for a forward_callback, without -o.")
    layer = layers[0] if layers else main_output(config)
    count = forward_to_hdf(chosen, dataset, layer, path, display)
    display.say(f"Wrote {layer!r} of {chosen} for {count:,} sequences to {path}.")


def search(config: Config, args: Namespace) -> None:
    nbest = convert_option("--nbest", args.nbest, PositiveInt)
    with trained(config, args) as chosen:
        stage = chosen.config
        how = Search(stage.search_plan, args.layer or searched_layer(stage), args.beam)
        errors = search_to_file(chosen, args.dataset, how, args.output, nbest, Display())
    print(f"Wrote the hypotheses of {chosen} to {args.output}.")
    say_error_rates(errors)


def searched_layer(config: Config) -> str:
    name, plan = config.settings.search_output_layer, config.search_plan
    if name == "output" and config.settings.get_model is not None:
        # A model's CTC loss is a layer apart from its outputs.
        with_ctc = [one.path for one in plan.objectives if isinstance(one.loss, Ctc)]
        if len(with_ctc) == 1 and not (name in plan.ports and gives_labels(plan, plan.port(name))):
            return with_ctc[0]
    return main_output(config) if name == "output" and name not in plan.ports else name


def say_error_rates(errors: Mapping[str, EditCounts]) -> None:
    for unit, counts in errors.items():
        Display().say(
            f"{unit} error rate {counts.rate:.2%}: {counts.substitutions:,} substitutions, {counts.deletions:,} "
            f"deletions and {counts.insertions:,} insertions in {counts.length:,} {unit}s"
        )


def align(config: Config, args: Namespace) -> None:
    with trained(config, args) as chosen:
        count = align_to_hdf(chosen, args.dataset, args.layer, args.output, Display())
    print(f"Wrote the alignments of {chosen} for {count:,} sequences to {args.output}.")


def dump(config: Config, args: Namespace) -> None:
    count = dump_to_hdf(config, args.dataset, args.output, Display())
    print(f"Wrote {count:,} sequences of {args.dataset!r} to {args.output}.")


def average(config: Config, args: Namespace) -> None:
    prefix = re.sub(r"\.index$", "", args.prefix)
    if not os.path.basename(prefix) or os.path.isdir(prefix):
        raise Error(f"-o must end in a name for the files, as in {os.path.join(prefix, 'average')}")
    refuse_overwriting(config, f"{prefix}.index")
    history, best = History.of(config), convert_option("--best", args.best, PositiveInt | None)
    epochs = averaging.epochs_to_average(config, history, best, [one for part in args.epochs or () for one in part])
    averaging.average(config, history, epochs, prefix, Display())
    fits = config.stage(epochs[-1]) is named_checkpoint(config, prefix, None).config
    print(
        f"Wrote the average of the epochs {', '.join(map(str, epochs))} to {prefix}. "
        f"The other commands use it with --checkpoint {prefix}{'' if fits else f' --epoch {epochs[-1]}'}"
    )


def report(config: Config, args: Namespace) -> None:
    write_report(config, args.output)
    print(f"Wrote the report to {args.output}.")
