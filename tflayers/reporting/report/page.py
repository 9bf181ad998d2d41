"""Puts the report together, from a config and whatever its runs have recorded."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tflayers import __version__
from tflayers.checkpoints.history import History
from tflayers.checkpoints.score_names import MEASURE, Scores, find_key
from tflayers.config.loading import Config
from tflayers.files import write_text
from tflayers.reporting.layer_graph import count_layers
from tflayers.reporting.logs import log_path, read_log
from tflayers.reporting.report.charts import Thinned, line_chart, spell
from tflayers.reporting.report.errors_section import errors_section
from tflayers.reporting.report.markup import Markup, tag
from tflayers.reporting.report.network_section import network_section
from tflayers.reporting.report.style import STYLE
from tflayers.reporting.word_errors import stored_errors

_SHARES = {"padding_share": "Padding, in %", "waiting_share": "Waiting for data, in %"}
_COLOURS = {"train": 0, "dev": 1}  # further datasets follow
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    f"<style>{STYLE}</style>"
)


def write_report(config: Config, path: str) -> None:
    page = report_page(config)
    write_text(path, page)


def report_page(config: Config) -> str:
    history = History.of(config) if config.settings.model else None
    # Where only RETURNN's file was copied, there are scores but no checkpoints.
    scores = {} if history is None else history.scores if history.epochs else history.all_scores
    best = next(iter(history.best_epochs()), None) if history else None
    steps = _step_curves(config)
    last = max(scores, default=0)
    staged = config.stage(max(last, 1)).plan is not config.stage(max(config.settings.num_epochs or last, 1)).plan
    stage = config.stage(last or config.settings.num_epochs or 1)
    plan = stage.plan
    planned = config.settings.num_epochs
    facts = {"Epochs trained": f"{last:,}" + (f" of {planned:,}" if planned and planned >= last else "")}
    if best is not None:
        facts["Best epoch"] = str(best)
        keys = (find_key(scores[best], name) for name in ("dev_score", "dev_error"))
        facts |= {f"Its {key.replace('_', ' ', 1)}": spell(scores[best][key]) for key in keys if key}
    facts |= {"Layers": f"{count_layers(plan):,}", "Parameters": f"{plan.num_params:,}"}

    title = os.path.basename(config.path)
    body = [
        tag("h1", title),
        tag("p", f"Model {config.model}. " if history else "", f"Made by tflayers {__version__}.", class_="quiet"),
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items())),
        tag("h2", "Learning curves"),
    ]
    if scores:
        body += [tag("p", "The dashed line marks the best epoch on disk.", class_="quiet")] * (best is not None)
        body.append(tag("div", _epoch_charts(scores, best), class_="charts"))
    else:
        body.append(tag("p", "No epoch has finished yet. Run tf-train, and make this page again.", class_="quiet"))
    if steps:
        charts = (
            line_chart(name, "step", {name: one.points()}, {"Score": _COLOURS["train"]}) for name, one in steps.items()
        )
        note = tag("p", "In a long run, each point is the mean of neighbouring steps.", class_="quiet")
        body += [tag("h2", "Steps"), note, tag("div", charts, class_="charts")]
    if scores:
        body += [tag("h2", "Epochs"), tag("div", _table(scores, history, best), class_="card epochs")]
    for errors in stored_errors(config.model) if history else ():
        body += errors_section(errors)
    body.append(tag("h2", f"Network of epoch {last or planned}" if staged else "Network"))
    body += network_section(plan, stage.search_plan)
    return f"<!DOCTYPE html>\n{tag('html', tag('head', _HEAD, tag('title', title)), tag('body', body), lang='en')}\n"


def _step_curves(config: Config) -> dict[str, Thinned]:
    """By title."""
    curves: dict[str, Thinned] = defaultdict(Thinned)
    for record in read_log(log_path(config.model)) if config.settings.model else ():
        for name, value in () if record.ends_epoch else record.values.items():
            if value is not None and math.isfinite(value):
                curves[name].add(record.step, value * 100 if name in _SHARES else value)
    return {_SHARES.get(name, _words(name)): curve for name, curve in curves.items()}


def _words(key: str) -> str:
    return key[:1].upper() + key[1:].replace("_", " ")


def _epoch_charts(epochs: Mapping[int, Scores], best: int | None) -> Iterator[Markup]:
    """One for each kind of value, with a line for each dataset. A dataset has the same colour in all of them."""
    colours = dict(_COLOURS)
    charts: dict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    keys = {key for scores in epochs.values() for key in scores}
    for key in sorted(keys, key=lambda key: (not key.startswith("train_"), not key.startswith("dev_"), key)):
        if match := MEASURE.fullmatch(key):
            title = _words(match["kind"]) + (f" of {match['layer']}" if match["layer"] else "")
            title += ", exponentiated" * bool(match["exp"])
            charts[int(match["kind"] == "error"), title][match["dataset"]] = key
            colours.setdefault(match["dataset"], len(colours))
        else:
            charts[2 + (key != "learning_rate"), _words(key)][_words(key)] = key
    for (_, title), lines in sorted(charts.items()):
        series = {
            name: [(epoch, scores[key]) for epoch, scores in sorted(epochs.items()) if key in scores]
            for name, key in lines.items()
        }
        yield line_chart(title, "epoch", series, colours, marked=best)


def _cell(key: str, scores: Scores) -> str:
    value = scores.get(key)
    if value is not None and key != "learning_rate" and 0.01 <= abs(value) < 1000:
        return f"{value:.4f}"
    return spell(value) if key in scores else ""


def _table(scores: Mapping[int, Scores], history: History | None, best: int | None) -> Markup:
    keys = sorted({key for one in scores.values() for key in one if MEASURE.fullmatch(key)})
    keys = ["learning_rate", *sorted(keys, key=lambda key: not key.startswith("train_"))]
    on_disk = set(history.epochs if history else ())
    rows = [tag("tr", (tag("th", name) for name in ("epoch", *keys, "checkpoint")))]
    for epoch, one in sorted(scores.items(), reverse=True):
        state = "best" if epoch == best else "kept" if epoch in on_disk else ""
        cells = [str(epoch), *(_cell(key, one) for key in keys), state]
        rows.append(tag("tr", (tag("td", cell) for cell in cells), class_=state))
    return tag("table", rows)
