"""The `optimizer` setting. The updates themselves are in `tflayers.training.optimizers`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tflayers.errors import Error, listing, located, show
from tflayers.options import NonNegative, Options, Positive, Rate, convert_option, from_mapping, option


class Sgd(Options):
    """Stochastic gradient descent."""

    momentum: Rate = option("The share of the previous update that is added to the next.", default=0.0)
    nesterov: bool = option("Uses Nesterov momentum.", default=False)


class Adam(Options):
    """Adam."""

    beta1: Rate = option("The decay of the moving average of the gradient.", default=0.9)
    beta2: Rate = option("The decay of the moving average of the squared gradient.", default=0.999)
    epsilon: Positive = option(
        "Added to the square root of the second moment, to avoid division by zero. It is placed as in TensorFlow.",
        default=1e-8,
    )


class Nadam(Adam):
    """Adam with Nesterov momentum and a constant `beta1`, as in TensorFlow 1. It differs from Keras's Nadam."""


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: NonNegative = option(
        "Each update multiplies every parameter by 1 - `weight_decay` * learning rate.", default=0.01
    )


OPTIMIZERS: dict[str, type[Sgd | Adam]] = {"adam": Adam, "adamw": AdamW, "nadam": Nadam, "sgd": Sgd}
_OTHER_CLASS_NAMES = {"gradientdescent": "sgd", "momentum": "sgd"}
_OTHER_OPTION_NAMES = {"beta_1": "beta1", "beta_2": "beta2", "eps": "epsilon", "use_nesterov": "nesterov"}


def parse_optimizer(given: object, epsilon: float | None = None, momentum: float = 0.0) -> Sgd | Adam:
    """The others are the settings `optimizer_epsilon` and `momentum`, which the dict's own override."""
    with located("optimizer"):
        options = {"class": given} if isinstance(given, str) else given
        if not isinstance(options, Mapping) or not isinstance(options.get("class"), str):
            raise Error(f'give a dict such as {{"class": "adam"}}, not {show(given)}', value=given)
        name = options["class"].lower().removesuffix("optimizer")
        if (cls := OPTIMIZERS.get(_OTHER_CLASS_NAMES.get(name, name))) is None:
            raise Error(f"the class {show(options['class'])} is not supported. Choose from {listing(OPTIMIZERS)}.")
        _refuse_two_names(options)
        values = {_OTHER_OPTION_NAMES.get(key, key): value for key, value in options.items() if key != "class"}
        if issubclass(cls, Adam):
            if "betas" in values:
                values["beta1"], values["beta2"] = convert_option("betas", values.pop("betas"), tuple[Rate, Rate])
            if epsilon is not None:
                values.setdefault("epsilon", epsilon)
            if cls is not AdamW and "weight_decay" in values:
                raise Error(f"the class {name!r} has no option 'weight_decay'. Use 'adamw'.")
        else:
            values.setdefault("momentum", 0.0 if name == "gradientdescent" else momentum)  # RETURNN's has none
            if not values["momentum"] and (name == "momentum" or values.get("nesterov")):
                raise Error("it needs a 'momentum' above 0, such as 0.9. Without one, use the class 'sgd' alone.")
        return from_mapping(cls, values)


def _refuse_two_names(options: Iterable[str]) -> None:
    given: dict[str, str] = {}
    for key in options:
        for name in ("beta1", "beta2") if key == "betas" else (_OTHER_OPTION_NAMES.get(key, key),):
            if given.setdefault(name, key) != key:
                raise Error(f"{given[name]!r} and {key!r} both give {name!r}. Remove one.")
