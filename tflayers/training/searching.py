"""What `tflayers search` does: writes each sequence's hypotheses, and counts their errors."""

from __future__ import annotations

import json

from tflayers.files import commit, scratch_prefix
from tflayers.metrics import EditCounts
from tflayers.runtime.hypotheses import Search
from tflayers.training.checkpoints import load_network
from tflayers.training.choosing import Chosen
from tflayers.training.display import Display
from tflayers.training.error_rates import ErrorRates
from tflayers.training.reading import Reader


def search_to_file(
    chosen: Chosen, dataset: str, search: Search, path: str, nbest: int, display: Display
) -> dict[str, EditCounts]:
    """Returns the errors in labels and in words, or nothing if the dataset has no references."""
    config, key = chosen.config, search.target_key(chosen.config.settings.target)
    reader = Reader(config, dataset, [search.port], chosen.data, search=True, also=[key])
    rates, has_references = ErrorRates(reader, key, search.end_label), False
    lines: dict[int, str] = {}
    with scratch_prefix(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        net = load_network(config, chosen.checkpoint)
        with reader.whole_pass(display) as batches:
            for batch, records in batches:
                for record, found in zip(records, net.search_batch(search, batch), strict=True):
                    entries = [{"text": rates.text(one.labels), **one._asdict()} for one in found[:nbest]]
                    lines[record.position] = json.dumps({"tag": record.tag, "hypotheses": entries}, ensure_ascii=False)
                    if key in record.arrays:
                        rates.add(record, found[0].labels if found else [])
                        has_references = True
        file.writelines(f"{lines[index]}\n" for index in sorted(lines))
        file.close()
        commit(scratch, path)
    return {"label": rates.labels, "word": rates.words} if has_references else {}
