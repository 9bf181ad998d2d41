"""What `train_step` and `forward_step` both compute is in the dict once."""

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.export.exporting import trained
from tests.frontend.cases import CASES
from tests.frontend.running import EXTERN_DATA, Model, sequences, time
from tflayers import Dim, batch_dim
from tflayers.frontend.network import network_of


class Replaying(Model):
    """The second step gets the modules that the first has made."""

    earlier = iter(())

    def add(self, part, *, seeded=True):
        for earlier in self.earlier:
            return earlier
        return super().add(part, seeded=seeded)


def network(*functions):
    def step(prefix, function):
        def run(model, extern_data):
            model.earlier = iter(list(model.parts))
            results = function(model, extern_data)
            for number, y in enumerate(results if isinstance(results, tuple | list) else [results]):
                y.mark_as_output(f"{prefix}{number}")

        return run

    steps = {prefix: step(prefix, function) for prefix, function in zip("ab", functions, strict=False)}
    return network_of(Replaying, steps, EXTERN_DATA, 24, None, epoch=1)


def inner_layers(network):
    return [layer["class"] for layer in network.values() if layer["class"] != "transpose"]


# That case wraps its module's weights anew in each step, so its steps do differ.
@pytest.mark.parametrize("case", [one for one in CASES if str(one) != "augmentation_is_off_outside_training"], ids=str)
def test_a_second_step_adds_only_its_outputs(case):
    both = network(case, case)
    assert inner_layers(both) == inner_layers(network(case))
    tflayers.infer(both, EXTERN_DATA)


def _scanned(x, factor):
    return rf.scan(spatial_dim=time, xs=x, initial=0.0, body=lambda frame, s: (s * factor + frame,) * 2)[0]


def _shortened(x, by):
    y, _ = rf.slice(x, axis=time, size=rf.maximum(time.get_size_tensor() - by, 0))
    return y


def _draws(count):
    return [rf.reduce_sum(rf.random_uniform([dim := Dim(9)]), axis=dim) for _ in range(count)]


@pytest.mark.parametrize("function", [_scanned, _shortened])
def test_steps_that_differ_after_a_common_part_keep_their_results(function):
    def step(argument):
        return lambda _, data: function(_scanned(rf.reduce_out(data["data"], mode="max", num_pieces=2), 0.5), argument)

    both = trained(network(step(1), step(2)), EXTERN_DATA)
    assert len(both.plan.loops) == (3 if function is _scanned else 1)
    for name, argument in (("a0", 1), ("b0", 2)):
        alone = trained(network(step(argument)), EXTERN_DATA).run(sequences(), "a0")
        for got, want in zip(both.run(sequences(), name), alone, strict=True):
            np.testing.assert_allclose(got[name], want["a0"], atol=1e-6)


def test_two_draws_of_one_step_stay_two():
    both = network(lambda _, data: _draws(1), lambda _, data: _draws(2))
    (result,) = trained(both, EXTERN_DATA).run(sequences()[:1], ["a0", "b0", "b1"])
    assert result["a0"] == result["b0"] != result["b1"]


def test_the_updates_of_a_batch_norm_are_named_after_its_module():
    feature = Dim(3)

    def get_model():
        model = rf.Module()
        model.norm = rf.BatchNorm(feature)
        return model

    def step(*, model, extern_data):
        model.norm(extern_data["data"]).mark_as_loss("loss")

    network = rf.to_network(get_model, step, {"data": {"dims": [batch_dim, Dim(), feature]}}, behavior_version=24)
    assert [name for name, layer in network.items() if layer["class"] == "assign"] == ["norm.assign", "norm.assign_1"]
