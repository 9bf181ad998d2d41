"""Models of transformers, saved as on the hub and imported."""

import json
from pathlib import Path

import pytest

from tflayers import Error
from tflayers.pretrained.importing import import_model
from tflayers.pretrained.model_files import ModelFiles

AN4 = Path(__file__).parents[3] / "shared" / "an4"


def randomised(model, scale=0.3):
    """Fresh biases are 0 and scales 1, which would hide a mix-up."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, scale)
    return model.eval()


def saved(model, folder, files=None, **options):
    model.save_pretrained(folder, **options)
    for name, content in (files or {}).items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return str(folder)


def imported(model, tmp_path, files=None, **options):
    """The model folder."""
    import_model(saved(model, tmp_path / "source", files, **options), str(tmp_path / "imported"))
    return str(tmp_path / "imported")


def real_model(name):
    """`name`, once its weights are in the hub's cache."""
    try:
        ModelFiles(name).weights()
    except Error as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name
