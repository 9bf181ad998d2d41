"""The third pass: infers each entry's template, and spells the entry out as nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tflayers.compiler.common_options import CommonOptions
from tflayers.compiler.entries import Entry, Ref, input_path
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Node, Objective, Port, template_of
from tflayers.errors import Error, located, show, suggest
from tflayers.layers.activation import ActivationLayer, Dropout
from tflayers.layers.combine import CombineLayer
from tflayers.layers.core.checks import feature_of
from tflayers.layers.core.infer_context import Declared, InferContext, ParamSpec, Wanted
from tflayers.layers.core.layer import Layer, LayerRef, is_builtin
from tflayers.layers.core.value import without
from tflayers.layers.joining import CopyLayer, JoinFeatures
from tflayers.layers.linear import Weighted
from tflayers.layers.losses import Loss
from tflayers.layers.nesting import SubnetworkLayer
from tflayers.layers.norm import BatchNormLayer
from tflayers.layers.out_type import OutType
from tflayers.layers.reinterpret import ReinterpretDataLayer, Relabel
from tflayers.options import convert_option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims, renamed, spell
from tflayers.tensor.dim import leaves, plain
from tflayers.users_code import run_users_code


@dataclass
class Inferred:
    """What one entry declared, apart from its nodes."""

    params: dict[str, ParamSpec] = field(default_factory=dict)
    gaps: dict[Dim, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    objective: Objective | None = None


class TemplatePass:
    def __init__(self, inputs: Mapping[str, Data], behavior_version: int) -> None:
        self.behavior_version = behavior_version
        self.nodes: list[Node] = []
        self.ports: dict[Ref, Port] = {}
        self.dim_nodes: dict[Dim, int] = {}
        self.dim_origins: dict[Dim, str] = {}
        # A key whose dim is an expression comes after the keys that give its lengths.
        for key in sorted(inputs, key=lambda key: any(leaves(dim) != [dim] for dim in dynamic_dims(inputs[key]))):
            data, place = inputs[key], f"extern_data {key!r}"
            own = tuple(dim for dim in dynamic_dims(data) if leaves(dim) == [dim])
            with located(place):
                self.ports[Ref(input_path(key))] = self._append(Node(key, place, None, data, new_dims=own), repr(key))

    def add(self, parsed: ParsedEntry) -> Inferred:
        """Everything that the entry needs must have been added."""
        result, common, options = Inferred(), parsed.common, parsed.input

        def step(layer: Layer, *sources: Port, refs: Mapping[LayerRef, Port] | None = None) -> Port:
            return self._step(parsed.entry, result, layer, sources, refs or {}, Wanted())[0]

        sources = [self._port(ref) for ref in parsed.sources]
        if parsed.layer.takes == "joined":
            source = sources[0] if len(sources) == 1 else step(JoinFeatures(), *sources)
            if options.in_dim is not None and options.in_dim not in (
                (x := self._data(source)).feature_dim,
                x.sparse_dim,
            ):
                source = step(ReinterpretDataLayer(set_axes={"F": options.in_dim}), source)
            if options.dropout:
                noise = Dropout(
                    rate=options.dropout, noise_shape=options.dropout_noise_shape, on_forward=options.dropout_on_forward
                )
                source = step(noise, source)
            sources = [source]
        refs = {name: self._port(ref) for name, ref in parsed.refs.items()}
        target = parsed.target and self._port(parsed.target)
        main, declared = self._step(parsed.entry, result, parsed.layer, sources, refs, self._wanted(parsed, target))

        port, out = main, self._data(main)
        renames = dict(declared.renames)
        if common.out_dim is not None and common.out_dim not in (*out.dims, out.sparse_dim):
            renames[declared.out_dim_for or feature_of(out)[0]] = common.out_dim
        for follower in parsed.layer.followers():
            port = step(follower, port)
        if renames:
            port = step(Relabel(pairs=renames), port)
        if parsed.size_target is not None:
            base = LayerRef("size_target")
            port = step(ReinterpretDataLayer(size_base=base), port, refs={base: self._port(parsed.size_target)})
        if common.batch_norm:
            port = step(BatchNormLayer() if common.batch_norm is True else common.batch_norm, port)
        _check_output(
            common,
            self._data(port),
            follows_out_type=isinstance(parsed.layer, CombineLayer) and parsed.layer.kind == "eval",
        )
        if parsed.loss is not None:
            result.objective = self._objective(parsed, parsed.loss, result, port, target)
        self.ports[Ref(parsed.entry.path)] = port
        self.ports |= {Ref(parsed.entry.path, part): Port(main.node, part) for part in declared.sub_outputs}
        return result

    def _data(self, port: Port) -> Data:
        return template_of(self.nodes, port)

    def _port(self, ref: Ref) -> Port:
        if ref not in self.ports:
            parts = [other.part for other in self.ports if other.path == ref.path and other.part]
            raise Error(f"the layer {ref.path!r} has no sub-layer {ref.part!r}. {suggest(ref.part, parts)}")
        return self.ports[ref]

    def _wanted(self, parsed: ParsedEntry, target: Port | None) -> Wanted:
        common, out_type = parsed.common, parsed.common.out_type
        size = common.n_out
        if size is None and isinstance(out_type, OutType):
            size = out_type.dim or (
                out_type.shape[-1] if out_type.shape and not out_type.sparse and parsed.layer.prefers_packed else None
            )
        classes = None if target is None else self._data(target).dim
        target_size = classes and classes + (parsed.loss.extra_classes if parsed.loss else 0)
        return Wanted(size, common.out_dim, target_size, out_type, common.out_shape is not None)

    def _step(
        self,
        entry: Entry,
        result: Inferred,
        layer: Layer,
        sources: Sequence[Port],
        refs: Mapping[LayerRef, Port],
        wanted: Wanted,
    ) -> tuple[Port, Declared]:
        inputs = {name: self._data(port) for name, port in refs.items()}
        ctx = InferContext(entry.path, self.behavior_version, wanted, inputs, self.dim_origins)
        templates = [self._data(port) for port in sources]
        if is_builtin(type(layer)):
            out = layer.infer(ctx, *templates)
        else:
            out = run_users_code("infer()", lambda: layer.infer(ctx, *templates))
            if not isinstance(out, Data):
                raise Error(f"infer() must return a Data, not {show(out)}")
        declared = ctx.declared
        if 0 in out.shape:
            raise Error(f"the output {out} has an axis of size 0")
        if dynamic_dims(out) and batch_dim not in out.dims:
            raise Error(f"the output {out} has a dynamic axis, so it needs the batch axis too")
        result.params |= declared.params
        result.warnings += declared.warnings
        for dim, gap in declared.gaps.items():
            result.gaps[plain(dim)] = max(gap, result.gaps.get(plain(dim), 0))
        node = Node(
            entry.path,
            entry.place,
            layer,
            renamed(out, entry.path),
            tuple(sources),
            refs,
            {part: renamed(data, f"{entry.path}/{part}") for part, data in declared.sub_outputs.items()},
            tuple(declared.new_dims),
            branch=entry.branch,
            params={name: name for name in declared.params},
        )
        return self._append(node, f"layer {entry.path!r}", [*templates, *inputs.values()]), declared

    def _append(self, node: Node, origin: str, inputs: Sequence[Data] = ()) -> Port:
        for dim in node.new_dims:
            self.dim_nodes.setdefault(dim, len(self.nodes))
            self.dim_origins.setdefault(dim, origin)
        brought = {dim for data in inputs for dim in dynamic_dims(data)}
        if others := [dim for dim in dynamic_dims(node.out) if dim not in brought and dim not in node.new_dims]:
            known = {*node.new_dims, *(leaf for dim in brought for leaf in leaves(dim))}
            missing = [leaf for dim in others for leaf in leaves(dim) if leaf not in known]
            if unknown := [leaf for leaf in missing if leaf not in self.dim_nodes]:
                raise Error(f"nothing gives the lengths of {unknown[0]!r}. Make it an axis of a key in extern_data.")
            node = replace(node, after=tuple(self.dim_nodes[leaf] for leaf in missing))
        self.nodes.append(node)
        return Port(len(self.nodes) - 1)

    def _objective(
        self, parsed: ParsedEntry, loss: Loss, result: Inferred, output: Port, target: Port | None
    ) -> Objective:
        node = self.nodes[output.node]
        while isinstance(node.layer, CopyLayer | SubnetworkLayer):
            node = self.nodes[node.sources[0].node]
        activation = "identity" if isinstance(node.layer, Weighted) else None
        if isinstance(node.layer, ActivationLayer):
            activation = node.layer.activation.text if node.layer.activation else "identity"
        has_logits = loss.reads_logits and activation in ("softmax", "log_softmax", "exp")
        ctx = InferContext(parsed.entry.path, self.behavior_version)
        target = target if loss.needs_target else None
        with located(f"loss {loss.class_name!r}"):
            agreements = loss.check(ctx, self._data(output), target and self._data(target), activation)
        result.warnings += ctx.declared.warnings
        return Objective(
            parsed.entry.path,
            parsed.entry.place,
            loss,
            parsed.common.loss_scale * loss.scale,
            output,
            node.sources[0] if has_logits else None,
            activation != "exp",
            target,
            parsed.common.only_on_eval,
            tuple(agreements),
        )


def _check_output(common: CommonOptions, out: Data, *, follows_out_type: bool) -> None:
    if common.n_out is not None and out.dim not in (None, common.n_out):
        raise Error(
            f"option 'n_out' is {common.n_out}, but the output is {out}, whose dim is {out.dim}. Correct or remove it."
        )
    if common.out_shape is not None:
        dims = convert_option("out_shape", list(common.out_shape), tuple[Dim, ...])
        if Counter(map(plain, without(dims, batch_dim))) != Counter(map(plain, without(out.dims, batch_dim))):
            raise Error(f"option 'out_shape' is {spell(dims)}, but the output is {out}")
    if common.out_type is not None and not follows_out_type:
        if not isinstance(common.out_type, OutType):
            raise Error("option 'out_type' can be a function for an eval layer only. Remove it.")
        with located("option 'out_type'"):
            common.out_type.check(out)
