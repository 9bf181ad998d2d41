"""What `tf-train` does if the setting `task` is not "train"."""

from __future__ import annotations

import json
import os
import pprint
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tflayers.checkpoints.history import epoch_in
from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.score_names import MEASURE, in_returnn_spelling, with_exp
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.files import commit, scratch_folder, scratch_prefix
from tflayers.inference.forward import Load, forward_dataset
from tflayers.inference.fusion import Fusion
from tflayers.inference.outputs import searched_layer
from tflayers.inference.search import print_error_rates, search_to_file
from tflayers.reporting.display import Display
from tflayers.training.protected_files import refuse_overwriting
from tflayers.training.validation import format_scores, score_dataset, scoring_loader

_WHOLE_BEAM = 2**30


def run_task(chosen: SelectedCheckpoint, load: Load) -> None:
    match chosen.config.settings.task:
        case "eval":
            _evaluate(chosen)
        case "forward":
            _forward(chosen, load)
        case _:
            _search(chosen)


def _evaluate(chosen: SelectedCheckpoint) -> None:
    config, display, results = chosen.config, Display(), {}
    readers = [scoring_loader(config, name, chosen.data) for name in config.datasets if name != "train"]
    if not readers:
        raise Error(f"{config.path}: the task 'eval' needs one of the settings 'dev', 'eval' and 'eval_datasets'.")
    path = _output(chosen, config.settings.eval_output_file)
    net = load_network(config, chosen.checkpoint)
    for reader in readers:
        scores = with_exp(config, score_dataset(net, reader, display))
        display.say(f"{chosen}: {format_scores(scores)}")
        results[reader.name] = _by_layer(config, scores)
    if path:
        _write(path, [pprint.pformat(results)])


def _by_layer(config: Config, scores: Mapping[str, float]) -> dict[str, dict[str, float | None]]:
    """As RETURNN writes them: {"score": {"cost:output": 1.2}, "error": {"error:output": 0.3}}."""
    result: dict[str, dict[str, float | None]] = {"score": {}, "error": {}}
    keys = in_returnn_spelling(scores)
    for key, value in keys.items():
        if (match := MEASURE.fullmatch(key)) and not any(other.startswith(f"{key}_") for other in keys):
            kind, word = ("error", "error") if match["kind"] == "error" else ("score", "cost")
            result[kind][f"{word}:{match['layer'] or config.plan.objectives[0].path}{match['exp'] or ''}"] = value
    return result


def _forward(chosen: SelectedCheckpoint, load: Load) -> None:
    chosen, dataset = _with_dataset(chosen, "forward_data")
    settings, epoch = chosen.config.settings, chosen.epoch or epoch_in(chosen.checkpoint or "")
    path = _output(
        chosen, settings.output_file or (None if settings.forward_callback else f"dump-fwd-epoch-{epoch}.hdf")
    )
    if path and os.path.exists(path) and not settings.forward_override_hdf_output:
        raise Error(f"{path} exists. Set another 'output_file', or 'forward_override_hdf_output' to True.")
    forward_dataset(chosen, dataset, [], path, load)


def _search(chosen: SelectedCheckpoint) -> None:
    chosen, dataset = _with_dataset(chosen, "search_data")
    config, settings, display = chosen.config, chosen.config.settings, Display()
    how = Fusion(config, chosen.data, searched_layer(config), {}).search()
    node = config.search_plan.nodes[config.search_plan.port(how.layer).node]
    has_beam = settings.search_output_file_format == "py" and node.beam is not None
    if path := _output(chosen, settings.search_output_file):
        with scratch_prefix(path) as probe:  # an unwritable folder should not cost the search
            open(probe, "wb").close()
    with scratch_folder() as folder:
        found = os.path.join(folder, "hypotheses.jsonl")
        errors = search_to_file(chosen, dataset, how, found, _WHOLE_BEAM if has_beam else 1, display)
        with open(found, encoding="utf-8") as file:
            lines = _hypothesis_lines(map(json.loads, file), settings.search_output_file_format, has_beam)
            if path:
                _write(path, lines)
                display.say(f"Wrote the hypotheses of {chosen} to {path}.")
            else:
                for line in lines:
                    display.say(line)
    print_error_rates(errors)


def _hypothesis_lines(results: Iterable[Any], form: str, has_beam: bool) -> Iterator[str]:
    yield from ["{"] * (form == "py")
    for result in results:
        pairs = [(one["score"], one["text"]) for one in result["hypotheses"]]
        best = pairs[0][1] if pairs else ""
        yield f"{result['tag']!r}: {pairs if has_beam else best!r}," if form == "py" else " ".join(best.splitlines())
    yield from ["}"] * (form == "py")


def _with_dataset(chosen: SelectedCheckpoint, setting: str) -> tuple[SelectedCheckpoint, str]:
    config = chosen.config
    name, options = config.dataset_of_task(setting)
    return replace(chosen, config=replace(config, datasets={**config.datasets, name: options})), name


def _output(chosen: SelectedCheckpoint, name: str | os.PathLike[str] | None) -> str | None:
    if name:
        refuse_overwriting(chosen.config, os.fspath(name), chosen.checkpoint)
    return os.fspath(name) if name else None


def _write(path: str, lines: Iterable[str]) -> None:
    with scratch_prefix(path) as scratch:
        with open(scratch, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
        commit(scratch, path)
