"""The settings of `tf-train` with the `task` "eval", "forward" or "search"."""

from __future__ import annotations

from os import PathLike
from typing import Any, Literal, TypeAlias

from tflayers.errors import listing, show
from tflayers.options import Offset, Options, option

FileName: TypeAlias = str | PathLike[str]
_TASKS = ("train", "eval", "forward", "search")


class TaskSettings(Options):
    load: FileName | None = option(
        "A checkpoint [to use](experiments.md#which-checkpoint), or to go on training from.", default=None
    )
    load_epoch: Offset | None = option("The epoch that commands and tasks use.", default=None)
    epoch: Offset | None = option("Another name for `load_epoch`, for tasks and as `++epoch`.", default=None)
    eval_output_file: FileName | None = option('Gets the scores of the task "eval".', default=None)
    forward_data: Any = option('The [dataset](experiments.md#tasks) of the task "forward".', default=None)
    forward_output_layer: str | None = option("The layer that is forwarded. By default `output`.", default=None)
    output_file: FileName | None = option(
        'The HDF file of the task "forward". By default `dump-fwd-epoch-N.hdf`.', default=None
    )
    forward_override_hdf_output: bool = option("Lets that task replace an existing file.", default=False)
    search_data: Any = option('The [dataset](experiments.md#tasks) of the task "search".', default=None)
    search_output_file: FileName | None = option("Gets its hypotheses.", default=None)
    search_output_file_format: Literal["txt", "py"] = option(
        "A line for each sequence, or a Python dict by tag.", default="txt"
    )


def task_refusal(task: str) -> str | None:
    if task in _TASKS:
        return None
    return f"the setting 'task' is {show(task)}, which is not supported. Choose from {listing(_TASKS)}."
