"""What the attention kernels share: a softmax that takes keys a tile at a time, and the merging of split ones.

A key is taken in two parts of power-of-two widths, such as 128 + 64. Where the values are the keys' first part, as
latents are, they are read once for both.
"""

from typing import Any, NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention import split_kv
from text_generation_kernels.gpu.attention.kv_cache import decode, read
from text_generation_kernels.gpu.device import Gpu, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS, dot, narrow

# A row's peak before it has seen a key. It is finite, so that a row that sees none gives no NaN.
NO_PEAK = tl.constexpr(-1e30)
# Wider values are latents, whose tiles leave room for fewer rows and fewer programs.
WIDEST_HEAD = 256

_MERGE_FIELDS = tl.constexpr(split_kv.MERGE_FIELDS)
_MERGED_AT_ONCE = tl.constexpr(16)


class Shape(NamedTuple):
    """What a kernel is compiled for. Sizes that end in `slots` are padded to a power of two."""

    heads: int
    group: int
    front: int
    front_slots: int
    back: int
    back_slots: int
    value_width: int
    value_slots: int
    # Of an FP8 cache.
    encoding: str | None
    has_fp8: bool

    @classmethod
    def of(cls, gpu: Gpu, queries: Tensor, keys: Tensor, front: int, value: int) -> Self:
        _, heads, width = queries.shape
        widths = [number for part in (front, width - front, value) for number in (part, max(16, power_of_two(part)))]
        return cls._make([heads, heads // keys.shape[1], *widths, FP8_ENCODINGS.get(keys.dtype), gpu.has_fp8])


class Tile(NamedTuple):
    rows: int
    # The rows are this many tokens of this many heads.
    tokens: int
    heads: int
    keys: int
    warps: int
    stages: int
    swapped: bool


class Partials(NamedTuple):
    # [partials, a piece's tokens, heads, value width], each as if its keys were all.
    results: Any
    # The base-2 logarithm of each one's total weight.
    weights: Any

    @classmethod
    def allocate(cls, out: Tensor, tokens: int) -> Self:
        _, heads, width = out.shape
        return cls(*(out.new_empty(max(tokens * heads, 1) * size, dtype=torch.float32) for size in (width, 1)))


@jit()
def read_queries(rows: tl.tensor, live: tl.tensor, shape: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    front = read(rows, live, 0, shape.front, shape.front_slots)
    return front, read(rows, live, shape.front, shape.back, shape.back_slots)


@jit()
def start(shape: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax's state: each row's peak score in base 2, its weight relative to that, and its weighted values."""
    peak, weight = tl.full([tile.rows], NO_PEAK, tl.float32), tl.full([tile.rows], 0, tl.float32)
    return peak, weight, tl.full([tile.rows, shape.value_slots], 0, tl.float32)


@jit()
def score(
    queries: tl.tuple, rows: tl.tensor, exists: tl.tensor, shape: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of the keys at `rows`, and those keys' first part."""
    front, back = queries
    encoding: tl.constexpr = shape.encoding
    keys = decode(read(rows, exists, 0, shape.front, shape.front_slots), front.dtype, encoding, shape.has_fp8)
    scores = dot(front, keys.T, tl.full([tile.rows, tile.keys], 0, tl.float32), tile.swapped, "ieee")
    if shape.back > 0:
        rest = read(rows, exists, shape.front, shape.back, shape.back_slots)
        scores = dot(back, decode(rest, back.dtype, encoding, shape.has_fp8).T, scores, tile.swapped, "ieee")
    return scores, keys


@jit()
def add(
    state: tl.tuple, scores: tl.tensor, is_seen: tl.tensor, scale: tl.tensor, values: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, ...]:
    peak, weight, total = state
    scores = tl.where(is_seen, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    weight = weight * decay + tl.sum(weights, 1)
    return new_peak, weight, dot(narrow(weights, values.dtype), values, total * decay[:, None], tile.swapped, "ieee")


@jit()
def finish(
    state: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    partials: Partials,
    partial_rows: tl.tensor,
    is_partial: tl.tensor,
    live: tl.tensor,
    shape: tl.constexpr,
) -> None:
    peak, weight, total = state
    total *= (1 / tl.where(weight == 0, 1.0, weight))[:, None]
    columns = tl.arange(0, shape.value_slots)[None, :]
    stored = live[:, None] & (columns < shape.value_width)
    if is_partial:
        tl.store(partials.results + partial_rows[:, None] * shape.value_width + columns, total, stored)
        tl.store(partials.weights + partial_rows, peak + tl.log2(weight), live)
    else:
        tl.store(out + rows[:, None] * shape.value_width + columns, narrow(total, out.dtype.element_ty), stored)


@jit("first_merge")
def _merge(
    out: tl.tensor,
    partials: Partials,
    plan: tl.tensor,
    first_merge: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    slots: tl.constexpr,
) -> None:
    """A program for each of a piece's `rows`, which are tokens × heads."""
    merge, row = plan + first_merge + tl.program_id(1) * _MERGE_FIELDS, tl.program_id(0)
    first_row, tokens, first_partial, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
    if row >= tokens * heads:
        return
    columns = tl.arange(0, slots)
    peak, weight, total = tl.full([], NO_PEAK, tl.float32), tl.full([], 0, tl.float32), tl.full([slots], 0, tl.float32)
    for first in range(0, count, _MERGED_AT_ONCE):
        part = first + tl.arange(0, _MERGED_AT_ONCE)
        index, exists = (first_partial + part).to(tl.int64) * rows + row, part < count
        logs = tl.load(partials.weights + index, exists, other=-float("inf"))
        results = read(partials.results + index * width, exists, 0, width, slots)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, weight = new_peak, weight * decay + tl.sum(weights)
        total = total * decay + tl.sum(results * weights[:, None], 0)
    places = out + (first_row.to(tl.int64) * heads + row) * width + columns
    tl.store(places, narrow(total / weight, out.dtype.element_ty), columns < width)


def merge(out: Tensor, partials: Partials, plan: Tensor, first_merge: int, merges: int, piece_tokens: int) -> None:
    """With no merges this launches nothing, but compiles the kernel, which a longer context will need."""
    _, heads, width = out.shape
    rows = piece_tokens * heads
    launch(_merge, (rows, merges), out, partials, plan, first_merge, heads, rows, width, max(16, power_of_two(width)))


def choose_tile(gpu: Gpu, shape: Shape, lone: bool, is_latent: bool, size: int, cached_size: int) -> Tile:
    key_width = shape.front_slots + (shape.back_slots if shape.back else 0)
    read_width = key_width + (0 if is_latent else shape.value_slots)
    is_wide, is_roomy = shape.value_width > WIDEST_HEAD, size == 2 and gpu.shared_bytes > 128 << 10
    # A program's result must fit in its registers.
    if is_wide:
        most_rows = 64 if is_roomy and gpu.has_wide_mma else 32 if is_roomy else 16
    else:
        most_rows = 128 if is_roomy and shape.value_slots <= 128 else 64 if size == 2 else 32
    rows = min(max(16, power_of_two(shape.group)), most_rows) if lone else most_rows
    # Where memory is what takes the time, a turn reads one block, and several programs share a processor.
    for keys in (32, 16) if lone or is_wide else (64, 32, 16):
        # Beside the keys are the queries, the weights, and a decoded copy of FP8 keys.
        other = (rows * (key_width + keys) + (keys * read_width if shape.encoding else 0)) * size + 2048
        stages = gpu.stages(4 if lone and not is_wide else 3, keys * read_width * cached_size, other)
        if stages > 1:
            break
    heads, warps = min(shape.group, rows), 8 if rows * shape.value_slots > 64 * 128 else 4
    return Tile(rows, 1 if lone else rows // heads, heads, keys, warps, stages, swapped=is_wide and rows == 64)
