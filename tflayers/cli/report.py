"""`tflayers report`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.common import active_config, add_output
from tflayers.cli.config_argument import add_config
from tflayers.reporting.report.page import write_report


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_output(parser)


def run(args: Namespace) -> None:
    with active_config(args) as config:
        write_report(config, args.output)
    print(f"Wrote the report to {args.output}.")
