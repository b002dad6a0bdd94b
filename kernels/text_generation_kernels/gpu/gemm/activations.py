"""Preparing a GEMM's activations. One kernel fuses SwiGLU, the permutation of inputs and quantisation to FP8."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.gemm.dequant import K_ALIGNMENT
from text_generation_kernels.gpu.gemm.matrix import SCALE_BLOCK, GpuMatrix
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch
from text_generation_kernels.gpu.numerics import E4M3_MAX, downcast, encode_fp8

_ROWS_PER_PROGRAM = 16


class Activations(NamedTuple):
    """A GEMM's left operand, with its inputs in the matrix's packed order."""

    values: Tensor
    # FP8 values have a scale for each row and each group of `SCALE_BLOCK` inputs: [groups, rows].
    scales: Tensor | None
    # Row m of the GEMM reads row m // `repeats` of `values`, as all of a token's experts read the same row.
    repeats: int


@jit("num_rows")
def _prepare_activations_kernel(
    x: Strided,
    permutation_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    swiglu_limit: tl.tensor,
    num_inputs: tl.tensor,
    num_packed_inputs: tl.tensor,
    num_rows: tl.tensor,
    num_copies: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program takes one FP8 scale group of BLOCK_M rows."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (tl.program_id(1) * K_ALIGNMENT + tl.arange(0, K_ALIGNMENT))[None, :]
    row_mask = rows < num_rows
    if permutation_ptr is None:
        source_columns = columns
        load_mask = row_mask[:, None] & (columns < num_inputs)
    else:
        if matrix_ids_ptr is None:
            matrix_ids = tl.full([BLOCK_M], 0, tl.int32)
        else:
            matrix_ids = tl.load(matrix_ids_ptr + rows, row_mask, other=-1)
        permutation_ptrs = permutation_ptr + matrix_ids[:, None] * num_packed_inputs + columns
        source_columns = tl.load(permutation_ptrs, (matrix_ids >= 0)[:, None], other=-1)
        load_mask = row_mask[:, None] & (source_columns >= 0)
    x_ptrs = x.data + (rows // num_copies)[:, None] * x.token_stride + source_columns
    values = tl.load(x_ptrs, load_mask, other=0.0).to(tl.float32)

    if swiglu_limit is not None:
        gate = tl.minimum(values, swiglu_limit, tl.PropagateNan.ALL)
        up = tl.load(x_ptrs + num_inputs, load_mask, other=0.0).to(tl.float32)
        up = tl.clamp(up, -swiglu_limit, swiglu_limit, tl.PropagateNan.ALL)
        values = gate * (up / (1 + tl.exp(-gate)))

    if scales_ptr is None:
        result = downcast(values, out_ptr.dtype.element_ty)
    else:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / E4M3_MAX
        tl.store(scales_ptr + tl.program_id(1).to(tl.int64) * num_rows + rows, scale, row_mask)
        result = encode_fp8(values * (1 / scale)[:, None], "e4m3", has_fp8=True)
    out_ptrs = out_ptr + rows[:, None] * num_packed_inputs + columns
    tl.store(out_ptrs, result, row_mask[:, None] & (columns < num_packed_inputs))


def prepare_activations(
    x: Tensor, matrix: GpuMatrix, to_fp8: bool, swiglu_limit: float | None, repeats: int, matrix_ids: Tensor | None
) -> Activations:
    """Makes `x` ready to be multiplied by `matrix`. It launches nothing if `x` already is.

    With a `swiglu_limit`, which may be infinite, a row of `x` is [gate, up] and becomes silu(gate) ⊙ up.
    In a grouped GEMM, each row of `x` feeds `repeats` rows, and `matrix_ids` has the matrix of each of those, or -1.
    """
    if matrix.permutation is None and not to_fp8 and swiglu_limit is None:
        return Activations(x, None, repeats)
    if matrix.permutation is None:
        num_copies = 1
        matrix_ids = None
    else:
        # Each matrix of a stack has its own permutation, so a row is copied for each matrix that it feeds.
        num_copies = repeats
    num_rows = len(x) * num_copies
    num_groups = cdiv(matrix.num_packed_inputs, SCALE_BLOCK)
    out = x.new_empty(num_rows, matrix.num_packed_inputs, dtype=torch.uint8 if to_fp8 else x.dtype)
    scales = x.new_empty(num_groups, num_rows, dtype=torch.float32) if to_fp8 else None
    launch(
        _prepare_activations_kernel,
        (cdiv(num_rows, _ROWS_PER_PROGRAM), num_groups),
        Strided.of(x),
        matrix.permutation,
        matrix_ids,
        out,
        scales,
        swiglu_limit,
        matrix.num_inputs,
        matrix.num_packed_inputs,
        num_rows,
        num_copies,
        _ROWS_PER_PROGRAM,
    )
    return Activations(out.view(torch.float8_e4m3fn) if to_fp8 else out, scales, repeats // num_copies)
