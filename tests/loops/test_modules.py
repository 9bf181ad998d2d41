"""A decoder that is written with `rf.scan` trains, searches, streams and exports like its dict."""

import itertools

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.export.exporting import assert_same, exported, ops_of, trained
from tests.frontend.running import eagerly
from tests.loops.decoders import sequences
from tests.streaming.chunks import assert_streams, noise
from tflayers import Dim, Error, batch_dim, single_step_dim
from tflayers.compiler.streaming.plan import plan_stream
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.streaming import export_step
from tflayers.frontend.network import network_of

TIME, SPELLING = Dim(None, name="time"), Dim(None, name="spelling")
FEATURE, CLASSES, HIDDEN = Dim(3, name="feature"), Dim(4, name="classes"), Dim(6, name="hidden")
EXTERN_DATA = {
    "data": {"dims": [batch_dim, TIME, FEATURE]},
    "classes": {"dims": [batch_dim, SPELLING], "sparse_dim": CLASSES},
}
MAX_STEPS, BEAM = 5, 3


class Decoder(rf.Module):
    """With `feedback`, a step reads the context of the step before. Without, only the label links the steps."""

    def __init__(self, feedback):
        self.feedback = feedback
        self.encoder, self.embed = rf.Linear(FEATURE, HIDDEN), rf.Embedding(CLASSES, HIDDEN)
        self.query, self.logits = rf.Linear(HIDDEN, HIDDEN), rf.Linear(HIDDEN, CLASSES)

    def __call__(self, x, *, beam_size=BEAM, **steps):
        encoder = rf.tanh(self.encoder(x))

        def body(target, state):
            query = self.query(state.embed + state.context if self.feedback else state.embed)
            weights = rf.softmax(rf.matmul(encoder, query, reduce=HIDDEN), axis=TIME)
            context = rf.matmul(weights, encoder, reduce=TIME)
            logits = self.logits(query + context)
            label = rf.choice(logits, axis=CLASSES, input_type="logits", beam_size=beam_size, target=target)
            return (logits, label), rf.State(label=label, embed=self.embed(label), context=context)

        start = rf.State(label=1, embed=rf.zeros([HIDDEN]), context=rf.zeros([HIDDEN]))
        (logits, labels), _, _ = rf.scan(initial=start, body=body, **steps)
        return logits, labels


def train_step(*, model, extern_data, **_):
    targets = extern_data["classes"]
    logits, _labels = model(extern_data["data"], spatial_dim=SPELLING, xs=targets)
    rf.cross_entropy(estimated=logits, estimated_type="logits", target=targets, axis=CLASSES).mark_as_loss("ce")


def searched(model, x, **options):
    return model(x, cond=lambda _, state: state.label != 0, cond_before_body=False, max_seq_len=MAX_STEPS, **options)[1]


def forward_step(*, model, extern_data, **_):
    searched(model, extern_data["data"]).mark_as_default_output()


def as_modules(get_model, **steps):
    steps = steps or {"train_step": train_step, "forward_step": forward_step}
    return network_of(get_model, steps, EXTERN_DATA, 24, None, epoch=1)


def as_dict(feedback):
    unit = {
        "in": {"class": "combine", "kind": "add", "from": ["prev:embed", "prev:context"][: 1 + feedback]},
        "query": {"class": "linear", "from": "in", "n_out": 6},
        "energy": {"class": "dot", "from": ["base:encoder", "query"], "reduce": "F"},
        "weights": {"class": "softmax_over_spatial", "from": "energy"},
        "context": {"class": "generic_attention", "weights": "weights", "base": "base:encoder"},
        "both": {"class": "combine", "kind": "add", "from": ["query", "context"]},
        "logits": {"class": "softmax", "from": "both", "loss": "ce"},
        "output": {"class": "choice", "from": "logits", "beam_size": BEAM},
        "embed": {"class": "linear", "from": "output", "n_out": 6, "with_bias": False},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    options = {"target": "classes", "max_seq_len": MAX_STEPS, "include_eos": True}
    return {
        "encoder": {"class": "linear", "from": "data", "n_out": 6, "activation": "tanh"},
        "output": {"class": "rec", "from": [], "unit": unit, **options},
    }


def dict_name(name):
    layer, kind = name.split(".")
    return f"{'output/rec/' * (layer != 'encoder')}{layer}/{'W' if kind == 'weight' else 'b'}"


@pytest.fixture(scope="module", params=[True, False], ids=["feedback", "no feedback"])
def twins(request):
    modules = trained(as_modules(lambda: Decoder(request.param)), EXTERN_DATA)
    twin = trained(as_dict(request.param), EXTERN_DATA)
    twin.set_params({dict_name(name): value for name, value in modules.get_params().items()})
    return modules, twin, request.param


def test_it_has_the_loss_and_gradients_of_its_dict(twins):
    (loss, gradients), (want_loss, want) = (net.gradients(sequences()) for net in twins[:2])
    assert loss == pytest.approx(want_loss, rel=1e-5) and len(gradients) == len(want)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, want[dict_name(name)], rtol=1e-3, atol=1e-5)


def test_it_is_hoisted_as_its_dict_is(twins):
    def products_in_loops(net):
        library = tflayers.Trainer(net).program.function.graph.as_graph_def().library
        return sum(node.op in ("MatMul", "Einsum") for function in library.function for node in function.node_def)

    modules, twin, feedback = twins
    assert products_in_loops(modules) == products_in_loops(twin)
    assert (products_in_loops(modules) > 0) == feedback


def test_it_finds_the_hypotheses_of_its_dict(twins):
    modules, twin, _ = twins
    found = modules.search(sequences())
    for got, want in zip(found, twin.search(sequences()), strict=True):
        assert len(got) == BEAM
        assert [(one.labels, one.cut_off) for one in got] == [(one.labels, one.cut_off) for one in want]
        assert [one.score for one in got] == pytest.approx([one.score for one in want], abs=1e-5)
    assert {one.cut_off for hypotheses in found for one in hypotheses} == {True, False}
    assert [result["output"].tolist() for result in modules.run(sequences())] == [best.labels for best, *_ in found]
    assert modules.search_plan.end_label(modules.search_plan.port("output")) == 0


@pytest.mark.parametrize("form", ["frozen", "onnx"])
def test_its_search_is_exported(twins, tmp_path, form):
    modules, twin, _ = twins
    model, _ = exported(tmp_path, modules, form, search=True)
    assert_same(model.run(sequences()), twin.run(sequences(), search=True))


def test_the_eager_backend_reads_the_target_and_searches_greedily(twins):
    modules, _, feedback = twins

    def greedy_step(*, model, extern_data, **_):
        searched(model, extern_data["data"], beam_size=1).mark_as_default_output()

    greedy = trained(as_modules(lambda: Decoder(feedback), step=greedy_step), EXTERN_DATA)
    greedy.set_params(modules.get_params())
    with eagerly():
        model, data = Decoder(feedback), rf.feed(EXTERN_DATA, sequences())
        for name, parameter in model.named_parameters():
            parameter.initial = modules.get_params()[name]
        train_step(model=model, extern_data=data)
        assert rf.get_run_ctx().total_loss().raw_tensor.item() == pytest.approx(modules.gradients(sequences())[0], 1e-5)
        labels = searched(model, data["data"], beam_size=1)
        rows = labels.copy_transpose([batch_dim, *labels.remaining_dims(batch_dim)]).raw_tensor.tolist()
        for row, result in zip(rows, greedy.run(sequences()), strict=True):
            assert row[: len(result["output"])] == result["output"].tolist()
        with pytest.raises(Error, match="the eager backend has no beam search"):
            searched(model, data["data"])


def test_a_choice_with_a_target_searches_only_in_search():
    def step(*, model, extern_data, **_):
        model(extern_data["data"], spatial_dim=SPELLING, xs=extern_data["classes"])[1].mark_as_default_output()

    net, seqs = trained(as_modules(lambda: Decoder(True), step=step), EXTERN_DATA), sequences()[:2]
    assert [result["output"].tolist() for result in net.run(seqs)] == [seq["classes"].tolist() for seq in seqs]
    assert [[len(one.labels) for one in found] for found in net.search(seqs)] == [[3] * BEAM, [1] * BEAM]


class Transformer(rf.Module):
    def __init__(self):
        self.decoder = rf.decoder.transformer.TransformerDecoder(
            FEATURE, CLASSES, HIDDEN, num_layers=1, num_heads=2, ff_dim=5
        )

    def __call__(self, x, labels, state, spatial_dim):
        encoder = self.decoder.transform_encoder(x, axis=TIME)
        logits, state = self.decoder(labels, spatial_dim=spatial_dim, state=state, encoder=encoder)
        return rf.log_softmax(logits, axis=CLASSES), state


def test_a_state_that_grows_follows_its_hypothesis(tmp_path):
    """Each score must be what the decoder gives that hypothesis in one piece, without a loop."""

    def step(*, model, extern_data, **_):
        x, targets = extern_data["data"], extern_data["classes"]
        empty = model.decoder.default_initial_state(batch_dims=[batch_dim])

        def body(_, state):
            log_probs, later = model(x, state.label, state.decoder, single_step_dim)
            label = rf.choice(log_probs, axis=CLASSES, beam_size=BEAM, length_normalization=False)
            return label, rf.State(label=label, decoder=later)

        start, limit = (
            rf.State(label=rf.constant(1, dims=[], sparse_dim=CLASSES), decoder=empty),
            TIME.get_size_tensor(),
        )
        labels, last, _ = rf.scan(initial=start, body=body, cond=lambda _, s: s.label != 0, max_seq_len=limit)
        labels.mark_as_default_output()
        last.decoder["0"].self_att.accum_axis.get_size_tensor().mark_as_output("cached")
        log_probs, _ = model(x, rf.shift_right(targets, axis=SPELLING, pad_value=1), empty, SPELLING)
        rf.reduce_sum(rf.gather(log_probs, indices=targets, axis=CLASSES), axis=SPELLING).mark_as_output("score")

    net, seqs = trained(as_modules(Transformer, step=step), EXTERN_DATA), sequences()
    found = net.search(seqs)
    pairs = [(seq, one) for seq, hypotheses in zip(seqs, found, strict=True) for one in hypotheses]
    scores = net.run([{"data": seq["data"], "classes": np.array(one.labels, int)} for seq, one in pairs], "score")
    assert [one.score for _, one in pairs] == pytest.approx([float(one["score"]) for one in scores], abs=1e-4)
    assert len({len(one.labels) for _, one in pairs}) > 2 and found[2] == [([], 0.0, *found[2][0][2:])]
    assert [one["cached"] for one in net.run(seqs, "cached")] == [len(best.labels) for best, *_ in found]
    assert [[one.labels for one in net.search([seq])[0]] for seq in seqs] == [
        [h.labels for h in each] for each in found
    ]
    exported(tmp_path, net, "onnx", search=True)


class Streamed(rf.Module):
    """It feeds its best label back, and attends to all earlier steps."""

    def __init__(self):
        self.first, self.embed = rf.Linear(FEATURE, HIDDEN), rf.Embedding(CLASSES, HIDDEN)
        self.attention = rf.CausalSelfAttention(
            HIDDEN, CLASSES, key_dim_total=HIDDEN, value_dim_total=HIDDEN, num_heads=2
        )

    def __call__(self, x):
        def body(frame, state):
            y, history = self.attention(self.first(frame) + state[0], single_step_dim, state=state[1])
            return y, (self.embed(rf.reduce_argmax(y, axis=CLASSES)), history)

        start = 0.0, self.attention.default_initial_state(batch_dims=[batch_dim])
        return rf.scan(spatial_dim=TIME, xs=x, initial=start, body=body)[0]


def only_output(function):
    return as_modules(Streamed, step=lambda model, extern_data: function(model, extern_data).mark_as_default_output())


def test_a_scan_streams_and_so_does_its_export(tmp_path):
    net = trained(only_output(lambda model, data: model(data["data"])), EXTERN_DATA)
    for frames in (0, 11):
        assert_streams(net, {"data": noise(frames, 3)})
    for form in ("frozen", "onnx"):
        assert export_step(net, ExportRequest(["output"]), FORMATS[form], str(tmp_path / form)) < 1e-4


def _summed(x):
    return rf.scan(spatial_dim=TIME, xs=x, initial=0.0, body=lambda frame, total: (total + frame, total + frame))


def _centred(x):
    return rf.scan(spatial_dim=TIME, xs=x, body=lambda frame, _: (rf.reduce_sum(x * frame, axis=TIME), None))[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + _summed(x)[1], "known only once the loop has ended"),
        (_centred, "each step of the loop 'loop' reads all of 'data'"),
    ],
)
def test_what_a_stream_cannot_know_is_refused(function, message):
    plan = tflayers.infer(only_output(lambda _, data: function(data["data"])), EXTERN_DATA)
    with pytest.raises(Error, match=rf"test_modules.py, line \d+: layer 'loop' \(while_loop\): .*{message}"):
        plan_stream(plan, ["output"])


def test_state_outside_a_cycle_needs_no_loop_and_keeps_its_last_value():
    def delayed(_, data):
        def body(frame, state):
            return None, (frame, state[0] * 2, state[2])

        _, (last, before, same), _ = rf.scan(
            spatial_dim=TIME, xs=data["data"], initial=(7.0, 9.0, data["data"]), body=body
        )
        assert same.raw_tensor is data["data"].raw_tensor
        return last + 100 * before

    net = trained(only_output(delayed), EXTERN_DATA)
    results = net.run([{"data": np.repeat(np.array(row, "float32")[:, None], 3, 1)} for row in ([1, 2, 3], [], [4])])
    assert [one["output"][0] for one in results] == [403, 907, 1404]
    assert not any("While" in op for op in ops_of(freeze(net, ExportRequest(["output"]))))


def _chosen(x, **options):
    return rf.choice(x, axis=FEATURE, beam_size=2, **options)


def _scanned(x, function):
    return rf.scan(spatial_dim=TIME, xs=x, body=lambda frame, _: (function(frame), None))[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: _chosen(rf.reduce_sum(x, axis=TIME)), "belongs right in the body"),
        (lambda x, _: _scanned(x, lambda frame: _chosen(x)), "one score for each class"),
        (lambda x, y: _scanned(x, lambda frame: _chosen(frame, target=y)), "must be this step's label"),
        (lambda x, _: _scanned(x, lambda frame: _chosen(frame - rf.reduce_mean(frame, axis=batch_dim))), "would mix"),
        (lambda x, _: _scanned(x, lambda _: rf.reduce_max(_scanned(x, _chosen), axis=TIME)), "inside another loop"),
    ],
)
def test_errors_name_the_line(function, message):
    with pytest.raises(Error, match=rf"test_modules.py, line \d+.*{message}"):
        tflayers.infer(only_output(lambda _, data: function(data["data"], data["classes"])), EXTERN_DATA)


def test_a_loop_may_run_over_hypotheses():
    def counted(_, data):
        labels = _scanned(data["data"], _chosen)
        return rf.set_sparse_dim(rf.cast(_summed(labels)[0], "int32"), Dim(99))

    net = trained(only_output(counted), EXTERN_DATA)
    (found,) = net.search([{"data": np.log([[0.1, 0.2, 0.7], [0.1, 0.5, 0.4]])}])
    assert [one.labels for one in found] == [list(itertools.accumulate(labels)) for labels in ([2, 1], [2, 2])]
