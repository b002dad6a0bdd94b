"""Reading a packed matrix inside a kernel, and the kernel that only does that: the embedding."""

from typing import Any, NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Gpu, blocks_of, jit, launch
from text_generation_kernels.gpu.gemm.pack import BLOCK, Matrix, Weights
from text_generation_kernels.gpu.numerics import decode_float, narrow

PADDED_TO = tl.constexpr(BLOCK)

_EMBEDDED_ROWS = 16


class Sizes(NamedTuple):
    """Of one matrix among its `Weights`."""

    outputs: Any
    row_length: Any
    ends: Any

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        return cls(matrix.outputs, matrix.weights.codes.shape[2], matrix.ends)


@jit()
def _read_plane(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, bits: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    columns = tl.multiple_of(first // (8 // bits), count * bits // 8) + tl.arange(0, count * bits // 8)
    fields = tl.load(rows[:, None] + columns[None, :], live[:, None], other=0.0)
    if bits <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if bits <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if bits == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@jit()
def read_codes(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, length: tl.tensor, width: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """[rows, `count`] uint8 codes, from input `first` of a run of `length`. `rows` point to the run's start."""
    low: tl.constexpr = 8 if width == 8 else 4 if width >= 4 else 2
    codes = _read_plane(rows, live, first, low, count)
    if width > low:
        codes |= _read_plane(rows + run_bytes(length, low), live, first, width - low, count) << low
    return codes


@jit()
def run_bytes(length: tl.tensor, width: tl.constexpr) -> tl.tensor:
    # In this order, the compiler can tell that it is a multiple of 16.
    return length // PADDED_TO * (PADDED_TO * width // 8)


@jit()
def read_scales(
    weights: Weights,
    sizes: Sizes,
    matrix: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    live: tl.tensor,
    form: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The float32 scales and zero points at `outputs` and `groups`, which broadcast together."""
    if form.is_one_group:
        first, groups = matrix, groups * 0
    else:
        first = matrix * (sizes.ends[len(form.widths) - 1] // form.group)
    blocks = (sizes.outputs + form.block - 1) // form.block
    places = groups * blocks + outputs // form.block
    scales = tl.load(weights.scales + first * blocks + places, live, other=0.0).to(tl.float32)
    if weights.factors is not None:
        scales *= tl.load(weights.factors + first + groups)
    if weights.zeros is None:
        zeros = tl.full(scales.shape, 0, tl.float32)
    else:
        zeros = tl.load(weights.zeros + first * blocks + places, live, other=0).to(tl.float32)
    return scales, zeros


@jit()
def code_values(
    codes: tl.tensor, zeros: tl.tensor, encoding: tl.constexpr, width: tl.constexpr, has_fp8: tl.constexpr
) -> tl.tensor:
    """In float32, and not yet scaled."""
    if encoding == "integer":
        # As the low bits of 2^23, a code needs no conversion, which is four times slower than arithmetic.
        offset: tl.constexpr = 2.0**23 + 2.0 ** (width - 1)
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + offset)
    else:
        values = decode_float(codes, encoding, has_fp8)
    return values


@jit()
def dequantize(
    codes: tl.tensor,
    weights: Weights,
    sizes: Sizes,
    matrix: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    form: tl.constexpr,
    width: tl.constexpr,
    has_fp8: tl.constexpr,
) -> tl.tensor:
    """The float32 weights for `codes`, which are at `outputs` and the packed inputs from `first` on."""
    rows: tl.constexpr = codes.shape[0]
    count: tl.constexpr = codes.shape[1]
    group: tl.constexpr = form.group if form.group < count else count
    encoding: tl.constexpr = form.encoding
    groups = first // form.group + tl.arange(0, count // group)
    live = (outputs < sizes.outputs)[:, None]
    scales, zeros = read_scales(weights, sizes, matrix, outputs[:, None], groups[None, :], live, form)
    values = code_values(codes.reshape(rows, count // group, group), zeros[:, :, None], encoding, width, has_fp8)
    return (values * scales[:, :, None]).reshape(rows, count)


@jit("tokens")
def _embed(
    ids: tl.tensor,
    weights: Weights,
    sizes: Sizes,
    order: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    form: tl.constexpr,
    has_fp8: tl.constexpr,
    height: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    first, live = tl.program_id(1) * PADDED_TO, token < tokens
    outputs, columns = tl.load(ids + token, live, other=0), first + tl.arange(0, PADDED_TO)
    rows = weights.codes + outputs * sizes.row_length
    targets = columns if order is None else tl.load(order + columns)
    stored = live[:, None] & ((targets >= 0) & (targets < inputs))[None, :]
    values, start = tl.zeros((height, PADDED_TO), tl.float32), 0
    for run in tl.static_range(len(form.widths)):
        end = sizes.ends[run]
        if (first >= start) & (first < end):
            if form.encoding == "dense":
                values = tl.load(rows[:, None] + columns[None, :], stored).to(tl.float32)
            else:
                codes = read_codes(rows, live, first - start, end - start, form.widths[run], PADDED_TO)
                values = dequantize(codes, weights, sizes, 0, outputs, first, form, form.widths[run], has_fp8)
        rows += run_bytes(end - start, form.widths[run])
        start = end
    # Triton 3.6 fails to assign layouts if each run has a store of its own.
    tl.store(out + token[:, None] * inputs + targets[None, :], narrow(values, out.dtype.element_ty), stored)


def embed(gpu: Gpu, ids: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = ids.new_empty(len(ids), matrix.inputs, dtype=dtype)
    grid = blocks_of(len(ids), _EMBEDDED_ROWS), blocks_of(matrix.ends[-1], BLOCK)
    source = matrix.weights, Sizes.of(matrix), matrix.order
    launch(_embed, grid, ids, *source, out, matrix.inputs, len(ids), matrix.format, gpu.has_fp8, _EMBEDDED_ROWS)
    return out
