"""Loading and dequantising tiles of a packed matrix, inside a kernel. `pack.py` describes the packed form."""

from typing import Any, NamedTuple, Self

import triton.language as tl

from text_generation_kernels.gpu.gemm.pack import SCALE_BLOCK, GpuMatrix, MatrixTensors
from text_generation_kernels.gpu.launch import jit
from text_generation_kernels.gpu.numerics import decode_float

# Each segment of a quantised matrix has a multiple of this many inputs.
K_ALIGNMENT = tl.constexpr(SCALE_BLOCK)


class MatrixSizes(NamedTuple):
    """The sizes of one matrix of a `GpuMatrix`, as a kernel's argument."""

    N: Any
    # The number of elements of `codes` in a row.
    row_stride: Any
    segment_ends: Any

    @classmethod
    def of(cls, matrix: GpuMatrix) -> Self:
        return cls(matrix.num_outputs, matrix.tensors.codes.shape[2], matrix.segment_ends)


@jit()
def segment_bytes(length: tl.tensor, bit_width: tl.constexpr) -> tl.tensor:
    """Returns the bytes that `length` codes take in a row."""
    # In this order of operations, the compiler can tell that the result is a multiple of 16.
    return length // K_ALIGNMENT * (K_ALIGNMENT * bit_width // 8)


@jit()
def _load_plane(
    row_ptrs: tl.tensor, row_mask: tl.tensor, k_start: tl.tensor, bits: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Loads BLOCK_K fields of `bits` bits from each row of a bit plane, and unpacks them to a byte each."""
    num_bytes: tl.constexpr = BLOCK_K * bits // 8
    offsets = tl.multiple_of(k_start // (8 // bits), num_bytes) + tl.arange(0, num_bytes)
    fields = tl.load(row_ptrs[:, None] + offsets[None, :], row_mask[:, None], other=0.0)
    if bits <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if bits <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if bits == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@jit()
def load_codes(
    row_ptrs: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    segment_length: tl.tensor,
    bit_width: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads [rows, BLOCK_K] codes of a byte each. `row_ptrs` point to a segment's start, and `k_start` is within it."""
    low_bits: tl.constexpr = 8 if bit_width == 8 else 4 if bit_width >= 4 else 2
    codes = _load_plane(row_ptrs, row_mask, k_start, low_bits, BLOCK_K)
    if bit_width > low_bits:
        high_plane_ptrs = row_ptrs + segment_bytes(segment_length, low_bits)
        codes |= _load_plane(high_plane_ptrs, row_mask, k_start, bit_width - low_bits, BLOCK_K) << low_bits
    return codes


@jit()
def load_scales(
    weight: MatrixTensors,
    sizes: MatrixSizes,
    matrix_id: tl.tensor,
    offs_n: tl.tensor,
    groups: tl.tensor,
    mask: tl.tensor,
    weight_format: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the float32 scales and zero points of outputs `offs_n` and of `groups`, which broadcast together."""
    if weight_format.has_one_group:
        first_group = matrix_id
        groups = groups * 0
    else:
        num_packed_inputs = sizes.segment_ends[len(weight_format.bit_widths) - 1]
        first_group = matrix_id * (num_packed_inputs // weight_format.group_size)
    scales_per_group = (sizes.N + weight_format.outputs_per_scale - 1) // weight_format.outputs_per_scale
    offsets = groups * scales_per_group + offs_n // weight_format.outputs_per_scale
    scales = tl.load(weight.scales + first_group * scales_per_group + offsets, mask, other=0.0).to(tl.float32)
    if weight.factors is not None:
        scales *= tl.load(weight.factors + first_group + groups)
    if weight.zeros is None:
        zeros = tl.full(scales.shape, 0, tl.float32)
    else:
        zeros = tl.load(weight.zeros + first_group * scales_per_group + offsets, mask, other=0).to(tl.float32)
    return scales, zeros


@jit()
def decode_codes(
    codes: tl.tensor, zeros: tl.tensor, encoding: tl.constexpr, bit_width: tl.constexpr, has_fp8: tl.constexpr
) -> tl.tensor:
    """Returns the float32 values of `codes`, less their zero points but not yet scaled."""
    if encoding == "integer":
        # 0x4B000000 is the float 2^23, so setting its low bits to a code gives 2^23 + code. That avoids a conversion
        # from integer to float, which is slower than arithmetic. Packing added 2^(bit_width − 1) to each code.
        offset: tl.constexpr = 2.0**23 + 2.0 ** (bit_width - 1)
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + offset)
    else:
        values = decode_float(codes, encoding, has_fp8)
    return values


@jit()
def dequantize(
    codes: tl.tensor,
    weight: MatrixTensors,
    sizes: MatrixSizes,
    matrix_id: tl.tensor,
    offs_n: tl.tensor,
    k_start: tl.tensor,
    weight_format: tl.constexpr,
    bit_width: tl.constexpr,
    has_fp8: tl.constexpr,
) -> tl.tensor:
    """Returns the float32 weights of a tile of `codes`, at outputs `offs_n` and at the packed inputs from `k_start`."""
    BLOCK_N: tl.constexpr = codes.shape[0]
    BLOCK_K: tl.constexpr = codes.shape[1]
    group_size: tl.constexpr = weight_format.group_size if weight_format.group_size < BLOCK_K else BLOCK_K
    encoding: tl.constexpr = weight_format.encoding
    groups = k_start // weight_format.group_size + tl.arange(0, BLOCK_K // group_size)
    mask = (offs_n < sizes.N)[:, None]
    scales, zeros = load_scales(weight, sizes, matrix_id, offs_n[:, None], groups[None, :], mask, weight_format)
    grouped_codes = codes.reshape(BLOCK_N, BLOCK_K // group_size, group_size)
    values = decode_codes(grouped_codes, zeros[:, :, None], encoding, bit_width, has_fp8)
    return (values * scales[:, :, None]).reshape(BLOCK_N, BLOCK_K)
