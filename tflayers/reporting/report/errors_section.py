"""The word errors of the last search of each dataset."""

from __future__ import annotations

from collections.abc import Iterator

from tflayers.reporting.report.markup import Markup, tag
from tflayers.reporting.word_errors import KINDS, AlignedUtterance, WordErrors, WordPair, kind_of

_UTTERANCES_SHOWN = 200


def errors_section(errors: WordErrors) -> Iterator[Markup]:
    yield tag("h2", f"Word errors on {errors.dataset}")
    yield tag("p", errors.summary, " ", tag("span", f"From the search of {errors.search}.", class_="quiet"))
    wrong = sorted((one for one in errors.utterances if one.counts.errors), key=lambda one: -one.counts.errors)
    if not wrong:
        return
    yield tag("div", (_commonest(errors, kind) for kind in KINDS), class_="charts")
    which = "utterances with errors" if len(wrong) <= _UTTERANCES_SHOWN else f"{_UTTERANCES_SHOWN} worst utterances"
    legend = (tag("del", "Struck out"), " words of the reference were missed, and ", tag("ins", "underlined"))
    yield tag("p", f"The {which}. ", legend, " words were recognised in error.", class_="quiet after")
    yield tag("div", tag("table", map(_row, wrong[:_UTTERANCES_SHOWN])), class_="card epochs words")


def _commonest(errors: WordErrors, kind: str) -> Markup:
    rows = [tag("tr", tag("td", words), tag("td", f"{count:,}")) for words, count in errors.commonest(kind)]
    head = tag("tr", tag("th", f"Commonest {KINDS[kind].lower()}"), tag("th", "count"))
    return tag("div", tag("table", head, rows or tag("tr", tag("td", "none"), tag("td"))), class_="card words counts")


def _row(one: AlignedUtterance) -> Markup:
    words = (part for pair in one.pairs for part in _marked(pair))
    return tag("tr", tag("td", one.tag), tag("td", f"{one.counts.errors:,} of {one.counts.length:,}"), tag("td", words))


def _marked(pair: WordPair) -> list[str]:
    if not kind_of(pair):
        return [f"{pair[0]} "]
    return [*(tag(name, word) for name, word in zip(("del", "ins"), pair, strict=True) if word is not None), " "]
