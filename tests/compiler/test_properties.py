"""The passes ask a layer what it is, so a user's class can answer too."""

import pytest

import tflayers
from tests.export.exporting import assert_same, exported, trained
from tests.networks import EXTERN_DATA, linear, sequences
from tflayers.compiler.streaming.plan import plan_stream
from tflayers.export.batch_splitting import GraphCost
from tflayers.export.freezing import ExportRequest, prepared
from tflayers.layers import Layer


class Doubled(Layer, name="test_doubled"):
    def reads_along(self, x):
        return []

    def build(self, ctx, x):
        return x.tensor * 2


class KnownDoubled(Doubled, name="test_known_doubled"):
    def mixes_batch(self, out):
        return False

    def scale_and_shift(self, ctx):
        return 2, 0


class Noisy(Doubled, name="test_noisy"):
    def is_random(self, *, training):
        return True


def after_linear(kind):
    return {"first": linear("data"), "output": {"class": kind, "from": "first"}}


@pytest.mark.parametrize(("kind", "known"), [("test_doubled", False), ("test_known_doubled", True)])
def test_a_users_layer_is_optimised_only_as_far_as_it_says(kind, known, tmp_path):
    net = trained(after_linear(kind))
    plan, _ = prepared(net, ExportRequest(["output"]))
    assert isinstance(plan.nodes[plan.port("output").node].layer, Doubled) != known
    assert GraphCost.of(net.plan, [net.plan.port("output")]).independent == known
    assert_same(exported(tmp_path, net, "frozen")[0].run(sequences()), net.run(sequences()))


def test_a_layer_that_says_it_is_random_does_not_stream():
    plan_stream(tflayers.infer(after_linear("test_doubled"), EXTERN_DATA), ["output"])
    with pytest.raises(tflayers.Error, match="its random numbers would depend on the chunks"):
        plan_stream(tflayers.infer(after_linear("test_noisy"), EXTERN_DATA), ["output"])
