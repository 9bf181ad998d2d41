"""`tflayers check`. It must answer within a second, so it imports nothing that runs a network."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.config_argument import add_config, read_config
from tflayers.compiler.carried_states import check_replicas
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.config.network_source import network_source
from tflayers.config.settings.tasks import task_refusal
from tflayers.errors import ErrorList
from tflayers.lazy import without_collecting
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.display import Display
from tflayers.reporting.latency import latency_lines
from tflayers.reporting.layer_table import plan_table
from tflayers.reporting.logs import log_files
from tflayers.reporting.outline import Outline
from tflayers.reporting.time_table import time_table
from tflayers.training.schedule import add_schedule_errors


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--epoch", type=int, metavar="N", help="show that epoch's network")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--expand", action="append", default=[], metavar="NAME", help="show every layer of that module")
    view.add_argument("--all", action="store_true", help="show every layer, also of a large network")
    view.add_argument("--dict", action="store_true", help="print the network as Python instead")


def run(args: Namespace) -> None:
    config = read_config(args, further_checks=_add_errors_of_a_run)
    with config.active(), without_collecting():
        stage = config if args.epoch is None else config.stage(convert_option("--epoch", args.epoch, PositiveInt))
        if args.dict:
            tables = [network_source(stage).text]
        else:
            outline = Outline(stage.plan)
            rows = outline.rows(args.expand, unfolded=args.all)
            tables = [
                plan_table(outline, rows),
                time_table(outline, rows, is_brief=not args.expand),
                latency_lines(stage),
            ]
    print("\n\n".join(filter(None, tables)))


def _add_errors_of_a_run(config: Config, problems: ErrorList) -> None:
    """What only `tf-train` would refuse, so that one list has it all."""
    add_schedule_errors(config, problems)
    with problems.collecting():
        log_files(config)
    if isinstance(config.plan, Plan):
        with problems.collecting():
            check_replicas(config.plan, config.settings.num_devices)
    if (refusal := task_refusal(config.settings.task)) and problems.errors:
        problems.add(refusal)
    elif refusal:  # the other commands can still use the config
        Display().warn(f"{config.path}: {refusal}")
