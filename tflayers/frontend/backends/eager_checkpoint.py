"""Gradient checkpointing on the eager backend: PyTorch's calls are recorded, and replayed in the backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tflayers.frontend.core.errors import user_error

_IN_PLACE = ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__imod__", "__ifloordiv__")


class _Argument(NamedTuple):
    source: int | torch.Tensor  # the number of an earlier result, or a tensor from outside the scope
    requires_grad: bool


class _GeneratorState(NamedTuple):
    state: torch.Tensor


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    grad_enabled: bool


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    return type(value)(_mapped(item, function) for item in value) if type(value) in (list, tuple) else function(value)


def _tensors(result: Any) -> list[torch.Tensor]:
    return [x for x in (result if isinstance(result, list | tuple) else [result]) if isinstance(x, torch.Tensor)]


class CheckpointTape(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """What a recorded call would save for its gradient is replaced by a number: its place among all such tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._calls, self._random_state = list[_Call](), torch.get_rng_state()
        self._results: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # by id
        self._num_results = self._num_saved = 0
        self._replayed: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "grad", "requires_grad_"):
            return func(*args, **kwargs)
        arguments = _mapped((args, kwargs), self._recorded)
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if in_place and args and isinstance(args[0], torch.Tensor) and self._number_of(args[0]) is None:
            raise user_error(f"{name} changes a tensor from outside rf.gradient_checkpoint_scope in place. Copy it.")
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            result = func(*args, **kwargs)
        if _tensors(result) or in_place:
            self._calls.append(_Call(func, arguments, torch.is_grad_enabled()))
        for y in _tensors(result):
            if not any(y is x for x in args):  # as from `to`: a tensor from outside stays one
                self._results[id(y)] = weakref.ref(y), self._num_results
            self._num_results += 1
        return result

    def _number_of(self, x: torch.Tensor) -> int | None:
        known = self._results.get(id(x))
        return known[1] if known and known[0]() is x else None

    def _recorded(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _Argument(
                value.detach() if (number := self._number_of(value)) is None else number, value.requires_grad
            )
        return _GeneratorState(value.get_state()) if isinstance(value, torch.Generator) else value

    def _pack(self, _: torch.Tensor) -> int:
        self._num_saved += 1
        return self._num_saved - 1

    def _unpack(self, number: int) -> torch.Tensor:
        if number not in self._replayed:
            self._replayed = dict(enumerate(self._replay()))
        return self._replayed.pop(number)

    def _replay(self) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        saved: list[torch.Tensor] = []

        def restored(value: Any) -> Any:
            if isinstance(value, _Argument):
                x = results[value.source] if isinstance(value.source, int) else value.source
                return x if x.requires_grad == value.requires_grad else x.detach().requires_grad_(value.requires_grad)
            return torch.Generator().set_state(value.state) if isinstance(value, _GeneratorState) else value

        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x)
        with torch.random.fork_rng(devices=[]), hooks:
            torch.set_rng_state(self._random_state)
            for call in self._calls:
                args, kwargs = _mapped(call.arguments, restored)
                with torch.set_grad_enabled(call.grad_enabled):
                    results += _tensors(call.function(*args, **kwargs))
        return saved
