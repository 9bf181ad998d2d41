"""The options that are accepted but cannot matter, as "owner.option", each with the reason."""

_MASKING = "Padding never counts, by the alone rule."
_OPS = "The compiler chooses the ops and the layout."

INERT = {
    "common.collocate_with": "The compiler decides what to hoist.",
    "out_type.name": "A layer's name is its key.",
    "batch_norm.fused": _OPS,
    "batch_norm.fused_bn": _OPS,
    "batch_norm.masked_time": _MASKING,
    "batch_norm.update_sample_only_in_training": "By the alone rule, only training changes the statistics.",
    "combine.eval_for_output_loss": "No layer has a loss signal of its own.",
    "conv.auto_use_channel_first": _OPS,
    "conv.use_time_mask": _MASKING,
    "dot.use_mask": _MASKING,
    "fast_bw.align_target": "The layer is refused when it must run.",
    "fast_bw.sprint_opts": "The layer is refused when it must run.",
    "fast_bw.tdp_scale": "The layer is refused when it must run.",
    "length.sparse": "Lengths are no classes, in RETURNN either.",
    "loop.cheating": "It is an option of the choice, in RETURNN too.",
    "loop.optimize_move_layers_out": "Hoisting keeps the results.",
    "pad.handle_dynamic_dims": _MASKING,
    "pool.use_channel_first": _OPS,
    "pool.use_time_mask": _MASKING,
    "rec.optimize_move_layers_out": "A cell has nothing to hoist.",
    "reduce.use_time_mask": _MASKING,
    "softmax_over_spatial.use_time_mask": _MASKING,
    "stft.use_time_mask": _MASKING,
    "top_k.sorted": "Without it any order is right, the sorted one too.",
    "transposed_conv.use_time_mask": _MASKING,
    "ce.use_fused": _OPS,
    "ctc.use_native": _OPS,
    "ctc_opts.ignore_longer_outputs_than_inputs": "Such targets are always reported and left out.",
    "edit_distance.scale": "Its loss is always 0.",
    "edit_distance.use_normalized_loss": "Its loss is always 0.",
}
