"""`tf-train`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

from tflayers import __version__
from tflayers.api.network import load_selected
from tflayers.checkpoints.select_checkpoint import select_checkpoint
from tflayers.cli.common import active_config
from tflayers.cli.config_argument import add_config
from tflayers.config.settings.tasks import task_refusal
from tflayers.errors import Error
from tflayers.inference.tasks import run_task
from tflayers.reporting.display import Display
from tflayers.training.distributed.cluster import find_cluster
from tflayers.training.distributed.launcher import launch
from tflayers.training.text_log import logged
from tflayers.training.train_loop import train


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--workers", type=int, metavar="N", help="train in N processes on this host")
    parser.add_argument("--task", help="train, eval, forward or search (default: the setting task)")


def run(args: Namespace) -> int | None:
    """Returns the exit status of the workers, if there are any."""
    args.overrides |= {"task": args.task} if args.task else {}
    launches = args.workers not in (None, 1)
    with active_config(args, quiet=launches or bool(find_cluster(os.environ).worker)) as config:  # worker 0 speaks
        task = config.settings.task
        if refusal := task_refusal(task):
            raise Error(f"{config.path}: {refusal}")
        if args.workers is not None and task != "train":
            raise Error(f"--workers is for training, but the setting 'task' is {task!r}. Leave it out.")
        if launches:
            return launch(
                args.workers, [*(f"++{key}={text}" for key, text in args.overrides.items()), "--", *args.config]
            )
        with logged(config):
            if task == "train":
                train(config, Display())
            else:
                with (model := select_checkpoint(config)).config.active():
                    run_task(model, load_selected)
    return None
