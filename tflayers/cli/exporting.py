"""The commands `export` and `inspect`."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import replace

from tflayers.cli.commands import searched_layer, trained
from tflayers.cli.inspection import description_text
from tflayers.compiler.streaming import plan_stream
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.export import verified
from tflayers.export.formats import FORMATS, described
from tflayers.export.formats.base import reading
from tflayers.export.freezing import Request
from tflayers.export.streaming import export_step
from tflayers.runtime.hypotheses import with_decoded_ctc
from tflayers.training.checkpoints import load_network
from tflayers.training.display import Display
from tflayers.training.forward import main_output
from tflayers.training.reading import Reader
from tflayers.training.record import ModelRecord

_COMPARED_SEQUENCES = 8


def export(config: Config, args: Namespace) -> None:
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
                reader = Reader(config, "dev", ports, chosen.data, search=args.search)
                samples = reader.sample(_COMPARED_SEQUENCES)
            except Error as error:  # an export must not need the data
                Display().warn(f"comparing on random sequences, because of {error}")
        data = reader.dataset.description() | chosen.data if reader else chosen.data
        labels = {key: spelling.labels for key, spelling in data.spellings.items()}
        request = Request(layers, args.search, args.names, labels, ModelRecord.of(config, data).to_json())
        net = load_network(config, chosen.checkpoint)
        write = export_step if args.streaming else verified.export
        difference = write(net, request, form, args.output, samples)
    print(
        f"Exported {chosen} to {args.output}. Loaded again, it equals the trained network on "
        f"{'dev' if samples else 'random'} sequences (largest difference {difference:.1e})."
    )


def inspect(args: Namespace) -> None:
    form, description = described(args.file)
    with reading(args.file):
        text = json.dumps(description) if args.json else description_text(form.name, description)
    print(text)
