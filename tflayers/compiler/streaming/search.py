"""Which frames a stream's greedy search reads, or the reason why a layer has no such search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tflayers.compiler.plan import Plan, Port
from tflayers.compiler.streaming.plan import StreamPlan, plan_stream
from tflayers.compiler.transducer import transducers_of
from tflayers.compiler.transducer_search import plan_transducer_search
from tflayers.errors import Error, listing


def searched_frames(plan: Plan, layer: str) -> Sequence[Port]:
    """CTC's scores, or the encoder's side of a transducer's joiner."""
    plan.port(layer)
    if layer in transducers_of(plan):
        search = plan_transducer_search(plan, layer)
        if search.context is None:
            raise Error(
                f"the transducer {layer!r} cannot stream: its predictor keeps every label. Use one that reads the "
                "last few labels, or an LSTM."
            )
        if keys := plan.needed_inputs(search.shared):
            raise Error(f"the transducer {layer!r} cannot stream: give {listing(keys)} to its encoder alone.")
        return search.parts.encoder
    for objective in plan.objectives:
        if objective.path == layer and (topology := objective.loss.topology) and topology.merges_repeats:
            return objective.ports[:1]
    raise Error(
        f"{layer!r} has no search that streams. Name a layer with the loss 'ctc' or 'transducer' with --layer, or "
        "stream the encoder without a search."
    )


def plan_search_stream(plan: Plan, layer: str) -> StreamPlan:
    ports = {f"{layer}/{n}" if n else layer: port for n, port in enumerate(searched_frames(plan, layer))}
    stream = plan_stream(replace(plan, ports=ports), list(ports))
    if len({stream.flows.of[port].timing for port in ports.values()}) > 1:
        raise Error(f"the search of {layer!r} reads layers with different look-ahead. Join them in one layer.")
    return stream
