"""The head sizes and tile sizes that the paged and the sparse attention kernels are compiled for."""

from typing import NamedTuple, Self

from torch import Tensor

from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.launch import pad_for_dot
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS

# Wider values are latents, as in MLA. Their tiles leave room for fewer query rows and fewer programs.
_MAX_ORDINARY_HEAD_DIM = 256


class HeadShape(NamedTuple):
    """The sizes of an attention call's heads.

    A key is loaded in two parts, so that each pads well to a power of two. MLA's 576 is 512 + 64 in its absorbed form,
    and its 192 is 128 + 64 in the expanded form.
    """

    num_heads: int
    num_queries_per_kv: int
    main_dim: int
    main_dim_pow2: int
    tail_dim: int
    tail_dim_pow2: int
    v_head_dim: int
    v_head_dim_pow2: int
    # None unless the cache is FP8.
    encoding: str | None
    has_fp8: bool

    @classmethod
    def of(cls, gpu: Gpu, queries: Tensor, key_cache: Tensor, main_dim: int, v_head_dim: int) -> Self:
        _, num_heads, head_dim = queries.shape
        num_kv_heads = key_cache.shape[1]
        tail_dim = head_dim - main_dim
        return cls(
            num_heads=num_heads,
            num_queries_per_kv=num_heads // num_kv_heads,
            main_dim=main_dim,
            main_dim_pow2=pad_for_dot(main_dim),
            tail_dim=tail_dim,
            tail_dim_pow2=pad_for_dot(tail_dim),
            v_head_dim=v_head_dim,
            v_head_dim_pow2=pad_for_dot(v_head_dim),
            encoding=FP8_ENCODINGS.get(key_cache.dtype),
            has_fp8=gpu.has_fp8,
        )

    @property
    def has_wide_values(self) -> bool:
        return self.v_head_dim > _MAX_ORDINARY_HEAD_DIM


class AttentionTile(NamedTuple):
    """A program's tile of scores, BLOCK_M query rows × BLOCK_N keys, and its launch options."""

    BLOCK_M: int
    # The query rows are BLOCK_Q tokens × BLOCK_H heads.
    BLOCK_Q: int
    BLOCK_H: int
    BLOCK_N: int
    num_warps: int
    num_stages: int
    # This is passed to `numerics.dot`.
    swap_ab: bool


def choose_tile(
    gpu: Gpu, shape: HeadShape, is_decode: bool, values_in_keys: bool, q_itemsize: int, kv_itemsize: int
) -> AttentionTile:
    """Chooses a tile. With `is_decode` it has one token, and with `values_in_keys` the values take no load."""
    block_m = _max_block_m(gpu, shape, q_itemsize)
    if is_decode:
        block_m = min(pad_for_dot(shape.num_queries_per_kv), block_m)
    block_h = min(shape.num_queries_per_kv, block_m)

    key_dim = shape.main_dim_pow2 + (shape.tail_dim_pow2 if shape.tail_dim else 0)
    loaded_dim = key_dim + (0 if values_in_keys else shape.v_head_dim_pow2)
    max_stages = 4 if is_decode and not shape.has_wide_values else 3
    # Where memory is the bound, an iteration reads one cache block, so that several programs can share an SM.
    candidates = (32, 16) if is_decode or shape.has_wide_values else (64, 32, 16)
    # Take the largest BLOCK_N whose loads can be pipelined.
    for block_n in candidates:
        # Shared memory also holds the queries, the softmax weights, and a dequantised copy of FP8 keys and values.
        dequantized = block_n * loaded_dim if shape.encoding else 0
        other_bytes = (block_m * (key_dim + block_n) + dequantized) * q_itemsize + 2048
        num_stages = gpu.num_stages(max_stages, block_n * loaded_dim * kv_itemsize, other_bytes)
        if num_stages > 1:
            break
    return AttentionTile(
        BLOCK_M=block_m,
        BLOCK_Q=1 if is_decode else block_m // block_h,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        num_warps=8 if block_m * shape.v_head_dim_pow2 > 64 * 128 else 4,
        num_stages=num_stages,
        swap_ab=shape.has_wide_values and block_m == 64,
    )


def _max_block_m(gpu: Gpu, shape: HeadShape, q_itemsize: int) -> int:
    """Returns the most query rows for which a program's accumulator still fits in its registers."""
    is_16_bit = q_itemsize == 2
    allows_large_tiles = is_16_bit and gpu.shared_memory_bytes > 128 << 10
    if shape.has_wide_values:
        if not allows_large_tiles:
            return 16
        return 64 if gpu.has_async_mma else 32
    if allows_large_tiles and shape.v_head_dim_pow2 <= 128:
        return 128
    return 64 if is_16_bit else 32
