"""The conformance cases, exported and run in a process that cannot import tflayers."""

import numpy as np
import pytest

from tools.export_table import table
from tools.export_table.running import problems_of, read_cases


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "conformance" / "cases"


@pytest.fixture(scope="module")
def cases(folder):
    return read_cases(folder)


def covering(cases, problems):
    """Few cases that pass and hold every layer class between them, a search, and those that do not pass."""
    passing = {case.name: case.classes for case in cases if case.name not in problems}
    missing, chosen = set().union(*passing.values()), {"search/attention_beam4", *problems}
    while missing:
        chosen.add(best := max(passing, key=lambda name: len(passing[name] & missing)))
        missing -= passing[best]
    return [case for case in cases if case.name in chosen]


@pytest.mark.slow
def test_every_case_is_frozen(cases, folder):
    assert len(cases) >= 187
    assert problems_of("frozen", cases, folder) == table.committed_problems()["frozen"] == {}


@pytest.mark.slow
def test_nine_in_ten_cases_pass_in_onnx_as_the_table_says(cases, folder):
    problems = problems_of("onnx", cases, folder)
    plain = [case.name for case in cases if not case.spec["search"]]
    assert sum(name not in problems for name in plain) >= 0.9 * len(plain)
    assert problems == table.committed_problems()["onnx"]


@pytest.mark.slow
def test_each_layer_class_does_in_litert_what_the_table_says(cases, folder):
    problems = table.committed_problems()["litert"]
    assert problems_of("litert", covering(cases, problems), folder) == problems


def test_the_table_counts_the_present_cases(cases):
    assert table.committed() == table.table(cases, table.committed_problems()), "run python -m tools.export_table"


def test_the_client_notices_a_wrong_result(cases, folder, tmp_path):
    (case,) = (case for case in cases if case.name == "basic/layer_norm")
    arrays = dict(np.load(folder / f"{case.name}.npz"))
    arrays["out/2/output"] = arrays["out/2/output"] * 1.001
    (tmp_path / "basic").mkdir()
    np.savez(tmp_path / f"{case.name}.npz", **arrays)
    assert problems_of("onnx", [case], tmp_path) == {case.name: "fails: the layer 'output' differs in sequence 2"}
