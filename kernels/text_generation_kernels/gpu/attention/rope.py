"""RoPE fused with the KV cache write. One launch handles the queries, the keys and the values."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from text_generation_kernels.backend import Rotation
from text_generation_kernels.gpu.attention.kv_cache import StridedCache, store_kv
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch, next_power_of_2
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS

# A program takes this many heads of one tensor, across tokens.
_BLOCK_H = tl.constexpr(16)
_MAX_OPERANDS = 3


class Operand(NamedTuple):
    """A [tokens, heads, head_dim] tensor, whether to apply RoPE to it, and its cache. With no cache, it stays put."""

    x: Tensor
    rotate: bool
    cache: Tensor | None = None


class _OperandConfig(NamedTuple):
    """The properties of an `Operand` that the kernel is compiled for."""

    num_heads: int
    head_dim: int
    # `head_dim`, or the number of RoPE pairs, padded to a power of two.
    BLOCK_D: int
    # None applies no RoPE.
    rope_style: str | None
    # These two describe the cache, if there is one.
    block_size: int
    encoding: str | None


@jit()
def _process_operand(
    x: Strided,
    cache: StridedCache,
    slot_mapping_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    num_tokens: tl.tensor,
    config: tl.constexpr,
) -> None:
    encoding: tl.constexpr = config.encoding
    first_row = tl.program_id(0) * _BLOCK_H
    # The grid is sized for the operand with the most heads.
    if first_row < num_tokens * config.num_heads:
        rows = (first_row + tl.arange(0, _BLOCK_H))[:, None]
        token = (rows // config.num_heads).to(tl.int64)
        head = (rows % config.num_heads).to(tl.int64)
        mask = token < num_tokens
        x_ptrs = x.data + token * x.token_stride + head * x.head_stride
        if cache is None:
            out_ptrs = x_ptrs
        else:
            slot = tl.load(slot_mapping_ptr + token, mask, other=-1)
            mask = slot >= 0
            out_ptrs = cache.data + slot // config.block_size * cache.block_stride + head * cache.head_stride
            out_ptrs += slot % config.block_size * cache.token_stride
        columns = tl.arange(0, config.BLOCK_D)[None, :]
        if config.rope_style is None:
            mask &= columns < config.head_dim
            store_kv(out_ptrs + columns, tl.load(x_ptrs + columns, mask).to(tl.float32), mask, encoding)
        else:
            num_pairs: tl.constexpr = config.head_dim // 2
            mask &= columns < num_pairs
            cos = tl.load(cos_ptr + token * num_pairs + columns, mask)
            sin = tl.load(sin_ptr + token * num_pairs + columns, mask)
            if config.rope_style == "interleaved":
                columns1 = 2 * columns
                columns2 = columns1 + 1
            else:
                columns1 = columns
                columns2 = columns + num_pairs
            x1 = tl.load(x_ptrs + columns1, mask).to(tl.float32)
            x2 = tl.load(x_ptrs + columns2, mask).to(tl.float32)
            # In place, one thread may overwrite a value that others have yet to read.
            tl.debug_barrier()
            store_kv(out_ptrs + columns1, x1 * cos - x2 * sin, mask, encoding)
            store_kv(out_ptrs + columns2, x2 * cos + x1 * sin, mask, encoding)


@jit("num_tokens")
def _rope_and_cache_kernel(
    tensors: tl.tuple,
    caches: tl.tuple,
    slot_mapping_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    num_tokens: tl.tensor,
    config0: tl.constexpr,
    config1: tl.constexpr,
    config2: tl.constexpr,
) -> None:
    """The grid is blocks of heads × operands.

    Each config is an argument of its own, because Triton 3.6 drops the field names of nested constexpr tuples.
    """
    for index in tl.static_range(len(tensors)):
        if tl.program_id(1) == index:
            _process_operand(
                tensors[index],
                caches[index],
                slot_mapping_ptr,
                cos_ptr,
                sin_ptr,
                num_tokens,
                config0 if index == 0 else config1 if index == 1 else config2,
            )


def rope_and_cache(rotation: Rotation | None, slot_mapping: Tensor | None, *operands: Operand) -> None:
    """Rotates and stores up to three operands. A token whose slot is negative is not written to a cache."""
    cos, sin, rope_style = rotation or (None, None, None)
    configs = [_configure(operand, rope_style) for operand in operands]
    unused_configs = [None] * (_MAX_OPERANDS - len(operands))
    num_tokens = len(operands[0].x)
    max_heads = max(config.num_heads for config in configs)
    launch(
        _rope_and_cache_kernel,
        (cdiv(num_tokens * max_heads, _BLOCK_H.value), len(operands)),
        tuple(Strided.of(operand.x) for operand in operands),
        tuple(None if operand.cache is None else StridedCache.of(operand.cache) for operand in operands),
        slot_mapping,
        cos,
        sin,
        num_tokens,
        *configs,
        *unused_configs,
    )


def _configure(operand: Operand, rope_style: str | None) -> _OperandConfig:
    x, rotate, cache = operand
    _, num_heads, head_dim = x.shape
    return _OperandConfig(
        num_heads=num_heads,
        head_dim=head_dim,
        BLOCK_D=next_power_of_2(head_dim // 2 if rotate else head_dim),
        rope_style=rope_style if rotate else None,
        block_size=0 if cache is None else cache.shape[2],
        encoding=None if cache is None else FP8_ENCODINGS.get(cache.dtype),
    )
