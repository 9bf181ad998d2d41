import numpy as np
import pytest

import tflayers

SCATTER = {"class": "scatter_nd", "position": "data:to", "position_axis": "F", "output_dim_via_time_from": "data"}
EXTERN = {"data": {"dim": 1}, "to": {"shape": (None, 2), "dtype": "int32"}, "window": {"shape": (2, 1)}}


def test_a_window_is_scattered_for_each_frame_of_the_positions():
    net = tflayers.compile({"output": SCATTER | {"from": "data:window"}}, EXTERN)
    seq = {"data": np.zeros((3, 1), np.float32), "to": np.int32([[2, 0], [1, 1]]), "window": np.float32([[1], [10]])}
    assert net.run([seq])[0]["output"][..., 0].tolist() == [[10, 0, 1], [0, 11, 0]]
    with pytest.raises(tflayers.Error, match=r"a position is outside.*filter_invalid_indices"):
        net.run([seq | {"to": np.int32([[3, 0]])}])


def test_frames_and_positions_must_share_their_axis():
    with pytest.raises(tflayers.Error, match="clash"):
        tflayers.infer({"output": SCATTER | {"from": "data", "position_axis": "T"}}, EXTERN)


def test_swapping_time_and_features_makes_the_last_static_axis_the_features():
    network = {"output": {"class": "swap_axes", "from": "data", "axis1": "T", "axis2": "F"}}
    out = tflayers.infer(network, {"data": {"shape": (None, 2, 3)}}).layers["output"]
    assert (out.shape, out.dim) == ((3, 2, None), 2)


def test_a_padded_frame_is_scattered_nowhere():
    time = {"same_dim_tags_as": {"T": tflayers.Dim(None, name="time")}}
    extern_data = {"data": {"dim": 1, **time}, "to": {"shape": (None,), "dtype": "int32", **time}, "slots": {"dim": 1}}
    scatter = SCATTER | {"from": "shifted", "position_axis": "T", "output_dim_via_time_from": "data:slots"}
    network = {"shifted": {"class": "eval", "from": "data", "eval": "source(0) + 1"}, "output": scatter}
    seqs = [{"data": x, "to": [0] * len(x), "slots": np.zeros((2, 1))} for x in ([[1], [3]], [[0], [0], [0]])]
    results = tflayers.compile(network, extern_data).run(seqs)
    assert [result["output"][:, 0].tolist() for result in results] == [[6, 0], [3, 0]]
