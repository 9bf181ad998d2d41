import re

import numpy as np
import pytest

from tests.experiment import write_hdf
from tests.networks import EXTERN_DATA
from tests.reporting.test_outline import stack
from tflayers import infer
from tflayers.cli.main import main
from tflayers.cli.profile import cost_table
from tflayers.reporting.outline import Outline
from tflayers.runtime.profiling import Cost, Place

CONFIG = """
behavior_version = 24
extern_data = {"data": {"dim": 40}, "classes": {"dim": 30, "sparse": True}}
step = {"class": "linear", "from": ["data:source", "prev:output"], "n_out": 2}
network = {
    "wide": {"class": "linear", "from": "data", "n_out": 4096},
    "loop": {"class": "rec", "from": "data", "unit": {"output": step}},
    "output": {"class": "softmax", "from": ["wide", "loop"], "loss": "ce"},
}
"""


def table(capsys, *arguments):
    assert main(["profile", "config.py", *arguments]) == 0
    title, _, header, *lines = capsys.readouterr().out.splitlines()
    assert "allocated MB" in header
    cells = (re.split(r"\s{2,}", line) for line in lines)
    return title, {row[0]: [float(cell.rstrip("%")) for cell in row[-4:]] for row in cells}


def test_each_layer_gets_its_time_and_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_hdf("train.hdf", [{"data": np.ones((64, 40), np.float32), "classes": [1] * 64}] * 2)
    (tmp_path / "config.py").write_text(CONFIG + 'train = {"class": "HDFDataset", "files": ["train.hdf"]}')
    title, rows = table(capsys)
    assert title == "The loss and its gradients on the first batch of training, 2 sequences:"
    assert all(min(rows[layer][:2]) > 0 for layer in ("wide", "loop/output", "output"))
    assert rows["wide"][3] >= 2 * 64 * 4096 * 4 / 2**20 > 5 * rows["loop/output"][3]
    assert sum(row[2] for row in rows.values()) == pytest.approx(200, abs=1)

    (tmp_path / "config.py").write_text(CONFIG)
    title, rows = table(capsys, "--forward", "--ops")
    assert title.startswith("Inference on random data")
    assert "Softmax" in rows and rows["total"][1] == 0


def test_the_rows_within_a_repeat_add_up_all_copies():
    outline = Outline(infer(stack("block{n}_{part}", 30), EXTERN_DATA))
    costs = {Place(f"block{n}_wide", "MatMul", False): Cost(0.001, 2**20) for n in range(30)}
    costs |= {Place("block7_narrow", "MatMul", True): Cost(0.06, 0), Place("", "AddN", False): Cost(0.01, 0)}

    def lines(*expand):
        text = cost_table(outline, outline.rows(expand), costs, by_op=False)
        return [re.sub(r"(?<=\S) +", " ", line) for line in text.partition("\n\n")[0].splitlines()[1:]]

    assert lines() == [
        "block0 to 29 30 times 30.00 60.00 90.0% 30.0",
        "  block0_narrow linear 0.00 60.00 60.0% 0.0",
        "  block0_wide conv 30.00 0.00 30.0% 30.0",
        "(no layer) 10.00 0.00 10.0% 0.0",
        "total 40.00 60.00 100.0% 30.0",
    ]
    assert lines("block7")[1:5] == [
        "  block7 3 layers 1.00 60.00 61.0% 1.0",
        "    block7_narrow linear 0.00 60.00 60.0% 0.0",
        "    block7_wide conv 1.00 0.00 1.0% 1.0",
        "  block0 3 layers 1.00 0.00 1.0% 1.0",
    ]
