"""Runs exports on conformance cases with their own runtime alone: `python client.py FORMAT FOLDER CASES`.

FOLDER holds GROUP/NAME for each case. It prints one JSON object: for each case, null or what went wrong.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_DESCRIPTION = "tflayers/description"
_Opened = tuple[Any, Callable[[Mapping[str, Any], list[str]], Any]]


def _frozen(path: Path) -> _Opened:
    import tensorflow as tf

    graph_def, config = tf.compat.v1.GraphDef.FromString(path.read_bytes()), tf.compat.v1.ConfigProto()
    (text,) = (node.attr["value"].tensor.string_val[0] for node in graph_def.node if node.name == _DESCRIPTION)
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # it would take far longer than the two runs
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph_def, name="")
        session = tf.compat.v1.Session(config=config)

    def run(feeds: Mapping[str, Any], outputs: list[str]) -> Any:
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": x for name, x in feeds.items()})

    return text, run


def _onnx(path: Path) -> _Opened:
    import onnx
    import onnxruntime

    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.get_modelmeta().custom_metadata_map[_DESCRIPTION], lambda feeds, outputs: session.run(outputs, feeds)


def _litert(path: Path) -> _Opened:
    from ai_edge_litert import interpreter, schema_py_generated

    model = schema_py_generated.ModelT.InitFromPackedBuf(path.read_bytes())
    (text,) = (bytes(model.buffers[one.buffer].data) for one in model.metadata if one.name == _DESCRIPTION.encode())
    runner = interpreter.Interpreter(str(path)).get_signature_runner()
    return text, lambda feeds, outputs: list(map(runner(**feeds).get, outputs))


def _feeds(entry: Mapping[str, Any], arrays: list[Any]) -> dict[str, Any]:
    """Padded wider than needed, and with NaN where the dtype has it."""
    arrays = [array.transpose(entry["axes"]) for array in arrays] if entry["axes"] else arrays
    dynamic = [axis for axis, size in enumerate(entry["shape"]) if size is None]
    shape = [size or max(x.shape[axis] for x in arrays) + 2 for axis, size in enumerate(entry["shape"])]
    padded: Any = np.full([len(arrays), *shape], np.nan if entry["dtype"].startswith("float") else 1, entry["dtype"])
    for row, array in enumerate(arrays):
        padded[(row, *map(slice, array.shape))] = array
    lengths = [np.array([array.shape[axis] for array in arrays], np.int32) for axis in dynamic]
    return dict(zip(entry["nodes"], [padded, *lengths], strict=True))


def _is_close(got: Any, want: Any) -> bool:
    """As the cases' own runner has it: the axes may come in any order."""
    views = (want.transpose(order) for order in itertools.permutations(range(want.ndim)))
    same_kind = got.dtype.kind.replace("u", "i") == want.dtype.kind
    return same_kind and any(got.shape == view.shape and np.allclose(got, view, 1e-4, 1e-5) for view in views)


def _check(opened: _Opened, stored: Mapping[str, Any]) -> None:
    description, run = json.loads(opened[0]), opened[1]
    seqs = sorted({name.split("/")[1] for name in stored if name.startswith("in/")})
    for batch in [[seq] for seq in seqs] if description["batch_size"] == 1 else [seqs, seqs[:1]]:
        feeds: dict[str, Any] = {}
        for entry in description["inputs"]:
            feeds |= _feeds(entry, [stored[f"in/{seq}/{entry['name']}"] for seq in batch])
        nodes = [node for entry in description["outputs"] for node in entry["nodes"]]
        results = dict(zip(nodes, run(feeds, nodes), strict=True))
        for entry, (row, seq) in itertools.product(description["outputs"], enumerate(batch)):
            padded, *lengths = map(results.__getitem__, entry["nodes"])
            got = padded[(row, *(slice(size or lengths.pop(0)[row]) for size in entry["shape"]))]
            if not _is_close(np.asarray(got), stored[f"out/{seq}/{entry['name']}"]):
                raise ValueError(f"the layer {entry['name']!r} differs in sequence {seq}")


def main() -> None:
    form, folder, cases = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    sys.modules["tflayers"] = None  # type: ignore[assignment]  # so that importing it would fail
    problems: dict[str, str | None] = {}
    for path in sorted(folder.glob("*/*")):
        name = path.relative_to(folder).as_posix()
        try:
            _check({"frozen": _frozen, "onnx": _onnx, "litert": _litert}[form](path), np.load(cases / f"{name}.npz"))
            problems[name] = None
        except Exception as error:
            problems[name] = f"fails: {' '.join(str(error).split())[:300]}"
    print(json.dumps(problems))


if __name__ == "__main__":
    main()
