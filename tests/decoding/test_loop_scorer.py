"""A loop that Python steps through, beside the same search in the graph."""

import itertools

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.decoding.scorers import History
from tests.loops import test_modules as modules
from tests.loops.decoders import EXTERN_DATA, decoder, sequences
from tests.networks import linear
from tflayers import Error, batch_dim, single_step_dim
from tflayers.decoding import BeamSearch, Decoder
from tflayers.decoding.search import make_search

SEQS = [{"data": seq["data"], "seed": row} for row, seq in enumerate(sequences())]


def same(found, expected):
    assert [[(one.labels, one.cut_off) for one in beam] for beam in found] == [
        [(one.labels, one.cut_off) for one in beam] for beam in expected
    ]
    scores = [[x for beam in beams for one in beam for x in (one.score, *one.scores)] for beams in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def changed(network, **layers):
    network["decoder"]["unit"] |= layers
    return network


PER_FRAME = {
    "embed": linear("prev:output", 3),
    "position": {"class": "positional_encoding", "from": "embed", "add_to_input": True},
    "logits": linear(["data:source", "position", "base:mean"], 4),
    "output": {"class": "choice", "from": "logits", "input_type": "logits", "beam_size": 3, "target": "classes"},
}
NETWORKS = {
    "lstm": decoder(max_seq_len="max_len_from('base:encoder')"),
    "transformer": decoder(feedback=False, include_eos=True, choice={"length_normalization": False, "prob_scale": 0.5})
    | {"output": {"class": "decide", "from": "decoder", "length_normalization": True}},
    "per_frame": {
        "mean": {"class": "reduce", "mode": "sum", "axes": "T"},
        "output": {"class": "rec", "from": "data", "unit": PER_FRAME},
    },
}


@pytest.mark.parametrize("name", NETWORKS)
def test_step_by_step_equals_the_search_in_the_graph(name):
    net = tflayers.compile(NETWORKS[name], EXTERN_DATA)
    same(net.search(SEQS, beam_size=3), net.search(SEQS))
    assert net.search([], beam_size=3) == []


def transformer_step(*, model, extern_data, **_):
    def body(_, state):
        log_probs, later = model(extern_data["data"], state.label, state.decoder, single_step_dim)
        label = rf.choice(log_probs, axis=modules.CLASSES, beam_size=3)
        return label, rf.State(label=label, decoder=later)

    empty = model.decoder.default_initial_state(batch_dims=[batch_dim])
    start = rf.State(label=rf.constant(1, dims=[], sparse_dim=modules.CLASSES), decoder=empty)
    labels, _, _ = rf.scan(initial=start, body=body, cond=lambda _, state: state.label != 0, max_seq_len=4)
    labels.mark_as_default_output()


@pytest.mark.parametrize(
    ("get_model", "step"),
    [(lambda: modules.Decoder(True), modules.forward_step), (modules.Transformer, transformer_step)],
)
def test_so_does_a_decoder_of_modules(get_model, step):
    net = tflayers.compile(modules.as_modules(get_model, step=step), modules.EXTERN_DATA)
    same(net.search(SEQS, beam_size=3), net.search(SEQS))


@pytest.fixture(scope="module")
def net():
    return tflayers.compile(decoder(max_seq_len=3), EXTERN_DATA)


def test_a_wide_beam_with_a_further_scorer_equals_exhaustive_search(net):
    lm = History(4)
    words = [word for length in range(4) for word in itertools.product((1, 2, 3), repeat=length)]
    paths = [(*word, 0)[:3] for word in words]
    for seq, found in zip(SEQS, net.search(SEQS, beam_size=50, scorers=[(lm, 0.4)]), strict=True):
        forced = net.run([seq | {"classes": path} for path in paths], ["decoder/prob"])
        expected = {}
        for word, path, result in zip(words, paths, forced, strict=True):
            own, other = np.log(result["decoder/prob"][range(len(path)), path]).sum(), lm.of(seq, path)
            expected[word] = pytest.approx(np.array([own + 0.4 * other, own, other]) / len(path), abs=1e-4)
        assert {tuple(one.labels): np.array([one.score, *one.scores]) for one in found} == expected


class OneByOne(Decoder):
    def decode(self, seqs, scorers=()):
        return [BeamSearch(beam_size=3, end_label=0).decode([seq], scorers)[0] for seq in seqs]


def test_it_obeys_the_alone_rule_under_any_decoder(net):
    scorers = [(History(4), 0.4)]
    alone = [net.search([seq], scorers=scorers)[0] for seq in SEQS]
    same(net.search([*SEQS, {"data": np.full((9, 3), np.nan)}], scorers=scorers), [*alone, []])
    same(net.search(SEQS, scorers=scorers, decoder=OneByOne()), alone)


def test_a_check_that_fails_in_a_later_step_names_its_sequence():
    looked_up = {"class": "gather", "from": "base:encoder", "axis": "T", "position": ":i"}
    network = changed(decoder(), frame=looked_up, prob={"class": "softmax", "from": "frame", "target": "classes"})
    with pytest.raises(Error, match=r"sequence 1: layer 'decoder/frame'"):
        tflayers.compile(network, EXTERN_DATA).search([{"data": np.ones((n, 3))} for n in (9, 1)], beam_size=4)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (decoder(choice={"keep_beams": True}), "the option 'keep_beams'"),
        (decoder(choice={"base_beam_score_scale": 0}), "the option 'base_beam_score_scale'"),
        (changed(decoder(), end={"class": "compare", "from": ":i", "value": 2}), "does not end by comparing"),
        (decoder() | {"output": {"class": "eval", "from": "decoder", "eval": "source(0) // 2"}}, "come between"),
    ],
)
def test_what_only_the_graph_can_search_is_refused(network, message):
    with pytest.raises(Error, match=f"layer 'output': only the search in the graph.*{message}"):
        make_search(tflayers.infer(network, EXTERN_DATA, search=True), "output", 2)
