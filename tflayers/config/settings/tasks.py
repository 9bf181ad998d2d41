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
        "A checkpoint [for commands to use](experiments.md#which-checkpoint), or to resume training from.", default=None
    )
    load_epoch: Offset | None = option("The epoch that commands and tasks use instead of the best one.", default=None)
    epoch: Offset | None = option(
        'Another name for `load_epoch`. It counts only as `++epoch`, or if `task` is not "train".', default=None
    )
    eval_output_file: FileName | None = option('The file to which the task "eval" writes its scores.', default=None)
    forward_data: Any = option('The [dataset](experiments.md#tasks) that the task "forward" reads.', default=None)
    forward_output_layer: str | None = option(
        "The layer whose output forwarding writes. By default `output`.", default=None
    )
    output_file: FileName | None = option(
        'The HDF file that the task "forward" writes. By default `dump-fwd-epoch-N.hdf`.', default=None
    )
    forward_override_hdf_output: bool = option('Lets the task "forward" overwrite an existing file.', default=False)
    search_data: Any = option('The [dataset](experiments.md#tasks) that the task "search" reads.', default=None)
    search_output_file: FileName | None = option(
        'The file to which the task "search" writes its hypotheses.', default=None
    )
    search_output_file_format: Literal["txt", "py"] = option(
        'The format of `search_output_file`: "txt" is a line for each sequence, and "py" is a Python dict by tag.',
        default="txt",
    )


def task_refusal(task: str) -> str | None:
    if task in _TASKS:
        return None
    return f"the setting 'task' is {show(task)}, which is not supported. Choose from {listing(_TASKS)}."
