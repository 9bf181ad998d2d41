"""From a layer of a network to each sequence's hypotheses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.labels import same_labels
from tflayers.compiler.plan import Objective, Plan, Port
from tflayers.compiler.transducer import transducers_of
from tflayers.compiler.transducer_search import plan_transducer_search
from tflayers.config.settings.decoding import named
from tflayers.decoding.beam_search import BeamSearch
from tflayers.decoding.ctc import CtcBeamSearch
from tflayers.decoding.ctc_prefix import CtcPrefixScorer
from tflayers.decoding.decoder import Decoder, Hypothesis, run_decoder
from tflayers.decoding.loop_scorer import LoopScorer
from tflayers.decoding.network_transducer import NetworkTransducer
from tflayers.decoding.scorer import Array, Scorers, Seqs, checked_scorers, log_softmax
from tflayers.decoding.transducer import TransducerBeamSearch
from tflayers.errors import Error, listing, located, show
from tflayers.layers.loop import Stacked
from tflayers.layers.losses.base import DecodedLabels
from tflayers.layers.nbest import NBestLayer
from tflayers.layers.search import BestHypothesis, ChoiceLayer
from tflayers.options import PositiveInt, convert_option
from tflayers.runtime.batch import Batch
from tflayers.runtime.loops.stepwise import StepwiseLoop
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.transducer_stepwise import StepwiseTransducer


def make_search(
    plan: Plan,
    layer: str,
    beam_size: int | None = None,
    scorers: Scorers = (),
    decoder: Decoder | None = None,
    *,
    ctc_weight: float | None = None,
) -> Search:
    """For a layer of a plan for search. It needs no TensorFlow until it runs."""
    port, scorers = plan.port(layer), checked_scorers(scorers)
    beam_size = convert_option("beam_size", beam_size, PositiveInt | None)
    if not isinstance(decoder, Decoder | None):
        raise Error(f"'decoder' must be a Decoder, such as CtcGreedy(), not {show(decoder)}")
    if decoder is not None and beam_size is not None:
        raise Error("give 'decoder' or 'beam_size', not both. The decoder has its own beam.")
    if layer in transducers_of(plan):
        if ctc_weight is not None:
            raise Error(f"{named('ctc_weight')} is for an attention decoder, and {layer!r} is a transducer.")
        return TransducerSearch(plan, layer, beam_size, scorers, decoder)
    if objective := frame_objective(plan, layer):
        if ctc_weight is not None:
            raise Error(f"{named('ctc_weight')} is for an attention decoder, and {layer!r} is CTC alone. Leave it out.")
        with located(f"layer {layer!r}"):
            return _FrameSearch(plan, objective, beam_size, scorers, decoder)
    if not gives_labels(plan, port):
        raise Error(
            f"the layer {layer!r} {plan.template(port)} gives no hypotheses. Search needs a sequence of "
            "labels, such as those of a rec layer with a choice, or a layer with the loss 'ctc' or 'transducer'."
        )
    has_beam = plan.nodes[hypotheses_of(plan, port).node].beam is not None
    if beam_size or scorers or decoder or ctc_weight is not None:
        if not has_beam:
            raise Error(f"{layer!r} gives its labels itself, so there is no beam to set and no scorer to add")
        with located(f"layer {layer!r}"):
            return _StepwiseBeam(plan, layer, beam_size, scorers, decoder, ctc_weight)
    if has_beam:
        return _CompiledBeam(plan, layer)
    is_marked = isinstance(plan.nodes[plan.origin(port).node].layer, NBestLayer)
    return _MarkedBeam(plan, layer) if is_marked else Search(plan, layer)


def frame_objective(plan: Plan, layer: str) -> Objective | None:
    """The layer's loss, if that spells labels frame by frame as CTC does."""
    return next((one for one in plan.objectives if one.path == layer and one.loss.topology), None)


def ctc_beside(plan: Plan, layer: str) -> Objective | None:
    """The CTC loss on the target of the attention decoder `layer`. Of several, it is the one after the most layers."""
    search = Search(plan, layer)
    key, classes = search.target_key(""), plan.template(search.port).dim or 0

    def fits(objective: Objective) -> bool:
        topology, target = objective.loss.topology, objective.target
        if not (topology and topology.merges_repeats and target) or search.end_label is None:
            return False
        # Only one of the two may have a class for the end label or the blank. Modules do not name their target.
        is_alike = abs((plan.template(objective.output).dim or 0) - classes) <= 1
        return is_alike and (not key or key in plan.needed_inputs([target]))

    return max(filter(fits, plan.objectives), key=lambda one: len(plan.needed([one.output])), default=None)


def gives_labels(plan: Plan, port: Port) -> bool:
    return plan.template(port).sparse and plan.template(port).shape == (None,)


def hypotheses_of(plan: Plan, port: Port) -> Port:
    """The source of the `decide` at `port`. For any other layer, `port` itself."""
    node = plan.nodes[plan.origin(port).node]
    return node.sources[0] if isinstance(node.layer, BestHypothesis) else port


def frame_log_probs(objective: Objective, scores: Array, *, normalise: bool = True) -> Array:
    """From the values at the first port of a loss that has a topology: (..., classes)."""
    assert objective.loss.topology is not None
    scores = scores.astype(np.float64)
    if objective.logits is None and not objective.loss.topology.in_log_space:
        scores = np.log(np.maximum(scores, 1e-20))
    return log_softmax(scores) if normalise else scores


def _by_sequence(objective: Objective, arrays: Sequence[Array]) -> list[Array]:
    """The log-probabilities of each sequence, from the padded scores and their lengths."""
    scores, *lengths = arrays  # a static time axis has no lengths
    rows = [row[:length] for row, length in zip(scores, *lengths, strict=True)] if lengths else scores
    return [frame_log_probs(objective, one) for one in rows]


class Search:
    """Reads a layer that gives one sequence of labels, which has no score. Subclasses read other layers."""

    is_stepwise = False
    """Whether it calls the network from Python, step by step."""

    def __init__(self, plan: Plan, layer: str) -> None:
        self.layer, self._plan = layer, plan
        self.port = hypotheses_of(plan, plan.port(layer))
        self.score_names = ["model"]  # of a hypothesis's `scores`

    def target_key(self, default: str) -> str:
        """The data key whose labels it finds."""
        targets, loop = self._plan.targets, self._plan.nodes[self.port.node].beam or ""
        return targets.get(self.layer, targets.get(loop, default)) or ""

    @property
    def ports(self) -> list[Port]:
        """All that it reads."""
        return [self.port]

    @property
    def choice_beam(self) -> int | None:
        """The `beam_size` of the loop's choice, if the layer has one."""
        loop = self._plan.loops.get(self._plan.nodes[self.port.node].beam or "")
        choice = None if loop is None or loop.choice is None else self._plan.nodes[loop.choice].layer
        return choice.beam_size if isinstance(choice, ChoiceLayer) else None

    @property
    def end_label(self) -> int | None:
        return self._plan.end_label(self.port)

    def run(self, net: CompiledNetwork, batch: Batch, seqs: Seqs) -> list[list[Hypothesis]]:
        """For each of `seqs`, which `batch` holds, its hypotheses from the best down."""
        return self.read(self.encode(net, batch), seqs) if batch.size else []

    def encode(self, net: CompiledNetwork, batch: Batch) -> Any:
        """Runs what no scorer and no weight changes. `read` takes the result, any number of times."""
        return net.program(("search", self.layer), self._plan, [self.port], self.finish)(batch, net.next_seed())

    def ctc_scores(self, encoded: Any) -> Sequence[Array] | None:
        """The CTC layer's padded scores and their lengths, if `encode` has computed them."""
        return None

    def scored_classes(self) -> tuple[int, int]:
        """The number of columns that a scorer must give, and the column for the end of the sentence."""
        if self._plan.nodes[self.port.node].beam is None:
            raise Error(f"{self.layer!r} gives its labels itself, so there is no scorer to add")
        if self.end_label is None:
            raise Error(f"the loop of {self.layer!r} has no end label, so no sentence ends. Give it a layer 'end'.")
        return self._plan.template(self.port).dim or 0, self.end_label

    def finish(self, lowering: Lowering) -> object:
        """The tensors that `read` needs."""
        return lowering.result(self.port)

    def read(self, arrays: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        return [[Hypothesis(row[:length].tolist(), None)] for row, length in zip(*arrays, strict=True)]


class _FrameSearch(Search):
    """A decoder in NumPy, on the scores that a loss such as CTC reads."""

    def __init__(
        self, plan: Plan, objective: Objective, beam_size: int | None, scorers: Scorers, decoder: Decoder | None
    ) -> None:
        super().__init__(plan, objective.path)
        self.port, self._objective, self._scorers = objective.logits or objective.output, objective, scorers
        topology = objective.loss.topology
        assert topology is not None
        if not topology.merges_repeats:
            raise Error("search needs 'ctc_merge_repeated'")
        self._blank = topology.blank
        self._decoder = decoder or CtcBeamSearch(**{"beam_size": beam_size} if beam_size else {})

    def ctc_scores(self, encoded: Any) -> Sequence[Array]:
        return list(encoded)

    def scored_classes(self) -> tuple[int, int]:
        classes = self._plan.template(self._objective.output).dim or 1
        return classes, self._blank % classes

    def read(self, arrays: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        log_probs = _by_sequence(self._objective, arrays)
        seqs = [{**seq, "log_probs": one, "blank": self._blank} for seq, one in zip(seqs, log_probs, strict=True)]
        return run_decoder(self._decoder, seqs, self._scorers)


class TransducerSearch(Search):
    """A decoder in NumPy, which calls the network's predictor and joiner."""

    is_stepwise = True

    def __init__(
        self, plan: Plan, layer: str, beam_size: int | None, scorers: Scorers, decoder: Decoder | None
    ) -> None:
        super().__init__(plan, layer)
        self._search, self._scorers = plan_transducer_search(plan, layer), scorers
        self.port = self._search.parts.encoder[0]
        self._decoder = decoder or TransducerBeamSearch(**{"beam_size": beam_size} if beam_size else {})

    def target_key(self, default: str) -> str:
        return self._search.key

    @property
    def ports(self) -> list[Port]:
        return list(self._search.inputs)

    def scored_classes(self) -> tuple[int, int]:
        return self._plan.template(self._search.parts.logits).dim or 1, self._search.blank

    def encode(self, net: CompiledNetwork, batch: Batch) -> StepwiseTransducer:
        return StepwiseTransducer(net, self._plan, self._search, batch)

    def read(self, model: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        return run_decoder(self._decoder, NetworkTransducer(model, self._search).prepared(seqs), self._scorers)


class _CompiledBeam(Search):
    """The beam search that a loop runs in the graph."""

    def finish(self, lowering: Lowering) -> object:
        return lowering.hypotheses(self.port)

    def read(self, arrays: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        (labels, lengths), scores, cut_off = arrays
        found = [
            Hypothesis(row[:length].tolist(), float(score), bool(cut), (float(score),))
            for row, length, score, cut in zip(labels, lengths, scores, cut_off, strict=True)
        ]
        beam = len(found) // len(seqs)
        return [self._decided(found[at : at + beam]) for at in range(0, len(found), beam)]

    def _decided(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Ranked as the layer ranks them, which may be a `decide` that divides by the length."""
        layer = self._plan.nodes[self._plan.origin(self._plan.port(self.layer)).node].layer
        if isinstance(layer, BestHypothesis) and layer.length_normalization:
            hypotheses = [_divided(one, max(len(one.labels), 1)) for one in hypotheses]
        return _ranked(hypotheses)


class _StepwiseBeam(_CompiledBeam):
    """A decoder in NumPy, with the loop as its first scorer. In joint decoding, CTC is the second."""

    is_stepwise = True

    def __init__(
        self,
        plan: Plan,
        layer: str,
        beam_size: int | None,
        scorers: Scorers,
        decoder: Decoder | None,
        ctc_weight: float | None,
    ) -> None:
        super().__init__(plan, layer)
        self._loop, self._scorers = plan.loops[plan.nodes[self.port.node].beam or ""], scorers
        choice = self._checked_choice()
        self._ctc: Objective | None = None
        self._weight = 1.0  # of the attention decoder
        if ctc_weight is not None:
            self._add_ctc(ctc_weight)
        self._decoder = decoder or BeamSearch(
            beam_size=beam_size or choice.beam_size,
            end_label=self.end_label,
            length_normalization=choice.length_normalization,
            include_end=self._loop.include_eos,
        )

    def _add_ctc(self, weight: float) -> None:
        with located(named("ctc_weight")):
            classes, end = self.scored_classes()
            if not (objective := ctc_beside(self._plan, self.layer)):
                raise Error(
                    "joint decoding needs a layer with the loss 'ctc' on the decoder's target, and the network has "
                    "none. Add one to the encoder and train with it, or leave the weight out."
                )
        if weight and objective.loss.topology:
            self._ctc, self._weight = objective, 1 - weight
            self._scorers = [(CtcPrefixScorer(classes, end, objective.loss.topology.blank), weight), *self._scorers]
            self.score_names.append("ctc")

    def _checked_choice(self) -> ChoiceLayer:
        plan, loop, labels = self._plan, self._loop, Port(self._loop.choice or 0)
        choice, stacked = plan.nodes[labels.node].layer, plan.nodes[same_labels(plan, self.port).node]
        compared = loop.end and plan.nodes[plan.origin(loop.end).node].sources[:1]
        assert isinstance(choice, ChoiceLayer)
        in_graph = ("cheating", "keep_beams", "custom_score_combine", "random_sample_scale", "base_beam_score_scale")
        if used := [name for name in in_graph if (vars(choice)[name] or 0) != (choice.fields[name].default or 0)]:
            problem = f"its choice has the option {used[0]!r}"
        elif len(loop.choices) > 1 or loop.scores or choice.takes != "joined" or plan.template(labels).dim is None:
            problem = "its loop chooses more than one label of a vocabulary in each step"
        elif loop.within:
            problem = f"it goes on from the hypotheses of {loop.within!r}"
        elif not isinstance(stacked.layer, Stacked) or same_labels(plan, stacked.sources[0]) != labels:
            problem = "other layers come between it and the labels of its choice"
        elif loop.end and (self.end_label is None or not compared or same_labels(plan, compared[0]) != labels):
            problem = "its loop does not end by comparing the choice's label with a number"
        else:
            return choice
        raise Error(
            f"only the search in the graph can run it, because {problem}. Give no scorers, no decoder and no beam: "
            "the beam is the option 'beam_size' of the choice."
        )

    @property
    def ports(self) -> list[Port]:
        return [self.port, *([self._ctc.logits or self._ctc.output] if self._ctc else [])]

    def encode(self, net: CompiledNetwork, batch: Batch) -> StepwiseLoop:
        return StepwiseLoop(net, self.port, batch, tuple(self.ports[1:]))

    def ctc_scores(self, encoded: StepwiseLoop) -> Sequence[Array] | None:
        return encoded.beside[0] if self._ctc else None

    def read(self, loop: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        seqs = (model := LoopScorer(loop)).prepared(seqs)
        if self._ctc:
            log_probs = _by_sequence(self._ctc, loop.beside[0])
            seqs = [{**seq, "log_probs": one} for seq, one in zip(seqs, log_probs, strict=True)]
        return list(map(self._decided, run_decoder(self._decoder, seqs, [(model, self._weight), *self._scorers])))


class _MarkedBeam(Search):
    """The hypotheses and scores of a search that the user wrote, as an `nbest` layer gets them."""

    def finish(self, lowering: Lowering) -> object:
        node = self._plan.origin(self.port).node
        return [lowering.result(Port(node, part))[0] for part in ("labels", "lengths", "scores")]

    def read(self, arrays: Any, seqs: Seqs) -> list[list[Hypothesis]]:
        def hypothesis(labels: Array, length: int, score: float) -> Hypothesis:
            return Hypothesis(labels[:length].tolist(), float(score), False, (float(score),))

        return [_ranked(list(map(hypothesis, *beam))) for beam in zip(*arrays, strict=True)]


def _divided(hypothesis: Hypothesis, divisor: int) -> Hypothesis:
    scores = tuple(score / divisor for score in hypothesis.scores)
    return hypothesis._replace(score=hypothesis.score and hypothesis.score / divisor, scores=scores)


def _ranked(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    """A score of -inf marks a place in the beam that was never filled."""
    return sorted((one for one in hypotheses if one.score != -math.inf), key=lambda one: -(one.score or 0))


def with_decoded_labels(plan: Plan, layers: Sequence[str], *, greedy: bool = False) -> Plan:
    """`plan`, in which each of `layers` whose loss can be searched in the graph stands for its labels."""
    for name in transducers_of(plan).keys() & set(layers):
        plan_transducer_search(plan, name)  # for its error
    decoded = {name: plan.ports[f"{name}/labels"] for name in layers if f"{name}/labels" in plan.ports}
    decoded = {name: port for name, port in decoded.items() if isinstance(plan.nodes[port.node].layer, DecodedLabels)}
    ports = list(map(plan.port, layers))
    has_loop = any(plan.nodes[index].loop for index in plan.needed(ports))
    if not (decoded or has_loop or any(gives_labels(plan, port) for port in ports)):
        raise Error(f"there is nothing to search in {listing(layers)}: no loop, and no loss 'ctc' or 'transducer'")
    if greedy and not decoded:
        raise Error(f"--greedy is for a layer with the loss 'ctc'. For {listing(layers)}, set 'beam_size' to 1.")
    nodes = list(plan.nodes)
    for port in decoded.values() if greedy else ():
        layer: Any = nodes[port.node].layer
        nodes[port.node] = replace(nodes[port.node], layer=type(layer)(**vars(layer) | {"greedy": True}))
    return replace(plan, nodes=tuple(nodes), ports={**plan.ports, **decoded})
