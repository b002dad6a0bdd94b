"""The embedding look-up: gathering rows of a packed matrix, and dequantising them."""

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.gemm.dequant import K_ALIGNMENT, MatrixSizes, dequantize, load_codes, segment_bytes
from text_generation_kernels.gpu.gemm.matrix import SCALE_BLOCK, GpuMatrix, MatrixTensors
from text_generation_kernels.gpu.launch import cdiv, jit, launch
from text_generation_kernels.gpu.numerics import downcast

_TOKENS_PER_PROGRAM = 16


@jit("num_tokens")
def _embedding_kernel(
    ids_ptr: tl.tensor,
    weight: MatrixTensors,
    sizes: MatrixSizes,
    permutation_ptr: tl.tensor,
    out_ptr: tl.tensor,
    hidden_size: tl.tensor,
    num_tokens: tl.tensor,
    weight_format: tl.constexpr,
    has_fp8: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program takes K_ALIGNMENT packed columns of BLOCK_M tokens, so its columns lie within one segment."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    token_mask = token < num_tokens
    ids = tl.load(ids_ptr + token, token_mask, other=0)
    k_start = tl.program_id(1) * K_ALIGNMENT
    offs_k = k_start + tl.arange(0, K_ALIGNMENT)
    row_ptrs = weight.codes + ids * sizes.row_stride
    out_columns = offs_k if permutation_ptr is None else tl.load(permutation_ptr + offs_k)
    mask = token_mask[:, None] & ((out_columns >= 0) & (out_columns < hidden_size))[None, :]

    values = tl.zeros((BLOCK_M, K_ALIGNMENT), tl.float32)
    start = 0
    for segment in tl.static_range(len(weight_format.bit_widths)):
        end = sizes.segment_ends[segment]
        if (k_start >= start) & (k_start < end):
            if weight_format.encoding == "dense":
                values = tl.load(row_ptrs[:, None] + offs_k[None, :], mask).to(tl.float32)
            else:
                codes = load_codes(
                    row_ptrs,
                    token_mask,
                    k_start - start,
                    end - start,
                    weight,
                    weight_format,
                    weight_format.bit_widths[segment],
                    K_ALIGNMENT,
                )
                values = dequantize(
                    codes, weight, sizes, 0, ids, k_start, weight_format, weight_format.bit_widths[segment], has_fp8
                )
        row_ptrs += segment_bytes(end - start, weight_format.bit_widths[segment])
        start = end
    # The store is outside the loop, because Triton 3.6 fails to assign layouts if each segment has its own.
    out_ptrs = out_ptr + token[:, None] * hidden_size + out_columns[None, :]
    tl.store(out_ptrs, downcast(values, out_ptr.dtype.element_ty), mask)


def embed(gpu: Gpu, ids: Tensor, matrix: GpuMatrix, dtype: torch.dtype) -> Tensor:
    """Returns rows `ids` of `matrix`, in `dtype`."""
    num_tokens = len(ids)
    out = ids.new_empty(num_tokens, matrix.num_inputs, dtype=dtype)
    launch(
        _embedding_kernel,
        (cdiv(num_tokens, _TOKENS_PER_PROGRAM), cdiv(matrix.num_packed_inputs, SCALE_BLOCK)),
        ids,
        matrix.tensors,
        MatrixSizes.of(matrix),
        matrix.permutation,
        out,
        matrix.num_inputs,
        num_tokens,
        matrix.format,
        gpu.has_fp8,
        _TOKENS_PER_PROGRAM,
    )
    return out
