"""What each command does. Every one finds the mistakes that it can before TensorFlow loads."""

from __future__ import annotations

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from tflayers.cli.cost_table import cost_table
from tflayers.cli.inspection import description_text
from tflayers.cli.source import network_source
from tflayers.cli.table import plan_table
from tflayers.cli.time_table import time_table
from tflayers.compiler.extern_data import vocabularies_of
from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming import plan_stream
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.export import verified
from tflayers.export.description import labels_key
from tflayers.export.formats import FORMATS, described
from tflayers.export.formats.base import reading
from tflayers.export.freezing import Request
from tflayers.export.streaming import export_step
from tflayers.layers.losses.ctc import Ctc
from tflayers.metrics import EditCounts
from tflayers.options import PositiveInt, convert_option
from tflayers.runtime import profiling
from tflayers.runtime.feeding import make_batch
from tflayers.runtime.hypotheses import Search, gives_labels, with_decoded_ctc
from tflayers.runtime.program import input_signatures
from tflayers.training import averaging
from tflayers.training.aligning import align_to_hdf
from tflayers.training.checkpoints import load_network
from tflayers.training.choosing import Chosen, choose
from tflayers.training.display import Display
from tflayers.training.dumping import dump_to_hdf
from tflayers.training.forward import forward_to_callback, forward_to_hdf, main_output
from tflayers.training.history import History, as_json, checkpoint_prefix
from tflayers.training.logs import log_path
from tflayers.training.measures import with_exp
from tflayers.training.preloading import checkpoints_read_by
from tflayers.training.reading import Reader
from tflayers.training.scoring import score_dataset, scoring_reader, spell_scores
from tflayers.training.searching import search_to_file

_COMPARED_SEQUENCES = 8


def refuse_overwriting(config: Config, path: str, checkpoint: str | None = None) -> None:
    """Beyond the config's own files, the checkpoints that are read and the records of a run stay."""
    config.refuse_overwriting(path)
    target = os.path.realpath(path)
    for prefix in [*checkpoints_read_by(config), *([checkpoint_prefix(checkpoint)] if checkpoint else [])]:
        if re.fullmatch(rf"{re.escape(os.path.realpath(prefix))}\.(index|data-.*)", target):
            raise Error(f"{path} is a file of the checkpoint {prefix}. Write to another name.")
    model = config.settings.model and re.escape(os.path.realpath(config.model))
    if model and (target == os.path.realpath(log_path(config.model)) or re.match(rf"{model}\.partial\.\d", target)):
        raise Error(f"{path} is a file of the model. Write to another name.")


@contextmanager
def trained(config: Config, args: Namespace) -> Iterator[Chosen]:
    """The checkpoint that the arguments and settings ask for, within its epoch's config."""
    chosen = choose(config, args.epoch, args.checkpoint, args.overridden)
    with chosen.config.active():
        yield chosen


def check(config: Config, args: Namespace) -> None:
    """Print every layer's dims, parameters and receptive field, or the mistakes."""
    stage = config if args.epoch is None else config.stage(convert_option("--epoch", args.epoch, PositiveInt))
    tables = [network_source(stage)] if args.dict else [plan_table(stage.plan), time_table(stage.plan)]
    print("\n\n".join(filter(None, tables)))


def profile(config: Config, args: Namespace) -> None:
    """Print the time and the memory that each layer takes in a training step."""
    epoch = convert_option("--epoch", args.epoch, PositiveInt | None)
    stage = config if epoch is None else config.stage(epoch)
    with stage.active():
        layers = [main_output(stage)] if args.forward or not stage.plan.objectives else None
        ports = profiling.profiled_ports(stage.plan, layers)
        if "train" in stage.datasets:
            with Reader(stage, "train", ports).training_batches(epoch or 1) as batches:
                batch, _ = next(batches)
        else:
            batch = make_batch(input_signatures(stage.plan, ports), verified.random_sequences(stage.plan, ports))
        costs = profiling.profile(load_network(stage, None), batch, layers, stage.settings.mixed_precision or None)
    what = "the first batch of training" if "train" in stage.datasets else "random data"
    print(f"{'Inference' if layers else 'The loss and its gradients'} on {what}, {batch.size:,} sequences:\n")
    print(cost_table(stage.plan, costs, by_op=args.ops))


def evaluate(config: Config, args: Namespace) -> None:
    """Print the scores and errors of a dataset."""
    with trained(config, args) as chosen:
        reader = scoring_reader(chosen.config, args.dataset, search=args.search)
        display = Display(sys.stderr if args.json else None)
        scores = score_dataset(load_network(chosen.config, chosen.checkpoint), reader, display)
    scores = scores if args.search else with_exp(chosen.config, scores)
    which = {"epoch": chosen.epoch} if chosen.epoch else {"checkpoint": chosen.checkpoint}
    print(json.dumps({**which, **as_json(scores)}) if args.json else f"{chosen}: {spell_scores(scores)}")


def forward(config: Config, args: Namespace) -> None:
    """Write a layer's output for each sequence to an HDF file, or hand it to the config's forward_callback."""
    if args.output is None and config.settings.forward_callback is None:
        raise Error("give the file to write with -o, or the config a forward_callback.")
    with trained(config, args) as chosen:
        forward_dataset(chosen, args.dataset, args.layer or [], args.output)


def forward_dataset(chosen: Chosen, dataset: str, layers: list[str], path: str | None) -> None:
    """Without `path`, to the callback."""
    config, display = chosen.config, Display()
    layers = layers or [name for name in [config.settings.forward_output_layer] if name]
    if path is None:
        count = forward_to_callback(config, chosen.checkpoint, dataset, layers or None, display)
        display.say(f"Gave forward_callback the outputs of {chosen} for {count:,} sequences.")
        return
    if len(layers) > 1:
        raise Error("an HDF file takes one --layer. Several are for a forward_callback, without -o.")
    layer = layers[0] if layers else main_output(config)
    count = forward_to_hdf(config, chosen.checkpoint, dataset, layer, path, display)
    display.say(f"Wrote {layer!r} of {chosen} for {count:,} sequences to {path}.")


def search(config: Config, args: Namespace) -> None:
    """Write each sequence's best hypotheses, and print the error rates."""
    nbest = convert_option("--nbest", args.nbest, PositiveInt)
    with trained(config, args) as chosen:
        stage = chosen.config
        how = Search(stage.search_plan, args.layer or searched_layer(stage), args.beam)
        errors = search_to_file(stage, chosen.checkpoint, args.dataset, how, args.output, nbest, Display())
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
    """Write each sequence's best CTC path through its target to an HDF file."""
    with trained(config, args) as chosen:
        count = align_to_hdf(chosen.config, chosen.checkpoint, args.dataset, args.layer, args.output, Display())
    print(f"Wrote the alignments of {chosen} for {count:,} sequences to {args.output}.")


def dump(config: Config, args: Namespace) -> None:
    """Write a whole dataset to an HDF file."""
    count = dump_to_hdf(config, args.dataset, args.output, Display())
    print(f"Wrote {count:,} sequences of {args.dataset!r} to {args.output}.")


def average(config: Config, args: Namespace) -> None:
    """Join the parameters of the best epochs into one checkpoint."""
    prefix = re.sub(r"\.index$", "", args.prefix)
    if not os.path.basename(prefix) or os.path.isdir(prefix):
        raise Error(f"-o must end in a name for the files, as in {os.path.join(prefix, 'average')}")
    refuse_overwriting(config, f"{prefix}.index")
    history, best = History.of(config), convert_option("--best", args.best, PositiveInt | None)
    epochs = averaging.epochs_to_average(config, history, best, [one for part in args.epochs or () for one in part])
    averaging.average(config, history, epochs, prefix, Display())
    fits = config.stage(epochs[-1]) is choose(config, checkpoint=prefix).config
    print(
        f"Wrote the average of the epochs {', '.join(map(str, epochs))} to {prefix}. "
        f"The other commands use it with --checkpoint {prefix}{'' if fits else f' --epoch {epochs[-1]}'}"
    )


def report(config: Config, args: Namespace) -> None:
    """Write one HTML page with the learning curves and a drawing of the network."""
    from tflayers.training.report.page import write_report  # here, so that no other command waits for it

    write_report(config, args.output)
    print(f"Wrote the report to {args.output}.")


def export(config: Config, args: Namespace) -> None:
    """Write a model for inference, once it has been loaded again and compared with the trained network."""
    form = FORMATS[args.format]
    if args.streaming and args.search:
        raise Error("a beam search needs the whole sequence. Give --streaming or --search, not both.")
    if args.streaming and form.name == "litert":
        raise Error("--streaming has no lowering for LiteRT. Use --format frozen, saved-model or onnx.")
    form.check_installed()
    form.check_place(args.output)
    if args.greedy and not args.search:
        raise Error("--greedy is a kind of search. Give --search too.")
    with trained(config, args) as chosen:
        config, samples, reader = chosen.config, None, None
        plan, default = (config.search_plan, searched_layer) if args.search else (config.plan, main_output)
        layers = list(dict.fromkeys(args.layer or [default(config)]))
        if args.search:
            plan = with_decoded_ctc(plan, layers, greedy=args.greedy)
            config = replace(config, search_plan=plan)
        ports = [plan.port(name) for name in layers]
        if args.streaming:
            plan_stream(plan, layers)  # refuses before TensorFlow loads
        if "dev" in config.datasets:
            try:
                reader = Reader(config, "dev", ports, search=args.search)
                samples = reader.sample(_COMPARED_SEQUENCES)
            except Error as error:  # an export must not need the data
                Display().warn(f"comparing on random sequences, because of {error}")
        request = Request(layers, args.search, args.names, _vocabularies(config, plan, layers, reader))
        net = load_network(config, chosen.checkpoint)
        write = export_step if args.streaming else verified.export
        difference = write(net, request, form, args.output, samples)
    print(
        f"Exported {chosen} to {args.output}. Loaded again, it equals the trained network on "
        f"{'dev' if samples else 'random'} sequences (largest difference {difference:.1e})."
    )


def _vocabularies(config: Config, plan: Plan, layers: list[str], reader: Reader | None) -> dict[str, list[str]]:
    """The names of the classes that go in and come out: from the data if it is there, or else from `extern_data`."""
    inputs = plan.needed_inputs(map(plan.port, layers))
    keys = [*(key for key, x in inputs.items() if x.sparse), *filter(None, (labels_key(plan, name) for name in layers))]
    declared = {key: one.labels for key, one in vocabularies_of(config.settings.extern_data).items()}
    if reader is None and "train" in config.datasets and not declared.keys() >= set(keys):
        with suppress(Error):
            reader = Reader(config, "train", [])
    found = {key: (reader.labels_of(key) if reader else None) or declared.get(key) for key in keys}
    return {key: labels for key, labels in found.items() if labels}


def inspect(args: Namespace) -> None:
    """Print what an exported model says of itself: its inputs, outputs, dims and vocabularies."""
    form, description = described(args.file)
    with reading(args.file):
        text = json.dumps(description) if args.json else description_text(form.name, description)
    print(text)
