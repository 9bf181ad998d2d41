"""Frozen graphs and SavedModels. Both hold the same `GraphDef`, with the same names."""

from __future__ import annotations

import contextlib
import copy
import functools
import keyword
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tflayers.errors import Error
from tflayers.export.formats import wire
from tflayers.export.formats.base import (
    FailedCheck,
    Format,
    LoadedExport,
    SplittableExport,
    is_large,
    read_bytes,
    read_description,
)
from tflayers.export.formats.frame_splitting import in_stretches
from tflayers.export.formats.graph_weights import pad_once, read_apart, remove_spacing, serialized, with_constants
from tflayers.export.traced_graph import DESCRIPTION_NODE, SEED_NODE, TracedGraph, all_nodes
from tflayers.files import commit, scratch_folder, scratch_name, sync
from tflayers.layers.core.target import STORED
from tflayers.lazy import core_count, given_threads, has_fast_onednn, tf
from tflayers.runtime.batch import Array
from tflayers.runtime.program import cause_of

_MODEL_FILE, _VARIABLES = "saved_model.pb", "variables"


class Frozen(Format):
    name, target, suffix = "frozen", replace(STORED, has_second_graph=True), ".pb"
    is_one_file = True

    def write(self, graph: TracedGraph, path: str) -> None:
        with open(path, "wb") as file:
            wire.write(file, serialized(graph.graph_def, graph.weights))

    def describe(self, path: str) -> Mapping[str, Any]:
        return _description(read_apart(path, with_weights=False)[0], path)

    def load(self, path: str) -> LoadedExport:
        return _InSession(path)


def _description(graph_def: tf.compat.v1.GraphDef, path: str) -> Mapping[str, Any]:
    (node,) = (node for node in graph_def.node if node.name == DESCRIPTION_NODE)
    return read_description(node.attr["value"].tensor.string_val[0], path)


class _InSession(SplittableExport):
    def __init__(self, path: str) -> None:
        # A session reads a fed array where it lies. But a GPU would be sent the weights in every run.
        if is_large(os.path.getsize(path)) and not tf.config.get_visible_devices("GPU"):
            graph_def, weights = read_apart(path)
        else:
            graph_def, weights = tf.compat.v1.GraphDef.FromString(read_bytes(path)), {}
        if has_fast_onednn():
            remove_spacing(graph_def)
        pad_once(graph_def, weights)
        self.description = _description(graph_def, path)
        with tf.Graph().as_default() as graph:
            fed = {name: tf.compat.v1.placeholder(tf.float32, name=f"{name}_fed") for name in weights}
            shaped = {name: tf.ensure_shape(x, weights[name].shape, f"{name}_shaped") for name, x in fed.items()}
            tf.graph_util.import_graph_def(graph_def, shaped, name="")
        self._weights = {x.op.name: weights[name] for name, x in fed.items()}
        self._is_random = any(node.name == SEED_NODE for node in graph_def.node)
        # This one first: if TensorFlow has one pool of threads for all sessions, the first decides its size.
        self._session = tf.compat.v1.Session(graph=graph)
        self.cores = 1 if self._is_random or tf.config.get_visible_devices("GPU") else _usable_cores()
        self._threads = ThreadPoolExecutor(self.cores)
        self._growing, self._in_stretches = threading.Lock(), dict[object, list[str]]()
        # Handing ops to other threads pays for loops alone, such as the two directions of an LSTM.
        has_loops = any("While" in node.op for _, node in all_nodes(graph_def))
        self._options = None if has_loops or self.cores == 1 else tf.compat.v1.RunOptions(inter_op_thread_pool=-1)

    @functools.cached_property
    def _one_thread_session(self) -> tf.compat.v1.Session:
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1)
        return tf.compat.v1.Session(graph=self._session.graph, config=config)

    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[Array]:
        seeds = {SEED_NODE: seed} if seed is not None and self._is_random else {}
        is_single = all(np.shape(array)[:1] in ((), (1,)) for array in feeds.values())
        return _run_in(self._session, self._options if is_single else None, outputs, self._weights, {**feeds, **seeds})

    def run_parts(self, parts: Sequence[Mapping[str, Array]], outputs: Sequence[str]) -> list[list[Array]]:
        run = functools.partial(_run_in, self._one_thread_session, self._options, outputs, self._weights)
        try:
            others = self._threads.map(run, parts[1:])
        except RuntimeError:  # the pool closes when the main thread ends, but a server's threads go on
            others = map(run, parts[1:])
        return [run(parts[0]), *others]

    def run_in_stretches(self, feeds: Mapping[str, Array], outputs: Sequence[str], count: int) -> list[Array]:
        with self._growing:
            if (key := (count, *outputs)) not in self._in_stretches:
                tensors = [self._session.graph.get_tensor_by_name(f"{name}:0") for name in outputs]
                self._in_stretches[key] = in_stretches(tensors, count)
        return _run_in(self._one_thread_session, None, self._in_stretches[key], self._weights, feeds)


def _run_in(
    session: tf.compat.v1.Session, options: object, outputs: Sequence[str], *feeds: Mapping[str, object]
) -> list[Array]:
    fed = {f"{name}:0": array for some in feeds for name, array in some.items()}
    with _explained():
        return list(session.run([f"{name}:0" for name in outputs], fed, options))


def _usable_cores() -> int:
    """No more than the threads that the user has given TensorFlow."""
    return min(core_count(), given_threads() or core_count())


class SavedModel(Format):
    """Only a large one has variables. Otherwise its folder holds one file, and replacing that is atomic."""

    name, target, suffix = "saved-model", STORED, ""
    reserved = ("self", *keyword.kwlist)  # once loaded, its inputs are the arguments of a Python function

    def write(self, graph: TracedGraph, path: str) -> None:
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            _import_with_weights(graph, session)
            signatures = {
                "serving_default": _signature(graph.inputs, graph.outputs),
                "description": _signature({}, {DESCRIPTION_NODE: tf.TensorSpec([], tf.string)}),
            }
            with _plain_path(path) as plain:
                builder = v1.saved_model.Builder(plain)
                builder.add_meta_graph_and_variables(session, [tf.saved_model.SERVING], signatures)
                builder.save()

    def load(self, path: str) -> LoadedExport:
        return _BySignature(path, self.describe(path))

    def describe(self, path: str) -> Mapping[str, Any]:
        # The file's own message is private. It has the meta graph as its field 2, where an AttrValue has bytes.
        meta_graph = tf.compat.v1.AttrValue.FromString(read_bytes(os.path.join(path, _MODEL_FILE))).s
        return _description(tf.compat.v1.MetaGraphDef.FromString(meta_graph).graph_def, path)

    def check_place(self, path: str) -> None:
        if os.path.lexists(path) and not os.path.isdir(path):
            raise Error(f"{path} is a file, but a SavedModel is a folder. Write to another name.")
        if os.path.isdir(path) and not os.access(path, os.R_OK | os.W_OK):
            raise Error(f"the folder {path} cannot be read and written. Write to another folder.")
        ours = {_MODEL_FILE, scratch_name(_MODEL_FILE)}
        ours |= {_VARIABLES} if _is_export(os.path.join(path, _MODEL_FILE)) else set()
        if os.path.isdir(path) and (others := sorted(set(os.listdir(path)) - ours)):
            raise Error(f"the folder {path} holds {others[0]!r}, so it is no earlier export. Write to a new folder.")

    def replaced(self, path: str) -> str:
        return os.path.join(path, _MODEL_FILE) if os.path.isdir(path) else path

    def commit(self, scratch: str, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        model, old, new = os.path.join(path, _MODEL_FILE), *(os.path.join(one, _VARIABLES) for one in (path, scratch))
        files = list(Path(new).glob("*"))
        for file in files:
            sync(str(file))
        if os.path.lexists(old):
            os.remove(model)  # an old graph must never meet new variables
            os.rename(old, os.path.join(scratch, "replaced"))
        if files:
            os.rename(new, old)
        commit(os.path.join(scratch, _MODEL_FILE), model)


def _is_export(file: str) -> bool:
    with contextlib.suppress(OSError, ValueError), wire.mapped(file) as data:
        return data.find(DESCRIPTION_NODE.encode()) >= 0
    return False


def _import_with_weights(graph: TracedGraph, session: tf.compat.v1.Session) -> None:
    if not is_large(wire.size_of(graph.weights.values())):
        tf.graph_util.import_graph_def(with_constants(graph.graph_def, graph.weights), name="")
        return
    graph_def, weights = copy.deepcopy(graph.graph_def), dict(graph.weights)
    pad_once(graph_def, weights)
    starts = {name: tf.compat.v1.placeholder(tf.float32, x.shape, f"{name}_start") for name, x in weights.items()}
    variables = {name: tf.Variable(start, trainable=False, name=f"{name}_variable") for name, start in starts.items()}
    tf.graph_util.import_graph_def(graph_def, {name: one.value() for name, one in variables.items()}, name="")
    for name, variable in variables.items():
        session.run(variable.initializer, {starts[name]: weights.pop(name)})


def _signature(inputs: Mapping[str, tf.TensorSpec], outputs: Mapping[str, tf.TensorSpec]) -> object:
    def infos(specs: Mapping[str, tf.TensorSpec]) -> dict[str, object]:
        return {
            name: tf.compat.v1.TensorInfo(
                name=f"{name}:0", dtype=spec.dtype.as_datatype_enum, tensor_shape=spec.shape.as_proto()
            )
            for name, spec in specs.items()
        }

    method = tf.saved_model.PREDICT_METHOD_NAME
    return tf.compat.v1.saved_model.build_signature_def(infos(inputs), infos(outputs), method)


@contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """TensorFlow takes "gs://x" for a remote file system, and fails on a name that is not UTF-8."""
    if (path := os.path.abspath(folder)).isprintable():
        yield path
        return
    os.makedirs(path, exist_ok=True)
    with scratch_folder() as links:
        os.symlink(path, link := os.path.join(links, "model"))
        yield link


class _BySignature(LoadedExport):
    def __init__(self, path: str, description: Mapping[str, Any]) -> None:
        with _any_names(), _plain_path(path) as plain:
            self._model = tf.saved_model.load(plain)
        self.description = description
        self._is_random = any(op.name == SEED_NODE for op in self._model.graph.get_operations())

    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[Array]:
        tensors = {name: tf.constant(array) for name, array in feeds.items()}
        with _explained(), _any_names():
            if seed is None or not self._is_random:
                results = self._model.signatures["serving_default"](**tensors)
            else:
                seeded = self._model.prune(
                    [f"{name}:0" for name in (*tensors, SEED_NODE)], {name: f"{name}:0" for name in outputs}
                )
                results = seeded(*tensors.values(), tf.constant(seed, tf.int64))
        return [results[name].numpy() for name in outputs]


@contextmanager
def _any_names() -> Iterator[None]:
    """TensorFlow warns of each input whose name has a slash, which works all the same."""

    def is_other(record: logging.LogRecord) -> bool:
        return "not a valid tf.function parameter name" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise Error("there is not enough memory for this batch. Run fewer or shorter sequences.") from error
        if failed := re.search(r"assertion failed: \[(.*)\]", error.message):
            raise FailedCheck(failed[1].replace("\\'", "'")) from error
        raise Error(f"the graph failed: {cause_of(error)}") from error
