import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("group", ["conv_pool_pad/", "basic/", "losses/"])
def test_conformance(shared, group):
    script = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, str(shared / "conformance" / "run.py"), group]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
