"""What the contract's cases do not show: gradients, distributions, refusals and the later behavior versions."""

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import BACKENDS, EXTERN_DATA, Model, eagerly, feat, hidden, marking, sequences, time
from tflayers import Dim


def test_a_smoothed_gradient_is_that_of_smoothed_targets():
    def gradient(loss_of):
        logits = rf.Parameter([feat], initial=np.array([0.5, -1, 2, 0]))
        loss_of(rf.log_softmax(logits, axis=feat)).raw_tensor.backward()
        return logits.raw_tensor.grad

    def cross_entropy(log_probs, target):
        return rf.cross_entropy(estimated=log_probs, target=target, axis=feat, estimated_type="log-probs")

    with eagerly():
        label, smooth = rf.constant(1, dims=[], sparse_dim=feat), rf.convert_to_tensor([0.1, 0.8, 0.1, 0], dims=[feat])
        found = gradient(
            lambda x: cross_entropy(rf.label_smoothed_log_prob_gradient(x, 0.2, axis=feat, exclude_labels=[3]), label)
        )
        np.testing.assert_allclose(found, gradient(lambda x: cross_entropy(x, smooth)), atol=1e-6)


def test_random_choices_follow_their_probabilities():
    with eagerly():
        draws, probs = Dim(4000), rf.convert_to_tensor([0.0, 0.2, 0.8, 0.0], dims=[feat])
        log_probs = rf.expand_dim(rf.log(probs), draws)
        pairs = rf.random_choice_without_replacement(log_probs=log_probs, axis=feat, num_samples_dim=Dim(2)).raw_tensor
        single = rf.random_choice_with_replacement([draws], probs=probs * 3, axis=feat).raw_tensor
    assert {tuple(sorted(pair)) for pair in pairs.tolist()} == {(1, 2)}
    for drawn in (single, pairs[:, 0]):
        np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 4000, [0, 0.2, 0.8, 0], atol=0.025)


def test_a_copy_keeps_its_value():
    with eagerly():
        before = rf.copy(parameter := rf.Parameter([feat]))
        parameter.assign(1.0)
        assert before.raw_tensor.tolist() == [0] * 4


def test_a_length_that_may_not_grow_is_checked_for_each_sequence():
    with eagerly():
        data = rf.feed(EXTERN_DATA, sequences([4, 1]))
        other = data["other"].get_time_dim_tag()
        with pytest.raises(tflayers.Error, match="sequence 1: the lengths"):
            rf.replace_dim_v2(data["data"], in_dim=time, out_dim=other, allow_expand=False)
        with pytest.raises(tflayers.Error, match="'allow_shrink' is False"):
            rf.replace_dim_v2(data["data"], in_dim=feat, out_dim=Dim(3), allow_shrink=False)


@pytest.mark.parametrize(
    ("version", "settings", "dtypes"),
    [
        (26, {}, ["float32", "float16"]),
        (27, {}, ["float16", "float16"]),
        (32, {}, ["float16", "float32"]),
        (38, {"rf_module_output_keep_dtype": False, "rf_moments_float32": False}, ["float32", "float16"]),
        (24, {"rf_moments_use_fixed_masking": True}, ["float32", "float16"]),
    ],
)
def test_later_versions_change_the_dtypes_at_half_precision(version, settings, dtypes):
    def step(model, data):
        x = rf.cast(data["data"], "float16")
        return model.add(rf.LayerNorm(feat))(x), rf.moments(x, time)[1]

    network = rf.to_network(Model, marking(step), EXTERN_DATA, behavior_version=version, settings=settings)
    layers = tflayers.infer(network, EXTERN_DATA, behavior_version=version).layers
    assert [layers[name].dtype for name in ("out0", "out1")] == dtypes


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_setting_that_would_break_the_alone_rule_is_refused(backend):
    with pytest.raises(tflayers.Error, match="rf_specaugment_num_masks_per_seq = False is not supported"):
        rf.select_backend(backend, settings={"rf_specaugment_num_masks_per_seq": False})


def test_the_machinery_of_returnns_backends_is_refused_by_name():
    assert not hasattr(rf, "pack")
    with pytest.raises(tflayers.Error, match=r"line \d+: rf\.set_amp_policy is not supported\. Use the setting"):
        rf.set_amp_policy("bfloat16")
    with pytest.raises(tflayers.Error, match="the default cannot be 'float16'"):
        rf.set_default_float_dtype("float16")


def test_rotary_attention_is_the_layer_attention():
    def step(model, data):
        sizes = {"key_dim_total": feat, "value_dim_total": hidden, "num_heads": 2}
        return model.add(rf.RotaryPosCausalSelfAttention(feat, None, **sizes))(data["data"], time)[0]

    classes = [one["class"] for one in rf.to_network(Model, marking(step), EXTERN_DATA, behavior_version=24).values()]
    assert (classes.count("rotary_encoding"), classes.count("attention"), classes.count("dot")) == (2, 1, 0)


def test_returnns_other_arguments_are_accepted_or_refused_by_name():
    with eagerly():
        assert rf.zeros([feat], like=None).raw_tensor.tolist() == [0] * 4
        decoder = rf.decoder.transformer.TransformerDecoder(None, feat, 8, num_layers=0, input_embedding=True)
        assert list(decoder.default_initial_state(batch_dims=[], capacity=9)) == ["pos"]
        x = rf.zeros([feat]).copy_transpose([feat], allow_int=False).copy_compatible_to_dims([feat], unbroadcast=True)
        holder = rf.Functional(rf.relu, attribs={"inner": rf.Linear(feat, feat)})
        assert [name for name, _ in holder.named_modules(prefix="a", recurse=False)] == ["a", "a.inner"]
        refused = {
            "random: the argument 'seed' cannot be 0": lambda: rf.random([feat], distribution="normal", seed=0),
            "ones: the argument 'like'": lambda: rf.ones([feat], like=rf.zeros([feat])),
            "BatchNorm: the argument 'distributed' cannot be True": lambda: rf.BatchNorm(feat, distributed=True),
            "ctc_loss: the argument 'label_loop' cannot be False": lambda: rf.ctc_loss(label_loop=False),
            "random_normal: the argument 'sparse_dim'": lambda: rf.random_normal([], sparse_dim=feat),
            "Parameter: the argument 'raw_tensor'.*'initial'": lambda: rf.Parameter([], raw_tensor=1.0),
            "Tensor: the argument 'feature_dim_axis'": lambda: rf.Tensor("x", [feat], feature_dim_axis=0),
            "Tensor.copy_c.*: the argument 'add_dims'": lambda: x.copy_compatible_to_dims(add_dims=False),
            "num_elements_of_shape: the argument 'source'": lambda: rf.num_elements_of_shape(feat, source=x),
            "init_forward_step_run_ctx: the argument 'exp": lambda: rf.init_forward_step_run_ctx(expected_outputs={}),
        }
        for message, call in refused.items():
            with pytest.raises(tflayers.Error, match=rf"contract\.py, line \d+: {message}"):
                call()


def test_a_negative_blank_counts_from_the_last_class_in_durations_too():
    with eagerly():
        path = rf.convert_to_tensor([3, 1, 1, 3, 3, 0], dims=[frames := Dim(6)], sparse_dim=feat)
        options = {"path": path, "path_spatial_dim": frames, "blank_index": -1}
        assert rf.ctc_durations_from_path(**options)[0].raw_tensor.tolist() == [1, 2, 2, 1, 0]
        assert rf.ctc_no_label_loop_blank_durations_from_path(**options)[0].raw_tensor.tolist() == [1, 0, 2, 0]


def test_a_dim_takes_returnns_other_arguments_or_refuses_them_by_name():
    with eagerly():
        lengths = rf.constant(3, dims=[], dtype="int32")
        assert Dim(None, dyn_size_ext=lengths, capacity=8, bounded_by=feat, match_priority=0).get_dim_value() == 3
        refused = {
            "'dyn_size_ext'.*needs the size None": lambda: Dim(2, dyn_size_ext=lengths),
            "'dyn_size_ext' is a frontend tensor": lambda: Dim(None, dyn_size_ext=[3]),
            "'match_priority'. Give each axis": lambda: Dim(2, match_priority=1),
            "'nam'. Did you mean 'name'": lambda: Dim(2, nam="x"),
        }
        for message, call in refused.items():
            with pytest.raises(tflayers.Error, match=message):
                call()


def test_matmul_with_a_vector_adds_no_axis_at_behavior_version_0():
    def step(model, data):
        return rf.matmul(data["data"], rf.ones([feat]), reduce=feat)

    network = rf.to_network(Model, marking(step), EXTERN_DATA, behavior_version=0)
    plan = tflayers.infer(network, EXTERN_DATA, behavior_version=0)
    assert [plan.layers[name].shape for name, one in network.items() if one["class"] == "dot"] == [(None,)]
