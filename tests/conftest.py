from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.experiment import write_experiment

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not (path / "conformance").is_dir():
        pytest.skip("needs the reference material in ../shared")
    return path


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """The working directory holds train.hdf, dev.hdf and config.py."""
    write_experiment(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
