"""What `tflayers forward` does: gives layers' outputs for each sequence to an HDF file, or to the user's callback."""

from __future__ import annotations

import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.datasets.callback import ForwardCallback
from tflayers.errors import Error, located, show
from tflayers.inference.outputs import main_output, output_layers
from tflayers.reporting.display import Display
from tflayers.runtime.batch import Array, Signature
from tflayers.runtime.network import CompiledNetwork
from tflayers.training.data_loader import DataLoader
from tflayers.users_code import run_users_code

Load: TypeAlias = Callable[[SelectedCheckpoint], CompiledNetwork]
"""Makes the network that a user's callback gets."""


def forward_dataset(chosen: SelectedCheckpoint, dataset: str, layers: list[str], path: str | None, load: Load) -> None:
    """Without `path`, to the callback."""
    config, display = chosen.config, Display()
    layers = layers or [name for name in [config.settings.forward_output_layer] if name]
    if path is None:
        count = forward_to_callback(chosen, dataset, layers or None, display, load)
        display.say(f"Gave forward_callback the outputs of {chosen} for {count:,} sequences.")
        return
    if len(layers) > 1:
        raise Error("an HDF file takes one --layer. Several are for a forward_callback, without -o.")
    layer = layers[0] if layers else main_output(config)
    count = forward_to_hdf(chosen, dataset, layer, path, display)
    display.say(f"Wrote {layer!r} of {chosen} for {count:,} sequences to {path}.")


def forward_to_hdf(chosen: SelectedCheckpoint, dataset: str, layer: str, path: str, display: Display) -> int:
    """Keeps the dataset's order and tags. Returns the number of sequences."""
    from tflayers.datasets import SimpleHDFWriter  # here, because h5py is slow to import

    config = chosen.config
    port = config.plan.port(layer)
    template = config.plan.template(port)
    output = Signature.of(layer, template)
    if output.dtype == "complex64":
        raise Error(f"the layer {layer!r} is complex, which HDF files cannot hold. Forward its 'abs' instead.")
    whole = DataLoader(config, dataset, [port], chosen.data).whole_pass(display, in_file_order=True)
    # The layout has axes with stored lengths, and then at most one feature axis.
    has_features = bool(output.shape) and output.shape[-1] is not None and not template.sparse
    sized_axes = len(output.shape) - has_features
    dim = output.shape[-1] if has_features else output.classes
    with SimpleHDFWriter(path, dim, ndim=max(sized_axes, 1) + has_features) as writer, whole as batches:
        net = load_network(config, chosen.checkpoint)
        for batch, records in batches:
            padded, *lengths = net.forward_program([layer], search=False)(batch, net.next_seed())
            sizes = [
                lengths.pop(0) if size is None else np.full(batch.size, size) for size in output.shape[:sized_axes]
            ]
            if not sizes:  # one value for the sequence is stored as one frame
                padded, sizes = padded[:, None], [np.ones(batch.size, np.int32)]
            writer.insert_batch(padded, dict(enumerate(sizes)), [record.tag for record in records])
    return whole.count


def forward_to_callback(
    chosen: SelectedCheckpoint, dataset: str, layers: Sequence[str] | None, display: Display, load: Load
) -> int:
    """Calls the setting `forward_callback` for each sequence, in the dataset's order. Returns their number."""
    config = chosen.config
    names = list(dict.fromkeys(layers or output_layers(config) or ["output"]))
    reader = DataLoader(config, dataset, list(map(config.plan.port, names)), chosen.data)
    whole = reader.whole_pass(display, in_file_order=True)
    callback = _callback(config.settings.forward_callback)
    net = load(chosen)
    _call(getattr(callback, "init", None), model=net)
    with whole as batches:
        for batch, records in batches:
            for record, arrays in zip(records, net.run_batch(batch, names), strict=True):
                outputs = UserDict({name: array.view(_Output) for name, array in arrays.items()})
                with located(record.origin):
                    _call(callback.process_seq, seq_tag=record.tag, outputs=outputs)
    _call(getattr(callback, "finish", None))
    return whole.count


class _Output(np.ndarray[Any, Any]):
    """An array that callbacks written for RETURNN can unwrap."""

    @property
    def raw_tensor(self) -> Array:
        return np.asarray(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # what is computed from it is plain again


def _callback(given: Any) -> Any:
    """The object that the setting stands for: itself, an instance of it, what it returns, or a wrapper around it."""
    if isinstance(given, type) or (callable(given) and not hasattr(given, "process_seq") and not _required(given)):
        given = run_users_code("'forward_callback'", given)
    if hasattr(given, "process_seq"):
        return given
    if not callable(given):
        raise Error(
            "the setting 'forward_callback' must be a function of (seq_tag, outputs), or an object with the method "
            f"process_seq, not {show(given)}."
        )
    wrapper: Any = ForwardCallback()
    wrapper.process_seq = given
    return wrapper


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, one in parameters.items() if one.default is one.empty]


def _call(function: Callable[..., Any] | None, **arguments: object) -> None:
    """By name, or by position if the function has other names for them."""
    if function is None:
        return
    call = functools.partial(function, **arguments)
    kinds = {name: one.kind for name, one in inspect.signature(function).parameters.items()}
    if not arguments.keys() <= kinds.keys() and inspect.Parameter.VAR_KEYWORD not in kinds.values():
        call = functools.partial(function, *arguments.values()) if kinds else functools.partial(function)
    run_users_code("'forward_callback'", call)
