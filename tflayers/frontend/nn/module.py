"""`Module`, and the modules that hold others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from tflayers.errors import show, suggest
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.structures import State
from tflayers.frontend.hooks import Handle, setup_post_hook_on_method
from tflayers.frontend.nn.parameter import Parameter
from tflayers.tensor import Dim


class Module:
    """Make parameters and modules as attributes in `__init__`, and compute in `__call__`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise user_error(f"{type(self).__name__} cannot be called, because it defines no __call__")

    def default_initial_state(self, *, batch_dims: Iterable[Dim]) -> State | None:
        """For a module that keeps state: the one before its first step."""
        return None

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    @returnn_arguments("memo")
    def named_modules(
        self, *, recurse: bool = True, include_self: bool = True, prefix: str = ""
    ) -> Iterator[tuple[str, Module]]:
        """Each once, by its shortest attribute path, which starts with `prefix`."""
        found: list[tuple[str, Module]] = [(prefix, self)]
        seen = {id(self)}
        for path, module in found:
            for name, child in module.named_children() if recurse or module is self else ():
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append((f"{path}.{name}" if path else name, child))
        return iter(found[not include_self :])

    def modules(self, *, recurse: bool = True, include_self: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(recurse=recurse, include_self=include_self))

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each once, by its shortest attribute path. That is its name in checkpoints."""
        seen = set()
        for path, module in self.named_modules() if recurse else [("", self)]:
            for name, value in vars(module).items():
                if isinstance(value, Parameter) and id(value) not in seen:
                    seen.add(id(value))
                    yield f"{path}.{name}" if path else name, value

    def parameters(self, *, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def get_deep(self, target: str) -> Any:
        """The attribute at a dotted path."""
        found: Any = self
        for name in target.split(".") if target else ():
            if not hasattr(found, name):
                raise user_error(f"{target!r}: {type(found).__name__} has no {name!r}. {suggest(name, vars(found))}")
            found = getattr(found, name)
        return found

    def set_deep(self, target: str, value: Any) -> None:
        owner, _, name = target.rpartition(".")
        setattr(self.get_deep(owner), name, value)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module, the inner ones first."""
        for module in reversed(list(self.modules())):
            fn(module)
        return self

    def register_forward_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> Handle:
        return setup_post_hook_on_method(self, "__call__", hook, prepend=prepend)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Functional(Module):
    """A function as a module. `attribs` become its attributes, so they can hold the modules that the function uses."""

    def __init__(self, func: Callable[..., Any], *, attribs: Mapping[str, Any] | None = None) -> None:
        self.func = func
        for name, value in (attribs or {}).items():
            setattr(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class ModuleList(Module):
    """Modules under the names 0, 1, 2, ..., or under the keys of a dict. Functions and parameters fit too."""

    def __init__(self, *modules: Any) -> None:
        self._keys: list[str] = []
        only = modules[0] if len(modules) == 1 else None
        if isinstance(only, Mapping | ModuleList):
            for key, module in only.items():
                self[str(key)] = module
        else:
            self.extend(only if isinstance(only, Iterable) else modules)

    def append(self, module: Any) -> Self:
        self[str(len(self))] = module
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def items(self) -> list[tuple[str, Any]]:
        return [(key, getattr(self, key)) for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self.items())

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(dict(self.items()[index]))
        return dict(self.items())[index] if isinstance(index, str) else getattr(self, self._keys[index])

    def __setitem__(self, index: int | str, module: Any) -> None:
        if not callable(module) and not isinstance(module, Parameter):
            raise user_error(f"{show(module)} is no module and no function")
        key = index if isinstance(index, str) else self._keys[index]
        if key not in self._keys:
            if hasattr(self, key):
                raise user_error(f"the name {key!r} is taken in {type(self).__name__}. Choose another.")
            self._keys.append(key)
        setattr(self, key, module if isinstance(module, Module | Parameter) else Functional(module))


class Sequential(ModuleList):
    """Calls each module on the result of the one before, with the same keyword arguments."""

    def __call__(self, inp: Any, *, collected_outputs: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        for name, module in self.items():
            inp = module(inp, **kwargs)
            if collected_outputs is not None:
                collected_outputs[name] = inp
        return inp


def sequential(source: Any, *modules: Any) -> Any:
    return Sequential(*modules)(source)


class ParameterList(ModuleList):
    """Parameters under the names 0, 1, 2, ..., or under the keys of a dict."""


def build_dict(cls: Callable[..., Any], **kwargs: Any) -> dict[str, Any]:
    """A class and some of its arguments, for an option that takes a module to make."""
    return {"class": cls, **kwargs}


def build_from_dict(d: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """An instance of the class in `d`. For a function, that function with the arguments bound."""
    options = dict(d)
    if not callable(make := options.pop("class", None)):
        raise user_error(f'"class" must be a class or a function, not {show(make)}. Use rf.build_dict.')
    if isinstance(make, type):
        return make(*args, **kwargs | options)
    return functools.partial(make, *args, **kwargs | options)
