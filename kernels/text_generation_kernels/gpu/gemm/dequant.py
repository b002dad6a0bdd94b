"""Loading and dequantising tiles of a packed matrix, inside a kernel. `matrix.py` describes the packed form."""

from typing import Any, NamedTuple, Self

import triton.language as tl

from text_generation_kernels.gpu.gemm.matrix import ITEM_BIAS, SCALE_BLOCK, GpuMatrix, MatrixTensors
from text_generation_kernels.gpu.launch import jit
from text_generation_kernels.gpu.numerics import decode_float

# Each segment of a quantised matrix has a multiple of this many inputs.
K_ALIGNMENT = tl.constexpr(SCALE_BLOCK)
_ITEM_BIAS = tl.constexpr(ITEM_BIAS)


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
def _load_fields(row_ptrs: tl.tensor, row_mask: tl.tensor, indices: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Loads fields `indices` from each row of a bit plane. Unlike in `_load_plane`, they need not fill whole bytes."""
    fields_per_byte: tl.constexpr = 8 // bits
    stored = tl.load(row_ptrs[:, None] + (indices // fields_per_byte)[None, :], row_mask[:, None], other=0)
    return (stored.to(tl.int32) >> (indices % fields_per_byte * bits)[None, :]) & ((1 << bits) - 1)


@jit()
def _load_vectors(
    row_ptrs: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    row_length: tl.tensor,
    codebook_ptr: tl.tensor,
    weight_format: tl.constexpr,
    bit_width: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Looks up the vectors of BLOCK_K weights of each row. Returns their items, with their signs and `ITEM_BIAS`."""
    vector_size: tl.constexpr = weight_format.vector_size
    num_vectors: tl.constexpr = BLOCK_K // vector_size
    vectors = tl.multiple_of(k_start // vector_size, num_vectors) + tl.arange(0, num_vectors)
    indices = tl.load(row_ptrs[:, None] + vectors[None, :], row_mask[:, None], other=0).to(tl.int32)
    if bit_width > 8:
        high_plane_ptrs = row_ptrs + row_length // K_ALIGNMENT * (K_ALIGNMENT // vector_size)
        indices |= _load_fields(high_plane_ptrs, row_mask, vectors, bit_width - 8) << 8
    places = tl.arange(0, vector_size)[None, None, :]
    items = tl.load(codebook_ptr + indices[:, :, None] * vector_size + places).to(tl.int32)
    if weight_format.has_signs:
        sign_plane_ptrs = row_ptrs + segment_bytes(row_length, bit_width) // vector_size
        signs = _load_fields(sign_plane_ptrs, row_mask, vectors, vector_size)
        items = tl.where(((signs[:, :, None] >> places) & 1) == 1, 2 * _ITEM_BIAS - items, items)
    return items.reshape(row_ptrs.shape[0], BLOCK_K)


@jit()
def _look_up_table(codes: tl.tensor, weight_format: tl.constexpr) -> tl.tensor:
    """Returns the table's bytes. It is two constants, so a look-up is a shift and reads no memory."""
    low = tl.full(codes.shape, weight_format.table[0], tl.int64)
    high = tl.full(codes.shape, weight_format.table[1], tl.int64)
    codes = codes.to(tl.int32)
    return (tl.where(codes < 8, low, high) >> (codes & 7) * 8).to(tl.int32) & 255


@jit()
def load_codes(
    row_ptrs: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    segment_length: tl.tensor,
    weight: MatrixTensors,
    weight_format: tl.constexpr,
    bit_width: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads [rows, BLOCK_K] codes below 256. `row_ptrs` point to a segment's start, and `k_start` is within it.

    An index into a table or a codebook is replaced by what it selects.
    """
    if weight_format.encoding == "codebook":
        codes = _load_vectors(
            row_ptrs, row_mask, k_start, segment_length, weight.codebook, weight_format, bit_width, BLOCK_K
        )
    else:
        low_bits: tl.constexpr = 8 if bit_width == 8 else 4 if bit_width >= 4 else 2
        codes = _load_plane(row_ptrs, row_mask, k_start, low_bits, BLOCK_K)
        if bit_width > low_bits:
            high_plane_ptrs = row_ptrs + segment_bytes(segment_length, low_bits)
            codes |= _load_plane(high_plane_ptrs, row_mask, k_start, bit_width - low_bits, BLOCK_K) << low_bits
        if weight_format.encoding == "table":
            codes = _look_up_table(codes, weight_format)
    return codes


class _Groups(NamedTuple):
    """Where a tile's scales are: the groups `ids` of outputs `offs_n`, which broadcast together."""

    # The number of groups in the matrices before this one.
    first: Any
    ids: Any
    offs_n: Any
    N: Any
    mask: Any


@jit()
def _load_grid(
    grid_ptr: tl.tensor, groups: _Groups, groups_per_element: tl.constexpr, weight_format: tl.constexpr
) -> tl.tensor:
    """Loads from a tensor that is [matrices, groups / groups_per_element, outputs / outputs_per_scale]."""
    stride = (groups.N + weight_format.outputs_per_scale - 1) // weight_format.outputs_per_scale
    offsets = groups.ids // groups_per_element * stride + groups.offs_n // weight_format.outputs_per_scale
    return tl.load(grid_ptr + groups.first // groups_per_element * stride + offsets, groups.mask, other=0.0)


@jit()
def _load_levels(
    values_ptr: tl.tensor, factors_ptr: tl.tensor, groups: _Groups, weight_format: tl.constexpr
) -> tl.tensor:
    """Loads scales or offsets as float32, and multiplies them by each output's factors if there are any."""
    if weight_format.scale_bits == 4:
        values = (_load_grid(values_ptr, groups, 2, weight_format).to(tl.int32) >> groups.ids % 2 * 4) & 15
    else:
        values = _load_grid(values_ptr, groups, 1, weight_format)
    values = values.to(tl.float32)
    if weight_format.scale_bits != 0:
        values = values * weight_format.scale_step + weight_format.scale_base
    if factors_ptr is not None:
        groups_per_factor: tl.constexpr = weight_format.groups_per_factor
        values *= _load_grid(factors_ptr, groups, groups_per_factor, weight_format).to(tl.float32)
    return values


@jit()
def load_scales(
    weight: MatrixTensors,
    sizes: MatrixSizes,
    matrix_id: tl.tensor,
    offs_n: tl.tensor,
    group_ids: tl.tensor,
    mask: tl.tensor,
    weight_format: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads the float32 scales, zero points and offsets of outputs `offs_n` and of `group_ids`.

    Those two broadcast together. Zero points and offsets are zero in a matrix that has none.
    """
    if weight_format.has_one_group:
        first_group = matrix_id
        group_ids = group_ids * 0
    else:
        num_packed_inputs = sizes.segment_ends[len(weight_format.bit_widths) - 1]
        first_group = matrix_id * (num_packed_inputs // weight_format.group_size)
    groups = _Groups(first_group, group_ids, offs_n, sizes.N, mask)
    scales = _load_levels(weight.scales, weight.output_factors, groups, weight_format)
    if weight.factors is not None:
        scales *= tl.load(weight.factors + first_group + group_ids)
    zeros = tl.full(scales.shape, 0, tl.float32)
    offsets = zeros
    if weight.zeros is not None:
        zeros = _load_grid(weight.zeros, groups, 1, weight_format).to(tl.float32)
    if weight.offsets is not None:
        offsets = _load_levels(weight.offsets, weight.offset_factors, groups, weight_format)
    return scales, zeros, offsets


@jit()
def decode_codes(
    codes: tl.tensor, zeros: tl.tensor, encoding: tl.constexpr, bit_width: tl.constexpr, has_fp8: tl.constexpr
) -> tl.tensor:
    """Returns the float32 values of `codes`, less their zero points but not yet scaled."""
    if encoding == "integer":
        values = _decode_integer(codes, zeros, 2.0 ** (bit_width - 1))
    elif encoding == "unsigned":
        values = _decode_integer(codes, zeros, 0)
    elif encoding == "table" or encoding == "codebook":
        values = _decode_integer(codes, zeros, _ITEM_BIAS)
    else:
        values = decode_float(codes, encoding, has_fp8)
    return values


@jit()
def _decode_integer(codes: tl.tensor, zeros: tl.tensor, bias: tl.constexpr) -> tl.tensor:
    """Returns code − zero − bias, where `bias` is what packing added to make each code unsigned."""
    # 0x4B000000 is the float 2^23, so setting its low bits to a code gives 2^23 + code. That avoids a conversion from
    # integer to float, which is slower than arithmetic.
    offset: tl.constexpr = 2.0**23 + bias
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + offset)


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
    scales, zeros, offsets = load_scales(
        weight, sizes, matrix_id, offs_n[:, None], groups[None, :], mask, weight_format
    )
    grouped_codes = codes.reshape(BLOCK_N, BLOCK_K // group_size, group_size)
    values = decode_codes(grouped_codes, zeros[:, :, None], encoding, bit_width, has_fp8) * scales[:, :, None]
    if weight.offsets is not None:
        values += offsets[:, :, None]
    return values.reshape(BLOCK_N, BLOCK_K)
