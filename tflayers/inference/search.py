"""What `tflayers search` does: writes each sequence's hypotheses, and counts their errors."""

from __future__ import annotations

import json
import math

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.search import Search
from tflayers.files import commit, scratch_prefix
from tflayers.inference.error_files import ErrorFiles
from tflayers.metrics import EditCounts
from tflayers.reporting.display import Display
from tflayers.training.data_loader import DataLoader
from tflayers.training.error_rates import ErrorRates


def search_to_file(
    chosen: SelectedCheckpoint,
    dataset: str,
    search: Search,
    path: str,
    nbest: int,
    display: Display,
    error_files: ErrorFiles | None = None,
    *,
    normalize: bool = False,
) -> dict[str, EditCounts]:
    """Returns the errors in labels and in words, or nothing if the dataset has no references."""
    config, key = chosen.config, search.target_key(chosen.config.settings.target)
    reader = DataLoader(config, dataset, search.ports, chosen.data, search=True, also=[key])
    rates, has_references = ErrorRates(reader, key, search.end_label, normalize=normalize), False
    lines: dict[int, str] = {}
    with scratch_prefix(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        net = load_network(config, chosen.checkpoint)
        with reader.whole_pass(display) as batches:
            for batch, records in batches:
                results = search.run(net, batch, [record.arrays for record in records])
                for record, found in zip(records, results, strict=True):
                    entries = [_as_json(one, rates.text(one.labels), search.score_names) for one in found[:nbest]]
                    lines[record.position] = json.dumps({"tag": record.tag, "hypotheses": entries}, ensure_ascii=False)
                    if key in record.arrays:
                        rates.add(record, found[0].labels if found else [])
                        has_references = True
                        if error_files:
                            error_files.add(record, *rates.last_words)
        file.writelines(f"{lines[index]}\n" for index in sorted(lines))
        file.close()
        commit(scratch, path)
    return {"label": rates.labels, "word": rates.words} if has_references else {}


def _as_json(hypothesis: Hypothesis, text: str, score_names: list[str]) -> dict[str, object]:
    entry = {"text": text, "labels": hypothesis.labels, "score": hypothesis.score, "cut_off": hypothesis.cut_off}
    # JSON has no infinity, which a scorer with the weight 0 may give.
    scores = {
        name: one if math.isfinite(one) else None for name, one in zip(score_names, hypothesis.scores, strict=False)
    }
    return entry | ({"scores": scores} if len(scores) > 1 else {})


def print_error_rates(errors: dict[str, EditCounts]) -> None:
    for unit, counts in errors.items():
        Display().say(
            f"{unit} error rate {counts.rate:.2%}: {counts.substitutions:,} substitutions, {counts.deletions:,} "
            f"deletions and {counts.insertions:,} insertions in {counts.length:,} {unit}s"
        )
