"""A parameter that a user's function computes from the parameters of another layer."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from tflayers.errors import Error, in_option
from tflayers.layers.constants import dims_of
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data
from tflayers.users_code import run_users_code


class CustomParam(Builtin):
    """What the compiler puts beside a layer for `custom` in `reuse_params`. Its node has the parameters of `owner`."""

    takes = "none"
    stream_obstacle = None

    function: Callable[..., Any] = option("The user's function.")
    name: str = option("The parameter that it replaces.")
    shape: tuple[int, ...] = option("That parameter's shape.")
    owner: str | None = option("The path of the `reuse_layer`.", recorded=False)

    def infer(self, ctx: InferContext) -> Data:
        return Data(ctx.path, dims_of(ctx, self.shape))

    def mixes_batch(self, out: Data) -> bool:
        return False

    def build(self, ctx: BuildContext) -> tf.Tensor:
        params = {name.removeprefix("rec/"): ctx.param(name) for name in ctx.param_names}
        arguments = {
            "reuse_layer": self.owner and SimpleNamespace(name=self.owner, params=params),
            "base_layer": SimpleNamespace(name=ctx.path),
            "name": self.name,
            "full_name": f"{ctx.path}/{self.name}",
            "shape": self.shape,
            "dtype": tf.float32,
            "getter": _getter,
        }
        with in_option("reuse_params"):
            result = run_users_code("'custom'", lambda: tf.convert_to_tensor(self.function(**arguments), tf.float32))
            if not result.shape.is_compatible_with(self.shape):
                raise Error(f"'custom' gives the shape {result.shape}, but {self.name!r} has {self.shape}")
        return result


def _getter(*_: object, **__: object) -> NoReturn:
    raise Error("'getter' cannot create a parameter. Write a variable layer, and name it in 'layer_output'.")
