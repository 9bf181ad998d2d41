"""Puts a function between a parameter and the module that reads it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tflayers.errors import show
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor
from tflayers.frontend.hooks import Handle, change_attribute, changes_of
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


@dataclass(frozen=True, eq=False)
class _Parametrization:
    function: Callable[..., Tensor] | None  # None where a module has taken the parameter's place

    def __call__(self, _: Module, stored: Any) -> Any:
        return stored() if self.function is None else self.function(stored)


def register_parametrization(
    module: M, param_name: str, parametrization: Callable[..., Tensor], *, keep_existing_param: bool = True
) -> M:
    """Each read of that attribute gives `parametrization(parameter)`. The parameter keeps its name.

    Without `keep_existing_param`, the parametrization is a module that takes the parameter's place and name, and each
    read calls it without arguments.
    """
    if not isinstance(module, Module) or not isinstance(vars(module).get(param_name), Parameter):
        names = [name for name, _ in module.named_parameters(recurse=False)] if isinstance(module, Module) else []
        raise user_error(f"{module!r} has no parameter {param_name!r}. Its own are {names}.")
    if not callable(parametrization):
        raise user_error(f"'parametrization' must be a function or a module, not {show(parametrization)}")
    if not (keep := checked("keep_existing_param", keep_existing_param, bool)):
        vars(module)[param_name] = parametrization
    elif isinstance(parametrization, Module) and list(parametrization.parameters()):
        raise user_error("a parametrization with parameters of its own needs keep_existing_param=False")
    change_attribute(module, param_name, _Parametrization(parametrization if keep else None), prepend=not keep)
    return module


def _registered(module: Module, name: str) -> list[_Parametrization]:
    return [change for change in changes_of(module, name) if isinstance(change, _Parametrization)]


def is_parametrized(module: Module, param_name: str | None = None) -> bool:
    """Whether that attribute has a parametrization, or by default any."""
    return any(_registered(module, name) for name in (vars(module) if param_name is None else [param_name]))


def remove_parametrization(module: M, param_name: str) -> M:
    """The attribute gives the parameter itself again."""
    if not (registered := _registered(module, param_name)) or any(one.function is None for one in registered):
        raise user_error(f"{param_name!r} of {module!r} has no parametrization that keeps the parameter")
    for one in registered:
        Handle(module, param_name, one).remove()
    return module
