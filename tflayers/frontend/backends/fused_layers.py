"""Single layers for what the frontend could compose. They are faster, read better, and can be streamed and folded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tflayers.frontend.backends.layer_graph import Block, PendingLayer, ValueRef
from tflayers.frontend.backends.layers import LayersBackend, window_options, without_batch
from tflayers.frontend.core.backend import LoopControl, LoopState, Outside
from tflayers.frontend.core.tensor import Tensor, like, template
from tflayers.frontend.run_ctx import Flag
from tflayers.layers.kernels.sliding_window import Window
from tflayers.tensor import Dim, batch_dim


class _CachedAttention(NamedTuple):
    """A step of causal attention in a loop's body, recorded both with explicit state and as the layer `attention`."""

    result: PendingLayer  # a copy of the former
    layer: ValueRef
    histories: list[tuple[str, ValueRef]]  # for the keys and the values: the state's key, and that with this step added


class FusingBackend(LayersBackend):
    """Each `fused_` method answers None for a case that its layer does not cover."""

    def __init__(self) -> None:
        super().__init__()
        self._cached: dict[Block, list[_CachedAttention]] = {}

    def _are_weights(self, *tensors: Tensor | None) -> bool:
        return all(x is None or (x.dtype == "float32" and not self.ref(x).batched) for x in tensors)

    def _is_training_flag(self, flag: Flag) -> bool:
        """Whether it is true exactly in training steps, which is the flag that the layers go by."""
        return isinstance(flag, Tensor) and self.ref(flag).node.options == {"class": "run_state", "key": "train_flag"}

    def gather(self, x: Tensor, dim: Dim, index: Tensor | int, outside: Outside, out: Tensor) -> ValueRef:
        features = x.remaining_dims(dim)
        is_table = self._are_weights(x) and len(features) == 1 and outside == "error"
        if not is_table or isinstance(index, int) or features[0] in index.dims:
            return super().gather(x, dim, index, outside, out)
        classes = index.sparse_dim if index.sparse_dim and index.sparse_dim.dimension == dim.dimension else dim
        options = {"out_dim": features[0], "weights": x, "weights_axes": [dim, *features], "with_bias": False}
        return self.layer("linear", self.as_classes(index, classes), out, hint="embedding", **options)

    def fused_linear(
        self, x: Tensor, dim: Dim, weight: Tensor, own: Dim, bias: Tensor | None, out: Tensor
    ) -> ValueRef | None:
        if x.dtype != "float32" or not self._are_weights(weight, bias) or (bias is not None and len(bias.dims) != 1):
            return None
        options = {"with_bias": False} if bias is None else {"bias": bias}
        axes = [own, out.feature_dim]
        return self.layer("linear", x, out, in_dim=dim, out_dim=axes[1], weights=weight, weights_axes=axes, **options)

    def fused_softmax(self, x: Tensor, dim: Dim, log_space: bool, out: Tensor) -> ValueRef:
        hint = "log_softmax" if log_space else "softmax"
        return self.layer("softmax_over_spatial", x, out, hint=hint, axis=dim, log_space=log_space or None)

    def fused_split(self, x: Tensor, dim: Dim, parts: Sequence[Dim]) -> list[ValueRef] | None:
        if not all(part.dimension for part in parts):
            return None
        whole = self.layer("split", x, x, axis=dim, out_dims=list(parts))
        others = whole.dims - {dim}
        return [replace(whole, dims=others | {self.graph.own(part)}, part=str(n)) for n, part in enumerate(parts)]

    def fused_slice(self, x: Tensor, dim: Dim, start: int | None, end: int | None, step: int, out: Tensor) -> ValueRef:
        return self.layer("slice", x, out, axis=dim, slice_start=start, slice_end=end, slice_step=step)

    def fused_shift(self, x: Tensor, dim: Dim, amount: int, value: float, out: Tensor) -> ValueRef:
        return self.layer("shift_axis", x, out, axis=dim, amount=amount, pad_value=value, adjust_size_info=False)

    def fused_pad(self, x: Tensor, dim: Dim, left: Any, right: Any, mode: str, value: float, out: Tensor) -> ValueRef:
        return self.layer("pad", x, out, axes=dim, padding=(left, right), mode=mode, value=value or None)

    def fused_search_sorted(self, x: Tensor, dim: Dim, values: Tensor, side: str, out: Tensor) -> ValueRef | None:
        if x.dtype != values.dtype or x.dtype == "bool" or out.remaining_dims([batch_dim, *values.dims]):
            return None
        return self.layer("search_sorted", None, out, sorted_sequence=x, values=values, axis=dim, side=side)

    def fused_edit_distance(self, a: Tensor, a_dim: Dim, b: Tensor, b_dim: Dim, out: Tensor) -> ValueRef | None:
        if any(dim.is_dynamic() or dim in (a_dim, b_dim) for dim in out.dims) or 0 in (
            a_dim.dimension,
            b_dim.dimension,
        ):
            return None
        return self.layer("edit_distance", None, out, batched=True, a=a, b=b, a_spatial_dim=a_dim, b_spatial_dim=b_dim)

    def fused_pool(self, x: Tensor, mode: str, windows: Sequence[Window], out: Tensor) -> ValueRef:
        dims, sizes = [one.dim for one in windows], [one.size for one in windows]
        return self.layer("pool", x, out, mode=mode, in_spatial_dims=dims, pool_size=sizes, **window_options(windows))

    def fused_window(self, x: Tensor, window: Window, new: Dim, left: int, out: Tensor) -> ValueRef:
        options = {"window_left": left} if window.padding == "same" else {"padding": "valid"}
        return self.layer("window", x, out, axis=window.dim, window_dim=new, stride=window.stride, **options)

    def fused_norm(
        self, x: Tensor, dims: Sequence[Dim], epsilon: float, scale: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> ValueRef | None:
        if not self._are_weights(scale, bias):
            return None
        affine = {"scale": False if scale is None else scale, "bias": False if bias is None else bias}
        return self.layer("norm", x, out, axes=list(dims), epsilon=epsilon, **affine)

    def fused_batch_norm(
        self, x: Tensor, dim: Dim, flag: Flag, weights: dict[str, Tensor], momentum: float, epsilon: float
    ) -> tuple[ValueRef, ValueRef, ValueRef] | None:
        """The output, and the next running mean and variance."""
        if not (flag is False or self._is_training_flag(flag)) or not self._are_weights(*weights.values()):
            return None
        options: dict[str, Any] = {"use_sample": 1.0} if flag is False else {}
        options |= {"use_std": False, "use_shift": False} if "gamma" not in weights else {}
        options |= {"delay_sample_update": True}
        y = self.layer("batch_norm", x, x, in_dim=dim, momentum=momentum, epsilon=epsilon, **weights, **options)
        mean, variance = (self.result(y.node, weights[name], batched=False, part=name) for name in ("mean", "variance"))
        return y, mean, variance

    def fused_dropout(self, x: Tensor, rate: float, dims: Sequence[Dim], flag: Flag, out: Tensor) -> ValueRef | None:
        if flag is not True and not self._is_training_flag(flag):
            return None
        varying = [batch_dim, *dims] if any(dim in self.joined for dim in dims) else list(dims)
        is_full = len(varying) == len(self.ref(x).dims) + self.ref(x).batched
        mask: dict[str, Any] = {"dropout_noise_shape": {"*": None}} if is_full else {"dropout_axis": varying}
        return self.layer(
            "dropout", x, out, dropout=rate, **mask, dropout_on_forward=flag is True or None, is_random=True
        )

    def fused_lstm(
        self, gates: Tensor, time: Dim, weight: Tensor, c: Tensor, h: Tensor, out: Tensor
    ) -> tuple[ValueRef, ValueRef, ValueRef] | None:
        """`gates` holds each frame's share of them, in the order input, forget, cell input, output."""
        joined, units = weight.dims
        if not self._are_weights(weight) or gates.dims_set != {batch_dim, time, joined} or gates.dtype != "float32":
            return None
        if any(without_batch(part.dims) != [units] for part in (c, h)):
            return None
        y = self.layer(
            "rec",
            gates,
            out,
            hint="lstm",
            unit="nativelstm2",
            unit_opts={"gate_order": "ifjo"},
            axis=time,
            in_dim=joined,
            out_dim=units,
            input_projection=False,
            recurrent_weights=weight,
            recurrent_weights_axes=[units, joined],
            initial_state={"c": self._start(c), "h": self._start(h)},
        )
        state = template([batch_dim, units], "float32")
        return y, self.result(y.node, state, batched=True, part="c"), self.result(y.node, state, batched=True, part="h")

    def _start(self, part: Tensor) -> Tensor | float:
        options = self.ref(part).node.options
        is_number = options.get("class") == "constant" and isinstance(options["value"], int | float)
        return float(options["value"]) if is_number else part

    def fused_self_attention(
        self,
        qkv: Tensor,
        time: Dim,
        sizes: tuple[int, int],
        limits: Mapping[str, Any],
        dropout: tuple[float, Flag],
        table: Tensor | None,
        out: Tensor,
    ) -> ValueRef | None:
        """`sizes` are the heads and all their keys. `table` has a key's shift for each clipped distance."""
        rate, flag = dropout
        if time.is_static() or qkv.dims_set != {batch_dim, time, qkv.feature_dim} or qkv.dtype != "float32":
            return None
        if (rate and flag is not False and not self._is_training_flag(flag)) or not self._are_weights(table):
            return None
        shift = None
        if table is not None:
            rows, feature = table.dims
            pairs = like(qkv, [batch_dim, time, feature])
            options = {"clipping": (rows.dimension or 0) // 2, "out_dim": feature, "weights": table}
            shift = self.layer("relative_positional_encoding", qkv, pairs, hint="distances", **options)
        return self.layer(
            "self_attention",
            qkv,
            out,
            out_dim=out.feature_dim,
            input_projection=False,
            num_heads=sizes[0],
            total_key_dim=sizes[1],
            **limits,
            attention_dropout=None if flag is False else rate or None,
            key_shift=shift,
            is_random=True,
        )

    def fused_rotary(self, x: Tensor, time: Dim, options: Mapping[str, Any]) -> ValueRef | None:
        if time.is_static() or x.dims_set != {batch_dim, time, x.feature_dim} or x.dtype != "float32":
            return None
        source = self.ref(x)
        if source.node.options.get("class") != "linear":  # another layer may give the axes other roles
            source = self.layer("reinterpret_data", x, x, hint="roles", set_axes={"T": time, "F": x.feature_dim})
        return self.layer("rotary_encoding", source, x, **options)

    def fused_attention(
        self,
        qkv: Sequence[Tensor],
        time: Dim | None,
        causal: bool,
        out: Tensor,
        heads: tuple[int, int],
        dropout: tuple[float, Flag],
    ) -> ValueRef | None:
        """`heads` counts those of the queries and of the keys. Without a `time`, it is a step of the loop."""
        (rate, flag), frames = dropout, {batch_dim} if time is None else {batch_dim, time}
        if any(not frames < x.dims_set or len(x.dims) != len(frames) + 1 or x.dtype != "float32" for x in qkv):
            return None
        if (time and time.is_static()) or (rate and flag is not False and not self._is_training_flag(flag)):
            return None
        return self.layer(
            "attention",
            list(qkv),
            out,
            out_dim=out.remaining_dims(list(frames))[0],
            num_heads=heads[0],
            num_kv_heads=None if heads[1] == heads[0] else heads[1],
            causal=causal or None,
            attention_dropout=None if flag is False else rate or None,
            is_random=True,
        )

    def fused_cached_attention(
        self,
        qkv: Sequence[Tensor],
        histories: Sequence[tuple[Tensor, Tensor]],
        y: Tensor,
        heads: tuple[int, int],
        dropout: tuple[float, Flag],
    ) -> ValueRef | None:
        """`y`, a step's attention over the keys and values in `histories`, each before and after this step is added.

        Only the end of the body shows whether the layer's own cache would hold the same, so `loop` decides.
        """
        block, before = self.graph.block, [self.ref(old).node for old, _ in histories]
        if any(node.block is not block for node in (*before, *(self.ref(x).node for x in qkv))):
            return None
        if block is None or block.parent is not None or not all(node.source for node in before) or len(y.dims) != 2:
            return None
        if (layer := self.fused_attention(qkv, None, True, y, heads, dropout)) is None:
            return None
        result = self.layer("copy", y, y, hint="attended", stays=True)
        after = [(str(node.source), self.ref(new)) for node, (_, new) in zip(before, histories, strict=True)]
        self._cached.setdefault(block, []).append(_CachedAttention(result.node, layer, after))
        return result

    def loop(
        self,
        block: Block,
        control: LoopControl,
        state: Mapping[str, LoopState],
        frames: Mapping[str, Tensor],
        stacked: Sequence[Tensor],
        axis: Dim,
    ) -> tuple[list[ValueRef], list[ValueRef]]:
        """A history that starts empty, and that each step only extends, is what the layer `attention` caches itself.

        The explicit state stays in the dict, and is computed only if something else reads it.
        """
        from_empty = {
            (key, self.ref(one.next))
            for key, one in state.items()
            if [growth.first.dimension for growth in one.growths] == [0]
        }
        for one in self._cached.pop(block, ()):
            if from_empty.issuperset(one.histories):
                one.result.options["from"], one.result.reads = one.layer, [one.layer]
        return super().loop(block, control, state, frames, stacked, axis)
