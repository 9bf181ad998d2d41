import itertools
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.networks import EXTERN_DATA, linear
from tests.reporting.test_outline import stack
from tests.training.records import config_of, history_with
from tflayers import infer
from tflayers.reporting.layer_graph import Edge, layer_graph
from tflayers.reporting.report.charts import Thinned, line_chart
from tflayers.reporting.report.layout import lay_out
from tflayers.reporting.report.page import report_page

TAGS = "html head meta style title body h1 h2 p dl dt dd div figure figcaption b i span table tr th td".split()
TAGS += "svg g rect text path line circle".split()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.texts, self.tags, self.attributes = [], set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.texts.append(data)


def test_before_training_there_is_the_network(experiment):
    texts = Page(report_page(config_of(model=None))).texts
    assert {"hidden", "conv", "36", "[batch, data:time, 4]", "softmax, loss ce"} <= set(texts)
    assert any(text.startswith("No epoch has finished") for text in texts)


def test_users_text_stays_text_and_nothing_is_fetched(experiment):
    name = '<img src=x onerror="a">&amp;'
    config = config_of(network={name: linear("data"), "output": linear(name)}, model="out/<script>")
    history_with(config, [{"dev_score": 2.0, f"dev_score_{name}": math.nan, "</style>\u202e": 1}, {"dev_score": 1.0}])
    text = report_page(config)
    page = Page(text)
    assert {name, f"Score of {name}", "</style>\\u202e", "not finite"} <= set(page.texts)
    assert page.tags <= set(TAGS)
    assert not page.attributes & {"src", "href", "onerror"}
    assert not re.search(r"https?:|url\(|@import", text)


def test_returnns_file_alone_gives_curves(experiment):
    Path("rates").write_text("{1: EpochData(0.5, {'dev_score': 2.0}), 2: EpochData(0.25, {'dev_score': 1.5})}")
    texts = Page(report_page(config_of(learning_rate_file="rates"))).texts
    assert {"dev, epoch 2: 1.5", "Learning rate, epoch 1: 0.5"} <= set(texts)


@pytest.mark.parametrize("shape", ["chain", "wide"])
def test_2000_layers_fit_the_page(shape):
    names = ["".join(letters) for letters in itertools.product("abcdefghijklm", repeat=3)][:2000]  # none repeats
    sources = ["data", *names] if shape == "chain" else itertools.repeat("data")
    network = {name: linear(source, 2) for name, source in zip(names, sources, strict=False)}
    text = report_page(config_of(network=network | {"output": linear(names)}, model=None))
    assert text.count("<rect") == 2003
    assert len(text) < 2e6
    assert int(re.search(r'aria-label="network" width="(\d+)"', text)[1]) < 1500


def test_a_large_network_has_a_box_for_each_module_and_links_to_their_insides():
    name = '<b id="x">&amp;'
    text = report_page(config_of(network=stack(name + "{n}_{part}", 30), model=None))
    top, inside = map(Page, text.split("<details>"))
    assert {f"{name}0 to 29", "30 times", "1,440"} <= set(top.texts)
    assert not any("_wide" in one for one in top.texts)
    assert {"front", f"{name}0_wide", f"{name}0_sum"} <= set(inside.texts)
    assert not any(f"{name}1_" in one for one in inside.texts)
    assert Page(text).tags <= {*TAGS, "a", "details", "summary"}
    assert re.findall('href="(.*?)"', text) == [f"#{one}" for one in re.findall(' id="(.*?)"', text)] == ["#module0"]


def test_modules_that_call_each_other_are_no_recurrence():
    network = stack("block{n}_{part}", 30)
    network |= {"a.first": linear("block29_sum"), "b.one": linear("a.first"), "b.two": linear("b.one")}
    network |= {"a.last": linear("b.two"), "output": linear("a.last")}
    text = report_page(config_of(network=network, model=None))
    assert {"a: 2 layers", "b: 2 layers"} <= {one.partition("\n")[0] for one in Page(text).texts}
    assert "prev:" not in text


def test_a_dataset_keeps_its_colour(experiment):
    config = config_of()
    scores = {"train_score": 1.0, "dev_score": 2.0, "eval_score": 2.0, "dev_error": 0.5, "eval_error": 0.5}
    history_with(config, [scores | {"eval_error_other": 0.1, "learning_rate": 0.1}])
    lines = re.findall(r'<g class="series (\w+)">.*?<title>(.*?), epoch', report_page(config))
    assert len(lines) == 7
    assert set(lines) == {("c0", "train"), ("c1", "dev"), ("c2", "eval"), ("grey", "Learning rate")}


def test_edges_pass_through_scopes_and_turn_back_in_loops():
    unit = {
        "embed": linear("prev:output"),
        "p": {"class": "softmax", "from": ["embed", "data:source"], "target": "classes", "loss": "ce"},
        "output": {"class": "choice", "from": "p", "target": "classes", "beam_size": 2, "initial_output": 0},
    }
    network = {"in": linear("data"), "output": {"class": "rec", "from": "in", "unit": unit}}
    (layers, edges), (_, search_edges) = (layer_graph(infer(network, EXTERN_DATA, search=one)) for one in (False, True))
    layout = lay_out(layers, edges, search_edges)
    assert {
        Edge("in", "output/p", False),
        Edge("data:classes", "output/p", False),
        Edge("output/p", "output/output", False),
        Edge("output/output", "output/embed", True),
    } <= set(layout.edges)
    assert len(set(layout.cells.values())) == len(layout.cells) == 7
    assert all(layout.cells[edge.source] < layout.cells[edge.reader] for edge in layout.edges if not edge.is_back)
    text = report_page(config_of(network=network, model=None))
    tops = {name: int(y) for y, name in re.findall(r'translate\(\d+ (\d+)\)" class="[^"]*"><title>(.*?):', text)}
    assert tops["output/embed"] < tops["output/p"] < tops["output/output"]


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_every_point_lies_within_its_chart(values):
    chart = line_chart("Score", "epoch", {"dev": list(enumerate(values, 1))}, {})
    dots = [(float(x), float(y)) for x, y in re.findall(r'cx="(.*?)" cy="(.*?)"', chart)]
    assert len(dots) == sum(value is not None for value in values)
    assert all(56 <= x <= 462 and 11.9 <= y <= 212.1 for x, y in dots)


def test_long_curves_are_thinned_to_means():
    curve = Thinned()
    for step in range(1600):
        curve.add(step, 2 * step)
    assert curve.points() == [(start + 3.5, 2 * start + 7) for start in range(0, 1600, 8)]
