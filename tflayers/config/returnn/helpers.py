"""Our versions of the small functions and classes that configs import from RETURNN."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tflayers import tensor
from tflayers.layers.formula.scope import CONFIGS, current_config
from tflayers.layers.formula.tf_names import TensorFlowNames
from tflayers.layers.kernels.transducer import Lattice, all_cells, arc_scores, lattice_loss
from tflayers.tensor.dim import constant_dim

v1, v2 = TensorFlowNames(1), TensorFlowNames(2)
PY3 = True


def get_global_config(*, raise_exception: bool = True, **_: Any) -> Any:
    return current_config() if CONFIGS or raise_exception else None


def where_bc(condition: Any, x: Any, y: Any, name: str | None = None) -> Any:
    """`tf.where` with broadcasting."""
    return v1.where_v2(condition, x, y, name)


def get_shape(x: Any) -> list[Any]:
    """The sizes, as ints wherever they are known."""
    return [get_shape_dim(x, axis) for axis in range(x.shape.rank)]


def get_shape_dim(x: Any, axis: int, name: str | None = None) -> Any:
    return v2.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def dropout(x: Any, keep_prob: Any, noise_shape: Any = None, seed: Any = None, name: str | None = None) -> Any:
    return v1.nn.dropout(x, keep_prob, noise_shape, name=name)


def tile_transposed(x: Any, axis: int, multiples: Any) -> Any:
    """Repeats each entry in place: [a, b] becomes [a, a, b, b]."""
    return v2.repeat(x, multiples, axis=axis)


def nd_indices(indices: Any, batch_axis: int = 0) -> Any:
    """Pairs each index with the number of its sequence, for `tf.gather_nd`."""
    indices = v2.convert_to_tensor(indices)
    rank = indices.shape.rank
    rows = v2.cast(v2.range(v2.shape(indices)[batch_axis]), indices.dtype)
    rows = v2.reshape(rows, [-1 if axis == batch_axis % rank else 1 for axis in range(rank)])
    return v2.stack([rows + v2.zeros_like(indices), indices], axis=-1)


def check_input_dim(x: Any, axis: int, dim: Any) -> Any:
    with v2.control_dependencies([v2.debugging.assert_equal(v2.shape(x)[axis], dim)]):
        return v2.identity(x)


def get_shared_vocab(vocab_strings: Sequence[str | bytes]) -> Any:
    return v2.constant(list(vocab_strings), "string")


def rnnt_loss(acts: Any, labels: Any, input_lengths: Any, label_lengths: Any, blank_label: int = 0) -> Any:
    """Each sequence's transducer loss, from its logits or log-probabilities [batch, frames, labels + 1, classes]."""
    lattice = Lattice(v2.cast(input_lengths, "int64"), v2.cast(label_lengths, "int64"), one_label_per_frame=False)
    cells = all_cells(lattice)
    following = v2.gather_nd(v2.pad(labels, [[0, 0], [0, 1]]), v2.stack([cells.sequence, cells.position], 1))
    classes = v2.cast(v2.stack([v2.fill(v2.shape(following), blank_label), v2.cast(following, "int32")], 1), "int64")
    return lattice_loss(lattice, cells, arc_scores(v2.gather_nd(acts, v2.stack(cells, 1)), classes))[0]


def unchanged(value: Any) -> Any:
    return value


def cleanup_env_var_path(env_var: str, path_prefix: str) -> None:
    """Takes the folders below `path_prefix` out of a variable such as PATH."""
    if env_var in os.environ:
        prefix = path_prefix.rstrip("/") + "/"
        kept = [entry for entry in os.environ[env_var].split(os.pathsep) if not f"{entry}/".startswith(prefix)]
        os.environ[env_var] = os.pathsep.join(kept)


def template(name: str = "", size_placeholder: Mapping[int, tensor.Dim] | None = None, **options: Any) -> Any:
    """`Data(...)`: what `out_type` and `extern_data` take, since its axes are matched only there."""
    if size_placeholder:
        shape = options.pop("shape", (None,) if options.get("sparse") else (None, options.get("dim")))
        dims = [size_placeholder[axis] if size is None else constant_dim(size) for axis, size in enumerate(shape)]
        dims.insert(options.get("batch_dim_axis", 0), tensor.batch_dim)
        options["dims"] = dims
    return {key: value for key, value in options.items() if value is not None or key.endswith("_axis")}


def spatial_dim(description: str, dimension: int | None = None) -> tensor.Dim:
    return tensor.Dim(dimension, name=description)


def feature_dim(description: str, dimension: int | None = None) -> tensor.Dim:
    return tensor.Dim(dimension, name=description, kind=tensor.Dim.Types.Feature)


class DimensionTag:
    """The older way to make a `Dim`, which may also be the batch."""

    Types = enum.Enum("Types", "Unspecified Batch Spatial Time Feature")

    def __new__(cls, dimension: int | None = None, *, kind: Any = None, **names: Any) -> Any:
        if kind is cls.Types.Batch:
            return tensor.batch_dim
        return tensor.Dim(dimension, kind=tensor.Dim.Types.Feature if kind is cls.Types.Feature else kind, **names)


class _Stream:
    def __init__(self, is_shown: bool) -> None:
        self.is_shown = is_shown

    def write(self, text: str) -> None:
        if self.is_shown:
            sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


# For `print(..., file=log.v3)`. The levels 4 and 5 are for debugging.
log = SimpleNamespace(**{f"v{level}": _Stream(level <= 3) for level in range(1, 6)})
