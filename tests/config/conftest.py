from pathlib import Path

import pytest

from tests.experiment import CONFIG
from tflayers.config.loading import load_config


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(more="", text=CONFIG, **overrides):
        Path("my.config").write_text(text + more)
        return load_config("my.config", overrides)

    return load
