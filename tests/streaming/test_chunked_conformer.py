"""The Conformer with chunked attention, from samples."""

import numpy as np
import pytest

import tflayers
from tests.streaming.chunks import assert_streams, noise, pieces, randomised
from tests.streaming.networks import AUDIO, FEATURES, attention
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest
from tflayers.export.streaming import export_step

SMALL = {"class": "conformer", "n_out": 4, "num_heads": 2, "conv_kernel_size": 3, "subsampling_channels": 2}


def network(blocks):
    return {
        "mel": {"class": "log_mel", "from": "data", "frame_size": 16, "frame_shift": 5, "n_out": 5},
        "normal": {"class": "batch_norm", "from": "mel"},
        "masked": {"class": "specaugment", "from": "normal"},
        "output": SMALL | {"from": "masked", "num_layers": blocks, "chunk_size": 3, "history": 4},
    }


def field_of(plan):
    return Flows(plan).of[plan.ports["output"]].field


@pytest.mark.parametrize("blocks", [1, 5])
def test_all_blocks_together_look_ahead_one_chunk(blocks):
    plan = tflayers.infer(network(blocks), AUDIO)
    front = Flows(plan).of[plan.ports["output/front"]].field
    assert (field_of(plan).look_ahead, field_of(plan).chunk) == (front.look_ahead + 2 * 20, 3 * 20)


def test_chunks_that_do_not_line_up_add_their_delays():
    chunks = {"attention_left_only": False}
    layers = {"first": attention("data", chunk_size=3, **chunks), "output": attention("first", chunk_size=2, **chunks)}
    assert field_of(tflayers.infer(layers, FEATURES)).look_ahead == 3


def test_it_streams_each_chunk_when_it_is_due_with_bounded_state(tmp_path):
    net, seq = randomised(network(2), AUDIO), {"data": noise(700)}
    assert_streams(net, seq, [[0, 13, 2, 90], [60], [1000]])
    assert_streams(net, {"data": noise(30)}, [[7]])
    due = field_of(net.plan).look_ahead
    counts = [len(piece) for piece in pieces(net, {"data": noise(due + 61)}, [due, 1, 59, 1])]
    assert counts[:4] == [0, 3, 0, 3]

    stream, sizes = net.stream(), []
    for _ in range(30):
        stream.push(noise(60))
        sizes.append(stream.state_bytes)
    assert len(set(sizes[10:])) == 1

    export_step(net, ExportRequest(["output"]), FORMATS["onnx"], str(tmp_path / "step"))
    stream = tflayers.load_streaming(tmp_path / "step").stream()
    got = [*map(stream.push, np.split(seq["data"], [0, 50, 51, 600])), stream.finish()]
    np.testing.assert_allclose(np.concatenate(got), net.run([seq])[0]["output"], atol=1e-4)
