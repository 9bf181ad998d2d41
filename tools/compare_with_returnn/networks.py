"""Draws a network layer by layer. `infer` decides which draws are kept."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tflayers import Data, Dim, Error, batch_dim
from tflayers.compiler.build_plan import MAX_BEHAVIOR_VERSION
from tflayers.compiler.common_options import CommonOptions, InputOptions
from tflayers.compiler.plan import Plan
from tflayers.layers.core.layer import LAYERS, Layer
from tflayers.layers.loop import LoopLayer
from tflayers.layers.losses import LOSSES
from tflayers.layers.recurrent import UNITS
from tflayers.options import Options
from tools.compare_with_returnn.case import CLASSES, FEATURES, HELPERS, INPUTS, ROWS, TIME, Case, Network, Spec
from tools.compare_with_returnn.option_values import OptionValues

SEEDS_A_VERSION = 100
_VERSIONS = (0, MAX_BEHAVIOR_VERSION, 12, 1, 21, 0, 16, MAX_BEHAVIOR_VERSION, 4, 8)
_TRIES = 6
_COMMON = (
    "n_out out_dim in_dim batch_norm L2 trainable reuse_params name_scope size_target dropout initial_output".split()
)
# By their beginnings. These need a search, give only random numbers, or have RETURNN compile an op. Its `twod_lstm`
# needs a GPU.
_LEFT_OUT = tuple("choice decide rand edit_distance optimal_completions fast_bw forced_align time_ twod".split())
_STORED_STATISTICS = {"use_sample": 1.0, "force_sample": True, "update_sample_only_in_training": True}
_KEYS = [f"data:{key}" for key in INPUTS]
_LAYOUTS = {
    "time_major": Data("", [TIME, batch_dim, ROWS, FEATURES]),
    "time_first": Data("", [TIME, batch_dim, FEATURES]),
    "time_last": Data("", [batch_dim, FEATURES, TIME]),
}
_FIRST_SOURCES = [*_KEYS, *["data:data"] * 8, *["data:grid"] * 6, *[*_LAYOUTS] * 3]


def behavior_version_of(seed: int) -> int:
    """RETURNN takes one version a process, so neighbouring seeds share theirs."""
    return _VERSIONS[seed // SEEDS_A_VERSION % len(_VERSIONS)]


class _Place(NamedTuple):
    """Where layers are added: the network itself, or a dict within one of its layers."""

    embed: Callable[[Network], Network]  # the network with these layers in that place
    sources: Sequence[str]
    names: Sequence[str]  # what options may name, besides the sources
    prefix: str = ""  # of the layers' paths


@dataclass
class Drawer:
    """`is_known(cls, option)` says whether the peer has an option, and with None whether it has the class."""

    is_known: Callable[[type[Options], str | None], bool] = lambda cls, option: True
    favoured: Sequence[str] = ()  # layer classes, of which each network then has one
    refused_share: float = 0.0  # of the networks whose last layer `infer` refuses

    def __post_init__(self) -> None:
        classes = dict.fromkeys(LAYERS.values())
        self._classes = [cls for cls in classes if self.is_known(cls, None) and not cls.nested_layers]
        self._classes = [cls for cls in self._classes if not cls.class_name.startswith(_LEFT_OUT)]
        self._weights = [2 + len(cls.fields) for cls in self._classes]
        self._losses = [name for name, cls in LOSSES.items() if self.is_known(cls, None) and name not in _LEFT_OUT]

    def draw(self, seed: int) -> Case:
        self._random = draw = random.Random(seed)
        kind = draw.choices(["plain", "loss", "loop", "decoder", "nested"], [74, 14, 6, 2, 4])[0]
        # Without its train flag, RETURNN builds no loss inside a loop.
        mode = draw.choice(("search", "train") if kind == "decoder" else ("train", *["eval"] * 9))
        frames = draw.choice((7, 7, 7, 7, 8, 8, 9, 5, 2, 1))
        self._case = Case(seed, behavior_version_of(seed), {}, mode, draw.random() < 0.6, frames)
        self._templates = {key: _template(key) for key in _KEYS} | _LAYOUTS
        self._favours = bool(self.favoured)
        top = _Place(lambda layers: layers, _FIRST_SOURCES, [*_KEYS, *HELPERS])
        if kind in ("plain", "loss"):
            layers = self._grown(top, {}, draw.choice((1, 1, 1, 1, 2, 2, 3) if kind == "plain" else (0, 0, 1)))
            if kind == "loss" or draw.random() < self.refused_share:
                layers = self._added(top, layers, with_loss=kind == "loss", refused=kind != "loss")
        else:
            place = {"loop": self._loop, "decoder": self._decoder, "nested": self._nested}[kind]()
            inner = self._grown(place, {}, draw.choice((1, 1, 2)))
            layers = place.embed(inner) if inner else {}
        while not layers:
            layers = self._added(top, {})
        return replace(self._case, layers=layers)

    def _grown(self, place: _Place, layers: Network, count: int) -> Network:
        count += len(layers)
        for _ in range(count + 1):
            if len(layers) < count:
                layers = self._added(place, layers)
        return layers

    def _added(self, place: _Place, layers: Network, *, with_loss: bool = False, refused: bool = False) -> Network:
        """With one more layer, if one is found. It keeps its choice of options for a while, so that rare ones occur."""
        draw, name = self._random, f"l{len(layers) + 1}"
        cls = draw.choices(self._classes, self._weights)[0]
        if with_loss and draw.random() < 0.8:
            cls = LAYERS[draw.choice(("linear", "softmax", "softmax", "activation"))]
        elif self._favours and draw.random() < 0.7:
            cls = LAYERS[draw.choice(self.favoured)]
        if cls.class_name == "rnn_cell" and place.prefix != "loop/":
            cls = LAYERS["rec"]
        own = self._values(place, layers, place.sources[0]).optional(cls, draw.choice((0, 1, 2, 2, 3, 4)))
        own += [name for name in ("unit", "axis") if name in cls.fields and (name == "unit" or draw.random() < 0.5)]
        common = draw.sample(_COMMON, draw.choice((0, 0, 0, 1, 1, 2)))
        common = [one for one in common if not one.endswith("_dim") or self.is_known(cls, one)]
        common = [one for one in common if one != "size_target" or cls.class_name == "linear"]
        loss = draw.choice(self._losses) if with_loss else None
        size: Spec = {}
        for attempt in range(_TRIES):
            spec = self._spec(place, layers, cls, own, common, loss, follows=attempt < _TRIES // 2) | size
            found = self._tried(place.embed(layers | {name: spec}))
            if isinstance(found, Error) and "'n_out' is missing" in str(found):
                count = draw.choice((2, 3, 4))
                size = {"n_out": count} if draw.random() < 0.7 else {"out_dim": Dim(count, name=f"out_dim_{name}")}
                spec |= size
                found = self._tried(place.embed(layers | {name: spec}))
            if isinstance(found, Error):
                if refused:
                    return layers | {name: spec}
                wrong = [part.option for part in found.parts]
            elif not refused and not found.warnings:
                self._templates[name] = found.layers.get(place.prefix + name, self._templates["data:data"])
                return layers | {name: spec}
            else:
                wrong = [option for option in (*own, *common) if repr(option) in "".join(found.warnings)]
            if attempt:
                dropped = [one for one in wrong if one in (*own, *common)] or draw.sample([*own, *common, ""], 1)
                own, common = ([one for one in names if one not in dropped] for names in (own, common))
        return layers

    def _tried(self, layers: Network) -> Plan | Error:
        try:
            return replace(self._case, layers=layers).plan()
        except Error as error:
            return error

    def _spec(
        self,
        place: _Place,
        layers: Network,
        cls: type[Layer],
        own: list[str],
        common: list[str],
        loss: str | None,
        *,
        follows: bool,
    ) -> Spec:
        draw = self._random
        first = [*layers][-1] if layers and follows else draw.choice(place.sources)
        values = self._values(place, layers, first)
        count = draw.choice((1, 1, 1, 1, 1, 1, 2) if cls.takes == "joined" else (1, 2, 2, 2, 2, 3))
        sources: list[Any] = [
            first,
            *(draw.choice([first, *layers, draw.choice(place.sources)]) for _ in range(count - 1)),
        ]
        spec = {"class": cls.class_name, **values.options(cls, own)}
        if cls.takes == "pairs":
            axis = values.axis(draw.choice(values.source.dims[1:] or (FEATURES,)))
            sources = [(source, axis) for source in sources]
            spec.pop("axes", None)
        if cls.takes != "none":
            spec["from"] = sources if count > 1 or cls.takes == "pairs" else first
        if "unit_opts" in own and spec.get("unit") in UNITS:
            spec["unit_opts"] = values.some_options(UNITS[spec["unit"]])
        spec |= values.options(CommonOptions, common) | values.options(InputOptions, common)
        if "unit" in spec:
            spec["n_out"] = 3
        if "eval" in spec and count > 1:
            spec["eval"] = " - ".join(f"source({index})" for index in range(count))
        if loss is not None:
            opts = values.options(LOSSES[loss], values.optional(LOSSES[loss], draw.randrange(4)))
            scale = ["loss_scale"] if "scale" not in opts and draw.random() < 0.3 else []
            spec |= {"loss": loss, "loss_opts": opts} | values.options(CommonOptions, ["target", *scale])
        if spec.get("batch_norm"):
            spec["batch_norm"] = self._batch_norm(spec["batch_norm"] if isinstance(spec["batch_norm"], dict) else {})
        return self._batch_norm(spec) if spec["class"] == "batch_norm" else spec

    def _batch_norm(self, options: Spec) -> Spec:
        """With what RETURNN needs to build it, and to use the stored statistics outside training."""
        stored = {} if self._case.mode == "train" or self._case.behavior_version >= 12 else _STORED_STATISTICS
        return {"masked_time": self._random.random() < 0.5} | options | stored

    def _values(self, place: _Place, layers: Network, source: str) -> OptionValues:
        choice = self._random.choice
        by_name: dict[str, Callable[[], object]] = {
            "target": lambda: choice(("classes", "classes", "classes", "words", "words", "label", "shares", "shares")),
            "size_target": lambda: choice(("classes", "keep")),
            "name_scope": lambda: choice(("", "scope", "a/b", "/top")),
            "initial_output": lambda: choice((1, 0.5, "zeros", "ones")),
            "reuse_params": lambda: choice([*layers, "lstm"]),
        }
        template = self._templates.get(source.removeprefix("base:"), self._templates["data:vector"])
        names = [*place.names, *[source, *layers] * 3]
        return OptionValues(self._random, template, names, self._case.behavior_version, self.is_known, by_name)

    def _outer(self) -> list[str]:
        return [f"base:{name}" for name in (*_KEYS, *HELPERS)]

    def _loop(self) -> _Place:
        draw = self._random
        source = draw.choice(("data:data", "data:data", "data:data", "data:grid", "data:classes"))
        options = {"optimize_move_layers_out": False} if draw.random() < 0.3 else {}
        is_cycle = source != "data:grid" and draw.random() < 0.6
        start = {"initial_output": draw.choice((0, 1, "ones"))} if is_cycle and draw.random() < 0.3 else {}
        first = _linear(["data:source", "prev:output"], 4) if is_cycle else {"class": "copy", "from": "data:source"}

        def embed(layers: Network) -> Network:
            last = [*layers][-1]
            output = _linear(last, 3) | start if is_cycle else {"class": "copy", "from": last}
            unit = {"first": first, **layers, "output": output}
            return {"loop": {"class": "rec", "from": source, "unit": unit, "back_prop": True, **options}}

        sources = [*["first"] * 8, "data:source", "prev:first", ":i", "base:data:memory", "base:data:vector"]
        return _Place(embed, sources, [":i", "data:keep", "data:classes", *self._outer()], "loop/")

    def _decoder(self) -> _Place:
        values = self._values(_Place(dict, [], ["first"]), {}, "data:vector")
        choice = values.some_options(LAYERS["choice"])
        choice |= {"class": "choice", "from": "scores", "target": "words", "initial_output": 0}
        options = values.some_options(LoopLayer) | {"max_seq_len": 4, "back_prop": self._case.mode != "search"}
        decide = values.some_options(LAYERS["decide"]) | {"class": "decide", "from": "loop"}

        def embed(layers: Network) -> Network:
            unit = {
                "embed": _linear("prev:output", 4),
                "first": _linear(["embed", "base:data:vector"], 4),
                **layers,
                "scores": {"class": "softmax", "from": [*layers][-1], "target": "words", "loss": "ce"},
                "output": choice,
                "end": {"class": "compare", "from": "output", "value": 0},
            }
            return {"loop": {**options, "class": "rec", "from": [], "unit": unit, "target": "words"}, "best": decide}

        return _Place(embed, [*["first"] * 6, "prev:first", "prev:output"], [":i", *self._outer()], "loop/")

    def _nested(self) -> _Place:
        draw = self._random
        kind, source = draw.choice(("subnetwork", "masked_computation", "cond")), draw.choice(_FIRST_SOURCES)
        condition = draw.choice(("yes", "no"))
        self._templates["data"] = self._templates[source]
        common = self._values(_Place(dict, [], ["data"]), {}, source).options(CommonOptions, draw.sample(_COMMON, 1))

        def embed(layers: Network) -> Network:
            inner = layers | {"output": {"class": "copy", "from": [*layers][-1]}}
            spec: Spec = {"class": "subnetwork", "from": source, "subnetwork": inner}
            if kind == "masked_computation":
                unit = layers["l1"] if len(layers) == 1 else spec | {"from": "data"}
                spec = {"class": kind, "from": source, "mask": "data:keep", "unit": unit}
            elif kind == "cond":
                spec = {"class": kind, "from": [], "condition": condition, "true_layer": spec, "false_layer": spec}
            return {"nest": spec | {name: common[name] for name in ("L2", "trainable", "name_scope") if name in common}}

        return _Place(embed, ["data"], [f"base:{key}" for key in _KEYS], "nest/")


def _linear(source: object, size: int) -> Spec:
    return {"class": "linear", "from": source, "n_out": size, "activation": "tanh"}


def _template(key: str) -> Data:
    dims, dtype = INPUTS[key.removeprefix("data:")]
    return (
        Data(key, [batch_dim, *dims], sparse_dim=CLASSES) if dtype == "sparse" else Data(key, [batch_dim, *dims], dtype)
    )
