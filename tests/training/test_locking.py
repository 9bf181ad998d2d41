import errno
import os

import pytest

from tflayers import Error
from tflayers.errors import NetworkWarning
from tflayers.training.locking import locked


def test_the_lock_names_its_holder_and_leaves_no_file(tmp_path):
    model = str(tmp_path / "new" / "net")
    for _ in range(2):
        with locked(model, "model"), pytest.raises(Error, match=f"another run .process {os.getpid()} on"):
            locked(model, "model").__enter__()
        assert os.listdir(tmp_path / "new") == []


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match=r"setting 'model': .*net cannot be written"):
        locked(str(tmp_path / "file" / "net"), "model").__enter__()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with pytest.warns(NetworkWarning, match="has no locks"), locked(str(tmp_path / "net"), "model"):
        pass
    assert os.listdir(tmp_path) == []
