"""Checks each loss against its layer and target, and finds the logits that it reads."""

from __future__ import annotations

from tflayers.compiler.layer_table import Ref
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Node, Objective, Port, origins
from tflayers.compiler.shape_inference import Inferred, ShapeInference
from tflayers.errors import Error, located
from tflayers.layers.activation import ActivationLayer
from tflayers.layers.combine import CombineLayer
from tflayers.layers.core.infer_context import InferContext, OutputHints
from tflayers.layers.core.layer import Identity, LayerRef
from tflayers.layers.linear import Weighted
from tflayers.layers.loop import Stacked
from tflayers.layers.losses.base import VALUE, Loss
from tflayers.layers.search import BestHypothesis, DecideLayer
from tflayers.tensor import batch_dim

_SEARCH_IN_TRAINING = "To search in training too, read the loop as 'extra.search:<its name>'."


def add_objective(templates: ShapeInference, parsed: ParsedEntry, result: Inferred, *, search: bool) -> None:
    """For an entry of a loop, the whole unit must have been added: its loss is taken outside, over all steps."""
    if parsed.loss is None:
        return
    output, target = templates.port(Ref(parsed.entry.path)), parsed.target and templates.port(parsed.target)
    loop = parsed.entry.scope.loop
    # Hypotheses have no loss, and outside search a `decide` only repeats its target.
    has_beam = templates.nodes[output.node].beam or (loop and templates.loops[loop.path].beam)
    if parsed.loss.scores_hypotheses:
        if has_beam and (earlier := templates.loops[has_beam].within):
            raise Error(f"the loss cannot score a search that goes on from {earlier!r}. Put a decide layer after that.")
        if has_beam:
            result.objective = _objective(templates, parsed, parsed.loss, result, output, target)
        elif search or not parsed.common.only_on_search:
            raise Error(f"the loss {parsed.loss.class_name!r} needs the hypotheses of a search. {_SEARCH_IN_TRAINING}")
    elif has_beam:
        # A second version of a decoder, made for searching, has the losses that train the first one.
        if not (search or parsed.entry.always_searches) and parsed.common.loss_factor:
            raise Error(
                f"a search during training leaves hypotheses here, which have no loss {parsed.loss.class_name!r}. "
                "Use the loss 'expected_loss', or put a decide layer before it."
            )
    elif not isinstance(parsed.layer, DecideLayer) or isinstance(templates.nodes[output.node].layer, BestHypothesis):
        try:
            result.objective = _objective(templates, parsed, parsed.loss, result, output, target)
        except Error as error:
            if parsed.common.loss_factor:
                raise
            result.warnings.append(f"{error} (Its loss_scale is 0, so the loss is left out.)")


def check_beam_readers(templates: ShapeInference) -> None:
    for node in templates.nodes:
        if node.layer and (places := node.layer.reads_beam):
            is_inside = node.loop is not None and templates.loops[node.loop].choice is not None
            if not (is_inside or (node.beam and node.loop is None)):
                raise Error(
                    f"{node.place}: its source has no hypotheses. Give it 'only_on_search'. {_SEARCH_IN_TRAINING}"
                )
            if not is_inside and "after" not in places:
                raise Error(f"{node.place}: it belongs inside the loop that searches. Move it there.")


def _sub_layer(templates: ShapeInference, parsed: ParsedEntry, port: Port, part: str, fix: str) -> Port:
    """The sub-layer of the layer that `port` comes from. A formula may have one, from those of its sources."""
    for origin in origins(templates.nodes, port):
        if part in (node := templates.nodes[origin.node]).parts:
            return Port(origin.node, part)
    if isinstance(node.layer, CombineLayer) and node.layer.eval_for_output_loss:
        parts = (_sub_layer(templates, parsed, source, part, fix) for source in node.sources)
        return templates.helper(parsed, node.layer, *parts)
    raise Error(f"the loss reads the sub-layer {part!r} of {node.path!r}, which has none. {fix}")


def _objective(
    templates: ShapeInference, parsed: ParsedEntry, loss: Loss, result: Inferred, output: Port, target: Port | None
) -> Objective:
    # What has no batch axis is the same at every step, and counts once.
    ports = [output] if target is None or not loss.needs_target else [output, target]
    loop = parsed.entry.loop_path if any(batch_dim in templates.data(port).dims for port in ports) else None

    def outside(port: Port) -> Port:
        return port if loop is None else templates.stacked(port, loop)

    node, output = templates.nodes[output.node], outside(output)
    if target is not None and templates.nodes[target.node].loop is not None:
        target = outside(target)
    inputs = {name: templates.port(ref) for name, ref in parsed.loss_refs.items()}
    # A layer from outside the loop comes whole, as a target does. The count is one for each step.
    inputs |= {
        name: outside(port) for name, port in inputs.items() if templates.nodes[port.node].loop or name == loss.count
    }
    if wanted_value := loss.value_layer():
        owner, part, fix = wanted_value
        inputs[VALUE] = _sub_layer(templates, parsed, output if owner is None else inputs[owner], part, fix)
    for port in (target, *inputs.values()):
        if port and (beam := templates.nodes[port.node].beam) not in (None, templates.nodes[output.node].beam):
            raise Error(f"the loss reads the hypotheses of {beam!r}. Put a decide layer after them.")
    finishing: list[Node] = []
    while node.finishes or isinstance(node.layer, Identity) or templates.is_result_of_unit(node):
        finishing += [node] * node.finishes
        loop = node.layer.loop if isinstance(node.layer, Stacked) else loop
        node = templates.nodes[node.sources[0].node]
    activation = "identity" if isinstance(node.layer, Weighted) else None
    if isinstance(node.layer, ActivationLayer):
        activation = node.layer.activation.text if node.layer.activation else "identity"
    has_logits = loss.reads_logits(activation)
    input_templates = {name: templates.data(port) for name, port in inputs.items()}
    ctx = InferContext(parsed.entry.path, templates.behavior_version, inputs=input_templates)
    if any(one.params for one in finishing):
        if has_logits or loss.reads_weights:
            ctx.warn("the loss reads the logits, so it does not train the 'batch_norm' after them. Remove that option.")
        else:
            activation = None
    if target and not (loss.needs_target or loss.counts_target(templates.data(output), templates.data(target))):
        target = None
    with located(f"loss {loss.class_name!r}"):
        agreements = loss.infer(ctx, templates.data(output), target and templates.data(target), activation)
        logits = outside(node.sources[0]) if has_logits else None
        for one in reversed(finishing):  # the logits need the output's dims
            if logits is not None and one.layer is not None and one.out.dims != templates.data(one.sources[0]).dims:
                logits = templates.helper(parsed, one.layer, logits, refs=one.refs, result=result)
        if loss.reads_weights and target is not None:
            # A node beside the entry's linear one, with the same source and parameters.
            linear = templates.nodes[node.sources[0].node] if isinstance(node.layer, ActivationLayer) else node
            own_layer = linear.layer if linear.path == parsed.entry.path else None
            substitute = loss.in_place_of(own_layer, list(map(templates.data, linear.sources)))
            sources, wanted = list(map(outside, linear.sources)), OutputHints(dim=linear.out.feature_dim)
            logits = templates.step(parsed, result, substitute, sources, {LayerRef("target"): target}, wanted)[0]
    if loop is None and (decoder := loss.labels_layer(has_logits)) is not None:
        templates.ports[Ref(parsed.entry.path, "labels")] = templates.helper(parsed, decoder, logits or output)
    result.warnings += ctx.declared.warnings
    return Objective(
        parsed.entry.path,
        parsed.entry.place,
        loss,
        parsed.common.loss_factor * loss.scale if loss.is_trained else 0.0,
        output,
        logits,
        activation != "exp",
        target,
        parsed.common.only_on_eval,
        tuple(agreements),
        inputs,
    )
