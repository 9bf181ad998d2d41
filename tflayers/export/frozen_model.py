"""Loads a frozen graph, and the description that it carries."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflayers.errors import Error, show, suggest
from tflayers.lazy import tf
from tflayers.options import convert_option
from tflayers.runtime.feeding import Array, Batch, Seq, Signature, check_sequences, make_batch, unpadded
from tflayers.runtime.program import cause_of

FORMAT_VERSION = 1
DESCRIPTION_NODE = "tflayers/description"
SEED_NODE = "tflayers/noise_seed"
MAX_BYTES = 2**31 - 1  # a limit of protocol buffers


@dataclass(frozen=True)
class Endpoint:
    """An input or an output, and its nodes: the values, then the lengths of each dynamic axis."""

    signature: Signature
    nodes: tuple[str, ...]

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Endpoint:
        axes = entry["axes"] and tuple(entry["axes"])
        signature = Signature(entry["name"], tuple(entry["shape"]), entry["dtype"], entry["classes"], axes)
        return cls(signature, tuple(entry["nodes"]))

    def to_json(self) -> dict[str, Any]:
        return {**vars(self.signature), "nodes": self.nodes}


def load_frozen(path: str | os.PathLike[str]) -> FrozenModel:
    """Loads a graph that `tflayers export` wrote."""
    path = os.fspath(convert_option("path", path, str | os.PathLike[str], "argument"))
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise Error(f"{path} is larger than a frozen graph can be")
        content = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None
    graph_def = tf.compat.v1.GraphDef()
    try:
        graph_def.ParseFromString(content)
        (node,) = (node for node in graph_def.node if node.name == DESCRIPTION_NODE)
        description = json.loads(node.attr["value"].tensor.string_val[0])
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise Error(f"{path} has format version {version}, from a newer tflayers. Upgrade to read it.")
        inputs, outputs = ([Endpoint.from_json(entry) for entry in description[side]] for side in ("inputs", "outputs"))
        return FrozenModel(graph_def, inputs, outputs)
    except Error:
        raise
    except Exception as error:
        raise Error(f"{path} is damaged, or is no frozen graph from `tflayers export`") from error


class FrozenModel:
    """A frozen graph. `tflayers.load_frozen` makes one."""

    def __init__(self, graph_def: tf.compat.v1.GraphDef, inputs: list[Endpoint], outputs: list[Endpoint]) -> None:
        self._inputs, self._outputs = inputs, {output.signature.name: output for output in outputs}
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")
        self._has_noise = any(node.name == SEED_NODE for node in graph_def.node)
        self._session = tf.compat.v1.Session(graph=graph)

    def run(self, seqs: Iterable[Seq], outputs: Sequence[str] | None = None) -> list[dict[str, Array]]:
        """As `Network.run`. By default it gives every layer that was exported."""
        names = list(self._outputs) if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._outputs:
                raise Error(f"the layer {show(name)} was not exported. {suggest(name, self._outputs)}")
        return self.run_batch(make_batch([one.signature for one in self._inputs], check_sequences(seqs)), names)

    def run_batch(
        self, batch: Batch, names: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[dict[str, Array]]:
        if not batch.size:
            return []
        feeds: dict[str, Any] = dict(zip(_tensor_names(self._inputs), batch.arrays, strict=True))
        if seed is not None and self._has_noise:
            feeds[f"{SEED_NODE}:0"] = seed
        outputs = [self._outputs[name] for name in names]
        try:
            arrays = self._session.run(_tensor_names(outputs), feeds)
        except tf.errors.OpError as error:
            failed = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise Error(
                failed[1].replace("\\'", "'") if failed else f"the frozen graph failed: {cause_of(error)}"
            ) from error
        return unpadded([output.signature for output in outputs], arrays, batch.size)


def _tensor_names(endpoints: Iterable[Endpoint]) -> list[str]:
    return [f"{node}:0" for endpoint in endpoints for node in endpoint.nodes]
