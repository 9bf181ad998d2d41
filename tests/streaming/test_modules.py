"""Models of the frontend stream as the dicts that they become."""

import functools

import pytest

import tflayers
import tflayers.frontend as rf
from tests.streaming.chunks import assert_streams, noise, randomised
from tflayers import Dim, batch_dim
from tflayers.compiler.streaming.plan import plan_stream
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest
from tflayers.export.streaming import export_step

TIME, WIDTH = Dim(None, name="time"), Dim(4, name="width")
EXTERN_DATA = {"data": {"dims": [batch_dim, TIME]}}
HEADS = {"key_dim_total": WIDTH, "value_dim_total": WIDTH, "num_heads": 2}


class Recognizer(rf.Module):
    def __init__(self, attention, lstm):
        self.mel = Dim(3, name="mel")
        self.conv = rf.Conv1d(self.mel, WIDTH, filter_size=3, strides=2, padding="same")
        self.norm = rf.BatchNorm(WIDTH)
        self.causal = rf.Conv1d(WIDTH, WIDTH, filter_size=2, dilation_rate=2, padding="valid")
        self.lstm = lstm(WIDTH, WIDTH)
        self.layer_norm = rf.LayerNorm(WIDTH)
        self.attention = attention(WIDTH, WIDTH, **HEADS)

    def __call__(self, x):
        x, time = rf.audio.log_mel_filterbank_from_raw(
            x, in_spatial_dim=TIME, out_dim=self.mel, sampling_rate=1000, window_len=0.016, step_len=0.005
        )
        x = rf.audio.specaugment(x, spatial_dim=time, feature_dim=self.mel)
        x, time = self.conv(x, in_spatial_dim=time)
        x = rf.dropout(rf.relu(self.norm(x)), 0.1, axis=WIDTH)
        padded, (longer,) = rf.pad(x, axes=[time], padding=[(2, 0)], value=0.0)
        x += self.causal(padded, in_spatial_dim=longer)[0]
        x, time = rf.pool1d(x, mode="max", pool_size=2, padding="same", in_spatial_dim=time)
        x, _ = self.lstm(x, state=self.lstm.default_initial_state(batch_dims=[batch_dim]), spatial_dim=time)
        x = self.layer_norm(x + rf.sinusoidal_positional_encoding(spatial_dim=time, feat_dim=WIDTH))
        x = self.attention(x, axis=time)
        return rf.log_softmax(x[0] if isinstance(x, tuple) else x, axis=WIDTH), time


def network_of(attention, lstm=rf.LSTM):
    def forward_step(*, model, extern_data, **_):
        y, time = model(extern_data["data"])
        y.mark_as_default_output(shape=[batch_dim, time, WIDTH])

    return rf.to_network(lambda **_: Recognizer(attention, lstm), forward_step, EXTERN_DATA, behavior_version=24)


def test_a_model_streams_and_its_step_becomes_onnx(tmp_path):
    net = randomised(network_of(rf.CausalSelfAttention), EXTERN_DATA)
    for samples in (0, 150):
        assert_streams(net, {"data": noise(samples)}, [[0, 3, 20], [1000]])
    assert export_step(net, ExportRequest(["output"]), FORMATS["onnx"], str(tmp_path / "step.onnx")) < 1e-4


@pytest.mark.parametrize("attention", [rf.SelfAttention, rf.RelPosSelfAttention])
def test_attention_to_the_future_is_refused_by_name(attention):
    with pytest.raises(tflayers.Error, match=r"modules.py, line \d+: layer 'attention\..*rf.CausalSelfAttention"):
        plan_stream(tflayers.infer(network_of(attention), EXTERN_DATA), ["output"])


def test_a_module_that_scans_streams():
    lstm = functools.partial(rf.ZoneoutLSTM, zoneout_factor_cell=0.2)
    assert_streams(
        randomised(network_of(rf.CausalSelfAttention, lstm), EXTERN_DATA), {"data": noise(150)}, [[0, 3, 20]]
    )


def test_a_chunked_conformer_streams_with_the_look_ahead_of_one_chunk():
    parts, extern_data = rf.encoder.conformer, {"data": {"dims": [batch_dim, TIME, WIDTH]}}

    def get_model(**_):
        front = parts.ConformerConvSubsample(WIDTH, out_dims=[2], filter_sizes=[3], pool_sizes=[2])
        sizes = {"num_layers": 2, "num_heads": 2, "conv_kernel_size": 3, "chunk_size": 3, "history": 4}
        return parts.ConformerEncoder(WIDTH, 6, input_layer=front, **sizes)

    def forward_step(*, model, extern_data, **_):
        y, time = model(extern_data["data"], in_spatial_dim=TIME)
        y.mark_as_default_output(shape=[batch_dim, time, model.out_dim])

    net = randomised(rf.to_network(get_model, forward_step, extern_data, behavior_version=24), extern_data)
    assert_streams(net, {"data": noise(39, 4)}, [[0, 3, 20]])
    assert Flows(net.plan).of[net.plan.ports["output"]].field.look_ahead == 2 + 2 * 2
