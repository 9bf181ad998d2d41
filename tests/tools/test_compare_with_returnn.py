"""The parts of the tool that need no RETURNN. tflayers stands in for the peer."""

from dataclasses import replace

from tools.compare_with_returnn import with_tflayers
from tools.compare_with_returnn.case import Case, specs
from tools.compare_with_returnn.comparing import SAME, compare, shrunk
from tools.compare_with_returnn.networks import Drawer


def test_a_seed_gives_one_valid_network_and_the_seeds_give_many_classes():
    drawer = Drawer()
    cases = [drawer.draw(seed) for seed in range(0, 1000, 17)]
    assert [str(drawer.draw(case.seed)) for case in cases[:10]] == [str(case) for case in cases[:10]]
    assert all(case.plan().layers.keys() & case.layers for case in cases)
    assert len({spec["class"] for case in cases for spec in specs(case.layers)}) > 25
    assert len({case.behavior_version for case in cases}) > 5


def test_a_difference_is_found_and_shrunk_to_its_cause():
    def peer(case):  # which ignores the option `reverse`
        layers = {name: {key: spec[key] for key in spec if key != "reverse"} for name, spec in case.layers.items()}
        case = replace(case, layers=layers)
        return with_tflayers.run(case, case.plan())

    first = {"class": "linear", "from": "data", "n_out": 2}
    second = {"class": "cumsum", "from": "l1", "axis": "T", "reverse": True}
    assert compare(Case(0, 24, {"l1": first}), peer).kind == SAME
    case = Case(0, 24, {"l1": first, "l2": second})
    smaller, verdict = shrunk(case, compare(case, peer), peer)
    assert smaller.layers == {"l2": {"class": "cumsum", "from": "data", "reverse": True}}
    assert (verdict.kind, verdict.layer) == ("values", "l2")
