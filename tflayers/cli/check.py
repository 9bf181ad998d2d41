"""The command `check`. It must answer within a second, so it imports nothing that runs a network."""

from __future__ import annotations

from argparse import Namespace

from tflayers.cli.source import network_source
from tflayers.cli.table import plan_table
from tflayers.cli.time_table import time_table
from tflayers.config.loading import Config
from tflayers.config.problems import Problems
from tflayers.errors import listing, show
from tflayers.options import PositiveInt, convert_option
from tflayers.training.display import Display
from tflayers.training.logs import log_files
from tflayers.training.schedule import add_schedule_mistakes

_TASKS = ("train", "eval", "forward", "search")


def check(config: Config, args: Namespace) -> None:
    stage = config if args.epoch is None else config.stage(convert_option("--epoch", args.epoch, PositiveInt))
    tables = [network_source(stage)] if args.dict else [plan_table(stage.plan), time_table(stage.plan)]
    print("\n\n".join(filter(None, tables)))


def add_mistakes_of_a_run(config: Config, problems: Problems) -> None:
    """What only `tf-train` would refuse, for the one list of `tflayers check`."""
    add_schedule_mistakes(config, problems)
    with problems.collecting():
        log_files(config)
    if (refusal := task_refusal(config.settings.task)) and problems.errors:
        problems.add(refusal)
    elif refusal:  # the other commands can still use the config
        Display().warn(f"{config.path}: {refusal}")


def task_refusal(task: str) -> str | None:
    if task in _TASKS:
        return None
    return f"the setting 'task' is {show(task)}, which is not supported. Choose from {listing(_TASKS)}."
