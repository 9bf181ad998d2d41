"""The backend that answers each call with layer dicts."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.frontend.backends.layer_graph import Block, Body, LayerGraph, PendingLayer, ValueRef, mapped
from tflayers.frontend.core.backend import Backend, LoopControl, LoopState, Outside, Slides
from tflayers.frontend.core.errors import user_call, user_error
from tflayers.frontend.core.tensor import Operand, Tensor, feature_of, like, replacing, template
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.creation import dtype_for
from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss
from tflayers.layers.transposed_conv import Stretch
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import leaves

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
_MIRRORED = {"equal": "equal", "not_equal": "not_equal", "less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {"greater": "less", "greater_equal": "less_equal"}


def without_batch(dims: Sequence[Dim]) -> list[Dim]:
    return [dim for dim in dims if dim != batch_dim]


class LayersBackend(Backend):
    """Every axis is named by its Dim, so that the dict means the same at each behavior_version.

    A dim that holds the batch stays [batch, each sequence's part] in the layers. The backend only records, so the
    frontend runs each branch and each loop's body inside a `Block`.
    """

    eager = False

    def __init__(self) -> None:
        super().__init__()
        self.graph = LayerGraph()
        self.assigned: dict[Parameter, Tensor] = {}  # what the rest of the step reads instead of a parameter
        self._parameters: dict[Parameter, ValueRef] = {}
        self._scopes = itertools.count()

    def start_step(self) -> None:
        self.assigned = {}
        self.graph.start_step()

    def ref(self, x: Tensor) -> ValueRef:
        if not isinstance(raw := x.raw_tensor, ValueRef):
            raise user_error(f"{x} was computed by the eager backend. Make it within get_model or the step.")
        return raw

    def result(self, node: PendingLayer, out: Tensor, *, batched: bool, part: str | None = None) -> ValueRef:
        dims = frozenset(map(self.graph.own, without_batch(out.dims)))
        return ValueRef(node, dims, batched or not all(dim.is_static() for dim in out.dims), part)

    def layer(self, kind: str, source: Any, out: Tensor, /, **options: Any) -> ValueRef:
        """A layer of that class. Options may hold tensors, and those that are None are left out.

        Beside them, `hint` goes into its name, `batched` says what its sources do not, and the graph takes the rest.
        """
        hint, batched = options.pop("hint", kind), options.pop("batched", None)
        how = {name: options.pop(name) for name in ("defines", "is_random", "stays") if name in options}
        if any(dim.dimension == 0 for dim in out.dims):
            return self.result(PendingLayer({}, "void"), out, batched=True)
        spec = {name: value for name, value in {"class": kind, "from": source, **options}.items() if value is not None}
        refs: list[ValueRef] = []

        def as_ref(value: Any) -> Any:
            value = self.ref(value) if isinstance(value, Tensor) else value
            refs.extend([value] if isinstance(value, ValueRef) else [])
            return value

        node = self.graph.add(hint, mapped(spec, as_ref), **how)
        return self.result(node, out, batched=any(ref.batched for ref in refs) if batched is None else batched)

    def single(self, x: Tensor) -> ValueRef:
        """A tensor that has no batch, as a layer that has none either."""
        if not (ref := self.ref(x)).batched:
            return ref
        return self.layer("reduce_batch", ref, x, batched=False, mode="any" if x.dtype == "bool" else "max")

    def input(self, key: str, out: Tensor) -> ValueRef:
        ref = self.result(PendingLayer({"sparse_dim": out.sparse_dim}, key, source=key), out, batched=True)
        for dim in ref.dims:
            if leaves(dim) == [dim]:
                self.graph.givers.setdefault(dim, ref)
                self.per_sequence[dim] = True
        return ref

    def has_lengths(self, leaf: Dim) -> bool:
        return self.graph.has_lengths(leaf)

    def set_lengths(self, leaf: Dim, lengths: Tensor) -> None:
        out = template([leaf], "int32")
        ref = self.layer("range_from_length", lengths, out, hint="new_dim", out_spatial_dim=leaf, defines=[leaf])
        self.graph.givers[self.graph.own(leaf)] = ref

    def _having(self, dim: Dim) -> ValueRef:
        giver = self.graph.givers.get(dim)
        return giver if giver and dim in giver.dims else self.constant(False, template([dim], "bool"))

    def lengths(self, dim: Dim, out: Tensor) -> ValueRef:
        each = template([batch_dim], "int32")
        ref = self.constant(1, each) if dim == batch_dim else self.layer("length", self._having(dim), each, axis=dim)
        if dim == batch_dim or dim in self.joined:
            return self.layer("reduce_batch", ref, out, batched=False, mode="sum")
        return ref

    def positions(self, dim: Dim, out: Tensor) -> ValueRef:
        return self.layer("range_in_axis", self._having(dim), out, hint="positions", axis=dim)

    def holds(self, raw: Any) -> bool:
        return isinstance(raw, ValueRef) and self.graph.sees(raw)

    def constant(self, value: Any, out: Tensor) -> ValueRef:
        if isinstance(value, ValueRef):
            if value.dims != set(without_batch(out.dims)):
                raise user_error(f"the raw tensor has other dims than {out}. Use rf.replace_dim.")
            return value
        if not isinstance(value, int | float):
            value = np.array(value.detach().cpu() if hasattr(value, "requires_grad") else value, out.dtype)
            if not all(dim.is_static() for dim in out.dims):
                raise user_error(
                    f"an array cannot fill {out}, whose shape changes from batch to batch. Use extern_data."
                )
            if value.shape != tuple(dim.dimension for dim in out.dims):
                raise user_error(f"the value has the shape {value.shape}, which is not that of {out}")
            value = value if value.ndim else value.item()
        return self.layer("constant", None, out, value=value, shape=list(out.dims), dtype=out.dtype)

    def random(self, distribution: str, out: Tensor) -> ValueRef:
        return self.layer("random", None, out, shape=list(out.dims), distribution=distribution, is_random=True)

    def stored(self, parameter: Parameter) -> ValueRef:
        """The parameter as it is when a step begins."""
        if parameter not in self._parameters:
            node = PendingLayer({}, "parameter", origin=parameter.origin, parameter=parameter)
            self._parameters[parameter] = self.result(node, parameter, batched=False)
        return self._parameters[parameter]

    def parameter(self, parameter: Parameter) -> ValueRef:
        return self.ref(self.assigned[parameter]) if parameter in self.assigned else self.stored(parameter)

    def assign(self, parameter: Parameter, value: Tensor) -> None:
        self.assigned[parameter] = value

    def unary(self, name: str, x: Tensor, out: Tensor) -> ValueRef:
        return self.layer("activation", x, out, hint=name, activation=name)

    def _as_ref(self, operand: Operand, dtype: str) -> ValueRef:
        return self.ref(operand) if isinstance(operand, Tensor) else self.constant(operand, template([], dtype))

    def _out_shape(self, refs: Sequence[ValueRef], out: Tensor) -> list[Dim] | None:
        """The layers need it only where no source has all the axes."""
        batched, count = any(ref.batched for ref in refs), len(without_batch(out.dims))
        return None if any(len(ref.dims) == count and ref.batched == batched for ref in refs) else list(out.dims)

    def binary(self, kind: str, a: Operand, b: Operand, out: Tensor) -> ValueRef:
        x, other = (a, b) if isinstance(a, Tensor) else (b, a)
        assert isinstance(x, Tensor)
        if not isinstance(other, Tensor) and math.isfinite(other):
            if kind in _MIRRORED:
                return self.layer("compare", x, out, hint=kind, kind=kind if x is a else _MIRRORED[kind], value=other)
            if kind in _OPERATORS:
                left, right = ("source(0)", repr(other))[:: 1 if x is a else -1]
                return self.layer("eval", x, out, hint=kind, eval=f"{left} {_OPERATORS[kind]} {right}")
        refs, layer = [self._as_ref(one, x.dtype) for one in (a, b)], "compare" if kind in _MIRRORED else "combine"
        return self.layer(layer, refs, out, hint=kind, kind=kind, out_shape=self._out_shape(refs, out))

    def where(self, condition: Tensor, a: Operand, b: Operand, out: Tensor) -> ValueRef:
        yes, no = (self.ref(one) if isinstance(one, Tensor) else one for one in (a, b))
        if not isinstance(yes, ValueRef) and not isinstance(no, ValueRef) and dtype_for(yes) != out.dtype:
            yes = self._as_ref(yes, out.dtype)
        shape = self._out_shape([one for one in (self.ref(condition), yes, no) if isinstance(one, ValueRef)], out)
        return self.layer(
            "switch", None, out, hint="where", condition=condition, true_from=yes, false_from=no, out_shape=shape
        )

    def cast(self, x: Tensor, out: Tensor) -> ValueRef:
        return self.layer("cast", x, out, dtype=out.dtype)

    def broadcast(self, x: Tensor, out: Tensor) -> ValueRef:
        ref, dims = self.ref(x), list(x.dims)
        for dim in sorted(out.remaining_dims(x.dims), key=lambda dim: dim == batch_dim):
            if dim != batch_dim or not ref.batched:
                dims.append(dim)
                ref = self.layer("expand_dims", ref, template(dims, x.dtype), axis="spatial", dim=dim)
        return ref

    def rename(self, x: Tensor, old: Dim, new: Dim, out: Tensor) -> ValueRef:
        if self.ref(x).is_void:
            return self.constant(False if out.dtype == "bool" else 0, out)
        return self.layer("reinterpret_data", x, out, hint="replace_dim", set_dim_tags={old: new})

    def merge(self, x: Tensor, dims: Sequence[Dim], out: Tensor) -> ValueRef:
        return self.layer("merge_dims", x, out, axes=list(dims), keep_order=True)

    def unmerge(self, x: Tensor, dim: Dim, parts: Sequence[Dim], out: Tensor) -> ValueRef:
        return self.layer("split_dims", x, out, axis=dim, dims=list(parts))

    def join_batch(self, x: Tensor, dim: Dim, joined: Dim, out: Tensor) -> ValueRef:
        if not self.has_lengths(joined):
            each = template([batch_dim], "int32")
            length = self.lengths(dim, each) if dim.dimension is None else self.constant(dim.dimension, each)
            self.set_lengths(joined, each.holding(length))
        return self.rename(x, dim, joined, out)

    def split_batch(self, x: Tensor, joined: Dim, dim: Dim, out: Tensor) -> ValueRef:
        return self.rename(x, joined, dim, out)

    def concat(self, parts: Sequence[tuple[Tensor, Dim]], out: Tensor) -> ValueRef:
        return self.layer("concat", [tuple(part) for part in parts], out)

    def gather(self, x: Tensor, dim: Dim, index: Tensor | int, outside: Outside, out: Tensor) -> ValueRef:
        fill = None if isinstance(outside, str) else outside
        return self.layer(
            "gather", x, out, axis=dim, position=index, clip_to_valid=outside == "clip" or None, fill_value=fill
        )

    def scatter(
        self, x: Tensor, index: Tensor, dims: Sequence[Dim], new: Dim, mode: str, drop_outside: bool, out: Tensor
    ) -> ValueRef:
        options = {"axes": list(dims), "out_spatial_dim": new, "filter_invalid_indices": drop_outside or None}
        return self.layer("scatter", x, out, batched=True, position=index, mode=mode, **options)

    def reduce(self, x: Tensor, mode: str, dims: Sequence[Dim], out: Tensor) -> ValueRef:
        if self.ref(x).is_void:
            return self.constant(mode == "all" if out.dtype == "bool" else int(mode == "prod"), out)
        if any(dim == batch_dim or dim in self.joined for dim in dims):
            return self.layer("reduce_batch", x, out, hint=mode, batched=False, mode=mode, axes=without_batch(dims))
        return self.layer("reduce", x, out, hint=mode, mode=mode, axes=list(dims))

    def cumsum(self, x: Tensor, dim: Dim, out: Tensor) -> ValueRef:
        return self.layer("cumsum", x, out, axis=dim)

    def top_k(self, x: Tensor, dim: Dim, k: int | None, out: Tensor) -> tuple[ValueRef, ValueRef]:
        if k or dim.is_static():
            k_dim = out.dims[-1] if dim.is_static() else None
            values = self.layer("top_k", x, out, axis=dim, k=k or dim.dimension, k_dim=k_dim)
            return values, replace(values, part="indices")
        lengths, own = self.lengths(dim, template([batch_dim], "int32")), Dim(name="sorted")
        values = self.layer("top_k", x, replacing(out, {dim: own}), axis=dim, k=lengths, k_dim=own, defines=[own])
        values, indices = (
            self.layer("reinterpret_data", ref, out, hint="sorted", set_dim_tags={own: dim})
            for ref in (values, replace(values, part="indices"))
        )
        return values, indices

    def scaled_gradient(self, x: Tensor, scale: Tensor, shift: Tensor, dim: Dim | None, out: Tensor) -> ValueRef:
        scale, shift = (one if self.ref(x).batched else like(one).holding(self.single(one)) for one in (scale, shift))
        return self.layer("scaled_grad", x, out, scale=scale, shift=shift, scale_shift_by_sum_over_axis=dim)

    @contextlib.contextmanager
    def checkpoint_scope(self) -> Iterator[None]:
        self.graph.recompute_scope = f"scope{next(self._scopes)}"
        try:
            yield
        finally:
            self.graph.recompute_scope = None

    def matmul(self, a: Tensor, b: Tensor, dims: Sequence[Dim], out: Tensor) -> ValueRef:
        if self.ref(a).is_void:
            return self.constant(0.0, out)
        var1, var2 = (without_batch(x.remaining_dims(other.dims)) for x, other in ((a, b), (b, a)))
        adds_axis = None if var2 else False  # which is on by default below behavior_version 3
        return self.layer("dot", [a, b], out, reduce=list(dims), var1=var1, var2=var2, add_var2_if_empty=adds_axis)

    def conv(
        self, x: Tensor, in_dim: Dim, slides: Slides, weights: Tensor, bias: Tensor | None, out: Tensor
    ) -> ValueRef:
        first, second, *taps = weights.dims
        options: dict[str, Any] = {"filter_size": [one.size for one in slides]}
        if windows := [one for one in slides if isinstance(one, Window)]:
            groups = (in_dim.dimension or 1) // (second.dimension or 1)
            options |= window_options(windows) | {"groups": groups if groups > 1 else None}
        else:
            paddings, removed, extras = zip(*(one.options for one in slides if isinstance(one, Stretch)), strict=True)
            options |= {"strides": [one.stride for one in slides], "padding": paddings[0]}
            options |= {"remove_padding": list(removed), "output_padding": list(extras)}
        return self.layer(
            "conv" if windows else "transposed_conv",
            x,
            out,
            in_dim=in_dim,
            out_dim=out.feature_dim,
            in_spatial_dims=[one.dim for one in slides],
            **options,
            filter=self.single(weights),
            filter_axes=[*taps, second, first],
            **({"with_bias": False} if bias is None else {"bias": self.single(bias)}),
        )

    def stft(self, x: Tensor, window: Window, fft_length: int, weights: list[float] | None, out: Tensor) -> ValueRef:
        sizes = {"frame_size": window.size, "frame_shift": window.stride, "fft_size": fft_length, "window": weights}
        return self.layer("stft", x, out, in_spatial_dims=window.dim, **sizes, out_dim=out.dims[-1])

    def ctc_loss(self, logits: Tensor, classes: Dim, targets: Tensor, blank: int, out: Tensor) -> ValueRef:
        labels = self.ref(targets) if targets.sparse_dim is None else self.as_classes(targets, targets.sparse_dim)
        ref = self.layer("ctc_loss", logits, out, in_dim=classes, targets=labels, blank_index=blank)
        # The loss "ctc" also reports the label error rate, and serves the commands search and align.
        if targets.sparse_dim and (classes.dimension or 0) - (targets.sparse_dim.dimension or 0) in (0, 1):
            source = {"from": self.ref(logits), "in_dim": self.graph.own(classes), "target": ("layer:", labels)}
            options = {"output_in_log_space": True, "blank_index": None if blank == -1 else blank}
            ref.node.as_loss = {**source, "loss": "ctc", "loss_opts": options}
        return ref

    def transducer_loss(
        self,
        logits: Tensor,
        axes: LatticeAxes,
        targets: Tensor,
        loss: TransducerLoss,
        simple: Sequence[Tensor],
        out: Tensor,
    ) -> ValueRef:
        labels = self.ref(targets) if targets.sparse_dim is None else self.as_classes(targets, targets.sparse_dim)
        options = {name: value for name, value in vars(loss).items() if value != loss.fields[name].default}
        options |= zip(("simple_encoder", "simple_predictor"), map(self.ref, simple), strict=False)
        options["position_axis"], classes = self.graph.own(axes.position), self.graph.own(feature_of(logits))
        ref = self.layer("transducer_loss", logits, out, in_dim=classes, targets=labels, opts=options)
        # The loss "transducer" also serves the search.
        if targets.sparse_dim and (classes.dimension or 0) - (targets.sparse_dim.dimension or 0) in (0, 1):
            source = {"from": self.ref(logits), "in_dim": classes, "target": ("layer:", labels)}
            ref.node.as_loss = {**source, "loss": "transducer", "loss_opts": options}
        return ref

    def as_classes(self, x: Tensor, classes: Dim) -> ValueRef:
        """The layers know a tensor's `sparse_dim` only where this tells them."""
        if (ref := self.ref(x)).node.source and ref.node.options.get("sparse_dim") == classes:
            return ref
        return self.layer("reinterpret_data", x, x, hint="as_classes", set_sparse_dim=classes)

    @property
    def is_nested(self) -> bool:
        return self.graph.block is not None

    def new_block(self, *, repeats: bool) -> Block:
        return Block(self.graph.block, repeats)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.graph.block = self.graph.block, block
        try:
            yield
        finally:
            self.graph.block = outer

    def _body(self, block: Block, results: Mapping[str, Tensor]) -> Body:
        refs = {name: self.ref(x) for name, x in results.items()}
        with self.inside(block):
            for ref in refs.values():
                self.graph.need_usable(ref)
        return Body(block, refs)

    def cond(self, pred: Tensor, branches: Sequence[tuple[Block, Sequence[Tensor]]]) -> list[ValueRef]:
        """`branches` has the block and the results, first for true and then for false."""
        outs = branches[0][1]
        names = ["output", *(f"result{index}" for index in range(1, len(outs)))]
        yes, no = (self._body(block, dict(zip(names, results, strict=True))) for block, results in branches)
        options = {"condition": self.single(pred), "true_layer": yes, "false_layer": no, "results": names[1:] or None}
        node = self.layer("cond", None, pred, stays=True, **options).node
        batched = {name: yes.results[name].batched or no.results[name].batched for name in names}
        return [
            self.result(node, out, batched=batched[name], part=None if name == "output" else name)
            for name, out in zip(names, outs, strict=True)
        ]

    def carried(self, key: str, out: Tensor, new_dims: Sequence[Dim]) -> ValueRef:
        """What the body of the current block is handed. The loop gives `new_dims` their lengths."""
        ref = self.result(PendingLayer({}, key, self.graph.block, origin=user_call()[0], source=key), out, batched=True)
        self.graph.givers |= dict.fromkeys(map(self.graph.own, new_dims), ref)
        return ref

    def loop(
        self,
        block: Block,
        control: LoopControl,
        state: Mapping[str, LoopState],
        frames: Mapping[str, Tensor],
        stacked: Sequence[Tensor],
        axis: Dim,
    ) -> tuple[list[ValueRef], list[ValueRef]]:
        """As the layer `while_loop`. Returns the last state, and the stacked values."""
        steps = {f"step{index}": y for index, y in enumerate(stacked)}
        results = {f"next_{key}": one.next for key, one in state.items()} | steps
        new = [growth.last for one in state.values() for growth in one.growths]
        new += [] if all(map(self.has_lengths, leaves(axis))) else [axis]
        count = self.layer(
            "while_loop",
            None,
            template([batch_dim], "int32"),
            hint="loop",
            axis=axis,
            condition=control.first,
            max_seq_len=control.limit,
            frames=dict(frames) or None,
            state={key: (one.first, f"next_{key}") for key, one in state.items()} or None,
            growing={key: list(map(tuple, one.growths)) for key, one in state.items() if one.growths} or None,
            shared=[key for key, one in state.items() if one.shared] or None,
            stacked=list(steps) or None,
            body=self._body(block, results if control.further is None else results | {"output": control.further}),
            stays=True,
        )
        self.graph.givers |= dict.fromkeys(map(self.graph.own, new), count)
        last = [self.result(count.node, one.last, batched=True, part=key) for key, one in state.items()]
        return last, [self.result(count.node, like(y, [axis, *y.dims]), batched=True, part=n) for n, y in steps.items()]

    def choice(self, x: Tensor, target: Tensor | None, options: Mapping[str, Any], out: Tensor) -> ValueRef:
        """As the layer `choice` with those options. Without a `target`, it always searches."""
        if self.graph.block is None or not self.graph.block.repeats:
            raise user_error("rf.choice belongs right in the body of rf.scan or rf.while_loop. Use rf.reduce_argmax.")
        assert out.sparse_dim is not None
        mode = {"search": True} if target is None else {"target": ("layer:", self.as_classes(target, out.sparse_dim))}
        return self.layer("choice", x, out, in_dim=out.sparse_dim, **options, **mode, stays=True)


def window_options(windows: Sequence[Window]) -> dict[str, Any]:
    paddings, rates = [one.padding for one in windows], [one.dilation for one in windows]
    return {
        "padding": paddings[0] if isinstance(paddings[0], str) else paddings,
        "strides": [one.stride for one in windows],
        "dilation_rate": rates if max(rates) > 1 else None,
    }
