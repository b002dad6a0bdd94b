"""DeepSeek-V4's KV compressor: pooling each group of `compress_ratio` cached tokens into one cache entry."""

from typing import NamedTuple

import triton.language as tl

from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.gpu.attention.kv_cache import load_rows, store_kv
from text_generation_kernels.gpu.attention.online_softmax import INITIAL_MAX
from text_generation_kernels.gpu.attention.paged_cache import PagedConfig, PagedTensors, row_offsets
from text_generation_kernels.gpu.launch import cdiv, jit, launch, next_power_of_2
from text_generation_kernels.paging import PagedCache

# An iteration takes whole rows, and up to about this many elements.
_ELEMENTS_PER_ITERATION = 8192


class _Shape(NamedTuple):
    """The sizes that the kernel is compiled for."""

    # An entry pools 1 group of tokens, or 2 if it overlaps the group before.
    num_groups: int
    head_dim: int
    head_dim_pow2: int
    # The positions of one iteration.
    BLOCK_N: int
    num_rope_pairs: int
    rope_style: str


@jit()
def _pool(
    projections: PagedTensors,
    token: tl.tensor,
    seq_len: tl.tensor,
    bias_ptr: tl.tensor,
    compress_ratio: tl.constexpr,
    config: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:
    """Averages each channel's values over the sequence's last groups, under an online softmax of its gates."""
    table_start = tl.load(projections.table_starts + token)
    num_positions = shape.num_groups * compress_ratio
    num_channels: tl.constexpr = shape.num_groups * shape.head_dim
    gate_max = tl.full([shape.head_dim_pow2], INITIAL_MAX, tl.float32)
    weight_sum = tl.full([shape.head_dim_pow2], 0, tl.float32)
    acc = tl.full([shape.head_dim_pow2], 0, tl.float32)
    for start in range(0, num_positions, shape.BLOCK_N):
        offs_n = start + tl.arange(0, shape.BLOCK_N)
        # A sequence's first entry has no group before it.
        mask = (offs_n < num_positions) & (offs_n >= num_positions - seq_len)
        # Of two groups, the earlier gives the first half of its channels, and the later the second half.
        first_channel = offs_n // compress_ratio * shape.head_dim
        positions = seq_len - num_positions + offs_n
        row_ptrs = projections.cache.data + row_offsets(projections, table_start, positions, mask, config)
        row_ptrs += first_channel
        values = load_rows(row_ptrs, mask, 0, shape.head_dim, shape.head_dim_pow2).to(tl.float32)
        gates = load_rows(row_ptrs, mask, num_channels, shape.head_dim, shape.head_dim_pow2).to(tl.float32)
        bias_ptrs = bias_ptr + offs_n % compress_ratio * num_channels + first_channel
        gates += load_rows(bias_ptrs, mask, 0, shape.head_dim, shape.head_dim_pow2)
        gates = tl.where(mask[:, None], gates, -float("inf"))
        new_max = tl.maximum(gate_max, tl.max(gates, 0))
        weights = tl.exp(gates - new_max[None, :])
        rescale = tl.exp(gate_max - new_max)
        gate_max = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(weights * values, 0)
    return acc / weight_sum


@jit()
def _apply_rope(entry: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Applies RoPE to the last columns of `entry`: a pair (x1, x2) becomes (x1 cos − x2 sin, x2 cos + x1 sin)."""
    columns = tl.arange(0, shape.head_dim_pow2)
    rope_columns = columns - (shape.head_dim - 2 * shape.num_rope_pairs)
    is_rotated = (rope_columns >= 0) & (columns < shape.head_dim)
    if shape.rope_style == "interleaved":
        pair = rope_columns // 2
        index_in_pair = rope_columns % 2
        partner_distance = 1
    else:
        pair = rope_columns % shape.num_rope_pairs
        index_in_pair = rope_columns // shape.num_rope_pairs
        partner_distance = shape.num_rope_pairs
    # The sign is -1 for x1, 1 for x2, and 0 for a column that is not rotated.
    sign = tl.where(is_rotated, 2 * index_in_pair - 1, 0)
    signed_partner = tl.gather(entry, columns - sign * partner_distance, 0) * sign
    cos = tl.load(cos_ptr + pair, is_rotated, other=1.0)
    sin = tl.load(sin_ptr + pair, is_rotated, other=0.0)
    return entry * cos + signed_partner * sin


@jit()
def _compress_kernel(
    projections: PagedTensors,
    entries: PagedTensors,
    weights: CompressorWeights,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    projections_config: tl.constexpr,
    entries_config: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    """A program takes one token, and does nothing unless the token completes a group."""
    encoding: tl.constexpr = entries_config.encoding
    compress_ratio: tl.constexpr = entries_config.compress_ratio
    token = tl.program_id(0).to(tl.int64)
    seq_len = tl.load(entries.seq_lens + token).to(tl.int32)
    if (seq_len == 0) | (seq_len % compress_ratio != 0):
        return
    entry = _pool(projections, token, seq_len, weights.bias, compress_ratio, projections_config, shape)

    # RMSNorm, then RoPE.
    columns = tl.arange(0, shape.head_dim_pow2)
    entry *= tl.rsqrt(tl.sum(entry * entry) / shape.head_dim + weights.eps)
    entry *= tl.load(weights.weight + columns, columns < shape.head_dim, other=0.0)
    entry = _apply_rope(entry, cos_ptr + token * shape.num_rope_pairs, sin_ptr + token * shape.num_rope_pairs, shape)

    table_start = tl.load(entries.table_starts + token)
    row = seq_len // compress_ratio - 1
    row_ptr = entries.cache.data + row_offsets(entries, table_start, row, True, entries_config)
    store_kv(row_ptr + columns, entry, columns < shape.head_dim, encoding)


def compress(projections: PagedCache, weights: CompressorWeights, rotation: Rotation, entries: PagedCache) -> None:
    """Implements `Backend.compress`."""
    num_tokens, num_rope_pairs = rotation.cos.shape
    compress_ratio, num_channels = weights.bias.shape
    head_dim = len(weights.weight)
    head_dim_pow2 = next_power_of_2(head_dim)
    num_groups = num_channels // head_dim
    block_n = min(next_power_of_2(num_groups * compress_ratio), cdiv(_ELEMENTS_PER_ITERATION, head_dim_pow2))
    launch(
        _compress_kernel,
        (num_tokens,),
        PagedTensors.of(projections),
        PagedTensors.of(entries),
        CompressorWeights(weights.bias.contiguous(), weights.weight, float(weights.eps)),
        rotation.cos,
        rotation.sin,
        PagedConfig.of(projections),
        PagedConfig.of(entries),
        _Shape(num_groups, head_dim, head_dim_pow2, block_n, num_rope_pairs, rotation.style),
        num_warps=8 if block_n * head_dim_pow2 > 2048 else 4,
    )
