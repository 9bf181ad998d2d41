"""For each owner of options: options that are valid, and another value for each option."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tests.options.observing import COLUMNS, ROWS, STEPS, TIME
from tflayers import Dim, batch_dim
from tflayers.compiler.traversal import reachable

CHECKPOINT = "start"  # in the working directory, with "output/W" and "old/output/W"
ONE, TWO, THREE, FOUR, NEW = Dim(1), Dim(2), Dim(3), Dim(4), Dim(None)
GATES, CLASSES = Dim(16), Dim(4)


class Given:
    """A value that shows its effect beside these other options. A value of ... removes one."""

    def __init__(self, value, **others):
        self.value, self.others = value, others


class Refused(Given):
    """The same for a value that is refused, with a message that holds the option's name."""


class Needs(Given):
    """The same for a value whose purpose is that the plan holds further layers."""


@dataclass(frozen=True)
class Owner:
    base: dict
    values: dict
    layer: Callable = lambda options: options  # the layer "output" that has these options


def variable(*shape):
    return {"class": "variable", "shape": shape, "init": "random_normal"}


def copy(source, **options):
    return {"class": "copy", "from": source, **options}


def scaled(source, factor):
    return {"class": "eval", "from": source, "eval": f"{factor} * source(0)"}


OTHERS = {
    "first": {"class": "linear", "from": "data", "n_out": 4},
    "second": {"class": "linear", "from": "data", "n_out": 4},
    "row": variable(FOUR),
    "row2": variable(FOUR),
    "positive": {"class": "activation", "from": "row", "activation": "exp"},
    "matrix": variable(FOUR, COLUMNS),
    "filter": variable(3, FOUR, COLUMNS),
    "filter3": variable(THREE, FOUR, COLUMNS),
    "recurrent": variable(FOUR, GATES),
    "gates": {"class": "linear", "from": "data", "n_out": 16},
    "table": variable(33, 4),
    "shift": {"class": "relative_positional_encoding", "from": "data", "n_out": 4},
    "yes": {"class": "constant", "value": True},
    "no": {"class": "constant", "value": False},
    "two": {"class": "constant", "value": 2},
    "length": {"class": "length", "from": "data"},
    "far": {"class": "eval", "from": "data:classes", "eval": "source(0) * 5"},
    "half": {"class": "pool", "from": "data", "mode": "max", "pool_size": (2,)},
    "thin": {"class": "expand_dims", "from": "data", "axis": 1, "dim": ONE},
    "thinner": {"class": "expand_dims", "from": "thin", "axis": 1},
    "weights": {"class": "softmax_over_spatial", "from": "score"},
    "weights2": {"class": "softmax_over_spatial", "from": "data:other"},
    "score": {"class": "linear", "from": "data", "n_out": 1},
    "lstm": {"class": "rec", "unit": "lstm", "from": "data", "n_out": 2},
    "lstm2": {"class": "rec", "unit": "lstm", "from": "data", "n_out": 2},
    "kept": {"class": "masked_computation", "from": "data", "mask": "data:keep", "unit": copy("data")},
    "backwards": {"class": "slice", "from": "data:keep", "axis": "T", "slice_step": -1},
    "kept2": {"class": "masked_computation", "from": "data:other", "mask": "data:keep", "unit": copy("data")},
    "distances": {"class": "edit_distance_table", "from": "data:tags", "target": "classes"},
    "wide": {"class": "linear", "from": "data", "n_out": 513},
    "logits": {"class": "linear", "from": "data", "n_out": 6},
    "five": {"class": "linear", "from": "data", "n_out": 5},
    "soft": {"class": "fast_bw", "from": "five", "align_target": "ctc", "align_target_key": "words"},
    "soft2": {"class": "fast_bw", "from": "five", "align_target": "rna", "align_target_key": "words"},
    "history": {"class": "prefix_in_time", "from": "embedded"},
    "embedded": {"class": "linear", "from": "data:words", "n_out": 6},
    "lattice": {"class": "combine", "kind": "add", "from": ["logits", "history"], "allow_broadcast_all_sources": True},
    "swapped": {"class": "eval", "from": "data:words", "eval": "3 - source(0)"},
    "beams": {"class": "reduce", "from": "data:grid", "mode": "argmax", "axes": ROWS},
    "rising": {"class": "constant", "value": [1.0, 2.0, 3.0, 4.0], "shape": [COLUMNS]},
    "falling": scaled("rising", -1),
    "counts": {"class": "constant", "value": 2, "shape": [COLUMNS]},
    "places": {"class": "cast", "from": "binary", "dtype": "int32"},
    "binary": {"class": "compare", "from": "data:grid", "kind": "greater", "value": 0},
}

_ACTIVATED = {"activation": "tanh"}
_WEIGHTED = {**_ACTIVATED, "forward_weights_init": 0.5, "bias_init": 0.5, "bias": "row"}
_LINEAR = _WEIGHTED | {
    "with_bias": False,
    "use_transposed_weights": True,
    "weights": "matrix",
    "weights_axes": Given((COLUMNS, FOUR), weights="matrix"),
}
_WITH_BLANK = {"with_blank": Given(True, n_out=..., target="classes")}
_ON_GRID = {"from": "data:grid", "in_spatial_dims": "T"}
_SPATIAL = {"in_spatial_dims": Given(ROWS, **_ON_GRID), "out_spatial_dims": NEW}
_FILTER = {"filter": "filter", "filter_axes": Given((THREE, COLUMNS, FOUR), filter="filter3")}
_FILTER["filter_perm"] = Given({FOUR: COLUMNS, COLUMNS: FOUR}, filter="filter3")
_RECURRENT = {
    "unit": "gru",
    "unit_opts": {"gate_order": "ifjo"},
    "direction": -1,
    "initial_state": 1,
    "state": 1,
    "input_projection": Given(False, **{"from": "gates"}),
    "forward_weights_init": 0.5,
    "recurrent_weights_init": 0.5,
    "recurrent_weights": "recurrent",
    "recurrent_weights_axes": Refused((COLUMNS, GATES), recurrent_weights="recurrent"),
    "bias_init": 0.5,
    "axis": Refused("F"),
}
_OUTER = {"from": ["data", "data:grid"], "allow_broadcast_all_sources": True}
_BROADCASTING = {"allow_broadcast_all_sources": Refused(False, **_OUTER)}
_EVAL = {"kind": "eval", "eval": "source(0) * k", "eval_locals": {"k": 2}}
_COMBINE = {
    **_ACTIVATED,
    **_BROADCASTING,
    "with_bias": True,
    "eval": Given("source(0) + k", **_EVAL),
    "eval_locals": Given({"k": 3}, **_EVAL),
}
_MIXING = {"kind": "eval", "eval": "source(0) - tf.reduce_mean(source(0), 0)", "mixes_sequences": True}
_COMBINE["mixes_sequences"] = Given(False, **_MIXING)
_RANGED = {
    "start": 2,
    "window_start": Given(2, window_start=1, window_size=2),
    "window_size": Given(3, window_start=1, window_size=2),
    "axis": "F",
}
_AFFIX = {"repeat": 2, "axis": "F"}
_OLD_DOT = {"reduce": ..., "red1": "T", "red2": "T"}
_WHILE_BODY = {
    "sum": {"class": "combine", "kind": "add", "from": ["data:total", "data:frame"]},
    "same": copy("data:total"),
    "output": copy("base:yes"),
}


def _subnetwork():
    return {"output": {"class": "linear", "from": "data", "n_out": 4, "with_bias": False}}


def _branch(source):
    return {"class": "subnetwork", "from": source, "subnetwork": {"output": copy("data"), "more": copy("data")}}


def _decoder(choice, **loop):
    unit = {
        "prob": {"class": "softmax", "from": "prev:output", "n_out": 4},
        "output": {"class": "choice", "from": "prob", "beam_size": 3, "target": "words", **choice},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    return {"class": "rec", "from": [], "unit": unit, "max_seq_len": 5, **loop}


def _constrained(options):
    loop = _decoder({"from": "allowed", "input_type": "logits"}, max_seq_len=20)
    loop["unit"]["allowed"] = {"class": "constrain_labels", "from": "prob", **options}
    return loop


_REPEATING = {"max_repeats": 1, "end_label": 0, "previous": "prev:output", "suppress": [0, 1, 2]}
OTHERS["two_steps"] = {"class": "constant", "value": 2}
OTHERS["opening"] = {"class": "constant", "value": [3, -1]}


def _penalised(layer, scores_in, scores_base, **_):
    last = tf.reshape(layer.explicit_search_sources[0].output.placeholder, [-1, 3])
    return scores_base + scores_in - tf.one_hot(tf.cast(last, tf.int32), 4)


_COUNTING = {
    "output": {"class": "linear", "from": "prev:output", "n_out": 2, "loss": "as_is"},
    "end": {"class": "compare", "from": ":i", "value": 3},
}
OTHERS["hypotheses"] = _decoder({"length_normalization": False, "prob_scale": 0.1}, include_eos=True)

LAYER_OPTIONS = {
    "activation": Owner({"activation": "safe_log"}, {"activation": "tanh", "opts": {"eps": 0.5}}),
    "assign": Owner({"from": "positive", "variable": "row"}, {"variable": "row2"}),
    "batch_norm": Owner(
        {},
        {
            "epsilon": 0.5,
            "momentum": 0.5,
            "delay_sample_update": Given(False, use_sample=0.5),
            "param_version": 1,
            "use_shift": False,
            "use_std": False,
            "use_sample": 0.5,
            "force_sample": Given(True, use_sample=0.5),
            "gamma_init": 2,
            "beta_init": 2,
            **dict.fromkeys(("mean", "variance", "gamma", "beta"), "positive"),
            "axes": Refused(ROWS, **{"from": "data:grid"}),
        },
    ),
    "cast": Owner({"dtype": "float64"}, {"dtype": "int32"}),
    "choice": Owner(
        {},
        {
            "beam_size": 2,
            "input_type": "logits",
            "length_normalization": False,
            "length_normalization_exponent": 0.5,
            "prob_scale": 2,
            "search": True,
            "cheating": True,
            "base_beam_score_scale": 0.5,
            "random_sample_scale": 1,
            "keep_beams": True,
            "add_to_beam_scores": Refused(False),
            "source_beam_sizes": Given([1, 1], **{"from": ["prob", "prob"]}, target=["words", "words"]),
            "custom_score_combine": lambda scores_in, **_: scores_in,
            "explicit_search_sources": Given(
                [":i"], custom_score_combine=_penalised, explicit_search_sources=["prev:output"]
            ),
        },
        _decoder,
    ),
    "constrain_labels": Owner(
        {},
        {
            "prompt": Given("base:opening", prompt_choices=[1]),
            "prompt_choices": Given([2], prompt="base:opening", prompt_choices=[1]),
            "suppress": [0, 1],
            "suppress_first": [0, 1],
            "max_repeats": Given(20, **_REPEATING),
            "end_label": Given(2, **_REPEATING),
            "previous": Given(":i", **_REPEATING),
        },
        _constrained,
    ),
    "combine": Owner({"from": ["data", "data:other"], "kind": "add"}, {**_COMBINE, "kind": "mul"}),
    "compare": Owner({"value": 0, "kind": "less"}, {**_BROADCASTING, "kind": "greater", "value": 1}),
    "concat": Owner(
        {"from": ["data", "data:other"], "axes": ["F", "F"]},
        {"axes": ["T", "T"], "allow_broadcast": Refused(False, allow_broadcast=True, **{"from": ["data", "row"]})},
    ),
    "cond": Owner(
        {"condition": "yes", "true_layer": _branch("data"), "false_layer": _branch("data:other")},
        {
            "condition": "no",
            "true_layer": _branch("data:other"),
            "false_layer": Given(_branch("data"), condition="no"),
            "results": ["more"],
        },
    ),
    "constant": Owner(
        {"value": 1, "shape": [TWO, THREE]},
        {"value": 2, "shape": [2], "dtype": "int64", "with_batch_dim": True, "feature_dim": TWO, "sparse_dim": FOUR}
        | {"shape_deps": Needs(["first"])},
    ),
    "conv": Owner(
        {"filter_size": (3,), "padding": "same", "n_out": 4},
        {
            **_WEIGHTED,
            **_SPATIAL,
            **_FILTER,
            "filter_size": (2,),
            "padding": "valid",
            "strides": 2,
            "dilation_rate": 2,
            "groups": 2,
            "with_bias": False,
            "input_expand_dims": Given(1, in_spatial_dims="T"),
            "input_add_feature_dim": Given(True, in_spatial_dims="T"),
            "input_split_feature_dim": Given(2, in_spatial_dims="T"),
        },
    ),
    "copy": Owner({}, {"extra_deps": Needs(["first"])}),
    "ctc_loss": Owner(
        {"from": "logits", "targets": "data:words"},
        {"targets": "data:classes", "blank_index": 4}
        | {"logits": Given("five", **{"from": ...}, logits="logits")}
        | {"logits_normalized": True, "max_approx": True, "label_loop": False},
    ),
    "transducer_loss": Owner(
        {"from": "lattice", "targets": "data:words"}, {"targets": "swapped", "opts": {"blank_index": 4}}
    ),
    "cumsum": Owner({}, {"axis": "F", "reverse": True, "additional_left_summand_per_element": 1}),
    "decide": Owner({"from": "hypotheses"}, {"length_normalization": True}),
    "dot": Owner(
        {"from": ["data", "data:other"], "reduce": "F"},
        {
            "reduce": "T",
            "red1": Given(COLUMNS, **{"from": ["matrix", "data:vector"]}, reduce=..., red1=FOUR, red2="F"),
            "red2": Given(COLUMNS, **{"from": ["data:vector", "matrix"]}, reduce=..., red1="F", red2=FOUR),
            "var1": Given("F", **_OLD_DOT),
            "var2": Given("F", **_OLD_DOT),
            "add_var2_if_empty": True,
        },
    ),
    "conformer": Owner(
        {"n_out": 4, "num_layers": 1, "num_heads": 1, "subsampling": 2, "subsampling_channels": 2},
        {
            "n_out": 2,
            "num_layers": 2,
            "num_heads": 2,
            "ff_dim": 3,
            "conv_kernel_size": 3,
            "conv_norm": "batch_norm",
            "subsampling": 4,
            "subsampling_channels": 3,
            "dropout": 0.5,
            "causal": True,
            "chunk_size": 2,
            "history": Given(1, causal=True),
        },
    ),
    "attention": Owner(
        {"from": ["first", "second", "second"], "num_heads": 2},
        {
            "num_heads": 1,
            "num_kv_heads": Refused(1),  # the sizes of the sources leave one value
            "causal": True,
            "scale": 2,
            "attention_dropout": 0.5,
        },
    ),
    "split_heads": Owner({"from": "first", "num_heads": 2}, {"num_heads": 4}),
    "rms_norm": Owner({}, {"epsilon": 0.5}),
    "positional_embedding": Owner({"max_length": 20}, {"max_length": 21, "forward_weights_init": 0.5}),
    "rotary_encoding": Owner({"from": "first"}, {"head_dim": 2, "base": 5, "factors": 2}),
    "transformer": Owner(
        {"from": "first", "n_out": 4, "num_layers": 1, "num_heads": 2},
        {
            "n_out": Refused(6),
            "num_layers": 2,
            "num_heads": 1,
            "num_kv_heads": 1,
            "head_dim": 3,
            "ff_dim": 3,
            "activation": "relu",
            "activation_opts": {"approximate": True},
            "gated": True,
            "norm": "rms_norm",
            "epsilon": 0.5,
            "norm_first": False,
            "final_norm": False,
            "with_bias": False,
            "key_bias": False,
            "causal": True,
            "rotary_base": 5,
            "rotary_factors": Given(2, rotary_base=5),
            "memory": "second",
            "alignment_heads": Needs([(0, 1)], memory="half"),
            "dropout": 0.5,
            "attention_dropout": 0.5,
        },
    ),
    "specaugment": Owner(
        {"time_masks": 2, "time_width": 2, "freq_masks": 1, "freq_width": 1},
        {"time_masks": 5, "time_width": 4, "freq_masks": 3, "freq_width": 3},
    ),
    "dropout": Owner({}, {"extra_deps": Needs(["first"])}),
    "edit_distance_table": Owner({"from": "data:tags", "target": "classes"}, {"target": "words", "blank_idx": 0}),
    "eval": Owner({"from": ["data", "data:other"], **_EVAL}, {**_COMBINE, "kind": Refused("add")}),
    "expand_dims": Owner({"axis": "F"}, {"axis": 1, "dim": 2}),
    "forced_align": Owner(
        {"from": "five", "align_target": "data:words", "topology": "ctc", "input_type": "logits"},
        {
            "align_target": "swapped",
            "topology": "rna",
            "input_type": "prob",
            "blank_idx": Refused(5),
            "blank_included": Refused(False, **{"from": "data"}, blank_included=True),
        },
    ),
    "gather": Owner(
        {"axis": "T", "position": 1},
        {
            "axis": "F",
            "position": 2,
            "clip_to_valid": Given(True, position=8),
            "fill_value": Given(1, position=8, fill_value=0),
        },
    ),
    "gather_nd": Owner(
        {"position": "far"}, {"position": Given("data:tags", position="data:classes"), "clip_to_valid": True}
    ),
    "gating": Owner({"activation": None}, {"activation": "tanh", "gate_activation": "tanh"}),
    "generic_attention": Owner(
        {"weights": "weights", "base": "data"}, {"weights": "weights2", "base": "data:other", "auto_squeeze": False}
    ),
    "get_last_hidden_state": Owner({"from": ["lstm", "lstm2"]}, {"key": "h", "combine": "add"}),
    "layer_norm": Owner({}, {"epsilon": 0.5}),
    "length": Owner({}, {"axis": "F", "dtype": "int64", "add_time_axis": True}),
    "linear": Owner({"n_out": 4}, _LINEAR | _WITH_BLANK),
    "loop": Owner(
        {"class": "rec", "from": [], "unit": _COUNTING},
        {
            "unit": _COUNTING | {"output": copy(":i")},
            "max_seq_len": 2,
            "max_seq_len_via": "two_steps",
            "include_eos": True,
            "back_prop": False,
            "direction": Refused(-1),
            "axis": NEW,
        },
    ),
    "masked_computation": Owner(
        {"mask": "data:keep", "unit": copy("data")},
        {
            "mask": "data:skip",
            "unit": scaled("data", 2),
            "masked_from": "kept2",
            "in_spatial_dim": Refused("dim:7"),
            "out_spatial_dim": NEW,
        },
    ),
    "log_mel": Owner(
        {"from": "score", "n_out": 2, "frame_size": 6, "frame_shift": 1},
        {
            "sampling_rate": 2000,
            "frame_size": 4,
            "frame_shift": 2,
            "fft_size": 8,
            "padding": "reflect",
            "pad_to": 20,
            "f_min": 500,
            "f_max": 6000,
            "mel_scale": "slaney",
            "unit_area": True,
            "floor": 100,
            "log_base": 2,
            "dynamic_range": 0.01,
        },
    ),
    "mel_filterbank": Owner(
        {"from": "wide"},
        {"sampling_rate": 8000, "fft_size": Refused(512), "nr_of_filters": 8, "f_min": 100, "f_max": 4000},
    ),
    "merge_dims": Owner({"from": "data:grid", "axes": [COLUMNS, ROWS]}, {"axes": ["T", ROWS], "keep_order": False}),
    "nbest": Owner({"from": "beams", "scores": "rising"}, {"scores": "falling", "lengths": "counts"}),
    "norm": Owner(
        {"from": "data:grid", "axes": "T"},
        {
            "axes": "F",
            "axis": Given("F", axes=..., axis="T"),
            "param_shape": ROWS,
            "scale": False,
            "bias": False,
            "epsilon": 0.5,
        },
    ),
    "optimal_completions": Owner({"from": "distances", "target": "classes"}, {"target": "tags"}),
    "pad": Owner(
        {"axes": "T", "padding": 1}, {"axes": "F", "padding": 2, "mode": "reflect", "value": 1, "out_dims": NEW}
    ),
    "pool": Owner(
        {"mode": "max", "pool_size": (2,)},
        {**_SPATIAL, "mode": "avg", "pool_size": (3,), "padding": "same", "strides": 1, "dilation_rate": 2},
    ),
    "positional_encoding": Owner(
        {"n_out": 4},
        {"add_to_input": True, "constant": 1, "offset": "two", "axis": Given(ROWS, **{"from": "data:grid"})},
    ),
    "postfix_in_time": Owner({}, {**_AFFIX, "postfix": 1}),
    "prefix_in_time": Owner({}, {**_AFFIX, "prefix": 1, "size_base": "data"}),
    "range_from_length": Owner({"from": "length"}, {"out_spatial_dim": NEW, "dtype": "int64", "sparse": True}),
    "range_in_axis": Owner({"axis": "F"}, {"axis": "T", "dtype": "int64", "sparse": True}),
    "rec": Owner(
        {"unit": "lstm", "n_out": 4},
        {
            **_RECURRENT,
            "max_seq_len": Refused(3),
            "cheating": Refused(True),
            "include_eos": Refused(True),
            "back_prop": Refused(False),
        },
    ),
    "reduce": Owner(
        {"mode": "sum", "axes": 1},
        {
            "mode": "max",
            "axes": "F",
            "axis": Given("F", axes=..., axis="T"),
            "keep_dims": True,
            "enforce_batch_dim_axis": 2,
        },
    ),
    "reduce_batch": Owner({"mode": "sum", "axes": "T"}, {"mode": "max", "axes": "TF"}),
    "reduce_out": Owner({"mode": "max", "num_pieces": 2}, {"mode": "min", "num_pieces": 4}),
    "reinterpret_data": Owner(
        {"from": "data:classes"},
        {
            "size_base": "data:words",
            "set_dim_tags": {"T": NEW},
            "set_axes": Given({"F": ROWS}, **{"from": "data:grid"}),
            "set_sparse": False,
            "set_sparse_dim": 5,
            "increase_sparse_dim": 1,
            "enforce_batch_major": Given(True, **{"from": "lstm"}),
            "enforce_time_major": True,
            "switch_axes": Given("tf", **{"from": "data"}),
        },
    ),
    "relative_positional_encoding": Owner(
        {"n_out": 4},
        {
            "clipping": 2,
            "fixed": True,
            "forward_weights_init": 0.5,
            "weights": "table",
            "query_spatial_dim": None,
            "key_value_spatial_dim": STEPS,
            "query_offset": 1,
        },
    ),
    "repeat": Owner({"repetitions": 2}, {"repetitions": 3, "axis": "F"}),
    "resize": Owner(
        {"axis": "T", "factor": 2, "kind": "fill"}, {"axis": "F", "factor": 3, "kind": "linear", "fill_value": 1}
    ),
    "rnn_cell": Owner({"unit": "lstm", "n_out": 4}, {**_RECURRENT, "weights_init": 0.5}),
    "run_state": Owner({"key": "step"}, {"key": "epoch"}),
    "scatter": Owner(
        {"position": "data:classes", "axes": "T", "out_spatial_dim": CLASSES},
        {
            "position": "data:tags",
            "axes": Given(["T", ROWS], **{"from": "data:grid"}, position="places"),
            "out_spatial_dim": Dim(5),
            "mode": "max",
            "filter_invalid_indices": Given(True, position="far"),
        },
    ),
    "scatter_nd": Owner(
        {"position": "data:classes", "position_axis": "T", "output_dim_via_time_from": "data"},
        {
            "position": "data:tags",
            "position_axis": Given(ROWS, **{"from": "data:grid"}, position="places"),
            "output_dim_via_time_from": "data:words",
            "out_spatial_dim": NEW,
            "filter_invalid_indices": Given(True, position="far"),
        },
    ),
    "self_attention": Owner(
        {"n_out": 4, "num_heads": 1, "total_key_dim": 4},
        {
            "num_heads": 2,
            "total_key_dim": 2,
            "attention_left_only": True,
            "chunk_size": 2,
            "history": Given(1, attention_left_only=True),
            "input_projection": Given(False, total_key_dim=1, **{"from": "logits"}),
            "attention_dropout": 0.5,
            "key_shift": "shift",
            "forward_weights_init": 0.5,
        },
    ),
    "seq_len_mask": Owner({"mask_value": 1, "start": 1}, {**_RANGED, "mask_value": 2, "seq_len_source": "half"}),
    "shift_axis": Owner(
        {"axis": "T", "amount": -1},
        {"axis": "F", "amount": 1, "pad": Given(False, amount=1), "pad_value": Given(1, amount=1)}
        | {"adjust_size_info": False},
    ),
    "slice": Owner({"axis": "T", "slice_start": 1}, {"axis": "F", "slice_start": 2, "slice_end": 3, "slice_step": 2}),
    "slice_nd": Owner({"size": None}, {"size": 2, "start": 1, "min_size": 20, "axis": "F", "out_spatial_dim": NEW}),
    "softmax": Owner({"n_out": 4}, _LINEAR | _WITH_BLANK),
    "softmax_over_spatial": Owner({}, {**_RANGED, "energy_factor": 2, "log_space": True}),
    "split": Owner(
        {"from": "data:grid", "num_splits": 1},
        {
            "axis": ROWS,
            "num_splits": 2,
            "size_splits": Given([1, 3], num_splits=2),
            "out_dims": [FOUR],
        },
    ),
    "split_dims": Owner(
        {"axis": "T", "dims": (-1, 2)}, {"axis": "F", "dims": (-1, 3), "pad_to_multiples": False, "pad_value": 1}
    ),
    "squeeze": Owner(
        {"from": "thinner", "axis": 1},
        {"axis": 2, "enforce_batch_dim_axis": 2, "allow_no_op": Refused(False, axis=[], allow_no_op=True)},
    ),
    "stack": Owner({"from": ["data", "data:other"]}, {"axis": 1, "out_spatial_dim": TWO}),
    "stft": Owner(
        {"from": "data:grid", "frame_size": 2, "frame_shift": 1},
        {"frame_size": 4, "frame_shift": 2, "fft_size": 8, "in_spatial_dims": ROWS, "out_spatial_dims": NEW}
        | {"window": (1.0, 0.5)},
    ),
    "subnetwork": Owner(
        {"subnetwork": _subnetwork()},
        {
            "subnetwork": {"output": copy("data")},
            "concat_sources": Given(False, **{"from": ["data", "data:other"]}),
            "load_on_init": CHECKPOINT,
        },
    ),
    "swap_axes": Owner({"axis1": "T", "axis2": "F"}, {"axis1": "B", "axis2": "B"}),
    "switch": Owner(
        {"condition": "data:keep", "true_from": "data", "false_from": 0},
        {"condition": "data:skip", "true_from": "data:other", "false_from": 1},
    ),
    "top_k": Owner({"axis": "F", "k": 2}, {"axis": "T", "k": 3, "k_dim": TWO}),
    "transpose": Owner({"perm": ["T", "F"]}, {"perm": ["F", "T"]}),
    "transposed_conv": Owner(
        {"filter_size": (3,), "strides": 2, "n_out": 4},
        {
            **_WEIGHTED,
            **_SPATIAL,
            **_FILTER,
            "filter_size": (2,),
            "strides": 3,
            "padding": "valid",
            "remove_padding": 1,
            "output_padding": 0,
            "with_bias": False,
        },
    ),
    "twod_lstm": Owner(
        {"from": ["data", "embedded"], "n_out": 2},
        {"pooling": "max", "forward_weights_init": 0.5, "recurrent_weights_init": 0.5},
    ),
    "unmask": Owner({"from": "kept", "mask": "data:keep"}, {"mask": "backwards", "initial_output": 1}),
    "variable": Owner(
        {"shape": [2]},
        {
            "shape": [3],
            "dtype": "int32",
            "init": 1,
            "init_by_layer": "two",
            "add_batch_axis": True,
            "add_time_axis": True,
            "saveable": Refused(False),
            "param_name": "w",
        },
    ),
    "while_loop": Owner(
        {
            "condition": "yes",
            "body": _WHILE_BODY,
            "state": {"total": ("first_frame", "sum")},
            "frames": {"frame": "data"},
            "axis": TIME,
        },
        {
            "condition": "no",
            "body": _WHILE_BODY | {"output": copy("base:no")},
            "state": {"total": ("first_frame", "sum"), "more": ("first_frame", "same")},
            "frames": Given(
                {"frame": "data:skip"}, body={"output": copy("data:frame")}, state={}, frames={"frame": "data:keep"}
            ),
            "stacked": ["sum"],
            "axis": Given(
                STEPS, body={"output": copy("base:yes")}, state={}, frames={}, lengths_from=["data", "data:words"]
            ),
            "growing": Refused({"other": []}),
            "max_seq_len": Given(
                2, body={"output": copy("base:yes")}, state={}, frames={}, axis=Dim(None), max_seq_len=3
            ),
            "shared": Refused(["other"]),
        },
    ),
    "window": Owner(
        {"window_size": 3},
        {
            "window_size": 2,
            "window_dim": THREE,
            "window_left": 0,
            "window_right": 0,
            "axis": "F",
            "padding": "valid",
            "stride": 2,
            "out_spatial_dim": NEW,
        },
    ),
}
OTHERS |= {
    "flat": {"class": "flatten_batch", "from": "data"},
    "chunks": {"class": "time_chunking", "from": "data", "chunk_size": 3, "chunk_step": 2},
    "ascending": {"class": "cumsum", "from": "data:classes"},
    "spectra": {"class": "stft", "from": "data:grid", "frame_size": 4, "frame_shift": 2},
    "sides": {"class": "stack", "from": ["length", "one"]},
    "sides2": {"class": "stack", "from": ["one", "length"]},
    "one": {"class": "constant", "value": 1},
    "state": {"class": "random_state_init", "seed": 3},
    "added": {"class": "variable_assign", "var": "row", "value": "row2"},
}
_UNIFORM = {"shape": [THREE], "seed": 1, "sparse_dim": Given(FOUR, dtype="int32", maxval=4), "minval": -9}
OTHERS["counting"] = {"class": "rec", "from": "data", "unit": _COUNTING | {"output": copy(":i")}}


def _in_loop(name, options, output):
    return {"class": "rec", "unit": {"inner": {"class": name, **options}, "output": output}}


_TRAINED_ROW = {"from": "output_row", "loss": "as_is"}
LAYER_OPTIONS |= {
    "accumulate_mean": Owner(
        {"exp_average": 0.5},
        {"exp_average": 0.1, "axes": "BTF", "initial_value": 1, "is_prob_distribution": True},
    ),
    "boolean_mask": Owner({"mask": "data:keep", "dims": "T"}, {"mask": "data:skip", "dims": "TF"}),
    "cum_concat": Owner(
        {"from": "data:source", "out_spatial_dim": NEW},
        {"out_spatial_dim": Refused(TIME), "axis": Refused(TIME)},
        lambda options: _in_loop("cum_concat", options, {"class": "length", "from": "inner"}),
    ),
    "rec_unstack": Owner(
        {"from": "base:data:grid"},
        {"axis": Refused("dim:7")},
        lambda options: _in_loop("rec_unstack", options, copy("inner")),
    ),
    "get_rec_accumulated": Owner({"from": "counting", "sub_layer": "output"}, {"sub_layer": "end"}),
    "rec_last_output": Owner(
        {"rec_layer": "counting", "sub_layer_name": "output"}, {"rec_layer": "hypotheses", "sub_layer_name": "end"}
    ),
    "dct": Owner({}, {"type": 3, "n": 2, "norm": "ortho"}),
    "dot_attention": Owner(
        {"from": "data:vector", "base": "data", "base_ctx": "data"},
        {"base": "data:other", "base_ctx": "data:other", "energy_factor": 2},
    ),
    "loss": Owner({"loss_": "ce"}, {"loss_": "mse", "loss_opts_": {"scale": 2}, "target_": "tags", "use_error": True}),
    "sparse_softmax_cross_entropy_with_logits": Owner(
        {"logits": "data", "targets": "data:classes"},
        {"logits": "data:other", "targets": "data:tags", "axis": Refused("T")},
    ),
    "elemwise_prod": Owner({"from": "data:grid", "axes": "F"}, {"axes": ROWS, "size": Refused([2])}),
    "flatten_batch": Owner({}, {"axis": "F"}),
    "fold": Owner(
        {"from": "data:grid", "mode": "sum", "in_spatial_dim": "T", "window_dim": ROWS},
        {
            "mode": "mean",
            "in_spatial_dim": COLUMNS,
            "window_dim": COLUMNS,
            "out_spatial_dim": NEW,
            "padding": "valid",
            "window_left": 0,
            "window_right": 0,
            "stride": 2,
        },
    ),
    "global_train_step": Owner({}, {"key": Refused("epoch")}),
    "gradient": Owner({"y": "first", "x": "data"}, {"y": "second", "x": "first"}),
    "identity": Owner({}, {"control_dependencies": Needs(["first"])}),
    "istft": Owner(
        {"from": "spectra", "frame_size": 4, "frame_shift": 2},
        {"frame_size": 5, "frame_shift": 1, "fft_size": Refused(8), "in_spatial_dims": ROWS, "out_spatial_dims": NEW},
    ),
    "math_norm": Owner(
        {"p": 2, "axes": "T"}, {"p": 1, "axes": "F", "axis": Given("F", axes=..., axis="T"), "keep_dims": True}
    ),
    "print": Owner({}, {}),
    "rand_int": Owner({"shape": [TWO], "maxval": 1000}, {**_UNIFORM, "maxval": 4, "dtype": "int64"}),
    "random": Owner(
        {"shape": [FOUR, TWO], "distribution": "uniform"},
        {
            **_UNIFORM,
            **dict.fromkeys(("mean", "stddev", "bound", "maxval"), 2),
            "distribution": "normal",
            "dtype": "float64",
            "feature_dim": FOUR,
            "static": True,
            "explicit_state": "state",
            "auto_update_state": Given(True, explicit_state="state"),
            "stop_grad": Given(True, mean="output_row", loss="as_is"),
            "shape_deps": Needs(["first"]),
        },
    ),
    "random_state_init": Owner({}, {"seed": 1}),
    "range": Owner(
        {"limit": 4}, {"limit": 3, "start": 1, "delta": 2, "dtype": "int64", "sparse": True, "out_spatial_dim": FOUR}
    ),
    "remove": Owner({"from": "data:classes", "symbol": 0}, {"symbol": 1, "axis": Refused("F")}),
    "reshape": Owner(
        {"from": "data:grid", "in_dims": [ROWS, COLUMNS], "out_dims": [Dim(12)]},
        {"in_dims": [COLUMNS, ROWS], "out_dims": [TWO, Dim(6)], "extra_deps": Needs(["first"])},
    ),
    "scaled_grad": Owner(
        {"scale": 1},
        {
            "scale": Given(2, **_TRAINED_ROW),
            "shift": Given(1, **_TRAINED_ROW),
            "scale_shift_by_sum_over_axis": Given("F", shift=1, **_TRAINED_ROW),
            "clip_max_axis": Given("F", shift=1, **_TRAINED_ROW),
        },
    ),
    "search_sorted": Owner(
        {"sorted_sequence": "ascending", "values": "data:tags"},
        {"sorted_sequence": "data:classes", "values": "data:words", "axis": Refused("F"), "side": "right"},
    ),
    "split_batch_time": Owner({"from": "flat", "base": "data"}, {"base": "data:words"}),
    "tile": Owner({"multiples": {"T": 2}}, {"multiples": {"F": 2}, "out_dims": {"T": NEW}}),
    "time_chunking": Owner({"chunk_size": 3, "chunk_step": 2}, {"chunk_size": 2, "chunk_step": 1, "axis": "F"}),
    "time_unchunking": Owner({"from": "chunks", "chunking_layer": "chunks"}, {"chunking_layer": Refused("first")}),
    "train_flag": Owner({}, {"key": Refused("epoch")}),
    "unflatten_batch": Owner({"from": "flat"}, {}),
    "unflatten_nd": Owner(
        {"sizes": "sides", "num_axes": 2},
        {
            "sizes": "sides2",
            "num_axes": Refused(3),
            "in_dim": "F",
            "out_dims": [NEW, Dim(None)],
            "declare_same_sizes_as": {0: "data"},
        },
    ),
    "variable_assign": Owner(
        {"var": "row", "value": "positive"},
        {"var": "row2", "value": "row2", "op": "add", "control_dependencies": Needs(["added"])},
    ),
    "variable_read": Owner({"var": "row"}, {"var": "row2", "control_dependencies": ["added"]}),
    "weighted_sum": Owner(
        {"from": "data:grid", "axes": ROWS},
        {"axes": COLUMNS, "size": [2], "padding": Given("same", size=[2]), "keep_dims": True},
    ),
}
OTHERS["output_row"] = variable(FOUR)  # the gradients of layers with this prefix are observed
OTHERS["first_frame"] = {"class": "gather", "from": "data", "axis": "T", "position": 0}


def _cell(unit, values, **base):
    return Owner(base, values, lambda options: {"class": "rec", "unit": unit, "n_out": 4, "unit_opts": options})


CELL_OPTIONS = {
    "nativelstm2": _cell(
        "nativelstm2",
        {
            "rec_weight_dropout": 0.5,
            "gate_order": "ifjo",
            "rec_weight_dropout_shape": Given((None, 1), rec_weight_dropout=0.5),
        },
    ),
    **{
        unit: _cell(unit, {"forget_bias": 0, "activation": "relu", "use_peepholes": True, "cell_clip": 0.1})
        for unit in ("standardlstm", "basiclstm")
    },
    "basicrnn": _cell("basicrnn", {"activation": "relu"}),
    "rhn": _cell("rhn", {"depth": 2, "transform_bias": -2, "dropout": 0.5}, depth=1),
    "gru": _cell("gru", {}),
    "zoneoutlstm": _cell(
        "zoneoutlstm",
        {"zoneout_factor_cell": 0.5, "zoneout_factor_output": 0.2, "use_zoneout_output": False},
        zoneout_factor_output=0.5,
    ),
    "layernormvariantslstm": _cell(
        "layernormvariantslstm",
        {
            "global_norm": False,
            "global_norm_joined": Given(True, global_norm=False),
            "per_gate_norm": Given(True, global_norm=False),
            "cell_norm": False,
            "cell_norm_in_output": False,
            "variance_epsilon": 0.5,
            "hidden_norm": True,
            "with_concat": Given(True, global_norm=False),
            **dict.fromkeys(("norm_gain", "norm_shift", "forget_bias", "dropout", "dropout_h"), 0.5),
        },
    ),
}

_EVERY_LOSS = {"scale": 2, "use_normalized_loss": True, "count": "two", "count_once": Given(True, count="two")}

_MEASURE = {"count": "two", "count_once": _EVERY_LOSS["count_once"], "unit": Refused("words")}
_PAIR = {"a": "data:tags", "b": "data:words"}
_SOFT = {"from": "five", "align_target_key": "words"}


def _loss(name, values, base=None, **layer):
    layer = {"class": "softmax", "target": "classes", "loss": name, **layer}
    return Owner(base or {}, _EVERY_LOSS | values, lambda options: {**layer, "loss_opts": options})


_TRANSDUCER = {"predictor": 1, "predictor_dim": 3, "joiner_dim": 3, "activation": "relu", "dropout": 0.5}
_PRUNED = {"prune_range": 2}


def _transducer(options):
    """The layer class and the loss have one name."""
    own = {name: value for name, value in options.items() if name in _TRANSDUCER}
    loss_opts = {name: value for name, value in options.items() if name not in own}
    return {"class": "transducer", "target": "words", "loss_opts": loss_opts, **own}


LOSS_OPTIONS = {
    "transducer": Owner(
        {"predictor_dim": 2, "joiner_dim": 2},
        _TRANSDUCER
        | _EVERY_LOSS
        | _PRUNED
        | {
            "blank_index": Refused(5),
            "one_label_per_frame": True,
            "delay_penalty": 0.5,
            "delay_warmup_steps": Given(0, delay_penalty=0.5),
            "position_axis": Refused("F"),
            "simple_encoder": Refused("data", **_PRUNED),
            "simple_predictor": Refused("data", **_PRUNED),
            "simple_scale": Given(2, **_PRUNED),
            "simple_smoothing": Given(0, **_PRUNED),
            "prune_warmup_steps": Given(4, **_PRUNED),
        },
        _transducer,
    ),
    "ce": _loss("ce", {"label_smoothing": 0.1, "focal_loss_factor": 2, "fake_upper_bound": 1, "input_type": "logits"}),
    "bin_ce": _loss("bin_ce", {"pos_weight": 2}),
    "mse": _loss("mse", {}),
    "l1": _loss("l1", {}),
    "mean_l1": _loss("mean_l1", {}),
    "as_is": _loss("as_is", {"as_error": True, "once": True}, activation="tanh"),
    "ctc": _loss(
        "ctc",
        {
            "blank_index": Refused(5),
            "beam_width": 8,
            "output_in_log_space": True,
            "target_collapse_repeated": True,
            "use_viterbi": True,
            "ctc_opts": {"ctc_merge_repeated": False},
        },
        target="words",
    ),
    "sampling_loss": _loss(
        "sampling_loss",
        {
            "num_sampled": 1,
            "sampler": "uniform",
            "nce_loss": True,
            "nce_log_norm_term": Given(1, nce_loss=True),
            "remove_accidental_hits": False,
            "use_full_softmax": True,
        },
        {"num_sampled": 2},
    ),
    # Each of the next two names both a loss and a layer.
    "edit_distance": Owner(
        {},
        _MEASURE
        | {"a": Given("data:classes", **_PAIR), "b": Given("data:classes", **_PAIR)}
        | {name: Refused("F", **_PAIR) for name in ("a_spatial_dim", "b_spatial_dim")},
        lambda options: options if "a" in options else copy("data:tags", loss="edit_distance", loss_opts=options),
    ),
    "fast_bw": Owner(
        {"align_target": "ctc"},
        _EVERY_LOSS
        | {"align_target": "rna", "ctc_opts": {"label_loop": False}, "am_scale": 0.5, "min_prob": 0.2}
        | {"sprint_opts": Refused({"language": "en"})}
        | {"align_target_key": Given("layer:swapped", **_SOFT), "input_type": Given("prob", **_SOFT)},
        lambda options: options if "from" in options else _loss("fast_bw", {}, target="words").layer(options),
    ),
    "bleu": Owner({}, _MEASURE, lambda options: copy("data:tags", loss="bleu", loss_opts=options)),
    "via_layer": _loss(
        "via_layer",
        {
            "align_layer": "soft2",
            "error_signal_layer": Given("soft2", align_layer=..., error_signal_layer="soft"),
            "loss_wrt_to_act_in": True,
            "loss_layer": "length",
        },
        {"align_layer": "soft"},
        target=None,
        n_out=5,
    ),
    "search_score": _loss("search_score", {}, **{"class": "decide", "from": "extra.search:hypotheses"}),
    "expected_loss": _loss(
        "expected_loss",
        {
            "loss": {"class": "bleu"},
            "loss_kind": Refused("value"),
            "norm_scores": False,
            "norm_scores_stop_gradient": False,
            "divide_beam_size": False,
            "subtract_average_loss": False,
            "loss_correction_grad_only": True,
        },
        {"loss": {"class": "edit_distance"}},
        **_decoder({"search": True}),
    ),
}


def _linear(options):
    return {"class": "linear", "n_out": 4, **options}


def _failing(layer):
    return [tf.debugging.assert_less(layer.output.placeholder, -100.0)]


_DERIVED = {
    "custom": lambda reuse_layer, name, **_: 2 * reuse_layer.params[name],
    "layer_output": Given("matrix", reuse_layer=..., layer_output="matrix2"),
    "shape": Given((COLUMNS, FOUR), reuse_layer=..., layer_output="matrix"),
}
OTHERS["matrix2"] = variable(FOUR, COLUMNS)
_DROPPED = {"dropout": 0.5}
_READER = {"reader": copy("data:registered")}
_TRAINED = {"activation": "softmax", "loss": "ce"}
_ECHO = {"output": copy("prev:source"), "source": copy("data")}


def _common(options):
    if "initial_output" in options:
        return {"class": "rec", "unit": _ECHO | {"source": copy("data", **options)}}
    if options.keys() & {"is_output_layer", "only_on_search", "register_as_extern_data"}:
        return {"class": "subnetwork", "subnetwork": {"output": copy("data"), "spare": _linear(options), **_READER}}
    return _linear(options)


# The options whose value is a dict of further options follow those of every layer.
SHARED_OPTIONS = {
    "common": Owner(
        {},
        {
            "dropout": 0.5,
            "dropout_noise_shape": Given({"*": None}, **_DROPPED),
            "dropout_axis": Given("T", **_DROPPED),
            "dropout_on_forward": Given(True, **_DROPPED),
            "in_dim": Given(ROWS, **{"from": "data:grid"}),
            "n_out": 3,
            "out_dim": FOUR,
            "out_type": Refused({"dtype": "int32"}),
            "out_shape": Refused([batch_dim, TIME]),
            "size_target": "words",
            "lengths_from": Needs(["length"]),
            "batch_norm": True,
            "loss": "mse",
            "loss_opts": Given({"label_smoothing": 0.1}, **_TRAINED),
            "loss_scale": Given(2, **_TRAINED),
            "target": Given("tags", **_TRAINED),
            "only_on_eval": Given(True, **_TRAINED),
            "loss_only_on_non_search": Given(True, **_TRAINED),
            "only_on_search": Given(True, is_output_layer=False),
            "is_output_layer": Given(True, is_output_layer=False),
            "register_as_extern_data": Needs("registered", is_output_layer=False),
            "trainable": False,
            "L2": 0.1,
            "param_variational_noise": 0.5,
            "param_dropout": 0.5,
            "param_dropout_min_ndim": Given(3, param_dropout=0.5),
            "reuse_params": "first",
            "control_dependencies_on_output": _failing,
            "name_scope": "scope",
            "param_device": "CPU",
            "initial_output": Given(1, initial_output=0),
        },
        _common,
    ),
    "out_type": Owner(
        {},
        {
            "dims": [batch_dim, TIME, FOUR],
            "dim_tags": [batch_dim, TIME, FOUR],
            "shape": [None, 2],
            "dim": 2,
            "dtype": "float64",
            "sparse": True,
            "sparse_dim": FOUR,
            "feature_dim": Given(FOUR, dims=[batch_dim, FOUR, TWO]),
            "batch_dim_axis": 1,
            "time_dim_axis": None,
            "feature_dim_axis": None,
        },
        lambda options: {"class": "eval", "eval": "source(0)", "out_type": options},
    ),
    "reuse_params": Owner(
        {"reuse_layer": "first"},
        {
            "reuse_layer": "second",
            "map": {"b": None},
            **_DERIVED,
            "auto_create_missing": Refused(False, reuse_layer=..., map={"W": "first"}, auto_create_missing=True),
        },
        lambda options: _linear({"reuse_params": options, "with_bias": "layer_output" not in options}),
    ),
    "map": Owner(
        {"reuse_layer": "first"},
        {
            "reuse_layer": "second",
            **_DERIVED,
            "auto_create_missing": Refused(False, reuse_layer="row", auto_create_missing=True),
        },
        lambda options: _linear({"reuse_params": {"map": {"W": options, "b": None}}}),
    ),
    "load_on_init": Owner(
        {"filename": CHECKPOINT},
        {"filename": f"{CHECKPOINT}2", "params_prefix": "old/"},
        lambda options: {"class": "subnetwork", "subnetwork": _subnetwork(), "load_on_init": options},
    ),
    "ctc_opts": Owner(
        {},
        {"ctc_merge_repeated": False, "preprocess_collapse_repeated": True, "logits_normalize": False}
        | {
            "grad_wrt_softmax_in": Given(True, logits_normalize=False),
            "blank_idx": Refused(5),
            "label_loop": Given(False, blank_idx=-1),
        },
        lambda options: (
            LOSS_OPTIONS["fast_bw"].layer({"align_target": "ctc", "ctc_opts": options})
            if options.keys() & {"blank_idx", "label_loop"}
            else LOSS_OPTIONS["ctc"].layer({"ctc_opts": options})
        ),
    ),
}
OWNERS = LAYER_OPTIONS | CELL_OPTIONS | LOSS_OPTIONS | SHARED_OPTIONS


def layer_of(owner, options):
    options = {name: value for name, value in (OWNERS[owner].base | options).items() if value is not ...}
    layer = OWNERS[owner].layer(options)
    return layer if "class" in layer else {"class": owner, **layer}


def network_of(layer):
    """With those of `OTHERS` that it may name. The rest would only slow each plan."""
    names = reachable(["output"], lambda name: [key for key in OTHERS if f"{key}'" in repr(OTHERS.get(name, layer))])
    return {name: OTHERS.get(name, layer) for name in names}
