import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tflayers
from tests.experiment import CONFIG
from tests.loops.decoders import EXTERN_DATA, decoder, sequences
from tflayers import Error
from tflayers.api.network import Network
from tflayers.checkpoints.io import load_network
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config
from tflayers.datasets import SimpleHDFWriter
from tflayers.layers.formula.tf_names import TensorFlowNames
from tflayers.lazy import tf
from tflayers.metrics import ctc_beam_search, edit_counts, edit_distance


def forced_scores(net, seq, all_labels):
    results = net.run([seq | {"classes": labels} for labels in all_labels], ["decoder/prob"])
    return [
        np.log(result["decoder/prob"][np.arange(len(labels)), labels]).sum()
        for labels, result in zip(all_labels, results, strict=True)
    ]


@pytest.mark.parametrize("feedback", [True, False])
@pytest.mark.parametrize("normalised", [True, False])
def test_a_wide_beam_ranks_every_label_sequence(feedback, normalised):
    choice = {"beam_size": 50, "length_normalization": normalised}
    net = tflayers.compile(decoder(feedback=feedback, choice=choice, max_seq_len=3), EXTERN_DATA)
    words = [list(word) for length in range(4) for word in itertools.product((1, 2, 3), repeat=length)]
    steps = [[*word, 0][:3] for word in words]  # the limit cuts the longest off before their end label
    for seq, found in zip(sequences(), net.search(sequences()), strict=True):
        scores = [
            score / (len(labels) if normalised else 1)
            for labels, score in zip(steps, forced_scores(net, seq, steps), strict=True)
        ]
        assert {tuple(one.labels): one.score for one in found} == pytest.approx(
            dict(zip(map(tuple, words), scores, strict=True)), abs=1e-4
        )
        assert all(one.cut_off == (len(one.labels) == 3) for one in found)
        assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)


@pytest.mark.parametrize("feedback", [True, False])
def test_search_obeys_the_alone_rule_and_each_limit(feedback):
    net = tflayers.compile(decoder(feedback=feedback, max_seq_len="max_len_from('base:encoder') * 3 // 2"), EXTERN_DATA)
    net.set_params({"decoder/rec/prob/b": [-2, 0, 0, 0]})
    seqs = [{"data": seq["data"]} for seq in sequences()]
    for seq, found, best in zip(seqs, net.search(seqs), net.run(seqs, ["output", "decoder"], search=True), strict=True):
        (alone,) = net.search([seq])
        assert [one.labels for one in found] == [one.labels for one in alone]
        assert [one.score for one in found] == pytest.approx([one.score for one in alone], abs=1e-5)
        assert best["output"].tolist() == best["decoder"].tolist() == found[0].labels
        assert all(len(one.labels) == len(seq["data"]) * 3 // 2 for one in found if one.cut_off)


def test_scores_may_come_from_several_models_and_layers_may_follow_the_beam():
    network = decoder(choice={"from": "fused", "input_type": "log_prob"})
    network["decoder"]["unit"] |= {
        "lm": {"class": "constant", "value": [-9.0, -99.0, 0.0, -99.0]},
        "fused": {"class": "eval", "from": ["prob", "lm"], "eval": "0.01 * safe_log(source(0)) + source(1)"},
    }
    network |= {
        "shifted": {"class": "eval", "from": "decoder", "eval": "source(0) + 1"},
        "output": {"class": "decide", "from": "shifted"},
    }
    assert [
        result["output"].tolist() for result in tflayers.compile(network, EXTERN_DATA).run(sequences(), search=True)
    ] == [[3] * 6] * 5


def test_the_encoder_is_not_copied_for_each_hypothesis_at_every_step():
    program = tflayers.compile(decoder(), EXTERN_DATA).forward_program(["output"], search=True)
    bodies = [
        function
        for function in program.function.graph.as_graph_def().library.function
        if "while_body" in function.signature.name
    ]
    products = [node.attr["equation"].s for body in bodies for node in body.node_def if node.op == "Einsum"]
    assert len(products) == 2
    assert all(equation.startswith(b"bZ") for equation in products)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (decoder(max_seq_len="len('x')"), "option 'max_seq_len'"),
        (decoder(max_seq_len="max_len_from('base:encoderr')"), "Did you mean 'encoder'"),
        (decoder(choice={"from": "state"}), "has 5 classes, but the target has 4"),
        (
            decoder(choice={"custom_score_combine": lambda scores_base, **_: scores_base}),
            "'custom_score_combine' failed",
        ),
        ({"output": {"class": "choice", "beam_size": 2}}, "belongs in the unit"),
        ({"output": {"class": "copy"}}, "gives no hypotheses"),
    ],
)
def test_mistakes(network, message):
    with pytest.raises(Error, match=message):
        tflayers.compile(network, EXTERN_DATA).search(sequences())


@given(st.integers(0, 4), st.integers(0, 100))
def test_ctc_search_sums_over_all_paths(frames, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), frames)
    totals = {}
    for path in itertools.product(range(3), repeat=frames):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != 2)
        totals[labels] = totals.get(labels, 0) + np.prod(probabilities[np.arange(frames), list(path)])
    found = ctc_beam_search(np.log(probabilities), 100)
    assert {tuple(labels): np.exp(score) for labels, score in found} == pytest.approx(totals)


def test_ctc_search_beats_the_best_path():
    net = tflayers.compile(
        {"output": {"class": "copy", "loss": "ctc"}}, {"data": {"dim": 2}, "classes": {"dim": 1, "sparse": True}}
    )
    ((first, second),) = net.search([{"data": [[0.4, 0.6], [0.4, 0.6]]}])
    assert (first.labels, np.exp(first.score), second.labels) == ([0], pytest.approx(0.64), [])


@given(st.text("abc", max_size=7), st.text("abc", max_size=7))
def test_edit_counts_add_up(found, wanted):
    counts = edit_counts(found, wanted)
    assert counts.substitutions + counts.deletions + counts.insertions == edit_distance(found, wanted)
    assert counts.insertions - counts.deletions == len(found) - len(wanted)
    assert min(vars(counts).values()) >= 0


def test_train_search_and_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, references in (("train", [[1, 2, 0], [3, 0]]), ("dev", [[1, 2, 3, 0], [3, 0]])):
        with SimpleHDFWriter(f"{name}.hdf", 3, extra_labels={"classes": ["</s>", "un@@", "it", "one"]}) as writer:
            writer.insert_batch(np.eye(3)[[[0, 0], [1, 1]]] * 3, [2, 1], ["long", "short"], {"classes": references})
    Path("config.py").write_text(
        f"network, extern_data, behavior_version = {decoder()}, {EXTERN_DATA}, 24\n"
        "train = {'class': 'HDFDataset', 'files': ['train.hdf'] * 40}\n"
        "dev = train | {'files': ['dev.hdf']}\n"
        "model, num_epochs, max_seqs, optimizer, learning_rate = 'net', 1, 2, 'adam', 0.05"
    )
    assert train_main(["config.py"]) == 0
    assert main(["search", "config.py", "-o", "found.jsonl", "--nbest", "2"]) == 0
    assert "word error rate 33.33%: 0 substitutions, 1 deletions and 0 insertions in 3 words" in capsys.readouterr().out
    lines = [json.loads(line) for line in Path("found.jsonl").read_text().splitlines()]
    assert [(line["tag"], line["hypotheses"][0]["text"], len(line["hypotheses"])) for line in lines] == [
        ("long", "unit", 2),
        ("short", "one", 2),
    ]
    assert main(["eval", "config.py", "--search"]) == 2
    assert "Give the decide layer 'loss': 'edit_distance'" in capsys.readouterr().err
    with Path("config.py").open("a") as config:
        config.write("\nnetwork['output'] |= {'loss': 'edit_distance', 'target': 'classes'}")
        config.write("\nnetwork['decoder']['include_eos'] = True")
    assert main(["eval", "config.py", "--search", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dev_error"] == pytest.approx(1 / 4)  # as `search` says
    assert main(["export", "config.py", "-o", "search.pb", "--search"]) == 0
    results = tflayers.load_frozen("search.pb").run([{"data": [[0, 3, 0]]}, {"data": [[3, 0, 0]] * 2}])
    assert [result["output"].tolist() for result in results] == [[3, 0], [1, 2, 0]]


def test_gumbel_noise_samples_the_labels():
    network = decoder(choice={"from": "fixed", "beam_size": 1, "random_sample_scale": 1.0}, max_seq_len=400)
    network["decoder"]["unit"] |= {
        "flat": {"class": "constant", "value": [0.0, 0.2, 0.8, 0.0]},
        "fixed": {"class": "eval", "from": ["prob", "flat"], "eval": "0 * source(0) + source(1)"},
    }
    ((found,),) = tflayers.compile(network, EXTERN_DATA).search(sequences()[:1])
    assert np.mean(np.array(found.labels) == 2) == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("cheating", [True, "exclusive"])
def test_cheating_keeps_the_target_in_the_beam(cheating):
    net = tflayers.compile(
        decoder(choice={"cheating": cheating, "beam_size": 2, "length_normalization": False}), EXTERN_DATA
    )
    seqs = [seq | {"classes": [*seq["classes"], 0]} for seq in sequences()]
    for seq, found in zip(seqs, net.search(seqs), strict=True):
        scores = [one.score for one in found if [*one.labels, 0] == seq["classes"]]
        assert scores[0] == pytest.approx(forced_scores(net, seq, [seq["classes"]])[0], abs=1e-4)
        assert len(scores) == 1 or cheating is True


def test_kept_beams_each_go_on_from_their_own_first_label():
    net = tflayers.compile(decoder(choice={"keep_beams": True, "beam_size": 4}, include_eos=True), EXTERN_DATA)
    assert [sorted(one.labels[0] for one in found) for found in net.search(sequences())] == [[0, 1, 2, 3]] * 5


def test_a_custom_score_reads_other_layers():
    def no_repeats(layer, scores_in, scores_base, **_):
        last = tf.reshape(layer.explicit_search_sources[0].output.placeholder, [-1, 3])
        return scores_base + scores_in - 1000 * tf.one_hot(last, 4)

    net = tflayers.compile(
        decoder(choice={"custom_score_combine": no_repeats, "explicit_search_sources": ["prev:output"]}), EXTERN_DATA
    )
    net.set_params({"decoder/rec/prob/b": [-30, 8, 0, 0]})
    for result in net.run(sequences(), search=True):
        assert len(result["output"]) == 6
        assert all(a != b for a, b in itertools.pairwise(result["output"]))


def test_the_noise_of_a_custom_score_follows_from_the_seed():
    def noisy(scores_in, scores_base, **_):
        return scores_base + scores_in + TensorFlowNames(2).random.normal(tf.shape(scores_in))

    net = tflayers.compile(decoder(choice={"custom_score_combine": noisy}), EXTERN_DATA)
    found = []
    for seed in ((1, 5), (1, 5), (1, 6)):
        net.next_seed = lambda seed=seed: seed
        found.append(net.search(sequences(), "decoder"))
    assert found[0] == found[1] != found[2]


def test_ctc_search_in_the_graph_and_its_export(experiment):
    Path("config.py").write_text(CONFIG.replace("'ce'", "'ctc'"))
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    assert main(["export", "config.py", "-o", "labels.pb", "--search"]) == 0
    net, seqs = (
        load_network(load_config("config.py"), "out/net.001", Network),
        [{"data": np.eye(3)[:n] * 3} for n in (3, 0, 2)],
    )
    exported = [result["output"].tolist() for result in tflayers.load_frozen("labels.pb").run(seqs)]
    assert exported == [found[0].labels for found in net.search(seqs)]
    assert any(exported)


def test_steps_beyond_the_target_do_not_depend_on_a_longer_one():
    net = tflayers.compile(decoder(choice={"cheating": True, "beam_size": 1}), EXTERN_DATA)
    seqs = [{"data": np.ones((2, 3)), "classes": labels} for labels in ([3], [1, 2, 3])]
    assert [found[0].labels for found in net.search(seqs)] == [[3], [1, 2, 3]]
    assert net.search(seqs[:1])[0][0].labels == [3]


def test_a_mistake_in_a_layer_for_search_alone_does_not_stop_training():
    scored = {"class": "decide", "from": "decoder", "loss": "edit_distance", "target": "bpe", "only_on_search": True}
    with pytest.warns(tflayers.NetworkWarning, match="layer 'scored'.*no key 'bpe'.*Search must do without") as caught:
        net = tflayers.compile(decoder() | {"scored": scored}, EXTERN_DATA)
    assert len(caught) == 1
    assert tflayers.Trainer(net).step(sequences()) > 0
    with pytest.raises(tflayers.Error, match="no layer 'scored'"):
        net.search(sequences(), "scored")
