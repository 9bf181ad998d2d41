"""Matrix multiplication over named dims."""

from __future__ import annotations

from tflayers.frontend.core.dims import batched_for, matching
from tflayers.frontend.core.session import backend, masking
from tflayers.frontend.core.tensor import Tensor, as_dims, axes_of, is_float, need_tensor, template
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import combine_bc, common_dtype
from tflayers.frontend.ops.masks import mask_ragged
from tflayers.frontend.ops.reduce import Axes, crosses_batch, reduce_sum
from tflayers.frontend.ops.reshape import renamed
from tflayers.tensor import Dim


def matmul(a: Tensor, b: Tensor, *, reduce: Axes, use_mask: bool = True) -> Tensor:
    """Multiplies, and sums over `reduce`. The other dims broadcast."""
    a, b = need_tensor(a, "a"), need_tensor(b, "b")
    dims, dtype = as_dims(reduce, "reduce"), common_dtype([a, b])
    a, b = cast(a, dtype), cast(b, dtype)
    if len(dims) == 1 and (y := _fused_affine(a, b, None, dims[0])) is not None:
        return y
    # A square weight has a stand-in for the dim that is summed over, and the dim itself as its output.
    for dim in dims:
        if matching(b, dim) != dim and matching(a, dim) == dim:
            a = renamed(a, axes_of(a, dim, "reduce")[0], matching(b, dim))
        elif matching(a, dim) != dim and matching(b, dim) == dim:
            b = renamed(b, axes_of(b, dim, "reduce")[0], matching(a, dim))
    dims = axes_of(b, axes_of(a, [matching(a, dim) for dim in dims], "reduce"), "reduce")
    if not dims or not is_float(dtype) or crosses_batch(dims):
        return reduce_sum(combine_bc(a, "mul", b), axis=dims, use_mask=use_mask)
    a, b = batched_for(mask_ragged(a, dims, 0), dims), mask_ragged(b, dims, 0)
    kept = dict.fromkeys([*a.remaining_dims(dims), *b.remaining_dims(dims)])
    feature = next((x.feature_dim for x in (b, a) if x.feature_dim in kept), None)
    out = template(kept, dtype, None, feature)
    with masking(use_mask, "matmul"):
        return out.holding(backend().matmul(a, b, dims, out))


dot = matmul


def _fused_affine(x: Tensor, weight: Tensor, bias: Tensor | None, dim: Dim) -> Tensor | None:
    own = matching(weight, dim)
    outputs = weight.remaining_dims(own)
    if dim in x.dims and len(weight.dims) == 2 and len(outputs) == 1 and outputs[0] not in x.remaining_dims(dim):
        out = template([*x.remaining_dims(dim), *outputs], x.dtype, None, outputs[0])
        if (raw := backend().fused("linear", x, dim, weight, own, bias, out)) is not None:
            return out.holding(raw)
    return None


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, dim: Dim) -> Tensor:
    """`matmul(x, weight) + bias` over `dim`, in one step where the backend has that."""
    if (y := _fused_affine(x, weight, bias, dim)) is not None:
        return y
    y = matmul(x, weight, reduce=dim)
    return y if bias is None else y + bias
