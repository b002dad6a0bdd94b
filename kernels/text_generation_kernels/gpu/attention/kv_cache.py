"""The paged cache as kernels take it, and the kernel that turns queries and keys and writes to it."""

from typing import Any, NamedTuple, Self

import triton.language as tl
from torch import Tensor

from text_generation_kernels.backend import Rotation
from text_generation_kernels.gpu.device import Strided, as_bytes, blocks_of, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS, decode_float, encode_fp8, narrow

# A program takes this many heads of each tensor.
_HEADS = tl.constexpr(16)


class Cache(NamedTuple):
    data: Any
    block_stride: Any
    head_stride: Any
    token_stride: Any

    @classmethod
    def of(cls, cache: Tensor) -> Self:
        """The stride of an axis of one is arbitrary, so it is left out."""
        _, heads, size, _ = cache.shape
        return cls(as_bytes(cache), cache.stride(0), cache.stride(1) * (heads > 1), cache.stride(2) * (size > 1))


class _Part(NamedTuple):
    """What is done with one tensor."""

    heads: int
    width: int
    # The width, or half of it if turned, padded to a power of two.
    slots: int
    # None to leave it unturned.
    style: str | None
    # Of its cache, if it has one.
    block_size: int
    encoding: str | None


@jit()
def read(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    slots: tl.constexpr,
    modifier: tl.constexpr = None,
) -> tl.tensor:
    """`width` values of each row, padded with zeros to `slots`."""
    columns = tl.arange(0, slots)[None, :]
    return tl.load(rows[:, None] + first + columns, live[:, None] & (columns < width), other=0, cache_modifier=modifier)


@jit()
def decode(cached: tl.tensor, dtype: tl.constexpr, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    if encoding is not None:
        values = decode_float(cached, encoding, has_fp8)
        if encoding == "e4m3" and not has_fp8:
            values = tl.where(tl.abs(values) > 448, float("nan"), values)
        cached = narrow(values, dtype)
    return cached


@jit()
def store(places: tl.tensor, values: tl.tensor, live: tl.tensor, encoding: tl.constexpr) -> None:
    if encoding is None:
        tl.store(places, narrow(values, places.dtype.element_ty), live)
    else:
        tl.store(places, encode_fp8(values, encoding, False), live)


@jit()
def _move(
    x: Strided, cache: Cache, slots: tl.tensor, cos: tl.tensor, sin: tl.tensor, tokens: tl.tensor, part: tl.constexpr
) -> None:
    first = tl.program_id(0) * _HEADS
    encoding: tl.constexpr = part.encoding
    if first < tokens * part.heads:
        index = (first + tl.arange(0, _HEADS))[:, None]
        token, head = (index // part.heads).to(tl.int64), (index % part.heads).to(tl.int64)
        live = token < tokens
        sources = x.data + token * x.token_stride + head * x.head_stride
        if cache is None:
            targets = sources
        else:
            slot = tl.load(slots + token, live, other=-1)
            live = slot >= 0
            targets = cache.data + slot // part.block_size * cache.block_stride + head * cache.head_stride
            targets += slot % part.block_size * cache.token_stride
        columns = tl.arange(0, part.slots)[None, :]
        if part.style is None:
            live &= columns < part.width
            store(targets + columns, tl.load(sources + columns, live).to(tl.float32), live, encoding)
        else:
            pairs: tl.constexpr = part.width // 2
            live &= columns < pairs
            c, s = tl.load(cos + token * pairs + columns, live), tl.load(sin + token * pairs + columns, live)
            left = 2 * columns if part.style == "interleaved" else columns
            right = left + (1 if part.style == "interleaved" else pairs)
            a, b = tl.load(sources + left, live).to(tl.float32), tl.load(sources + right, live).to(tl.float32)
            # In place, a value may be read by several threads and written by another.
            tl.debug_barrier()
            store(targets + left, a * c - b * s, live, encoding)
            store(targets + right, b * c + a * s, live, encoding)


@jit("tokens")
def _rotate_and_cache(
    tensors: tl.tuple,
    caches: tl.tuple,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    first: tl.constexpr,
    second: tl.constexpr,
    third: tl.constexpr,
) -> None:
    """Each tensor's `_Part` is an argument, because Triton 3.6 drops the field names of a tuple within a tuple."""
    for index in tl.static_range(len(tensors)):
        if tl.program_id(1) == index:
            _move(
                tensors[index], caches[index], slots, cos, sin, tokens,
                first if index == 0 else second if index == 1 else third,
            )  # fmt: skip


class Move(NamedTuple):
    """`x`, [tokens, heads, width], is turned or not, and goes to `cache` or stays where it is."""

    x: Tensor
    is_turned: bool
    cache: Tensor | None


def move(rotation: Rotation | None, slots: Tensor | None, *moves: Move) -> None:
    """Takes up to three moves. A token whose slot is negative is not stored."""
    cos, sin, style = rotation or (None, None, None)
    parts = tuple(
        _Part(
            heads=x.shape[1],
            width=x.shape[2],
            slots=power_of_two(x.shape[2] // (2 if is_turned else 1)),
            style=style if is_turned else None,
            block_size=0 if cache is None else cache.shape[2],
            encoding=None if cache is None else FP8_ENCODINGS.get(cache.dtype),
        )
        for x, is_turned, cache in moves
    )
    tensors = tuple(Strided.of(move.x) for move in moves)
    caches = tuple(None if move.cache is None else Cache.of(move.cache) for move in moves)
    tokens = len(moves[0].x)
    grid = blocks_of(tokens * max(part.heads for part in parts), _HEADS.value), len(parts)
    launch(_rotate_and_cache, grid, tensors, caches, slots, cos, sin, tokens, *parts, *[None] * (3 - len(parts)))
