"""The setting `pretrain`: the networks that come before the final one, and how long each is trained."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from tflayers.errors import Error, located, show
from tflayers.options import Count, Options, convert_option, option
from tflayers.users_code import run_users_code

CopyMode: TypeAlias = Literal["ifpossible", "subset", "reset"]
Algorithm: TypeAlias = Callable[..., Any] | Literal["from_output", "from_input", "no_network_modifications"]

_MAX_STEPS = 1000
_STACKABLE = ("conv", "forward", "hidden", "linear", "rec", "softmax")


class WrapEpochValue:
    """Stands in a network for a value that `func(epoch=...)` gives anew for each epoch."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func

    def get_value(self, epoch: int) -> Any:
        return self.func(epoch=epoch)

    def __repr__(self) -> str:
        return "WrapEpochValue(...), which needs the setting 'pretrain' or 'get_network'"


class Repeated(Options):
    default: Count = option("The number of epochs for each step.", default=1)
    final: Count | None = option("The number of epochs for the last step.", default=None)


Repetitions: TypeAlias = Count | tuple[Count, ...] | Repeated


class Pretrain(Options):
    """The steps of pretraining. The last step is `network` itself."""

    unsupported = ("greedy", "network_init_args", "original_network_json")

    construction_algo: Algorithm | None = option(
        "A function `f(idx, net_dict)` that gets a copy of `network`, and returns the network for step `idx`, or "
        'None when there are no more steps. "from_output" (the default) and "from_input" grow a plain stack of '
        "layers, one level at a time.",
        default=None,
    )
    repetitions: Repetitions | None = option(
        "The number of epochs for each step: one number, a list whose last number also applies to the remaining "
        'steps, or `{"default": 1, "final": 2}`. A network\'s entry `#repetition` overrides it.',
        default=None,
    )
    copy_param_mode: CopyMode | None = option(
        'What happens to a parameter whose shape changes. "ifpossible" (the default) initializes it again, and '
        '"subset" keeps the part that fits. "reset" initializes all parameters again. A network\'s entry '
        "`#copy_param_mode` overrides it.",
        default=None,
    )
    copy_output_layer: Literal[True, "ifpossible"] | None = option(
        "Accepted for RETURNN's configs. The output layer's parameters are always carried over like the others.",
        default=None,
    )
    output_layers: tuple[str, ...] = option(
        'The layer at the top of the stack that "from_output" or "from_input" grows.', default=("output",)
    )
    input_layers: tuple[str, ...] = option("The data keys at the bottom of that stack.", default=("data",))


class Pretraining:
    def __init__(self, network: Mapping[str, Any], how: Pretrain, algorithm: Algorithm, repeat: Repetitions) -> None:
        if len(how.output_layers) > 1 and algorithm in ("from_output", "from_input"):
            raise Error(
                f"{algorithm!r} takes one of 'output_layers'. For more, give a function as 'construction_algo'."
            )
        if callable(algorithm):
            steps = [*_constructed(network, algorithm), network]
        elif algorithm == "no_network_modifications":
            steps = [network]
        else:
            with located(f"construction_algo {algorithm!r}"):
                steps = [*_grown(network, how, by_name=algorithm == "from_output"), network]
        counts = [
            convert_option("#repetition", step.get("#repetition", count), Count, "the entry")
            for step, count in zip(steps, _counts(repeat, len(steps)), strict=True)
        ]
        self._steps, self._ends = steps, list(itertools.accumulate(counts))
        self.epochs: int = self._ends[-1]

    def network(self, epoch: int) -> Mapping[str, Any]:
        return self._steps[bisect.bisect_left(self._ends, epoch)]


def copied(value: Any, epoch: int | None = None) -> Any:
    """A copy of the dicts and lists in `value`. With an epoch, each `WrapEpochValue` becomes its value."""
    copies: dict[int, Any] = {}

    def copy(part: Any) -> Any:
        if isinstance(part, WrapEpochValue) and epoch is not None:
            return copied(run_users_code("a WrapEpochValue", lambda: part.get_value(epoch)), epoch)
        if not isinstance(part, dict) and type(part) not in (list, tuple):
            return part
        if id(part) not in copies:  # a dict that two layers share stays shared
            is_dict = isinstance(part, dict)
            copies[id(part)] = {key: copy(one) for key, one in part.items()} if is_dict else type(part)(map(copy, part))
        return copies[id(part)]

    try:
        return copy(value)
    except RecursionError:
        raise Error("the network holds itself, or is nested too deep") from None


def _constructed(network: Mapping[str, Any], algorithm: Callable[..., Any]) -> Iterator[Mapping[str, Any]]:
    for index in range(_MAX_STEPS):
        what = f"construction_algo(idx={index})"
        step = run_users_code(what, lambda: algorithm(idx=index, net_dict=copied(network)))  # noqa: B023
        if not step:
            return
        if not isinstance(step, Mapping):
            raise Error(f"{what} must return a network or None, not {show(step)}")
        yield copied(step)
    raise Error(f"construction_algo gives more than {_MAX_STEPS:,} steps. It must return None after the last.")


def _counts(repeat: Repetitions, steps: int) -> list[int]:
    if isinstance(repeat, Repeated):
        return [repeat.default] * (steps - 1) + [repeat.default if repeat.final is None else repeat.final]
    given = (repeat or 1,) if isinstance(repeat, int) else repeat or (1,)
    if len(given) > steps:
        raise Error(f"'repetitions' has {len(given)} numbers, but there are only {steps} steps. Shorten it.")
    return [*given, *[given[-1]] * (steps - len(given))]


def _grown(network: Mapping[str, Any], how: Pretrain, *, by_name: bool) -> Iterator[Mapping[str, Any]]:
    """The stack with its lowest level, then with two, and so on. The output reads the highest of them."""
    top, levels = how.output_layers[0] if how.output_layers else "output", list[list[str]]()
    level = [top]
    while set(level) != set(how.input_layers):
        sources = [_sources(network, name) for name in level]
        if any(set(one) != set(sources[0]) for one in sources) or len(levels) > len(network):
            raise _no_stack(level[0])
        levels.insert(0, level)
        level = sources[0]
    stacked = {name for level in levels for name in level}
    if outside := [name for name in network if name not in stacked and not str(name).startswith("#")]:
        raise _no_stack(outside[0])
    for depth in range(1, len(levels) - 1):
        dropped, highest = {name for level in levels[depth:] for name in level}, levels[depth - 1]
        lower = {name: layer for name, layer in network.items() if name not in dropped}
        yield lower | {top: {**network[top], "from": sorted(highest) if by_name else highest}}


def _sources(network: Mapping[str, Any], name: str) -> list[str]:
    layer = network.get(name)
    if not isinstance(layer, Mapping) or layer.get("class") not in _STACKABLE or isinstance(layer.get("unit"), Mapping):
        raise _no_stack(name)
    given = layer.get("from", "data")
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(one, str) for one in names):
        raise _no_stack(name)
    return names


def _no_stack(name: str) -> Error:
    return Error(
        "it is supported only for a stack of linear, conv and recurrent layers in which each level reads the one "
        f"below, and the layer {show(name)} does not fit that. Give a function as 'construction_algo'."
    )
