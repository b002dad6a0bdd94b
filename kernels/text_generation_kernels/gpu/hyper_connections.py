"""Reading a sublayer's input from several residual streams, and writing its output back. Each reads them once."""

from typing import NamedTuple, Self

import triton.language as tl
from torch import Tensor

from text_generation_kernels.backend import HyperConnectionGates
from text_generation_kernels.gpu.device import Strided, blocks_of, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import narrow

# A program takes at least this many values, of several tokens if need be.
_LEAST_VALUES = 4096


class _Shape(NamedTuple):
    streams: int
    stream_slots: int
    width: int
    # A program's.
    columns: int
    tokens: int

    @classmethod
    def of(cls, streams: Tensor, whole_rows: bool) -> Self:
        _, count, width = streams.shape
        slots = power_of_two(count)
        columns = power_of_two(width if whole_rows else min(width, _LEAST_VALUES // slots))
        return cls(count, slots, width, columns, blocks_of(_LEAST_VALUES, slots * columns))


@jit()
def _gates(
    logits: tl.tensor, gates: HyperConnectionGates, factor: tl.tensor, at: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    scale, base = tl.load(gates.scale + at, exists, other=0.0), tl.load(gates.base + at, exists, other=0.0)
    return tl.load(logits + at, exists, other=0.0) * factor * scale + base


@jit()
def _balance(logits: tl.tensor, exists: tl.tensor, gates: HyperConnectionGates) -> tl.tensor:
    """Sinkhorn's iterations, on [tokens, rows, columns]."""
    logits = tl.where(exists, logits, -float("inf"))
    matrix = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    matrix = tl.where(exists, matrix / tl.sum(matrix, 2, keep_dims=True) + gates.eps, 0.0)
    matrix = tl.where(exists, matrix / (tl.sum(matrix, 1, keep_dims=True) + gates.eps), 0.0)
    for _ in range(gates.iterations - 1):
        matrix = tl.where(exists, matrix / (tl.sum(matrix, 2, keep_dims=True) + gates.eps), 0.0)
        matrix = tl.where(exists, matrix / (tl.sum(matrix, 1, keep_dims=True) + gates.eps), 0.0)
    return matrix


@jit("tokens")
def _read_streams(
    streams: tl.tensor,
    logits: Strided,
    gates: HyperConnectionGates,
    out: tl.tensor,
    mixing: tl.tensor,
    tokens: tl.tensor,
    shape: tl.constexpr,
) -> None:
    count: tl.constexpr = shape.streams
    token = (tl.program_id(0).to(tl.int64) * shape.tokens + tl.arange(0, shape.tokens))[:, None, None]
    stream, columns = tl.arange(0, shape.stream_slots)[None, :, None], tl.arange(0, shape.columns)[None, None, :]
    live, exists = (token < tokens) & (columns < shape.width), stream < count
    values = tl.load(streams + (token * count + stream) * shape.width + columns, live & exists, other=0.0)
    values = values.to(tl.float32)
    squares = tl.sum(tl.sum(values * values, 1, keep_dims=True), 2, keep_dims=True)
    factor = tl.rsqrt(squares / (count * shape.width) + gates.norm_eps)
    own = logits.data + tl.minimum(token, tokens - 1) * logits.token_stride
    pre = tl.sigmoid(_gates(own, gates, factor, stream, exists)) + gates.eps
    x = tl.sum(values * pre, 1, keep_dims=True)
    tl.store(out + token * shape.width + columns, narrow(x, out.dtype.element_ty), live)
    if mixing is not None:
        mixing += token * (count + count * count)
        post = 2 * tl.sigmoid(_gates(own, gates, factor, count + stream, exists))
        tl.store(mixing + stream, post, (token < tokens) & exists)
        target = tl.arange(0, shape.stream_slots)[None, None, :]
        at, is_item = count + stream * count + target, exists & (target < count)
        matrix = _balance(_gates(own, gates, factor, count + at, is_item), is_item, gates)
        tl.store(mixing + at, matrix, (token < tokens) & is_item)


@jit("tokens")
def _write_streams(streams: tl.tensor, y: Strided, mixing: Strided, tokens: tl.tensor, shape: tl.constexpr) -> None:
    count: tl.constexpr = shape.streams
    token = (tl.program_id(0).to(tl.int64) * shape.tokens + tl.arange(0, shape.tokens))[:, None, None]
    target = tl.arange(0, shape.stream_slots)[None, :, None]
    columns = (tl.program_id(1) * shape.columns + tl.arange(0, shape.columns))[None, None, :]
    live, exists = (token < tokens) & (columns < shape.width), (token < tokens) & (target < count)
    rows, weights = streams + token * count * shape.width + columns, mixing.data + token * mixing.token_stride
    total = tl.load(weights + target, exists) * tl.load(y.data + token * y.token_stride + columns, live).to(tl.float32)
    for stream in tl.static_range(count):
        values = tl.load(rows + stream * shape.width, live).to(tl.float32)
        total += tl.load(weights + (stream + 1) * count + target, exists) * values
    # In place, a value may be read by several threads and written by another.
    tl.debug_barrier()
    tl.store(rows + target * shape.width, narrow(total, streams.dtype.element_ty), live & exists)


def read_streams(streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
    tokens, shape = len(streams), _Shape.of(streams, whole_rows=True)
    out, mixing = streams.new_empty(tokens, shape.width), logits.new_empty(tokens, logits.shape[1] - shape.streams)
    gates = gates._replace(norm_eps=float(gates.norm_eps), eps=float(gates.eps))
    tensors = streams, Strided.of(logits), gates, out, mixing if mixing.shape[1] else None
    warps = min(max(shape.stream_slots * shape.columns // 2048, 4), 16)
    launch(_read_streams, (blocks_of(tokens, shape.tokens),), *tensors, tokens, shape, warps=warps)
    return out, mixing


def write_streams(streams: Tensor, y: Tensor, mixing: Tensor) -> None:
    tokens, shape = len(streams), _Shape.of(streams, whole_rows=False)
    grid = blocks_of(tokens, shape.tokens), blocks_of(shape.width, shape.columns)
    launch(_write_streams, grid, streams, Strided.of(y), Strided.of(mixing), tokens, shape)
