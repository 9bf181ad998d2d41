import subprocess
import sys
from pathlib import Path

import pytest


def run_script(path, *arguments):
    """With the checkout on the path, as `python -c` has it."""
    script = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, path, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("group", ["conv_pool_pad/", "basic/", "losses/", "recurrent/", "attention/", "search/"])
def test_conformance(shared, group):
    run_script(shared / "conformance" / "run.py", group)


def test_published_networks(shared):
    run_script(shared / "published" / "run.py")
