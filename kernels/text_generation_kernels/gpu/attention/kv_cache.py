"""Loading from and storing to a KV cache tensor inside a kernel, in 16 or 32 bits or in FP8."""

from typing import Any, NamedTuple, Self

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.launch import fp8_as_bytes, jit
from text_generation_kernels.gpu.numerics import E4M3_MAX, decode_float, downcast, encode_fp8


class StridedCache(NamedTuple):
    """A [blocks, heads, block size, head_dim] cache with its strides. Inside a kernel, `data` is a pointer."""

    data: Any
    block_stride: Any
    head_stride: Any
    token_stride: Any

    @classmethod
    def of(cls, cache: Tensor) -> Self:
        """The stride of an axis of size 1 is arbitrary, and would cause recompiles, so it is given as 0."""
        _, num_heads, block_size, _ = cache.shape
        head_stride = cache.stride(1) if num_heads > 1 else 0
        token_stride = cache.stride(2) if block_size > 1 else 0
        return cls(fp8_as_bytes(cache), cache.stride(0), head_stride, token_stride)


@jit()
def load_rows(
    row_ptrs: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.constexpr,
    dim: tl.constexpr,
    dim_pow2: tl.constexpr,
    cache_modifier: tl.constexpr = None,
) -> tl.tensor:
    """Loads `dim` values of each row, padded with zeros to `dim_pow2`. A masked row is all zeros."""
    columns = tl.arange(0, dim_pow2)[None, :]
    mask = row_mask[:, None] & (columns < dim)
    return tl.load(row_ptrs[:, None] + first_column + columns, mask, other=0, cache_modifier=cache_modifier)


@jit()
def dequantize_kv(cached: tl.tensor, dtype: tl.constexpr, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Converts an FP8 cache's codes to `dtype`. With no `encoding`, the cache is not FP8 and nothing changes."""
    if encoding is not None:
        values = decode_float(cached, encoding, has_fp8)
        if encoding == "e4m3" and not has_fp8:
            # The software conversion gives 480 for NaN.
            values = tl.where(tl.abs(values) > E4M3_MAX, float("nan"), values)
        cached = downcast(values, dtype)
    return cached


@jit()
def store_kv(ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor, encoding: tl.constexpr) -> None:
    """Stores float32 `values`, rounded to the FP8 `encoding` or, with none, to the pointers' dtype."""
    if encoding is None:
        tl.store(ptrs, downcast(values, ptrs.dtype.element_ty), mask)
    else:
        tl.store(ptrs, encode_fp8(values, encoding, has_fp8=False), mask)
