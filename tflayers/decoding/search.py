"""Each sequence's best label sequences, from a loop's beam or from CTC scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.decoding.ctc import CtcBeamSearch, CtcGreedy
from tflayers.decoding.decoder import Hypothesis
from tflayers.errors import Error, listing
from tflayers.layers.concat import CopyLayer
from tflayers.layers.losses.ctc import DEFAULT_CTC_BEAM, Ctc, CtcLabels
from tflayers.layers.search import BestHypothesis
from tflayers.options import PositiveInt, convert_option
from tflayers.runtime.batch import Array, Batch
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork


def gives_labels(plan: Plan, port: Port) -> bool:
    return plan.template(port).sparse and plan.template(port).shape == (None,)


class Search:
    """How to get hypotheses for one layer of a plan for search. It needs no TensorFlow until it runs."""

    def __init__(self, plan: Plan, layer: str, beam_size: int | None = None, *, greedy: bool = False) -> None:
        """With `greedy`, CTC takes the best path."""
        self.layer, self.port, self._plan, self._greedy = layer, plan.port(layer), plan, greedy
        self._ctc = next((one for one in plan.objectives if one.path == layer and isinstance(one.loss, Ctc)), None)
        self._beam_size = convert_option("beam_size", beam_size, PositiveInt | None)
        node = plan.nodes[self.port.node]
        while isinstance(node.layer, CopyLayer) and node.beam is None:
            node = plan.nodes[node.sources[0].node]
        self._per_label = isinstance(node.layer, BestHypothesis) and node.layer.length_normalization
        if self._ctc is not None:
            if isinstance(self._ctc.loss, Ctc) and not self._ctc.loss.merges_repeats:
                raise Error(f"layer {layer!r}: search needs 'ctc_merge_repeated'")
            self.port = self._ctc.logits or self._ctc.output
            return
        self.port = node.sources[0] if isinstance(node.layer, BestHypothesis) else self.port
        self._has_beam = plan.nodes[self.port.node].beam is not None
        if not gives_labels(plan, self.port):
            raise Error(
                f"the layer {layer!r} {plan.template(self.port)} gives no hypotheses. Search needs a sequence of "
                "labels, such as those of a rec layer with a choice, or a layer with the loss 'ctc'."
            )
        if beam_size is not None and not self._has_beam:
            raise Error(f"{layer!r} gives its labels itself, so there is no beam to set")
        if beam_size is not None:
            raise Error(f"the beam of {layer!r} is the option 'beam_size' of its choice. Set it there.")

    def target_key(self, default: str) -> str:
        """The data key whose labels it finds."""
        targets, loop = self._plan.targets, self._plan.nodes[self.port.node].beam or ""
        return targets.get(self.layer, targets.get(loop, default)) or ""

    @property
    def end_label(self) -> int | None:
        return self._plan.end_label(self.port)

    def finish(self, lowering: Lowering) -> object:
        return lowering.result(self.port) if self._ctc or not self._has_beam else lowering.hypotheses(self.port)

    def read(self, arrays: Any, size: int) -> list[list[Hypothesis]]:
        """For each of `size` sequences, its hypotheses from the best down."""
        if self._ctc is not None:
            return [self._from_ctc(scores[:length]) for scores, length in zip(*arrays, strict=True)]
        if not self._has_beam:
            return [[Hypothesis(row[:length].tolist(), 0.0)] for row, length in zip(*arrays, strict=True)]
        (labels, lengths), scores, cut_off = arrays
        scores = scores / np.maximum(lengths, 1) if self._per_label else scores
        found = [
            Hypothesis(row[:length].tolist(), float(score), bool(cut))
            for row, length, score, cut in zip(labels, lengths, scores, cut_off, strict=True)
        ]
        beam = len(found) // size
        beams = ([one for one in found[at : at + beam] if one.score != -math.inf] for at in range(0, len(found), beam))
        return [sorted(hypotheses, key=lambda one: -(one.score or 0)) for hypotheses in beams]

    def _from_ctc(self, scores: Array) -> list[Hypothesis]:
        assert self._ctc is not None and isinstance(self._ctc.loss, Ctc)
        if self._ctc.logits is None and not self._ctc.loss.output_in_log_space:
            scores = np.log(np.maximum(scores, 1e-20))
        log_probs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        decoder = CtcGreedy() if self._greedy else CtcBeamSearch(beam_size=self._beam_size or DEFAULT_CTC_BEAM)
        return decoder.decode([{"log_probs": log_probs}])[0]


def search_batch(net: CompiledNetwork, search: Search, batch: Batch) -> list[list[Hypothesis]]:
    if not batch.size:
        return []
    program = net.program(("search", search.layer, None), net.search_plan, [search.port], search.finish)
    return search.read(program(batch, net.noise_seed()), batch.size)


def with_decoded_ctc(plan: Plan, layers: Sequence[str], *, greedy: bool = False) -> Plan:
    """`plan`, in which each of `layers` that has the loss "ctc" stands for its labels."""
    decoded = {name: plan.ports[f"{name}/labels"] for name in layers if f"{name}/labels" in plan.ports}
    decoded = {name: port for name, port in decoded.items() if isinstance(plan.nodes[port.node].layer, CtcLabels)}
    ports = list(map(plan.port, layers))
    has_loop = any(plan.nodes[index].loop for index in plan.needed(ports))
    if not (decoded or has_loop or any(gives_labels(plan, port) for port in ports)):
        raise Error(f"there is nothing to search in {listing(layers)}: no loop, and no loss 'ctc'")
    if greedy and not decoded:
        raise Error(f"--greedy is for a layer with the loss 'ctc'. For {listing(layers)}, set 'beam_size' to 1.")
    nodes = list(plan.nodes)
    for port in decoded.values() if greedy else ():
        nodes[port.node] = replace(nodes[port.node], layer=CtcLabels(in_log_space=True, greedy=True))
    return replace(plan, nodes=tuple(nodes), ports={**plan.ports, **decoded})
