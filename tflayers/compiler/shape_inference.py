"""The third pass: infers each entry's template, and spells the entry out as nodes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tflayers.compiler.common_options import CommonOptions
from tflayers.compiler.dim_substitution import with_changed_dims
from tflayers.compiler.layer_table import Ref, input_path
from tflayers.compiler.param_scopes import has_name_scope, layer_name
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Loop, Node, Objective, Port, template_of
from tflayers.compiler.traversal import reachable
from tflayers.errors import Error, in_option, listing, located, show, suggest
from tflayers.layers.activation import Dropout
from tflayers.layers.combine import CombineLayer
from tflayers.layers.concat import JoinFeatures, PrintLayer, WithDependencies
from tflayers.layers.constants import ConstantLayer, LearnedStart
from tflayers.layers.core.checks import feature_of, need_float32, need_same_dtype, need_subset
from tflayers.layers.core.infer_context import Declared, InferContext, OutputHints, ParamSpec
from tflayers.layers.core.layer import Layer, LayerRef, ParamRef, is_builtin
from tflayers.layers.core.value import without
from tflayers.layers.custom_param import CustomParam
from tflayers.layers.loop import Stacked, StepIndex, StepOf, stacked_template, step_template
from tflayers.layers.masked_computation import Held, KeptFrames, KeptLabels
from tflayers.layers.norm import BatchNormLayer
from tflayers.layers.out_type import OutType
from tflayers.layers.reinterpret import ReinterpretDataLayer, Relabel
from tflayers.layers.reshape import TransposeLayer
from tflayers.options import convert_option, from_mapping
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import dynamic_dims, renamed, spell
from tflayers.tensor.dim import leaves, made_by, plain, sized
from tflayers.tensor.rewriting import pairing_by_size, substituted
from tflayers.users_code import run_users_code

_MASK = LayerRef("mask")
_Mark = tuple[int, dict[Ref, Port], dict[Dim, int], dict[Dim, str], dict[Dim, Dim]]


@dataclass
class Inferred:
    """What one entry declared, apart from its nodes."""

    params: dict[str, ParamSpec] = field(default_factory=dict)
    stored_names: dict[str, str] = field(default_factory=dict)  # of `params`, below the entry's scope
    derived: set[str | None] = field(default_factory=set)  # the keys of the entry's `derived` that were used
    keeps_state: bool = False
    gaps: dict[Dim, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    objective: Objective | None = None


class ShapeInference:
    def __init__(self, inputs: Mapping[str, Data], behavior_version: int) -> None:
        self.behavior_version = behavior_version
        self.keeps_dims_apart = behavior_version >= 16
        inputs = inputs if self.keeps_dims_apart else with_changed_dims(inputs, pairing_by_size)
        self.nodes: list[Node] = []
        self.ports: dict[Ref, Port] = {}
        self.dim_nodes: dict[Dim, int] = {}
        self.dim_origins: dict[Dim, str] = {}
        # A Dim is immutable, so a `Dim(None)` that names a static axis is replaced in all later layers.
        self.sized_dims: dict[Dim, Dim] = {}
        self.loops: dict[str, Loop] = {}
        self.added: dict[str, ParsedEntry] = {}
        # A key whose dim is an expression comes after the keys that give its lengths.
        for key in sorted(inputs, key=lambda key: any(leaves(dim) != [dim] for dim in dynamic_dims(inputs[key]))):
            data, place = inputs[key], f"extern_data {key!r}"
            own = tuple(dim for dim in dynamic_dims(data) if leaves(dim) == [dim])
            with located(place):
                self.ports[Ref(input_path(key))] = self._append(Node(key, place, None, data, new_dims=own), repr(key))

    def add(self, parsed: ParsedEntry) -> Inferred:
        """Everything that the entry needs must have been added."""
        parsed = parsed.with_dims(self._with_sizes) if self.sized_dims else parsed
        result, common, options = Inferred(warnings=list(parsed.warnings)), parsed.common, parsed.input
        layer = parsed.layer if parsed.entry.scope.loop is None else parsed.layer.in_loop()
        self.added[parsed.entry.path] = parsed
        step = functools.partial(self.helper, parsed, result=result)

        def finish(layer: Layer, port: Port, refs: Mapping[LayerRef, Port] | None = None) -> Port:
            port = step(layer, port, refs=refs)
            self.nodes[port.node] = replace(self.nodes[port.node], finishes=True)
            return port

        sources = [self.port(ref) for ref in parsed.sources]
        restore_features = None
        if parsed.layer.takes == "joined":
            source = (
                sources[0] if len(sources) == 1 else step(JoinFeatures(lattice=parsed.entry.is_in_lattice), *sources)
            )
            x, in_dim = self.data(source), options.in_dim
            if in_dim is None and layer.out_dim_selects_features and len(sources) == 1 and not x.sparse:
                in_dim = next((dim for dim in x.dims if dim == common.out_dim and dim.is_static()), None)
            if in_dim not in (None, x.feature_dim, x.sparse_dim):
                with in_option("in_dim"):
                    source = step(ReinterpretDataLayer(set_axes={"F": in_dim}), source)
                if layer.keeps_feature_axis and x.feature_dim is not None:
                    restore_features = ReinterpretDataLayer(set_axes={"F": x.feature_dim})
            if options.dropout:
                if options.dropout_axis is not None and options.dropout_noise_shape is not None:
                    raise Error("give 'dropout_axis' or 'dropout_noise_shape', not both")
                shape = options.dropout_noise_shape
                shape = shape if options.dropout_axis is None else {"*": 1, options.dropout_axis: None}
                dropout = Dropout(rate=options.dropout, noise_shape=shape, on_forward=options.dropout_on_forward)
                source = step(dropout, source)
            if parsed.entry.shown_as is not None and (mask := self.mask(parsed)) is not None:
                if parsed.entry.scope.loop is None:
                    given = {name: parsed.entry.shown_as.get(name) for name in ("in_spatial_dim", "out_spatial_dim")}
                    source = step(KeptFrames(mask=_MASK, **given), source, refs={_MASK: mask})
                elif self.data(source).sparse:
                    source = step(KeptLabels(mask=_MASK), source, refs={_MASK: mask})
            sources = [source]
        if sources and self.nodes[sources[0].node].beam is not None:
            layer = layer.on_hypotheses(self._same_for_hypotheses(self.data(sources[0]))) or layer
        refs = {name: self.port(ref) for name, ref in parsed.refs.items()}
        target = self.port(parsed.target) if parsed.target and self.has(parsed.target) else None
        main, declared = self.step(parsed, result, layer, sources, refs, self._wanted(parsed, target))

        port, out = main, self.data(main)
        result.keeps_state = declared.keeps_state
        if parsed.entry.adds_initial_output:
            if not isinstance(first := self.initial_output(parsed, result, out), Port):
                first = step(convert_option("initial_output", {"value": first, "dtype": out.dtype}, ConstantLayer))
            need_subset(self.data(first), out, "initial_output")
            need_same_dtype([out, self.data(first)])
            port = step(CombineLayer(kind="add"), port, first)
        renames, renamed_by = dict(declared.renames), declared.renamed_by
        if common.out_dim is not None and common.out_dim not in (*out.dims, out.sparse_dim):
            with in_option("out_dim"):
                renames[declared.out_dim_for or feature_of(out)[0]] = common.out_dim
            renamed_by = ["out_dim", *renamed_by]
        if restore_features is not None:
            port = step(restore_features, port)
        for follower in parsed.layer.followers():
            port = step(follower, port)
        if common.control_dependencies_on_output is not None:
            port = finish(WithDependencies(function=common.control_dependencies_on_output), port)
        if renames:
            with located(f"option {' or '.join(map(repr, renamed_by))}", renamed_by[0]):
                port = finish(Relabel(pairs=renames), port)
        if parsed.size_target is not None and not parsed.entry.is_loop:
            with in_option("size_target"):
                name, base = LayerRef("size_target"), self.port(parsed.size_target)
                for one in (port, base):  # here, or the error would name the option of the layer below
                    find_axis(self.data(one), "T")
                port = finish(ReinterpretDataLayer(size_base=name), port, {name: base})
        if common.batch_norm:
            earlier = set(result.params)
            port = finish(BatchNormLayer() if common.batch_norm is True else common.batch_norm, port)
            scope = "" if has_name_scope(parsed.entry) else parsed.layer.batch_norm_scope
            result.stored_names |= {name: scope + result.stored_names[name] for name in result.params.keys() - earlier}
        if common.debug_print_layer_output:
            port = finish(PrintLayer(), port)
        if unused := parsed.derived.keys() - result.derived:
            names = " or ".join(sorted(repr(name) for name in unused if name))
            raise Error(f"option 'reuse_params': this layer has no parameter {names or 'to replace'}")
        common = with_changed_dims(common, self._with_sizes) if self.sized_dims else common
        _check_output(common, self.data(port), follows_out_type=parsed.layer.follows_out_type())

        entry = parsed.entry
        parts = {Ref(entry.path, part): Port(main.node, part) for part in declared.sub_outputs}
        ports = {Ref(entry.path): port} | parts
        self.ports |= ports
        if entry.scope.loop and not entry.shown_as and not entry.branch and (mask := self.mask(parsed)) is not None:
            for ref, own in ports.items():
                self.ports[ref._replace(held=True)] = step(Held(mask=_MASK), own, refs={_MASK: mask})
        return result

    def _same_for_hypotheses(self, x: Data) -> tuple[Dim, ...]:
        """The dynamic axes whose lengths no search changes."""
        return tuple(
            dim for dim in dynamic_dims(x) if not any(self.nodes[self.dim_nodes[leaf]].beam for leaf in leaves(dim))
        )

    def mask(self, parsed: ParsedEntry) -> Port | None:
        """True where every masked_computation around the entry runs."""
        masks = [self.port(ref) for ref in parsed.masks if self.has(ref)]
        if len(masks) < 2:
            return next(iter(masks), None)
        if (ref := Ref(f"{parsed.entry.path}:mask")) not in self.ports:
            self.ports[ref] = self.helper(parsed, CombineLayer(kind="logical_and"), *masks)
        return self.ports[ref]

    def initial_output(self, parsed: ParsedEntry, result: Inferred, out: Data) -> float | Port:
        """The value of that option, for an entry whose output is `out`. The parameter of "var" is added here."""
        given = parsed.entry.get("initial_output")
        if parsed.initial is not None:
            return self.port(parsed.initial)
        if given != "var":
            return float(given == "ones") if isinstance(given, str) else given or 0
        if (ref := Ref(f"{parsed.entry.path}:initial")) not in self.ports:
            start = LearnedStart(shape=without(out.dims, batch_dim, *dynamic_dims(out)))
            self.ports[ref] = self.helper(parsed, start, result=result)
        return self.ports[ref]

    def _with_sizes(self, dim: Dim) -> Dim:
        return substituted(dim, self.sized_dims)

    def mark(self) -> _Mark:
        """What `undo` returns to."""
        return len(self.nodes), dict(self.ports), dict(self.dim_nodes), dict(self.dim_origins), dict(self.sized_dims)

    def undo(self, mark: _Mark) -> None:
        count, self.ports, self.dim_nodes, self.dim_origins, self.sized_dims = mark
        del self.nodes[count:]

    def has(self, ref: Ref) -> bool:
        """Whether the entry that `ref` names has been added. Its sub-layer may still not exist."""
        return ref in self.ports if ref.view == "previous" else ref.view == "index" or Ref(ref.path) in self.ports

    def data(self, port: Port) -> Data:
        return template_of(self.nodes, port)

    def port(self, ref: Ref) -> Port:
        """A node that shows a value across a loop's border is added when it is first read."""
        if ref in self.ports:
            return self.ports[ref]
        if ref.held and ref.view is None:  # its template is only estimated so far
            return self.port(ref._replace(held=False))
        if ref.view is None or ref.loop is None:
            parts = {other.part for other in self.ports if other.path == ref.path and other.part and not other.view}
            raise Error(f"the layer {ref.path!r} has no sub-layer {ref.part!r}. {suggest(ref.part, parts)}")
        if ref.view == "index":
            node = Node(":i", "':i'", StepIndex(), Data(":i", [batch_dim], "int32"), loop=ref.loop)
        else:
            whole = self.port(Ref(ref.path, ref.part, held=ref.held))
            if ref.view == "stacked":
                return self.stacked(whole, ref.loop)
            if (x := self.data(whole)).time_dim is None:
                return whole
            node = Node(
                x.name, self.loops[ref.loop].place, StepOf(), step_template(x, x.time_dim), (whole,), loop=ref.loop
            )
        self.nodes.append(node)
        return self.ports.setdefault(ref, Port(len(self.nodes) - 1))

    def beam_of(self, nodes: Iterable[int]) -> str | None:
        """The search for whose hypotheses a reader of these nodes has a value."""
        beams = list(dict.fromkeys(beam for index in nodes if (beam := self.nodes[index].beam) is not None))
        earlier = reachable(beams, lambda beam: filter(None, [self.loops[beam].within]))
        last = [beam for beam in beams if all(self.loops[other].within != beam for other in earlier)]
        if len(last) > 1:
            raise Error(
                f"it reads the hypotheses of the separate searches {listing(last)}. Put a decide layer after one."
            )
        return next(iter(last), None)

    def changes_length(self, x: Data, loop: str) -> bool:
        """Whether `x` has an axis whose lengths a step of that loop gives."""
        givers = (self.dim_nodes.get(leaf) for dim in dynamic_dims(x) for leaf in leaves(dim))
        return any(index is not None and f"{self.nodes[index].loop}/".startswith(f"{loop}/") for index in givers)

    def need_fixed_lengths(self, x: Data, loop: str, use: str) -> None:
        if self.changes_length(x, loop):
            raise Error(
                f"{x.name!r} {x} has an axis whose lengths change with the step, so it cannot be {use}. Reduce it."
            )

    def stacked(self, port: Port, path: str) -> Port:
        """A value of a rec layer's unit over all steps."""
        ref, loop, inner = Ref(str(port.node), port.part, "stacked", path), self.loops[path], self.nodes[port.node]
        if ref not in self.ports:
            self.need_fixed_lengths(self.data(port), path, "read over all steps")
            node = Node(
                inner.path, inner.place, Stacked(loop=path), stacked_template(self.data(port), loop.time), (port,)
            )
            self.ports[ref] = self.add_result(replace(node, branch=loop.branch, loop=loop.outer, beam=loop.beam))
        return self.ports[ref]

    def is_result_of_unit(self, node: Node) -> bool:
        """Whether `stacked` has made it. The body of a while_loop shows only what its options list."""
        return node.result_of is not None and self.loops[node.result_of].path == node.result_of

    def add_result(self, node: Node) -> Port:
        """Adds a `LoopResult`. A loop's first one gives the lengths of its steps, unless frames do."""
        loop = self.loops[node.result_of or ""]
        gives_steps = loop.time != loop.frames_time and loop.time not in self.dim_nodes
        node = replace(
            node, after=tuple(port.node for port in loop.ports), new_dims=(*node.new_dims, *[loop.time] * gives_steps)
        )
        return self._append(node, f"layer {loop.path!r}", list(map(self.data, (*node.sources, *loop.ports))))

    def _wanted(self, parsed: ParsedEntry, target: Port | None) -> OutputHints:
        common, out_type = parsed.common, parsed.common.out_type
        size = common.n_out
        if size is None and isinstance(out_type, OutType):
            size = out_type.dim or (
                out_type.shape[-1] if out_type.shape and not out_type.sparse and parsed.layer.prefers_packed else None
            )
        classes = None if target is None else self.data(target).dim
        target_size = classes and classes + (parsed.loss.extra_classes if parsed.loss else 0)
        out_shape = None if common.out_shape is None else tuple(common.out_shape)
        return OutputHints(size, common.out_dim, target_size, out_type, out_shape, classes)

    def helper(
        self,
        parsed: ParsedEntry,
        layer: Layer,
        *sources: Port,
        refs: Mapping[LayerRef, Port] | None = None,
        result: Inferred | None = None,
    ) -> Port:
        """Adds a further node to an entry. If it has parameters, `result` is told of them."""
        return self.step(parsed, result or Inferred(), layer, sources, refs or {}, OutputHints())[0]

    def step(
        self,
        parsed: ParsedEntry,
        result: Inferred,
        layer: Layer,
        sources: Sequence[Port],
        refs: Mapping[LayerRef, Port],
        wanted: OutputHints,
    ) -> tuple[Port, Declared]:
        inputs = {name: self.data(port) for name, port in refs.items()}
        entry, loop = parsed.entry, parsed.entry.scope.loop
        loops = loop is not None, loop is None and entry.scope.body is not None
        ctx = InferContext(entry.path, self.behavior_version, wanted, inputs, self.dim_origins, *loops)
        templates = [self.data(port) for port in sources]
        if (text := next((x for x in (*templates, *inputs.values()) if x.dtype == "string"), None)) and (
            not layer.takes_strings()
        ):
            raise Error(f"{text.name!r} holds strings, which this class cannot read. Use an eval layer.")
        if is_builtin(type(layer)):
            out = layer.infer(ctx, *templates)
        else:
            out = run_users_code("infer()", lambda: layer.infer(ctx, *templates))
            if not isinstance(out, Data):
                raise Error(f"infer() must return a Data, not {show(out)}")
        declared = ctx.declared
        if declared.sizes:
            for dim, size in declared.sizes.items():
                self.sized_dims[dim] = sized(dim, size) if self.keeps_dims_apart else pairing_by_size(sized(dim, size))
            return self.step(parsed, result, with_changed_dims(layer, self._with_sizes), sources, refs, wanted)
        if 0 in out.shape:
            raise Error(f"the output {out} has an axis of size 0")
        if dynamic_dims(out) and batch_dim not in out.dims:
            raise Error(f"the output {out} has a dynamic axis, so it needs the batch axis too")
        refs = {**refs, **self._derived_params(parsed, result, declared)}
        result.params |= declared.params
        for name, spec in declared.params.items():
            result.stored_names[name] = spec.stored_as or layer.stored_name(
                name, layer_name(entry), has_name_scope=has_name_scope(entry)
            )
        result.warnings += declared.warnings
        for dim, gap in declared.gaps.items():
            result.gaps[plain(dim)] = max(gap, result.gaps.get(plain(dim), 0))
        givers = [self.port(ref) for ref in parsed.lengths_from]
        read = [port.node for port in (*sources, *refs.values(), *givers)]
        # A node of a unit lies in the innermost loop in which its value changes.
        homes = [entry.scope.body, *(self.nodes[index].loop for index in read if loop is not None)]
        is_stepwise = declared.keeps_state or layer.is_choice or isinstance(layer, StepOf)
        home = loop.path if loop and is_stepwise else max(homes, key=lambda key: len(key or ""))
        if declared.keeps_state and len(entry.branch or "") > len(home or ""):
            raise Error("a layer that keeps state from step to step cannot be in a branch of a cond. Use switch.")
        for x in (*templates, *[out] * (not declared.new_dims)) if loop and declared.keeps_state else ():
            self.need_fixed_lengths(x, home or "", "part of a layer's state")
        is_per_step = loop is not None and home != entry.scope.body
        brought = [*templates, *inputs.values(), *map(self.data, givers)]
        node = Node(
            entry.path,
            entry.place,
            layer,
            renamed(_with_maker(out, brought, entry.path), entry.path),
            tuple(sources),
            refs,
            {part: renamed(data, f"{entry.path}/{part}") for part, data in declared.sub_outputs.items()},
            tuple(declared.new_dims),
            tuple(port.node for port in givers),
            branch=entry.branch,
            params={name: name for name in declared.params},
            recompute_scope=next(filter(None, (one.get("recompute_scope") for one in [*entry.family][::-1])), None),
            loop=home,
            keeps_state=declared.keeps_state,
            hoistable=declared.hoistable,
            mask=self.mask(parsed) if declared.keeps_state else None,
            beam=None if is_per_step or layer.picks_hypothesis else self.beam_of(read),
        )
        return self._append(node, f"layer {entry.path!r}", brought), declared

    def _derived_params(self, parsed: ParsedEntry, result: Inferred, declared: Declared) -> dict[LayerRef, Port]:
        """Takes the parameters that `reuse_params` computes out of `declared`, and gives the nodes in their place."""
        ports: dict[LayerRef, Port] = {}
        for name, spec in list(declared.params.items()):
            key = next((key for key in (name, name.removeprefix("rec/")) if key in parsed.owners), None)
            if spec.statistic or (derived := parsed.derived.get(key)) is None:
                continue
            del declared.params[name]
            result.derived.add(key)
            if derived.source is None:
                options = {"function": derived.options.custom, "owner": derived.owner and derived.owner.path}
                port = self.helper(parsed, from_mapping(CustomParam, {"name": name, "shape": spec.shape, **options}))
            else:
                port, order = self.port(derived.source), derived.options.shape
                with in_option("reuse_params"):
                    if order is not None:
                        order = order if self.keeps_dims_apart else with_changed_dims(order, pairing_by_size)
                        port = self.helper(parsed, TransposeLayer(perm=order), port)
                    need_float32(x := self.data(port))
                    if x.shape != spec.shape or batch_dim in x.dims:
                        raise Error(f"{name!r} has the shape {spec.shape} and no batch, but its 'layer_output' is {x}")
            ports[ParamRef(name)] = port
        return ports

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
            node = replace(node, after=(*node.after, *(self.dim_nodes[leaf] for leaf in missing)))
        self.nodes.append(node)
        return Port(len(self.nodes) - 1)


def _with_maker(out: Data, inputs: Sequence[Data], path: str) -> Data:
    """Tells each dynamic axis that no input has which layer has made it, for "stag:"."""
    new = [dim for dim in dynamic_dims(out) if not any(dim in x.dims for x in inputs)]
    return with_changed_dims(out, lambda dim: made_by(dim, path) if dim in new else dim) if new else out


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
        with in_option("out_type"):
            common.out_type.check(out)
