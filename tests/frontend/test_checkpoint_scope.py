"""rf.gradient_checkpoint_scope keeps less for the backward pass, and changes no value and no gradient."""

import contextlib
import weakref

import numpy as np
import pytest
import torch

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import (
    EXTERN_DATA,
    Compiled,
    Eager,
    Model,
    eagerly,
    feat,
    hidden,
    marking,
    sequences,
    time,
)
from tflayers import Dim

SCOPES = rf.gradient_checkpoint_scope, contextlib.nullcontext


def blocks(scope):
    def step(m, data):
        x = data["data"]
        for _ in range(2):
            first, norm, second = map(m.add, (rf.Linear(feat, hidden), rf.BatchNorm(hidden), rf.Linear(hidden, feat)))
            with scope():
                with scope():
                    y = rf.dropout(rf.tanh(norm(first(x))), 0.3)
                x += second(y * m.add(rf.Embedding(data["classes"].sparse_dim, hidden))(data["classes"]))
        return rf.sin(x)

    return step


def noisy_weights(scope):
    def dropped(weight):
        def in_training():
            with scope():
                return rf.dropout(weight, 0.3, on_forward=True)

        return rf.cond(rf.get_run_ctx().train_flag, in_training, lambda: weight)

    def noisy(bias):
        with scope():
            return bias * rf.random_normal(bias.dims)

    def step(m, data):
        x = rf.tanh(m.add(rf.Linear(feat, feat))(data["data"]))
        linear = rf.register_parametrization(m.add(rf.Linear(feat, hidden)), "weight", dropped)
        return rf.register_parametrization(linear, "bias", noisy)(x)

    return step


def two_results(scope):
    def step(m, data):
        with scope():
            x = rf.tanh(m.add(rf.Linear(feat, hidden))(data["data"]))
            y = rf.exp(x)
        return rf.sin(rf.sin(x)) * y

    return step


def trained(step, **options):
    trainer = tflayers.Trainer(Compiled(step).net, "sgd", 0.01, **options)
    return trainer, [trainer.step(sequences()) for _ in range(2)]


def forward_calls(trainer):
    """For each, the shapes of its results that have features."""
    ops = [op for op in trainer.program.function.graph.get_operations() if op.type == "PartitionedCall"]
    ops = [op for op in ops if "segment" in op.get_attr("f").name and "gradients" not in op.name]
    return [[x.shape[-1] for x in op.outputs if x.shape.rank > 1] for op in ops]


@pytest.mark.parametrize(
    ("model", "kept"), [(blocks, [[4], [4]]), (noisy_weights, [[6]]), (two_results, [[6, 6], [6]])]
)
def test_a_compiled_scope_takes_the_same_steps_and_keeps_only_its_results(model, kept):
    (scoped, losses), (plain, wanted) = (trained(model(scope)) for scope in SCOPES)
    assert losses == pytest.approx(wanted, rel=1e-5)
    for name, array in plain.net.get_params().items():
        np.testing.assert_allclose(scoped.net.get_params()[name], array, atol=1e-5, err_msg=name)
    assert (forward_calls(scoped), forward_calls(plain)) == (kept, [])


def test_scopes_go_with_the_setting():
    with_both, plain = trained(noisy_weights(SCOPES[0]), recompute_activations=True), trained(noisy_weights(SCOPES[1]))
    assert with_both[1] == pytest.approx(plain[1], rel=1e-5)


def test_a_failed_check_in_a_scope_names_its_own_layer():
    def step(m, data):
        x = data["data"]
        for shift in (0, 5):
            labels = rf.set_sparse_dim(data["classes"] + shift, data["classes"].sparse_dim) + 0
            with rf.gradient_checkpoint_scope():
                x *= m.add(rf.Embedding(labels.sparse_dim, feat))(labels)
        return x

    with pytest.raises(tflayers.Error, match=r"parts\.1\.embedding.*class outside"):
        trained(step)


def test_what_cannot_be_computed_again_is_said():
    def step(m, data):
        def body(x, total):
            with rf.gradient_checkpoint_scope():
                return rf.tanh(total + x), total + x

        with rf.gradient_checkpoint_scope():
            new = Dim(time.get_size_tensor() // 2)
        return rf.scan(spatial_dim=time, initial=0.0, xs=data["data"], body=body)[0], rf.range_over_dim(
            new, dtype="float32"
        )

    with pytest.warns(tflayers.NetworkWarning, match=r"test_checkpoint_scope.py.*gradient_checkpoint_scope") as caught:
        tflayers.infer(rf.to_network(Model, marking(step), EXTERN_DATA, behavior_version=24), EXTERN_DATA)
    reasons = sorted(str(one.message).split("effect on ")[1].split(",")[0] for one in caught)
    assert reasons == ["a layer that gives new sequence lengths", "a loop"]


@pytest.mark.parametrize("model", [blocks, noisy_weights, two_results])
def test_an_eager_scope_gives_the_same_gradients_with_the_same_random_numbers(model):
    def gradients(scope):
        with eagerly():
            module, ctx = Eager(model(scope))._step(sequences(), train=True)
            for _ in range(2):
                ctx.total_loss().raw_tensor.backward(retain_graph=True)
            return [
                *(x.raw_tensor.grad for x in module.parameters() if x.is_trained),
                rf.random_normal([feat]).raw_tensor,
            ]

    torch.testing.assert_close(*map(gradients, SCOPES), rtol=0, atol=0)


def test_an_eager_scope_frees_its_activations():
    def run(scope):
        torch.manual_seed(0)
        with eagerly():
            weight = rf.Parameter([hidden], initial=0.5)
            with scope():
                y = rf.tanh(weight)
                storage = weakref.ref(y.raw_tensor.untyped_storage())
                y = torch.nn.functional.dropout(rf.sin(y).raw_tensor).sum()
            is_kept = storage() is not None
            y.backward()
            return is_kept, weight.raw_tensor.grad.tolist()

    (scoped, got), (plain, wanted) = map(run, SCOPES)
    assert (scoped, plain, got) == (False, True, wanted)


def test_an_eager_scope_refuses_to_change_an_outer_tensor():
    x = torch.ones(2)
    with eagerly(), rf.gradient_checkpoint_scope(), pytest.raises(tflayers.Error, match=r"add_ changes .* in place"):
        x += 1
