"""Gives names to the layers that the outputs and losses need, and writes them as a network dict."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tflayers.compiler.traversal import reachable
from tflayers.errors import Error
from tflayers.frontend.backends.layer_graph import Block, Body, PendingLayer, ValueRef, around, mapped
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter

Network = dict[str, dict[str, Any]]


class Placed(dict[str, Any]):
    """A layer's dict that knows the line of the model it came from. The compiler's messages start with that."""

    origin = ""


def as_layer_name(text: str) -> str:
    return re.sub(r"[/:#]", "_", text) or "_"


class _Names:
    """The names of one dict."""

    def __init__(self, taken: Mapping[str, object]) -> None:
        self._taken, self._counts = {"data", "output", *taken}, Counter[str]()

    def new(self, wanted: str) -> str:
        name = wanted = as_layer_name(wanted)
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


class NamedLayers:
    def __init__(self, model: Module, marked: Mapping[str, PendingLayer]) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._names: dict[PendingLayer | Parameter, str] = {}
        self._by_block: dict[Block | None, list[PendingLayer]] = {}
        self._has_data_layer = "data" in marked
        needed = reachable(list(marked.values()), lambda node: (ref.node for ref in node.reads))
        used = {node.parameter for node in needed if node.parameter is not None}
        for node in sorted(set(needed) - set(marked.values()), key=lambda node: node.serial):
            if node.source is None and node.parameter is None:
                self._by_block.setdefault(node.block, []).append(node)
        names = _Names(marked)
        self.network: Network = {}
        for path, parameter in model.named_parameters():
            name = self._names[parameter] = names.new(path)
            self.network[name] = _variable(parameter, None if name == path else path, is_used=parameter in used)
        if strays := sorted(parameter.origin for parameter in used if parameter not in self._names):
            raise Error(
                f"{strays[0]}: this Parameter has no name, because no attribute of the model leads to it. Make it, or "
                "its module, in __init__, and keep modules in rf.ModuleList, not in a list or dict."
            )
        self.network |= self._layers(None, names)
        self.network |= {name: self._layer(node) for name, node in marked.items()}

    def _layers(self, block: Block | None, names: _Names) -> Network:
        layers: Network = {}
        for node in self._by_block.get(block, []):
            path = self._paths.get(id(node.module()))
            name = self._names[node] = names.new(f"{path}.{node.hint}" if path else node.hint)
            layers[name] = self._layer(node)
        return layers

    def _layer(self, node: PendingLayer) -> Placed:
        def written(value: Any) -> Any:
            if isinstance(value, Body):
                layers = self._layers(value.block, _Names(value.results))
                layers |= {
                    name: {"class": "copy", "from": self._name(ref, value.block)} for name, ref in value.results.items()
                }
                return layers if value.block.repeats else {"class": "subnetwork", "from": [], "subnetwork": layers}
            return self._name(value, node.block) if isinstance(value, ValueRef) else value

        layer = Placed(mapped(node.options, written))
        if "target" in layer:
            prefix, ref = node.options["target"]
            layer["target"] = ref.node.source or prefix + layer["target"][1]
        if node.recompute_scope:
            layer["recompute_scope"] = node.recompute_scope
        layer.origin = node.origin
        return layer

    def _name(self, ref: ValueRef, block: Block | None) -> str:
        node = ref.node
        if node.source is None:
            name = self._names[node if node.parameter is None else node.parameter]
        else:
            name = "data" if node.source == "data" and not self._has_data_layer else f"data:{node.source}"
        return "base:" * list(around(block)).index(node.block) + name + (f"/{ref.part}" if ref.part else "")


def _variable(parameter: Parameter, stored_as: str | None, *, is_used: bool) -> Placed:
    layer = Placed({"class": "variable", "shape": list(parameter.dims), "name_scope": ""})
    further = {
        "init": parameter.initializer if parameter.value is None else parameter.value.detach().numpy().copy(),
        "param_name": stored_as,
        "dtype": None if parameter.dtype == "float32" else parameter.dtype,
        "trainable": None if parameter.is_trained else False,
        "L2": parameter.weight_decay or None,
        "is_output_layer": None if is_used else True,  # a checkpoint holds the whole model, whatever the step reads
    }
    layer |= {name: value for name, value in further.items() if value is not None}
    layer.origin = parameter.origin
    return layer
