"""The pass over activations that some products need first: gating, rearranging and rounding to FP8, all in one."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Strided, blocks_of, jit, launch
from text_generation_kernels.gpu.gemm.dequant import PADDED_TO
from text_generation_kernels.gpu.gemm.pack import BLOCK, Matrix
from text_generation_kernels.gpu.numerics import encode_fp8, narrow

_ROWS = 16


class Input(NamedTuple):
    """A product's activations, in the matrix's packed order."""

    values: Tensor
    # If `values` are FP8 codes: [groups, rows].
    scales: Tensor | None
    # Each row stands for this many of the product's.
    repeats: int


@jit("count")
def _prepare(
    x: Strided,
    order: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    limit: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    repeats: tl.constexpr,
    height: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    columns = (tl.program_id(1) * PADDED_TO + tl.arange(0, PADDED_TO))[None, :]
    live = rows < count
    if order is None:
        sources = columns
        read = live[:, None] & (columns < inputs)
    else:
        matrix = tl.full([height], 0, tl.int32) if matrices is None else tl.load(matrices + rows, live, other=-1)
        sources = tl.load(order + matrix[:, None] * width + columns, (matrix >= 0)[:, None], other=-1)
        read = live[:, None] & (sources >= 0)
    places = x.data + (rows // repeats)[:, None] * x.token_stride + sources
    values = tl.load(places, read, other=0.0).to(tl.float32)
    if limit is not None:
        gate, up = tl.minimum(values, limit, tl.PropagateNan.ALL), tl.load(places + inputs, read, other=0.0)
        values = gate * (tl.clamp(up.to(tl.float32), -limit, limit, tl.PropagateNan.ALL) / (1 + tl.exp(-gate)))
    if scales is None:
        result = narrow(values, out.dtype.element_ty)
    else:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448
        tl.store(scales + tl.program_id(1).to(tl.int64) * count + rows, scale, live)
        result = encode_fp8(values * (1 / scale)[:, None], "e4m3", True)
    tl.store(out + rows[:, None] * width + columns, result, live[:, None] & (columns < width))


def prepare(
    x: Tensor, matrix: Matrix, to_fp8: bool, limit: float | None, repeats: int, matrices: Tensor | None
) -> Input:
    """With a `limit`, a row is a gate then as many values, and stands for silu(gate) ⊙ values, both so limited.

    `matrices` has, for each of the product's rows, which of `matrix` it meets, or -1.
    """
    if matrix.order is None and not to_fp8 and limit is None:
        return Input(x, None, repeats)
    # Each matrix may have an order of its own, and then a row that meets several is copied for each.
    copies, matrices = (1, None) if matrix.order is None else (repeats, matrices)
    count, width = len(x) * copies, matrix.ends[-1]
    grid = blocks_of(count, _ROWS), blocks_of(width, BLOCK)
    out = x.new_empty(count, width, dtype=torch.uint8 if to_fp8 else x.dtype)
    scales = x.new_empty(grid[1], count, dtype=torch.float32) if to_fp8 else None
    sizes = matrix.inputs, width, count
    launch(_prepare, grid, Strided.of(x), matrix.order, matrices, out, scales, limit, *sizes, copies, _ROWS)
    return Input(out.view(torch.float8_e4m3fn) if to_fp8 else out, scales, repeats // copies)
