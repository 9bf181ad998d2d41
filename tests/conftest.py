import math
import zlib
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

from tests.experiment import SHARED, write_experiment

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

_QUICK_SHARE = 0.1


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a tenth of each file's tests, and none marked slow")


def pytest_collection_modifyitems(config, items):
    """The sample goes by a hash of each test's name. So it is the same in every run, and a new file is part of it."""
    if not config.getoption("--quick"):
        return
    by_file = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if not item.get_closest_marker("slow"):
            by_file[item.path].append(item)
    chosen = {item for own in by_file.values() for item in own[: math.ceil(_QUICK_SHARE * len(own))]}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout."""
    if not (SHARED / "conformance").is_dir():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """The working directory holds train.hdf, dev.hdf and config.py."""
    write_experiment(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
