"""RMSNorm fused with the residual add, and LayerNorm, in one kernel."""

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch, next_power_of_2
from text_generation_kernels.gpu.numerics import downcast

# A program takes whole rows, and enough of them to have this many elements.
_MIN_ELEMENTS_PER_PROGRAM = 2048


@jit("num_rows")
def _norm_kernel(
    x: Strided,
    residual: Strided,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    hidden_size: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < num_rows) & (columns < hidden_size)
    weight = tl.load(weight_ptr + columns, columns < hidden_size)
    values = tl.load(x.data + rows * x.token_stride + columns, mask, other=0.0).to(tl.float32)
    if residual is not None:
        residual_ptrs = residual.data + rows * residual.token_stride + columns
        values += tl.load(residual_ptrs, mask, other=0.0).to(tl.float32)
        tl.store(residual_ptrs, downcast(values, out_ptr.dtype.element_ty), mask)
    if bias_ptr is not None:
        mean = tl.sum(values, 1)[:, None] / hidden_size
        values = tl.where(mask, values - mean, 0.0)
    mean_square = tl.sum(values * values, 1) / hidden_size
    values = values * tl.rsqrt(mean_square + eps)[:, None] * weight
    if bias_ptr is not None:
        values += tl.load(bias_ptr + columns, columns < hidden_size)
    tl.store(out_ptr + rows * hidden_size + columns, downcast(values, out_ptr.dtype.element_ty), mask)


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> Tensor:
    """Computes LayerNorm if there is a `bias`, and RMSNorm otherwise."""
    num_rows, hidden_size = x.shape
    out = x.new_empty(x.shape)
    block_n = next_power_of_2(hidden_size)
    block_m = cdiv(_MIN_ELEMENTS_PER_PROGRAM, block_n)
    launch(
        _norm_kernel,
        (cdiv(num_rows, block_m),),
        Strided.of(x),
        None if residual is None else Strided.of(residual),
        weight,
        bias,
        out,
        float(eps),
        hidden_size,
        num_rows,
        block_m,
        block_n,
        num_warps=min(block_m * block_n // 512, 16),
    )
    return out
