"""The setting `log`: files that get a copy of what `tf-train` prints."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager

from tflayers.config.loading import Config
from tflayers.errors import located
from tflayers.reporting.display import logging_to
from tflayers.reporting.logs import log_files
from tflayers.training.distributed.cluster import find_cluster
from tflayers.training.protected_files import refuse_overwriting


def logged(config: Config) -> AbstractContextManager[None]:
    """Within it, what is printed also goes to the files of the setting `log`. Of several workers, the first writes."""
    with located(config.path):
        paths = log_files(config)
    with located(f"{config.path}: setting 'log'"):
        for path in paths:
            refuse_overwriting(config, path, is_log=True)
    return logging_to([] if not paths or find_cluster(os.environ).worker else paths)
