import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers.frontend as rf
from tests.networks import EXTERN_DATA, linear
from tflayers import Dim, batch_dim, infer
from tflayers.cli.main import main
from tflayers.frontend.encoder.conformer import ConformerEncoder
from tflayers.reporting.outline import Outline, flattened, scopes_of


def stack(pattern, count, first="data"):
    """Residual blocks of three layers and 48 parameters."""
    network, last = {"front": linear(first, 4)}, "front"
    for n in range(count):
        wide, narrow, total = (
            pattern.format(n=n, part=part, serial=3 * n + index) for index, part in enumerate(("wide", "narrow", "sum"))
        )
        network[wide] = {"class": "conv", "from": last, "filter_size": (1,), "padding": "same", "n_out": 6}
        network[wide]["with_bias"] = False
        network[narrow] = linear(wide, 4) | {"with_bias": False}
        network[total] = {"class": "combine", "kind": "add", "from": [last, narrow]}
        last = total
    return network | {"output": linear(last, 4)}


def repeats(network, extern_data=EXTERN_DATA):
    rows = flattened(Outline(infer(network, extern_data)).rows())
    return {row.group.name: len(row.group.children) for _, row in rows if row.group.is_repeat}


@pytest.fixture
def check(tmp_path, capsys):
    def lines(network, *arguments, status=0):
        (tmp_path / "config.py").write_text(f"behavior_version = 24\nextern_data = {EXTERN_DATA}\nnetwork = {network}")
        assert main(["check", str(tmp_path / "config.py"), *arguments]) == status
        printed = capsys.readouterr()
        return [re.sub(r"(?<=\S) +", " ", line) for line in (printed.err if status else printed.out).splitlines()]

    return lines


@pytest.mark.parametrize(
    ("layer", "modules"),
    [
        ("encoder.layers.3.ffn1_norm.scale", ["encoder", "encoder.layers.3", "encoder.layers.3.ffn1_norm"]),
        ("output/dec_01_ff_2_out", ["output", "output/dec_01", "output/dec_01_ff_2"]),
        ("lstm0_fw/c", ["lstm0", "lstm0_fw"]),
        ("dropout0.5", []),
    ],
)
def test_names_give_modules(layer, modules):
    assert scopes_of(layer) == [*modules, layer]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("block_{n:02}_{part}", "block_00 to 29"),
        ("encoder.layers.{n}.{part}", "encoder.layers.0 to 29"),
        ("{part}{n}", "wide0 to sum29"),
        ("layer{serial}", "layer0 to layer89"),
    ],
)
def test_blocks_fold_however_they_are_numbered(pattern, name):
    assert repeats(stack(pattern, 30)) == {name: 30}


def test_blocks_fold_in_a_loop():
    unit = stack("block{n}_{part}", 30, first=["data:source", "prev:output"])
    assert repeats({"output": {"class": "rec", "from": "data", "unit": _without_convs(unit)}}) == {
        "output/block0 to 29": 30
    }


@pytest.mark.parametrize("container", [{"class": "subnetwork"}, {"class": "rec"}])
def test_subnetworks_and_loops_fold(container):
    is_loop = container["class"] == "rec"
    inner = _without_convs(stack("{part}", 1, first=["data:source", "prev:output"] if is_loop else "data"))
    container = container | {"unit" if is_loop else "subnetwork": inner}
    network = {f"sub{n}": container | {"from": f"sub{n - 1}"} for n in range(1, 21)}
    assert repeats(network | {"sub0": linear("data", 4), "output": linear("sub20")}) == {"sub1 to 20": 20}


def _without_convs(network):
    return {name: linear(one["from"], 6) if one["class"] == "conv" else one for name, one in network.items()}


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        ("wide", {"n_out": 7}),
        ("wide", {"filter_size": (3,)}),
        ("wide", {"dilation_rate": 2}),
        ("wide", {"activation": "relu"}),
        ("narrow", {"trainable": False}),
        ("narrow", {"loss": "mse", "target": "layer:front"}),
        ("sum", {"kind": "mul"}),
        ("sum", {"from": ["block10_narrow", "block9_sum"]}),
    ],
    ids=str,
)
def test_a_block_that_differs_is_not_folded(layer, change):
    network = stack("block{n}_{part}", 30)
    network[f"block10_{layer}"] |= change
    assert repeats(network) == {"block0 to 9": 10, "block11 to 29": 19}


def test_a_block_that_reads_another_than_the_one_before_ends_a_repeat():
    network = stack("block{n}_{part}", 30)
    network["block10_wide"]["from"] = "block3_sum"
    assert repeats(network) == {"block0 to 9": 10, "block10 to 29": 20}


def test_two_runs_of_blocks_are_no_repeat_of_a_repeat():
    network = stack("block{n}_{part}", 30)
    for n in (14, 29):
        network[f"block{n}_wide"]["activation"] = "relu"
    assert repeats(network) == {"block0 to 13": 14, "block15 to 28": 14}


def test_the_variables_of_a_module_that_runs_in_a_loop_are_shown_with_it():
    network, unit, last = {}, {}, "data:source"
    for n in range(40):
        network[f"layers.{n}.scale"] = {"class": "variable", "shape": [3]}
        unit[f"layers.{n}.mul"] = {"class": "combine", "kind": "mul", "from": [last, f"base:layers.{n}.scale"]}
        last = f"layers.{n}.mul"
    network["output"] = {"class": "rec", "from": "data", "unit": unit | {"output": {"class": "copy", "from": last}}}
    assert repeats(network) == {"output/layers.0 to 39": 40}


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["relu", "tanh", "sigmoid"]), st.integers(1, 5)), max_size=8), st.booleans())
def test_every_layer_is_counted_once_and_copies_are_equal(runs, with_prefix):
    kinds = [kind for kind, count in runs for _ in range(count)] + ["exp"] * 21
    network = stack("block{n}_{part}" if with_prefix else "layer{serial}", len(kinds))
    for name, kind in zip(list(network)[1::3], kinds, strict=False):
        network[name]["activation"] = kind
    plan = infer(network, EXTERN_DATA)
    outline = Outline(plan)
    groups = list(outline.top)
    assert sorted(layer for group in groups for layer in group.layers) == sorted(plan.layers)
    assert sum(map(outline.num_params, groups)) == plan.num_params
    for group in groups:
        groups += group.children
        for copy in group.children if group.is_repeat else ():
            for pair in zip(copy.layers, group.children[0].layers, strict=True):
                first, second = (network[layer] | {"from": None} for layer in pair)
                assert first == second
    assert any(group.is_repeat for group in groups)


def test_a_conformer_of_modules_folds_although_its_first_block_computes_the_positions():
    time, features = Dim(None, name="time"), Dim(8, name="features")
    extern_data = {"data": {"dims": [batch_dim, time, features]}}

    class Model(rf.Module):
        def __init__(self):
            self.encoder = ConformerEncoder(features, features, num_layers=3, num_heads=2, input_layer=None)

    def step(model, extern_data):
        model.encoder(extern_data["data"], in_spatial_dim=time)[0].mark_as_default_output()

    outline = Outline(infer(rf.to_network(Model, step, extern_data, behavior_version=24), extern_data))
    groups = {row.group.name: row.group for _, row in flattened(outline.rows())}
    blocks = groups["encoder.layers.0 to 2"]
    assert len(blocks.children[0].layers) > len(blocks.children[1].layers)
    assert outline.num_params(blocks) == 3 * outline.num_params(blocks.children[0])
    assert outline.kind(groups["encoder.layers.0.final_layer_norm"]) == "norm"
    assert outline.counterparts(blocks)["encoder.layers.2.self_att.add_1"] == "encoder.layers.0.self_att.add_2"


def test_check_folds_both_tables(check):
    network = stack("block{n}_{part}", 30)
    for n in range(30):
        network[f"block{n}_wide"]["filter_size"] = (3,)
    lines = check(network)
    start = lines.index("block0 to 29 30 times [batch, data:time, 4] 2,880 96 each")
    assert lines[start + 1] == "  block0_wide conv [batch, data:time, 6] 72 W (3, 4, 6)"
    assert {"block0 to 29 61 30 1 data", "  block0_wide 3 1 1 data"} <= set(lines)
    assert "    block0_sum 3 1 1 data" in set(check(network, "--expand", "block0")) - set(lines)
    assert len(lines) < 30


def test_check_expands(check):
    network = stack("block{n}_{part}", 30)

    def blocks_shown(*arguments):
        return {int(number) for number in re.findall(r"block(\d+)_sum", "\n".join(check(network, *arguments)))}

    assert blocks_shown("--expand", "block1", "--expand", "block25_sum") == {1, 25}
    assert blocks_shown("--expand", "block0 to 29") == blocks_shown("--all") == set(range(30))
    assert check(network, "--expand", "blok12", status=2) == [
        "error: --expand: there is no module or layer 'blok12'. Did you mean 'block12'?"
    ]


def test_a_small_network_shows_every_layer(check):
    network = stack("block{n}_{part}", 19)
    assert check(network) == check(network, "--all")
    assert {line.partition(" ")[0] for line in check(network)} >= network.keys()


def test_depth_has_no_limit():
    names = list(itertools.accumulate(["a"] * 1100, "{}.{}".format))
    network = {name: linear(source) for name, source in zip([*names, "output"], ["data", *names], strict=True)}
    assert repeats(network) == {}


def test_a_module_is_not_shown_by_the_update_of_its_statistics():
    network = stack("body.layers.{n}.{part}", 30) | {
        "body.mean": {"class": "variable", "shape": [4], "add_batch_axis": False, "trainable": False},
        "body.decayed": {"class": "eval", "from": "body.mean", "eval": "0.9 * source(0)"},
        "body.update": {"class": "assign", "from": "body.decayed", "variable": "body.mean", "is_output_layer": True},
    }
    outline = Outline(infer(network, EXTERN_DATA))
    assert [outline.output(group) for group in outline.top if group.name == "body"] == ["body.layers.29.sum"]


def test_check_of_the_conformer_layer_is_short(check):
    lines = check({"output": {"class": "conformer", "from": "data", "num_layers": 12}})
    assert len(lines) < 65
    assert sum(line.lstrip().startswith("output/front subnetwork") for line in lines) == 1
    assert "    output/block1/attention_heads all all 1/4 data" in lines
