"""Each mistake in a layer's options is found by `infer`, and its message names the cause and a fix."""

import pytest

import tflayers
from tflayers import Dim, batch_dim

TWO, THREE = Dim(2), Dim(3)
EXTERN_DATA = {
    "data": {"dim": 3},
    "other": {"dim": 3},
    "grid": {"dims": [batch_dim, Dim(name="time"), TWO, THREE]},
    "classes": {"dim": 4, "sparse": True},
    "ints": {"dim": 3, "dtype": "int32"},
    "bytes": {"dim": 3, "dtype": "uint8"},
    "complex": {"dim": 3, "dtype": "complex64"},
}
OTHERS = {
    **{key: {"class": "copy", "from": f"data:{key}"} for key in EXTERN_DATA if key != "data"},
    "wide": {"class": "linear", "from": "data", "n_out": 4},
    "flag": {"class": "constant", "value": True},
    "unsized": {"class": "reduce", "from": "grid", "mode": "argmax", "axis": "T"},
}

# class, sources, options, message
MISTAKES = [
    ("activation", "data", {"activation": "rellu"}, "option 'activation'.*Did you mean 'relu'"),
    ("activation", "data", {"activation": "tanh * (1 / 0)"}, "option 'activation'.*arithmetic on numbers"),
    ("activation", "data", {"activation": "relu(2)"}, "option 'activation'.*neither"),
    ("activation", "data", {"activation": "leaky_relu", "opts": {"alfa": 1}}, "option 'opts'.*Did you mean 'alpha'"),
    ("activation", "data", {"activation": "leaky_relu", "opts": {"alpha": "1"}}, "'alpha' must be a number"),
    ("activation", "classes", {"activation": "tanh"}, "must hold floats. Embed it"),
    ("activation", "data", {"activation": "logical_not"}, "needs a bool source.*compare"),
    ("activation", "bytes", {"activation": "abs"}, "needs signed numbers.*int32"),
    ("gating", "data", {"activation": None}, "even number of features.*has 3.*n_out"),
    ("cast", "data", {"dtype": "flaot32"}, "option 'dtype'.*Did you mean 'float32'"),
    ("combine", ["data", "wide"], {"kind": "add"}, "clash: 3 against 4.*n_out"),
    ("combine", ["data", "other"], {"kind": "add"}, "clash.*same_dim_tags_as"),
    ("combine", ["data", "ints"], {"kind": "add"}, "is float32 but 'ints' is int32.*cast"),
    ("combine", ["data", "data"], {"kind": "logical_or"}, "kind 'logical_or'.*cast"),
    ("combine", ["complex", "complex"], {"kind": "maximum"}, "must hold real numbers.*cast"),
    ("combine", ["bytes", "bytes"], {"kind": "pow"}, "kind 'pow'.*uint8.*int32"),
    ("combine", "data", {"kind": "eval"}, "option 'eval' is missing. Give"),
    ("combine", "data", {"kind": "add", "eval": "1"}, "need kind 'eval'"),
    ("combine", [], {"kind": "add"}, "'from'"),
    ("eval", "data", {"eval": "source(0)", "out_type": {"shape": (None, None)}}, "option 'out_type'.*dynamic axes"),
    (
        "eval",
        "data",
        {"eval": "source(0)", "out_type": {"shape": (None, 2), "dim": 3}},
        "option 'out_type'.*'dim' is 3",
    ),
    ("eval", "data", {"eval": "source(0)", "out_type": {"time_dim_axis": 7}}, "option 'out_type'.*no axis 7"),
    ("eval", "data", {"eval": "source(0)", "out_type": {"batch_dim_axis": 7}}, "option 'out_type'.*'batch_dim_axis'"),
    ("eval", "data", {"eval": "source(0)", "out_type": lambda **_: 1}, "option 'out_type' must be"),
    ("compare", "data", {}, "Give a second source, or the option 'value'"),
    ("switch", None, {"condition": "data", "true_from": 1, "false_from": 0}, "option 'condition'.*compare"),
    ("switch", None, {"condition": True, "true_from": "ints", "false_from": 0.5}, "option 'false_from'.*another dtype"),
    ("switch", None, {"condition": True, "true_from": -1, "false_from": "bytes"}, "option 'true_from'.*uint8"),
    ("constant", None, {"value": "a"}, "option 'value'.*must be a number"),
    ("constant", None, {"value": 2**40}, "option 'value'.*int32.*another dtype"),
    ("constant", None, {"value": [1, 2], "shape": (3,)}, r"option 'value' has the shape \(2,\)"),
    ("variable", None, {"shape": (Dim(),)}, "option 'shape' must be static"),
    ("length", "data", {"axis": "B"}, "batch axis.*Name the other axes"),
    ("range_in_axis", "data", {"axis": "dim:7"}, "no axis 'dim:7'.*Its axes are 'T', 'F'"),
    ("copy", ["data", "classes"], {}, "joined on the feature axis|cast"),
    ("copy", "data", {"out_type": {"dim": 4}}, "option 'out_type'.*Correct or remove it"),
    ("dropout", "data", {"dropout": 1}, "option 'dropout' must be a number from 0 to below 1"),
    ("dropout", "data", {"dropout": 0.1, "dropout_noise_shape": (1, 1)}, "'dropout_noise_shape' needs one entry"),
    ("dropout", "data", {"dropout": 0.1, "dropout_noise_shape": {"F": 2}}, "'dropout_noise_shape'.*Use 1, or None"),
    ("dropout", "data", {"dropout": 0.1, "dropout_noise_shape": {"X": 1}}, "'dropout_noise_shape'.*unknown axis"),
    ("concat", [("data", "T"), ("grid", "T")], {}, "lacks the axis 2.*allow_broadcast"),
    ("stack", ["data", "data"], {"axis": 9}, "option 'axis' is 9.*from 0 to 3"),
    ("split", "data", {"axis": "T", "num_splits": 2}, "is dynamic. Use slice"),
    ("split", "data", {"num_splits": 2}, "do not make up the axis.*'size_splits'"),
    ("squeeze", "data", {"axis": "F"}, "not of size 1. Use gather"),
    ("split_dims", "data", {"axis": "F", "dims": (-1, 2)}, "does not divide by 2.*pad_to_multiples"),
    ("split_dims", "data", {"axis": "T", "dims": (2, 2)}, "option 'dims'.*Use -1"),
    ("split_dims", "data", {"axis": "F", "dims": (-1, -1)}, "option 'dims'.*at most one"),
    ("split_dims", "data", {"axis": "B", "dims": (-1, 2)}, "batch axis.*Name the other axes"),
    ("reinterpret_data", "data", {"set_dim_tags": {"F": TWO}}, "option 'set_dim_tags'.*sizes differ"),
    ("reinterpret_data", "grid", {"set_dim_tags": {TWO: THREE, THREE: TWO}}, "Use two layers"),
    ("reinterpret_data", "data", {"size_base": "flag"}, "option 'size_base'.*no axis 'T'"),
    ("reinterpret_data", "data", {"set_sparse": True}, "option 'set_sparse'.*cast"),
    ("cond", None, {"condition": "data", "true_layer": "data", "false_layer": "data"}, "'condition'.*use switch"),
    ("cond", None, {"condition": "flag", "true_layer": "data", "false_layer": "wide"}, "same axes.*'false_layer'"),
    ("norm", "data", {}, "exactly one of the options 'axes' and 'axis'"),
    ("norm", "data", {"axes": "T", "param_shape": "T"}, "option 'param_shape' must name static"),
    ("layer_norm", "ints", {}, "must hold floats.*cast"),
    ("batch_norm", "grid", {"axes": "T"}, "option 'axes'.*Use a norm layer"),
    ("reduce", "data", {"mode": "argmax", "axes": "TF"}, "takes one axis.*merge_dims"),
    ("reduce", "data", {"mode": "any", "axes": "T"}, "needs a bool source.*compare"),
    ("reduce_out", "data", {"mode": "max", "num_pieces": 2}, "option 'num_pieces'.*does not divide"),
    ("cumsum", "ints", {"additional_left_summand_per_element": 0.5}, "option 'additional_left.*another dtype"),
    ("top_k", "data", {"axis": "F", "k": 4}, "option 'k' is 4.*only 3"),
    ("dot", "data", {"reduce": "F"}, "takes two sources"),
    ("dot", ["data", "wide"], {"reduce": "F"}, "axes to sum over differ"),
    ("dot", ["data", "data"], {}, "option 'reduce' is missing"),
    ("dot", ["data", "data"], {"reduce": "auto"}, "Name the axes to sum over"),
    ("dot", ["data", "other"], {"reduce": "F", "var1": None}, "no partner.*Add it to 'var1'"),
    ("softmax_over_spatial", "data", {"window_size": 2}, "both 'window_start' and 'window_size'"),
    ("seq_len_mask", "data", {"mask_value": 0, "start": "classes"}, "option 'start'.*has the axis"),
    ("seq_len_mask", "data", {"mask_value": 0, "seq_len_source": "flag"}, "option 'seq_len_source'.*no axis 'T'"),
    ("linear", "data", {}, "option 'n_out' is missing"),
    ("linear", "unsized", {"n_out": 2}, "number of classes.*set_sparse_dim"),
    ("softmax", "data", {"loss": "ce", "n_out": 3}, "loss 'ce'.*has 3 features.*has 4. Make them equal"),
    ("softmax", "data", {"loss": "ce", "loss_opts": {"smoothing": 1}}, "Did you mean 'label_smoothing'"),
    ("softmax", "data", {"loss": "ce", "target": "other", "loss_opts": {"label_smoothing": 0.1}}, "need class indices"),
    ("softmax", "grid", {"loss": "ce"}, "must have the same axes"),
    ("softmax", "data", {"loss": "ctc", "n_out": 7}, "and a blank. Remove n_out"),
    ("softmax", "data", {"loss": "ctc", "target": "other"}, "Declare it sparse"),
    ("softmax", "grid", {"loss": "ctc"}, "merge_dims"),
    ("softmax", "data", {"loss": "ctc", "loss_opts": {"auto_clip_target_len": True}}, "'auto_clip.* not supported"),
]


@pytest.mark.parametrize(("name", "sources", "options", "message"), MISTAKES)
def test_message(name, sources, options, message):
    layer = {"class": name, **({} if sources is None else {"from": sources}), **options}
    with pytest.raises(tflayers.Error, match=rf"(?s)layer 'output' \({name}\): .*({message})"):
        tflayers.infer({**OTHERS, "output": layer}, EXTERN_DATA)
