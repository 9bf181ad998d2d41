"""What `tflayers search` does: writes each sequence's hypotheses, and counts their errors."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from tflayers.config.loading import Config
from tflayers.datasets.vocabulary import word_joiner
from tflayers.files import commit, scratch_prefix
from tflayers.metrics import EditCounts, edit_counts
from tflayers.runtime.hypotheses import Search
from tflayers.training.checkpoints import load_network
from tflayers.training.display import Display
from tflayers.training.reading import Reader


def as_text(labels: Sequence[int], names: Sequence[str] | None) -> str:
    """Characters and SentencePiece pieces are joined, and so are BPE units that end in "@@". Others are words."""
    if not names or max(labels, default=0) >= len(names):
        return " ".join(map(str, labels))
    return _joiner(tuple(names))([names[label] for label in labels])


@functools.lru_cache(maxsize=4)
def _joiner(names: tuple[str, ...]) -> Callable[[list[str]], str]:
    # A label such as "<eos>" does not make a set of letters a set of words.
    is_letters = all(len(name) == 1 or name[:1] + name[-1:] in ("<>", "[]") for name in names)
    return "".join if is_letters and "\u2581" not in names else word_joiner(names)


def search_to_file(
    config: Config, checkpoint: str | None, dataset: str, search: Search, path: str, nbest: int, display: Display
) -> dict[str, EditCounts]:
    """Returns the errors in labels and in words, or nothing if the dataset has no references."""
    plan = config.search_plan
    reader = Reader(config, dataset, [search.port], search=True)
    loop = plan.nodes[search.port.node].beam or ""
    key = plan.targets.get(search.layer, plan.targets.get(loop, config.settings.target)) or ""
    vocabulary = reader.vocabulary_of(key)
    text = vocabulary.text if vocabulary else functools.partial(as_text, names=reader.labels_of(key))
    counts: defaultdict[str, EditCounts] = defaultdict(EditCounts)
    lines: dict[int, str] = {}
    with scratch_prefix(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        net = load_network(config, checkpoint)
        with reader.whole_pass(display, also=[key]) as batches:
            for batch, records in batches:
                for record, found in zip(records, net.search_batch(search, batch), strict=True):
                    entries = [{"text": text(one.labels), **one._asdict()} for one in found[:nbest]]
                    lines[record.position] = json.dumps({"tag": record.tag, "hypotheses": entries}, ensure_ascii=False)
                    if key in record.arrays:
                        best, wanted = found[0].labels if found else [], record.arrays[key].tolist()
                        best, wanted = _without_end(best, wanted, plan.end_label(search.port))
                        counts["label"] += edit_counts(best, wanted)
                        counts["word"] += edit_counts(text(best).split(), text(wanted).split())
        file.writelines(f"{lines[index]}\n" for index in sorted(lines))
        file.close()
        commit(scratch, path)
    return dict(counts)


def _without_end(found: list[int], wanted: list[int], end: int | None) -> tuple[list[int], list[int]]:
    """References end in the label that stops the loop. It is no word."""
    first, second = (labels[:-1] if labels[-1:] == [end] else labels for labels in (found, wanted))
    return first, second
