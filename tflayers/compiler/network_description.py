"""What a network computes outside training, as plain data for the model record, and how two of those differ."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tflayers.compiler.optimize import decided
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.compiler.traversal import reachable
from tflayers.errors import show
from tflayers.fingerprint import fingerprint, same_fingerprint
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import LayerRef, is_builtin
from tflayers.layers.losses.blank import LossWithBlank
from tflayers.tensor import Dim

# The classes whose output had another order of axes before records had the key "axis_order".
_REORDERED = ("window", "fold", "repeat", "resize", "slice_nd", "keptframes", "masked_computation")


def describe_network(plan: Plan, layers: Collection[str]) -> dict[str, Any]:
    """A value is a node's place in the list, followed by the sub-output's name if it is one.

    Two descriptions are compared downwards from their `layers` of the same name. The frontend only numbers its
    layers, so without any they are compared from each parameter's `uses`. Layers that pass a value on are left out.
    """
    plan = decided(plan, range(len(plan.nodes)))
    places: dict[int, int] = {}
    todo: list[int] = []

    def value(port: Port) -> list[Any]:
        port = plan.origin(port)
        if port.node not in places:
            places[port.node] = len(todo)
            todo.append(port.node)
        return [places[port.node]] + [port.part] * (port.part is not None)

    named = {name: value(plan.ports[name]) for name in layers if name in plan.ports}
    losses = {one.path: [one.loss.class_name, *([] if layers else [value(one.output)])] for one in plan.objectives}
    uses = [
        {name: [value(Port(index)) for index in found] for name, found in part.items()}
        for part in (({}, {}) if layers else _uses_of_parameters(plan))
    ]
    nodes = []
    for index in todo:  # which grows meanwhile
        node = plan.nodes[index]
        entry, inputs = _entry(plan, node)
        nodes.append(entry | {"inputs": {role: list(map(value, ports)) for role, ports in inputs.items() if ports}})
    targets = {one.path: key for one in plan.objectives if (key := plan.targets.get(one.path)) and one.path in named}
    return {
        "layers": named,
        "targets": targets,
        "classes": {key: x.dim for key, index in plan.inputs.items() if (x := plan.nodes[index].out).sparse},
        "losses": losses,
        "loss_options": {
            one.path: one.loss.recorded_options(plan.template(one.output))
            for one in plan.objectives
            if isinstance(one.loss, LossWithBlank)
        },
        "uses": uses[0],
        "other_uses": uses[1],
        "nodes": nodes,
        "axis_order": 2,
    }


def _uses_of_parameters(plan: Plan) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The nodes that read each parameter: on the way to a loss, and on the way to an output alone.

    The second leaves out loops and what follows them, because a search uses a decoder otherwise than training does.
    """
    for_losses = set(plan.needed(port for objective in plan.objectives for port in objective.ports))
    trained: dict[str, list[int]] = {}
    others: dict[str, list[int]] = {}
    after_loops: set[int] = set()
    for index in plan.needed(plan.ports[name] for name in plan.layers if name in plan.ports):
        node = plan.nodes[index]
        if node.loop or node.branch or not after_loops.isdisjoint(node.needs):
            after_loops.add(index)
        if plan.origin(Port(index)).node == index and (index in for_losses or index not in after_loops):
            for source in (plan.nodes[plan.origin(port).node] for port in node.ports):
                for name in () if source.ports else source.params.values():
                    (trained if index in for_losses else others).setdefault(name, []).append(index)
    return trained, others


def _entry(plan: Plan, node: Node) -> tuple[dict[str, Any], dict[str, list[Port]]]:
    """The node itself, and what it reads by role."""
    if (layer := node.layer) is None:
        return {"name": node.path, "class": f"data:{node.path}", "shape": list(node.out.shape), "options": {}}, {}
    inputs: dict[str, list[Port | None]] = {"from": [*node.sources], "mask": [node.mask], "prev": [node.feedback]}
    axes = [dim for port in node.sources for dim in plan.template(port).dims]

    def axis_name(dim: Dim) -> str:
        return f"axis {axes.index(dim)}" if dim in axes else f"dim {dim.dimension}"

    def without_refs(name: str, given: Any) -> Any:
        if isinstance(given, LayerRef):
            inputs.setdefault(name, []).append(node.refs.get(given))
            return "a layer"
        if isinstance(given, Mapping):
            return {key: without_refs(name, item) for key, item in given.items()}
        return [without_refs(name, item) for item in given] if isinstance(given, list | tuple) else given

    options = {
        name: without_refs(name, given)
        for name, given in layer.recorded_options().items()
        if not isinstance(given, Initializer)  # the checkpoint has replaced the first values
        if not (name == "with_bias" and is_builtin(type(layer)))  # the parameters tell
        if not (name == "activation" and layer.followers())  # it is a node of its own
    }
    inputs["state"] = [node.refs[ref] for ref in layer.further_refs()]
    entry = {
        "name": node.path,
        "class": layer.class_name or type(layer).__name__.lower(),
        "shape": list(node.out.shape),
        "options": {name: fingerprint(given, axis_name) for name, given in options.items()},
        **({"params": sorted(node.params.values())} if node.params else {}),
    }
    return entry, {role: [port for port in ports if port is not None] for role, ports in inputs.items()}


def network_differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """By the layer's name in `given`. A layer that only one of them has counts only if a common one reads it."""
    found = {
        name: f"its target was {show(stored['targets'][name])} and is {show(key)}"
        for name, key in given["targets"].items()
        if stored["targets"].get(name, key) != key
    }
    for name, before in stored.get("loss_options", {}).items():  # which not every record has
        for option, now in given.get("loss_options", {}).get(name, {}).items():
            if before.get(option, now) != now:
                found[name] = f"the option {option!r} of its loss was {show(before[option])} and is {show(now)}"
    pairs = [(name, stored["layers"][name], new) for name, new in given["layers"].items() if name in stored["layers"]]
    for name, olds in (stored["uses"] or stored["other_uses"]).items():
        if len(news := given["uses"].get(name, ())) == len(olds):
            pairs += [(name, old, new) for old, new in zip(olds, news, strict=True)]
        if len(olds) == 1:
            pairs += [(name, olds[0], new) for new in given["other_uses"].get(name, ())]
    return _walked(stored, given, pairs) | found


def changed_losses(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the two networks' scores measure different things. A loss's options, and its name, do not count."""
    olds, news = (list(one["losses"].values()) for one in (stored, given))
    if sorted(old[0] for old in olds) != sorted(new[0] for new in news):
        return True
    pairs = [("", old[1], new[1]) for old, new in zip(olds, news, strict=True) if old[1:] and new[1:]]
    return bool(_walked(stored, given, pairs))


def _walked(
    stored: Mapping[str, Any], given: Mapping[str, Any], pairs: Iterable[tuple[str, Any, Any]]
) -> dict[str, str]:
    """Compares each named pair of values, and all that they are computed from."""
    found: dict[str, str] = {}
    rewired: dict[str, str] = {}
    todo, seen = list(pairs), set()
    reordered = set() if "axis_order" in stored else _reordered(stored["nodes"])
    for reader, old_value, new_value in todo:  # which grows meanwhile
        old_place, *old_part = _unscaled(stored["nodes"], old_value)
        new_place, *new_part = _unscaled(given["nodes"], new_value)
        old, new = stored["nodes"][old_place], given["nodes"][new_place]
        if (old["class"], old_part, old.get("params")) != (new["class"], new_part, new.get("params")):
            rewired.setdefault(*_rewiring(reader, old | {"part": old_part}, new | {"part": new_part}))
        elif (old_place, new_place) not in seen:
            seen.add((old_place, new_place))
            name = reader if "prev" in new["inputs"] else new["name"]
            compared = map(_in_any_order, (old, new)) if old_place in reordered else (old, new)
            if difference := _node_difference(*compared):
                found.setdefault(name, difference)
            for role, values in new["inputs"].items():
                todo += [(name, *pair) for pair in zip(old["inputs"].get(role, ()), values, strict=False)]
    return rewired | found


def _unscaled(nodes: Sequence[Mapping[str, Any]], value: list[Any]) -> list[Any]:
    """The x of `fixed + (x - fixed) * scale` with `fixed = stop_gradient(x)`, or else `value`.

    That passes x on. Older records have it for `rf.scaled_gradient`.
    """

    def sources(value: list[Any], name: str, pattern: str) -> list[list[Any]]:
        node = nodes[value[0]]
        return list(node["inputs"].get("from", ())) if re.fullmatch(pattern, str(node["options"].get(name))) else []

    for _ in nodes:  # at most, so that a damaged record cannot loop
        if len(terms := sources(value, "kind", "add")) != 2:
            break
        fixed, product = terms
        x = sources(fixed, "activation", "stop_gradient")
        difference, *_ = sources(product, "kind", "mul") or sources(product, "eval", r"source\(0\) \* \S+") or [product]
        if not x or sources(difference, "kind", "sub") != [*x, fixed]:
            break
        value = x[0]
    return value


def _reordered(nodes: Sequence[Mapping[str, Any]]) -> set[int]:
    """The nodes of an older record whose axes may be in another order today, and all that read them."""
    readers: dict[int, list[int]] = {}
    first = []
    for place, node in enumerate(nodes):
        for source, *_ in (value for values in node["inputs"].values() for value in values):
            readers.setdefault(source, []).append(place)
        ranks = [len(nodes[source]["shape"]) for source, *_ in node["inputs"].get("from", ())]
        if node["class"] in _REORDERED or (len(ranks) > 1 and len(node["shape"]) > max(ranks)):  # an outer product
            first.append(place)
    return set(reachable(first, lambda place: readers.get(place, [])))


def _in_any_order(node: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the places of its axes, unless the user gave one by number, which may mean another axis now."""
    if re.fullmatch(r"[-\d\[\], ]+", str(node["options"].get("axis", node["options"].get("axes")))):
        return node
    options = json.loads(re.sub(r'"axis \d+"', '"an axis"', json.dumps(node["options"])))
    return {**node, "options": options, "shape": sorted(node["shape"], key=lambda size: size or 0)}


def _rewiring(reader: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[str, str]:
    """Two nodes that stand in the same place, but are not the same."""
    if old["name"] == new["name"] and old["part"] == new["part"]:
        if old["class"] != new["class"]:
            return new["name"], f"it ended in {_step(old)} and ends in {_step(new)}"
        return new["name"], f"its parameters were {show(old.get('params', []))} and are {show(new.get('params', []))}"
    before, now = (f"{show('/'.join([one['name'], *one['part']]))} ({one['class']})" for one in (old, new))
    return reader, f"it read {before} and reads {now}"


def _step(node: Mapping[str, Any]) -> str:
    is_activation = node["class"] == "activation" and "activation" in node["options"]
    return f"the activation {show(node['options']['activation'])}" if is_activation else show(node["class"])


def _node_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    for name in {**old["options"], **new["options"]}:
        before, now = ([one["options"][name]] if name in one["options"] else [] for one in (old, new))
        if not same_fingerprint(before, now):
            if any(isinstance(one, dict) and "function" in one for one in before + now):
                return f"the code of {name!r}, or a value that it reads, has changed"
            return f"the option {name!r} was {_shown(before)} and is {_shown(now)}"
    for role in {**old["inputs"], **new["inputs"]}:
        before_count, count = (len(one["inputs"].get(role, ())) for one in (old, new))
        if before_count != count:
            return f"{role!r} named {before_count} layers and names {count}"
    return None if old["shape"] == new["shape"] else f"its shape was {tuple(old['shape'])} and is {tuple(new['shape'])}"


def _shown(value: list[Any]) -> str:
    return show(value[0]) if value else "the default"
