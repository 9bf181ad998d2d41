"""The runners in ../shared, which hold stored results to compare with."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment import SHARED

CASES = sorted(SHARED.glob("conformance/cases/*/*.json"))


@pytest.fixture(scope="module")
def check_case(shared):
    return runpy.run_path(str(shared / "conformance" / "run.py"))["check_case"]


def test_the_cases_are_found(shared):
    assert len(CASES) >= 187


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_conformance(check_case, path):
    check_case(path)


def test_published_networks(shared):
    """In a process of its own, with the checkout on the path as `python -c` has it."""
    script = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, shared / "published" / "run.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
