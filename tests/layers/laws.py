"""What holds for every layer. Each law takes a `Case`."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest

import tflayers
from tests.layers.case import source_name
from tests.layers.running import with_packing
from tests.streaming.chunks import pieces
from tflayers.compiler.build_plan import make_plans
from tflayers.compiler.extern_data import read_extern_data
from tflayers.layers import Layer
from tflayers.layers.core.layer import LAYERS
from tflayers.layers.core.value import without
from tflayers.lazy import tf
from tflayers.options import field_types
from tflayers.runtime.network import CompiledNetwork
from tflayers.tensor.data import outer_order


class _Poison(Layer, name="test_poison"):
    """Puts the worst value of its dtype into the padding."""

    input_format = "uniform"

    def reads_along(self, x):
        return []

    def build(self, ctx, x):
        dtype = x.tensor.dtype
        worst = np.nan if dtype.is_floating else True if dtype.is_bool else dtype.max
        return x.like(tf.where(ctx.layout.real(x), x.tensor, tf.constant(worst, dtype)))


class _PackedPoison(_Poison, name="test_packed_poison"):
    prefers_packed = True


class _Reversed(_Poison, name="test_reversed"):
    """The same template, with its axes the other way round in memory."""

    def reads_along(self, x):
        return None

    def build(self, ctx, x):
        return super().build(ctx, x).arranged(x.dims[::-1])


def _compiled(case, network, packing):
    net = with_packing(CompiledNetwork(*make_plans(network, case.extern_data, case.behavior_version), seed=1), packing)
    rng = np.random.default_rng(1)
    values = {name: rng.standard_normal(shape) for name, shape in net.plan.params.items()}
    net.set_params({name: np.abs(value) + 0.5 if "variance" in name else value for name, value in values.items()})
    return net


def _matches_reference(case, source_class, packing):
    sources = {source_name(key): {"class": source_class, "from": f"data:{key}"} for key in case.extern_data}
    net = _compiled(case, case.network | sources, packing)
    params = {name.removeprefix("output/"): value for name, value in net.get_params().items()}
    template, seqs = net.plan.layers["output"], case.sequences()
    sizes = [dim.dimension for dim in without(outer_order(template), tflayers.batch_dim)]
    # Alone, the shortest sequences make axes of width 0 and 1.
    for batch in (seqs, *([seq] for seq in seqs)):
        for seq, result in zip(batch, net.run(batch), strict=True):
            got, want = result["output"], np.asarray(case.reference(seq, params))
            assert got.dtype == template.dtype
            assert got.shape == want.shape
            assert all(size in (None, actual) for size, actual in zip(sizes, got.shape, strict=True))
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, equal_nan=False)


def infer_is_pure(case):
    network = copy.deepcopy(case.network)
    first, second = (tflayers.infer(network, case.extern_data, behavior_version=case.behavior_version) for _ in "ab")
    assert first.layers == second.layers
    assert repr(network) == repr(case.network)


def parameters_are_as_listed(case):
    plan = tflayers.infer(case.network, case.extern_data, behavior_version=case.behavior_version)
    assert dict(plan.params) == {f"output/{name}": shape for name, shape in case.params.items()}


def padded_with_nan_matches_reference(case):
    _matches_reference(case, "test_poison", "never")


def packed_with_nan_matches_reference(case):
    _matches_reference(case, "test_packed_poison", "always")


def permuted_axes_match_reference(case):
    _matches_reference(case, "test_reversed", "auto")


def gradients_add_up_over_sequences(case):
    """The alone rule in training, and that the gradient is the slope of the loss."""
    network = case.network
    for key, data in read_extern_data(case.extern_data).items():
        if data.dtype == "float32":  # a trained offset: it fills the padding, and brings the gradient back
            network[f"{key}_offset"] = {"class": "variable", "shape": ()}
            network[source_name(key)] = {"class": "combine", "kind": "add", "from": [f"data:{key}", f"{key}_offset"]}
    dtype = (
        tflayers.infer(case.network, case.extern_data, behavior_version=case.behavior_version).layers["output"].dtype
    )
    network["real"] = {"class": "activation", "from": "output", "activation": "abs" if dtype == "complex64" else None}
    network["float"] = {"class": "cast", "from": "real", "dtype": "float32"}
    network["cost"] = {"class": "activation", "from": "float", "activation": "sin", "loss": "as_is"}
    net, seqs = _compiled(case, network, "auto"), case.sequences()
    net.set_params({name: 0.01 for name in net.plan.params if name.endswith("_offset")})

    loss, gradients = net.gradients(seqs)
    alone = [net.gradients([seq]) for seq in seqs]
    if tflayers.batch_dim not in net.plan.layers["cost"].dims:  # such a loss counts once a step
        alone = alone[:1]
    assert loss == pytest.approx(sum(one for one, _ in alone), rel=1e-4, abs=1e-4)
    for name, gradient in gradients.items():
        assert np.isfinite(gradient).all()
        np.testing.assert_allclose(gradient, sum(one[name] for _, one in alone), rtol=1e-3, atol=1e-3)
    if dtype in ("float32", "complex64") and (norm := np.sqrt(sum(np.sum(g**2) for g in gradients.values()))):
        start, step, ends = net.get_params(), 1e-3, []
        for sign in (1, -1):
            net.set_params({name: start[name] + sign * step * g / norm for name, g in gradients.items()})
            ends.append(net.gradients(seqs)[0])
        assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(norm, rel=0.05, abs=0.05)


def streamed_equals_offline(case):
    """A case with `streams=False` must be refused, by the name of a layer or a data key."""
    net = _compiled(case, case.network, "auto")
    if not case.streams:
        with pytest.raises(
            tflayers.Error, match=r"^'output' cannot stream: (layer '|extern_data '|it has no time axis)"
        ):
            net.stream()
        return
    net.stream()
    params = {name.removeprefix("output/"): value for name, value in net.get_params().items()}
    axis = [dim.is_dynamic() for dim in outer_order(net.plan.layers["output"])].index(True) - 1
    for seq in case.sequences():
        want = np.asarray(case.reference(seq, params))
        for sizes in ([100], [1], [0, 3, 2]):
            got = np.concatenate(pieces(net, seq, sizes), axis)
            assert (got.shape, got.dtype) == (want.shape, net.plan.layers["output"].dtype)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, equal_nan=False)


def bad_options_are_named(case):
    def refusal(layer):
        with pytest.raises(tflayers.Error, match="layer 'output'") as raised:
            tflayers.infer(replace(case, layer=layer).network, case.extern_data, behavior_version=case.behavior_version)
        return str(raised.value)

    cls = LAYERS[case.layer["class"]]
    for name in cls.fields:
        assert re.search(f"'{name}q'.*Did you mean", refusal({**case.layer, f"{name}q": 1}))
        if name in case.layer and str(field_types(cls)[name]) != "typing.Any":
            assert name in refusal({**case.layer, name: {"wrong", "type"}})


LAWS = [
    infer_is_pure,
    parameters_are_as_listed,
    padded_with_nan_matches_reference,
    packed_with_nan_matches_reference,
    permuted_axes_match_reference,
    gradients_add_up_over_sequences,
    streamed_equals_offline,
    bad_options_are_named,
]
