import operator
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tflayers.cli.main import main, train_main
from tflayers.layers.core.layer import LAYERS
from tflayers.layers.losses import LOSSES
from tools.write_reference import PAGES

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


def run_examples(page):
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


@pytest.mark.parametrize("page", PAGES)
def test_the_reference_is_current(page):
    assert (ROOT / "docs" / page).read_text(encoding="utf-8") == PAGES[page](), "run python -m tools.write_reference"


def run_commands(block):
    for line in block.splitlines():
        command, *arguments = shlex.split(line, comments=True)
        assert {"tf-train": train_main, "tflayers": main}[command](arguments) == 0


def test_the_readme_runs_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("README.md")
    assert names["net"].evaluate((names["X"], names["y"]))["error"] < 0.1
    run_commands(next(block for block in blocks("README.md", "sh") if "check model" in block))
    assert tflayers.load("model.pb").run([np.ones((7, 4))])[0]["output"].shape == (7, 4)


@pytest.mark.slow
def test_the_tutorial_runs_as_it_stands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/tutorial.md")
    assert "layer 'conv2' (conv): unknown option 'stride'. Did you mean 'strides'?" in capsys.readouterr().out
    run_commands(*blocks("docs/tutorial.md", "sh"))


def test_the_page_for_keras_users_runs_and_names_what_exists():
    page = "docs/from-keras-and-pytorch.md"
    rf, text = run_examples(page)["rf"], (ROOT / page).read_text(encoding="utf-8")
    assert all(hasattr(rf, name) for name in re.findall(r"`rf\.(\w+)", text))
    assert set(re.findall(r'"loss": "(\w+)"', text)) <= LOSSES.keys()


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/networks.md")["results"][1]["output"].shape == (3, 30)
    assert len(run_examples("docs/loops.md")["hypotheses"]) == 4
    assert run_examples("docs/decoding.md")["best"].frames == [1, 3]
    assert run_examples("docs/language-models.md")["best"].labels == [1, 0, 3]
    assert run_examples("docs/experiments.md")["run"].best_epoch == 3
    assert len(run_examples("docs/data.md")["dataset"]) == 2


def test_the_page_on_transducers_trains_one():
    names = run_examples("docs/transducers.md")
    assert names["losses"][-1] < names["losses"][0] / 20


def test_minimum_word_error_rate_training_lowers_the_expected_errors():
    names = run_examples("docs/sequence-training.md")
    assert names["after"] < names["before"] / 2
    assert list(dict.fromkeys(names["alignment"])) == [2, 3, 4]


def test_the_training_page_trains_saves_and_fine_tunes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.py").write_text(blocks("docs/training.md", "python")[0])
    for line in blocks("docs/training.md", "sh")[0].splitlines():
        command, *arguments = shlex.split(line, comments=True)
        assert {"tf-train": train_main, "tflayers": main}[command](arguments) == 0
    names = run_examples("docs/training.md")
    assert tflayers.load("saved_tuned").evaluate(names["dev"])["score"] < names["scores"]["score"]


def test_the_frontends_examples_run_and_its_table_names_what_exists():
    names = run_examples("docs/frontend.md")
    rf, extern_data = names["rf"], names["extern_data"]

    def step(*, model, extern_data):
        names["running_sums"](names["sample"](model, extern_data["data"]))[1].mark_as_default_output()

    network = rf.to_network(names["get_model"], step, extern_data, behavior_version=24)
    assert tflayers.infer(network, extern_data).layers["output"].shape == (30,)
    table = (ROOT / "docs/frontend.md").read_text(encoding="utf-8").partition("| Frontend |")[2].partition("\n\n")[0]
    for layers, functions in re.findall(r"\| (.*) \| (.*) \|", table):
        assert set(re.findall(r"`(\w+)`", layers)) <= LAYERS.keys()
        assert all(operator.attrgetter(name)(rf) for name in re.findall(r"`([\w.]+)`", functions))


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / path if path else page).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", target, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
