from pathlib import Path

import pytest

from tests.datasets.helpers import SAVED_FORMS


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes text or bytes in a fresh working directory, and returns the name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture(params=SAVED_FORMS)
def save(request, write):
    """As `write`, in each of the ways that people save text."""
    return lambda name, text: write(name, SAVED_FORMS[request.param](text))
