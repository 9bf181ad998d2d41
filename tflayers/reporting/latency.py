"""What `tflayers check` prints about the delay of a model that streams audio."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.compiler.streaming.search import searched_frames
from tflayers.config.loading import Config
from tflayers.datasets.audio.features import AudioOptions, Features, features_obstacle
from tflayers.errors import Error
from tflayers.reporting.layer_table import printable


def latency_lines(config: Config) -> str:
    """For "output" and each layer whose search streams. Empty unless the model reads audio."""
    plan, settings = config.search_plan, _audio_settings(config)
    if settings is None or not ("step_len" in settings or "sample_rate" in settings):
        return ""
    ports = {"output": plan.ports["output"]} if "output" in plan.ports else {}
    for one in plan.objectives:
        with contextlib.suppress(Error):
            ports[one.path] = searched_frames(plan, one.path)[0]
    step, joined = settings.get("step_len") or 1 / settings["sample_rate"], settings["join_frames"]
    own = (joined - 1) * step + settings.get("window_len", 0) / 2
    flows, lines = Flows(plan, ports.values()), []
    for name, port in ports.items():
        if (flow := flows.of.get(port)) and flow.timing and flow.clock == "data" and (field := flow.field):
            frames = field.look_ahead or 0, field.step, field.chunk
            ahead, frame, chunk = (1000 * float(count) * step * joined for count in frames)
            chunks = f" This includes the wait for a whole chunk of {chunk:g} ms." if chunk else ""
            figures = f"a look-ahead of {ahead + 1000 * own:g} ms, with a frame every {frame:g} ms."
            lines.append(f"Latency of {name!r}: {figures}{chunks}")
    if lines and (obstacle := features_obstacle(settings)):
        lines.append(f"The audio features cannot stream: {obstacle}")
    return "\n".join(map(printable, lines))


def _audio_settings(config: Config) -> Mapping[str, Any] | None:
    """Those of a dataset, or else of the checkpoint that the config loads, as a model folder's does."""
    with contextlib.suppress(Error):  # their files need not be on this machine
        for options in config.datasets.values():
            if isinstance(options, Mapping) and isinstance(audio := options.get("audio"), Mapping):
                return Features(AudioOptions(**audio)).settings()
        if config.settings.load:
            from tflayers.checkpoints.record import read_record

            record = read_record(os.fspath(config.settings.load))
            return record.data.audio.get("data") if record else None
    return None
