"""The layers that a command takes if the user names none."""

from __future__ import annotations

from collections.abc import Mapping

from tflayers.compiler.transducer import transducers_of
from tflayers.config.loading import Config
from tflayers.decoding.search import gives_labels
from tflayers.errors import Error, listing


def output_layers(config: Config) -> list[str]:
    """The layer "output" and those with `is_output_layer`. Without any, the layers that have a loss."""
    network = config.settings.network if isinstance(config.settings.network, Mapping) else {}
    marked = [name for name, entry in network.items() if isinstance(entry, Mapping) and entry.get("is_output_layer")]
    marked = [name for name in marked if config.settings.get_model is None or network[name]["class"] != "variable"]
    names = [name for name in dict.fromkeys(["output", *marked]) if name in config.plan.ports]
    return names or [objective.path for objective in config.plan.objectives]


def main_output(config: Config) -> str:
    names = output_layers(config)
    if "output" not in names and len(names) > 1:
        raise Error(f"the network has no layer 'output'. Choose one of {listing(names)} with --layer.")
    return names[0] if names else "output"


def searched_layer(config: Config) -> str:
    name, plan = config.settings.search_output_layer, config.search_plan
    if name == "output" and config.settings.get_model is not None:
        # A model's transducer or CTC loss is a layer apart from its outputs.
        searchable = list(transducers_of(plan)) or [one.path for one in plan.objectives if one.loss.topology]
        if len(searchable) == 1 and not (name in plan.ports and gives_labels(plan, plan.port(name))):
            return searchable[0]
    return main_output(config) if name == "output" and name not in plan.ports else name
