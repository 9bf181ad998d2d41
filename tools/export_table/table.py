"""The table of layers against formats, and its place in the manual."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.export_table.running import Case

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
TITLES = {"frozen": "Frozen", "onnx": "ONNX", "litert": "LiteRT"}
_SECTION = re.compile(r"(?<=<!-- begin of the table -->\n).*(?=<!-- end of the table -->)", re.DOTALL)

Problems = Mapping[str, Mapping[str, str]]
"""Format -> case -> what is wrong."""


def table(cases: Sequence[Case], problems: Problems) -> str:
    def cell(form: str, own: Sequence[Case], *, in_words: bool) -> str:
        passed = sum(case.name not in problems[form] for case in own)
        return "all" if passed == len(own) and in_words else str(passed)

    groups = {"**Without search**": [case for case in cases if not case.spec["search"]]}
    groups["**With search**"] = [case for case in cases if case.spec["search"]]
    classes = {case.name: case.classes for case in cases}
    for name in sorted(set().union(*classes.values())):
        groups[f"`{name}`"] = [case for case in cases if name in classes[case.name]]
    rows = [["Layer", "Cases", *TITLES.values()], ["---"] * (2 + len(TITLES))]
    for title, own in groups.items():
        rows.append([title, str(len(own)), *(cell(form, own, in_words=title[0] == "`") for form in TITLES)])
    notes = [f"- {TITLES[form]}: `{case}` {text}\n" for form in TITLES for case, text in problems[form].items()]
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" + "".join(notes) + "\n"


def committed() -> str:
    (text,) = _SECTION.findall(PAGE.read_text(encoding="utf-8"))
    return str(text)


def committed_problems() -> Problems:
    return {form: dict(re.findall(f"^- {title}: `(.*?)` (.*)", committed(), re.M)) for form, title in TITLES.items()}


def write(text: str) -> None:
    PAGE.write_text(_SECTION.sub(lambda _: text, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
