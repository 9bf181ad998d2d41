"""When a choice searches, and how long."""

import pytest

import tflayers
from tests.loops.decoders import EXTERN_DATA, decoder, sequences


def biased(network):
    """Label 2 wins at every step, so no hypothesis ends by itself."""
    net = tflayers.compile(network, EXTERN_DATA)
    net.set_params({"decoder/rec/prob/b": [-90, 0, 90, 0]})
    return net


@pytest.mark.parametrize("cheating", [True, "exclusive"])
def test_a_search_that_cheats_stops_with_each_target(cheating):
    results = biased(decoder(choice={"cheating": cheating})).run(sequences(), search=True)
    assert [one["output"].tolist() for one in results] == [[2] * len(seq["classes"]) for seq in sequences()]


def test_a_choice_may_search_outside_search_too():
    network = decoder(choice={"search": True})
    del network["decoder"]["unit"]["prob"]["loss"]
    network["decoder"]["unit"]["prob"]["n_out"] = 4
    net = biased(network)
    assert [one["output"].tolist() for one in net.run(sequences())] == [
        [2] * len(seq["classes"]) for seq in sequences()
    ]
    assert net.run(sequences(), search=True)[0]["output"].tolist() == [2] * 6


def test_it_then_needs_no_target():
    network = decoder(choice={"search": True, "target": None}, target=None)
    network["decoder"]["unit"]["prob"] |= {"loss": None, "n_out": 4}
    assert biased(network).run([{"data": sequences()[0]["data"]}])[0]["output"].tolist() == [2] * 6


def test_a_loss_on_its_hypotheses_is_refused():
    with pytest.raises(tflayers.Error, match=r"layer 'decoder/prob'.*leaves hypotheses.*'expected_loss'"):
        tflayers.infer(decoder(choice={"search": True}), EXTERN_DATA)
