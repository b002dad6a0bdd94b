"""Hyper-connections: mixing several residual streams into a sublayer's input, and its output back into them.

Each of the two kernels reads the residual streams once. `HyperConnectionGates` has the formulas.
"""

from typing import NamedTuple, Self

import triton.language as tl
from torch import Tensor

from text_generation_kernels.backend import HyperConnectionGates
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch, next_power_of_2
from text_generation_kernels.gpu.numerics import downcast

# A program takes enough tokens to have this many elements.
_MIN_ELEMENTS_PER_PROGRAM = 4096


class _Shape(NamedTuple):
    """The sizes that a kernel is compiled for."""

    num_streams: int
    num_streams_pow2: int
    hidden_size: int
    # A program takes BLOCK_N columns of every residual stream, for BLOCK_M tokens.
    BLOCK_N: int
    BLOCK_M: int

    @classmethod
    def of(cls, streams: Tensor, whole_rows: bool) -> Self:
        _, num_streams, hidden_size = streams.shape
        num_streams_pow2 = next_power_of_2(num_streams)
        num_columns = hidden_size if whole_rows else min(hidden_size, _MIN_ELEMENTS_PER_PROGRAM // num_streams_pow2)
        block_n = next_power_of_2(num_columns)
        block_m = cdiv(_MIN_ELEMENTS_PER_PROGRAM, num_streams_pow2 * block_n)
        return cls(num_streams, num_streams_pow2, hidden_size, block_n, block_m)


@jit()
def _load_gates(
    logits_ptr: tl.tensor, gates: HyperConnectionGates, inverse_rms: tl.tensor, indices: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Returns logit ÷ RMS × scale + base, at `indices`."""
    scale = tl.load(gates.scale + indices, mask, other=0.0)
    base = tl.load(gates.base + indices, mask, other=0.0)
    return tl.load(logits_ptr + indices, mask, other=0.0) * inverse_rms * scale + base


@jit()
def _sinkhorn(logits: tl.tensor, mask: tl.tensor, gates: HyperConnectionGates) -> tl.tensor:
    """Turns `logits`, [tokens, rows, columns], into matrices whose rows and columns each sum to about one."""
    logits = tl.where(mask, logits, -float("inf"))
    matrix = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    matrix = tl.where(mask, matrix / tl.sum(matrix, 2, keep_dims=True) + gates.eps, 0.0)
    matrix = tl.where(mask, matrix / (tl.sum(matrix, 1, keep_dims=True) + gates.eps), 0.0)
    for _ in range(gates.iterations - 1):
        matrix = tl.where(mask, matrix / (tl.sum(matrix, 2, keep_dims=True) + gates.eps), 0.0)
        matrix = tl.where(mask, matrix / (tl.sum(matrix, 1, keep_dims=True) + gates.eps), 0.0)
    return matrix


@jit("num_tokens")
def _hc_pre_kernel(
    streams_ptr: tl.tensor,
    logits: Strided,
    gates: HyperConnectionGates,
    out_ptr: tl.tensor,
    mixing_ptr: tl.tensor,
    num_tokens: tl.tensor,
    shape: tl.constexpr,
) -> None:
    num_streams: tl.constexpr = shape.num_streams
    token = (tl.program_id(0).to(tl.int64) * shape.BLOCK_M + tl.arange(0, shape.BLOCK_M))[:, None, None]
    stream = tl.arange(0, shape.num_streams_pow2)[None, :, None]
    columns = tl.arange(0, shape.BLOCK_N)[None, None, :]
    mask = (token < num_tokens) & (columns < shape.hidden_size)
    stream_mask = stream < num_streams
    stream_ptrs = streams_ptr + (token * num_streams + stream) * shape.hidden_size + columns
    values = tl.load(stream_ptrs, mask & stream_mask, other=0.0).to(tl.float32)
    sum_of_squares = tl.sum(tl.sum(values * values, 1, keep_dims=True), 2, keep_dims=True)
    inverse_rms = tl.rsqrt(sum_of_squares / (num_streams * shape.hidden_size) + gates.norm_eps)

    # A token's logits are those of pre, then of post, then of the mixing matrix by rows.
    logits_ptr = logits.data + tl.minimum(token, num_tokens - 1) * logits.token_stride
    pre = tl.sigmoid(_load_gates(logits_ptr, gates, inverse_rms, stream, stream_mask)) + gates.eps
    x = tl.sum(values * pre, 1, keep_dims=True)
    tl.store(out_ptr + token * shape.hidden_size + columns, downcast(x, out_ptr.dtype.element_ty), mask)

    if mixing_ptr is not None:
        mixing_ptr += token * (num_streams + num_streams * num_streams)
        post = 2 * tl.sigmoid(_load_gates(logits_ptr, gates, inverse_rms, num_streams + stream, stream_mask))
        tl.store(mixing_ptr + stream, post, (token < num_tokens) & stream_mask)
        target_stream = tl.arange(0, shape.num_streams_pow2)[None, None, :]
        matrix_offsets = num_streams + stream * num_streams + target_stream
        matrix_mask = stream_mask & (target_stream < num_streams)
        matrix_logits = _load_gates(logits_ptr, gates, inverse_rms, num_streams + matrix_offsets, matrix_mask)
        matrix = _sinkhorn(matrix_logits, matrix_mask, gates)
        tl.store(mixing_ptr + matrix_offsets, matrix, (token < num_tokens) & matrix_mask)


@jit("num_tokens")
def _hc_post_kernel(
    streams_ptr: tl.tensor, y: Strided, mixing: Strided, num_tokens: tl.tensor, shape: tl.constexpr
) -> None:
    num_streams: tl.constexpr = shape.num_streams
    token = (tl.program_id(0).to(tl.int64) * shape.BLOCK_M + tl.arange(0, shape.BLOCK_M))[:, None, None]
    target_stream = tl.arange(0, shape.num_streams_pow2)[None, :, None]
    columns = (tl.program_id(1) * shape.BLOCK_N + tl.arange(0, shape.BLOCK_N))[None, None, :]
    mask = (token < num_tokens) & (columns < shape.hidden_size)
    stream_mask = (token < num_tokens) & (target_stream < num_streams)
    stream_ptrs = streams_ptr + token * num_streams * shape.hidden_size + columns
    mixing_ptr = mixing.data + token * mixing.token_stride

    post = tl.load(mixing_ptr + target_stream, stream_mask)
    acc = post * tl.load(y.data + token * y.token_stride + columns, mask).to(tl.float32)
    for stream in tl.static_range(num_streams):
        values = tl.load(stream_ptrs + stream * shape.hidden_size, mask).to(tl.float32)
        acc += tl.load(mixing_ptr + (stream + 1) * num_streams + target_stream, stream_mask) * values
    # The update is in place, and one thread may overwrite a value that others have yet to read.
    tl.debug_barrier()
    out_ptrs = stream_ptrs + target_stream * shape.hidden_size
    tl.store(out_ptrs, downcast(acc, streams_ptr.dtype.element_ty), mask & stream_mask)


def hc_pre(streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
    """Implements `Backend.hc_pre`."""
    num_tokens = len(streams)
    # The RMS is over all of a token's values, so a program needs whole rows.
    shape = _Shape.of(streams, whole_rows=True)
    out = streams.new_empty(num_tokens, shape.hidden_size)
    mixing_size = logits.shape[1] - shape.num_streams
    mixing = logits.new_empty(num_tokens, mixing_size)
    launch(
        _hc_pre_kernel,
        (cdiv(num_tokens, shape.BLOCK_M),),
        streams,
        Strided.of(logits),
        gates._replace(norm_eps=float(gates.norm_eps), eps=float(gates.eps)),
        out,
        mixing if mixing_size else None,
        num_tokens,
        shape,
        num_warps=min(max(shape.num_streams_pow2 * shape.BLOCK_N // 2048, 4), 16),
    )
    return out, mixing


def hc_post(streams: Tensor, y: Tensor, mixing: Tensor) -> None:
    """Implements `Backend.hc_post`."""
    num_tokens = len(streams)
    shape = _Shape.of(streams, whole_rows=False)
    grid = cdiv(num_tokens, shape.BLOCK_M), cdiv(shape.hidden_size, shape.BLOCK_N)
    launch(_hc_post_kernel, grid, streams, Strided.of(y), Strided.of(mixing), num_tokens, shape)
