"""From a model and its steps to a network dict, and the data for a step on the eager backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.extern_data import read_extern_data
from tflayers.errors import Error, show
from tflayers.frontend.backends.layer_graph import PendingLayer
from tflayers.frontend.backends.layer_naming import NamedLayers, Network, as_layer_name
from tflayers.frontend.backends.layers import LayersBackend
from tflayers.frontend.backends.outputs import assignments, hypotheses_node, loss_node, output_node
from tflayers.frontend.backends.step_sharing import share_layers
from tflayers.frontend.core.dims import has_lengths
from tflayers.frontend.core.errors import placed, user_error
from tflayers.frontend.core.session import eager_backend, new_session, session, within
from tflayers.frontend.core.tensor import Tensor, TensorDict, template
from tflayers.frontend.nn.module import Module
from tflayers.frontend.ops.creation import convert_to_tensor
from tflayers.frontend.ops.lengths import set_lengths
from tflayers.frontend.ops.masks import size_tensor
from tflayers.frontend.run_ctx import RunCtx
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import outer_order
from tflayers.tensor.dim import leaves
from tflayers.users_code import accepted_keywords, run_users_code

Step = Callable[..., Any]


def to_network(
    get_model: Callable[..., Module],
    step_fn: Step,
    extern_data: Mapping[str, Any],
    *,
    behavior_version: int,
    settings: Mapping[str, Any] | None = None,
) -> Network:
    """The dict for `tflayers.infer` and `tflayers.compile`. `settings` stands for a config's `rf_…` globals."""
    return network_of(get_model, {"step_fn": step_fn}, extern_data, behavior_version, settings, epoch=1)


def network_of(
    get_model: Callable[..., Module],
    steps: Mapping[str, Step],
    extern_data: object,
    behavior_version: int,
    settings: Mapping[str, Any] | None,
    *,
    epoch: int,
) -> Network:
    """One dict for all the steps, which share the layers that they have in common. Later steps' outputs win."""
    templates = read_extern_data(extern_data)
    with within(own := new_session("layers", behavior_version, settings)):
        backend = own.backend
        assert isinstance(backend, LayersBackend)
        # Where keys share a dim, its lengths come from one that inference has.
        by_need = sorted(templates, key=lambda key: (key != "data", templates[key].sparse))
        refs = {key: backend.input(key, _template(key, templates[key])) for key in by_need}
        model = _called("get_model", get_model, epoch=epoch, step=0)
        if not isinstance(model, Module):
            raise Error(f"get_model must return an rf.Module, not {show(model)}")
        if backend.assigned:
            raise Error(
                f"{next(iter(backend.assigned)).origin}: get_model assigns to this parameter. Set its 'initial'."
            )
        outputs: dict[str, PendingLayer] = {}
        losses: dict[str, PendingLayer] = {}
        by_step: list[set[PendingLayer]] = []
        for name, step in steps.items():
            backend.start_step()
            ctx = own.run_ctx = _run_ctx(backend)
            data = TensorDict({key: _template(key, data).holding(refs[key]) for key, data in templates.items()})
            _called(name, step, model=model, extern_data=data)
            if not ctx.losses and not ctx.outputs:
                raise Error(f"{name} marks nothing. Call mark_as_loss, or mark_as_default_output, on its result.")
            outputs |= {key: output_node(backend, x, ctx.output_origins[key]) for key, x in ctx.outputs.items()}
            outputs |= {key: hypotheses_node(backend, x, ctx.output_origins[key]) for key, x in ctx.hypotheses.items()}
            losses = {key: loss_node(backend, loss, assignments(backend)) for key, loss in ctx.losses.items()} | losses
            by_step.append({*outputs.values(), *losses.values()}.difference(*by_step))
    marked = dict(outputs)
    for name, node in outputs.items():
        node.options |= {} if name == "output" else {"is_output_layer": True}
    for name, node in losses.items():
        name = as_layer_name(name)
        while name in marked:
            name += "_loss"
        marked[name] = node
    if len(by_step) > 1:
        dims = [dim for _, parameter in model.named_parameters() for dim in parameter.dims]
        dims += [dim for data in templates.values() for dim in (*data.dims, data.sparse_dim) if dim]
        share_layers([own.intersection(marked.values()) for own in by_step], dims)
    return NamedLayers(model, marked).network


def _template(key: str, data: Data) -> Tensor:
    x = template(data.dims, data.dtype, data.sparse_dim, data.feature_dim)
    x.name = key
    return x


def _run_ctx(backend: LayersBackend) -> RunCtx:
    def state(key: str, dtype: str) -> Tensor:
        out = template([], dtype)
        return out.holding(backend.layer("run_state", None, out, hint=key, key=key))

    return RunCtx(train_flag=state("train_flag", "bool"), step=state("step", "int32"), epoch=state("epoch", "int32"))


def _called(name: str, function: Callable[..., Any], **arguments: Any) -> Any:
    """It is given the arguments that it takes."""
    if not callable(function):
        raise Error(f"{name} must be a function, not {show(function)}")
    return run_users_code(name, lambda: function(**accepted_keywords(function, arguments)))


def feed(extern_data: Mapping[str, Any], seqs: Sequence[Mapping[str, Any]]) -> TensorDict:
    """Begins a batch on the eager backend: a step's `extern_data`, from sequences as `Network.run` takes them."""
    backend, tensors = eager_backend(), TensorDict()
    with placed():
        templates = read_extern_data(extern_data)
    if not isinstance(seqs, list | tuple) or not all(isinstance(seq, Mapping) for seq in seqs):
        raise user_error(f"the sequences must be a list of dicts from key to array, not {show(seqs)}")
    backend.forget_batch()
    session().run_ctx = None
    given = [key for key in templates if all(key in seq for seq in seqs)]
    for key in sorted(given, key=lambda key: any(leaves(dim) not in ([], [dim]) for dim in templates[key].dims)):
        data, order = templates[key], outer_order(templates[key])
        padded = _padded(key, data.dtype, order[1:], [np.asarray(seq[key]) for seq in seqs])
        x = convert_to_tensor(padded, dims=order, dtype=data.dtype, sparse_dim=data.sparse_dim)
        tensors[key] = _template(key, data).holding(x.copy_transpose(data.dims).raw_tensor)
    return tensors


def _padded(key: str, dtype: str, dims: Sequence[Dim], arrays: Sequence[Any]) -> Any:
    """Gives new dims their lengths, and holds the arrays against the others."""
    for number, array in enumerate(arrays):
        if array.ndim != len(dims):
            raise user_error(f"sequence {number}: {key!r} must have {len(dims)} axes, but has the shape {array.shape}")
    shapes = np.array([array.shape for array in arrays], np.int32).reshape(len(arrays), len(dims))
    for dim, lengths in zip(dims, shapes.T, strict=True):
        if not has_lengths(dim) and leaves(dim) == [dim]:
            set_lengths(dim, convert_to_tensor(lengths, dims=[batch_dim]))
        if (wrong := np.flatnonzero(lengths != eager_backend().array(size_tensor(dim)))).size:
            raise user_error(
                f"sequence {wrong[0]}: {key!r} has the shape {arrays[wrong[0]].shape}, which {dim!r} has not"
            )
    widths = [dim.dimension or width for dim, width in zip(dims, shapes.max(0, initial=0), strict=True)]
    padded = np.zeros([len(arrays), *widths], dtype)
    for row, array in enumerate(arrays):
        padded[row, ...][tuple(map(slice, array.shape))] = array
    return padded
