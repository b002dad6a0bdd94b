"""Packing a weight's layout into a `GpuMatrix`: choosing its groups and bit widths, and packing its codes."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.gpu.gemm.matrix import ITEM_BIAS, SCALE_BLOCK, GpuMatrix, MatrixTensors, WeightFormat
from text_generation_kernels.gpu.gemm.pack_scales import outputs_per_scale, pack_scales, scale_bytes
from text_generation_kernels.gpu.launch import cdiv, round_up
from text_generation_kernels.layouts import (
    SIGNS_PER_BYTE,
    Codebook,
    Dense,
    GroupedInteger,
    Layout,
    OffsetInteger,
    Quantized,
    ScaledFloat,
    TableInteger,
    VectorQuantized,
)

# Larger groups are faster, so they are chosen if they take at most this multiple of the most compact choice's memory.
_MAX_GROUP_OVERHEAD = 1.15
# Mixed bit widths are kept only if they take less than this fraction of the memory that the widest alone would.
_MAX_MIXED_FRACTION = 0.95
# Rows are packed about this many codes at a time, which bounds the temporary copies.
_CODES_PER_SLAB = 1 << 26
_BIT_WIDTHS = 2, 3, 4, 5, 6, 8
# The widths of an index into a codebook.
_INDEX_BIT_WIDTHS = 8, 9, 10, 12


class _Segment(NamedTuple):
    bit_width: int
    length: int


def pack(weight: Layout, bias: Tensor | None, device: torch.device) -> GpuMatrix:
    """Packs a layout, which must not be `Stacked`, onto `device`."""
    weight = weight.unpack()
    if isinstance(weight, Dense):
        _, num_inputs = weight.shape
        tensors = MatrixTensors(codes=weight.to(device).values[None])
        matrix = GpuMatrix(WeightFormat("dense"), tensors, num_inputs, segment_ends=(num_inputs,))
    else:
        assert isinstance(weight, Quantized)
        matrix = _pack_quantized(weight, device)
    if bias is None:
        return matrix
    bias = bias.to(device, torch.float32).contiguous()[None]
    return replace(matrix, tensors=matrix.tensors._replace(bias=bias))


def _pack_quantized(weight: Quantized, device: torch.device) -> GpuMatrix:
    _, num_inputs = weight.shape
    weight_format = _code_format(weight)

    # `g_idx`, as in GPTQ, has each input's group in the layout. Packed groups may be smaller than those.
    g_idx = weight.scales.columns.cpu().long()
    inputs_per_group = g_idx.bincount()
    bit_widths = _choose_bit_widths(weight, g_idx, inputs_per_group)
    bits_per_weight = bit_widths / weight_format.vector_size + weight_format.has_signs
    group_size = _choose_group_size(inputs_per_group, bits_per_weight, scale_bytes(weight))

    permutation = _permute_inputs(g_idx, inputs_per_group, bit_widths, group_size)
    is_identity = torch.equal(permutation[:num_inputs], torch.arange(num_inputs))
    # Padding repeats the first input's codes, which are multiplied by activations of zero.
    source_inputs = permutation.clamp(min=0)
    segments = _find_segments(bit_widths[g_idx[source_inputs]].masked_fill(permutation < 0, 0))
    weight_format = weight_format._replace(
        bit_widths=tuple(segment.bit_width for segment in segments),
        group_size=group_size,
        outputs_per_scale=outputs_per_scale(weight),
        has_one_group=len(inputs_per_group) == 1,
    )

    if isinstance(weight, VectorQuantized):
        tensors = _pack_vectors(weight, source_inputs.to(device), *weight_format.bit_widths)
    else:
        columns = None if is_identity else source_inputs.to(device)
        is_signed = isinstance(weight, GroupedInteger)
        slabs = weight.codes.to(device).split(cdiv(_CODES_PER_SLAB, num_inputs))
        tensors = MatrixTensors(torch.cat([_pack_codes(slab, columns, segments, is_signed) for slab in slabs])[None])
    weight_format, tensors = pack_scales(weight, permutation, weight_format, tensors)
    return GpuMatrix(
        weight_format,
        tensors,
        num_inputs,
        segment_ends=tuple(accumulate(segment.length for segment in segments)),
        permutation=None if is_identity else permutation.to(device, torch.int32)[None],
    )


def _code_format(weight: Quantized) -> WeightFormat:
    """Returns the part of the format that says what a code stands for."""
    match weight:
        case ScaledFloat():
            return WeightFormat(weight.encoding)
        case GroupedInteger():
            return WeightFormat("integer")
        case OffsetInteger():
            return WeightFormat("unsigned")
        case TableInteger():
            return WeightFormat("table", table=struct.unpack("<2q", bytes(item + ITEM_BIAS for item in weight.table)))
        case VectorQuantized(codebook=codebook):
            return WeightFormat("codebook", vector_size=codebook.vector_size, has_signs=codebook.has_signs)
    raise TypeError(f"The triton back end cannot pack a {type(weight).__name__}")


def _choose_bit_widths(weight: Quantized, g_idx: Tensor, inputs_per_group: Tensor) -> Tensor:
    """Returns the bit width at which to pack each of the layout's groups."""
    if isinstance(weight, ScaledFloat):
        return torch.full_like(inputs_per_group, 4 if weight.encoding == "e2m1" else 8)
    if isinstance(weight, TableInteger):
        return torch.full_like(inputs_per_group, 4)
    if isinstance(weight, VectorQuantized):
        num_entries = len(weight.codebook.vectors)
        return torch.full_like(inputs_per_group, min(bits for bits in _INDEX_BIT_WIDTHS if num_entries <= 1 << bits))
    if isinstance(weight, OffsetInteger):
        largest = int(weight.codes.amax())
        return torch.full_like(inputs_per_group, min(bits for bits in _BIT_WIDTHS if largest < 1 << bits))
    # A signed code c fits in b bits if max(c, ~c) < 2^(b − 1).
    max_by_input = torch.maximum(weight.codes.amax(0), ~weight.codes.amin(0)).cpu().long()
    max_by_group = torch.zeros_like(inputs_per_group).scatter_reduce(0, g_idx, max_by_input, "amax")
    choices = torch.tensor(_BIT_WIDTHS)
    bit_widths = choices[torch.bucketize(max_by_group, 2 ** (choices[:-1] - 1), right=True)]
    widest = int(bit_widths.max())
    if (bit_widths * inputs_per_group).sum() < _MAX_MIXED_FRACTION * widest * len(g_idx):
        return bit_widths
    return torch.full_like(inputs_per_group, widest)


def _choose_group_size(inputs_per_group: Tensor, bits_per_weight: Tensor, group_bytes: float) -> int:
    """Returns the packed group size. Each of the layout's groups is padded to a multiple of it, and repeats its scale.

    `group_bytes` is the memory of a group's scale, zero point and offset, for each output.
    """
    # These are the powers of two, from the largest down.
    candidates = SCALE_BLOCK >> torch.arange(SCALE_BLOCK.bit_length())
    padded_inputs = (inputs_per_group + _padding(inputs_per_group, candidates[:, None])).sum(1)
    padded_inputs += _padding(padded_inputs, SCALE_BLOCK)
    row_bytes = padded_inputs * (bits_per_weight.mean() / 8 + group_bytes / candidates)
    affordable = candidates[row_bytes <= _MAX_GROUP_OVERHEAD * row_bytes.min()]
    return int(affordable[0])


def _permute_inputs(g_idx: Tensor, inputs_per_group: Tensor, bit_widths: Tensor, group_size: int) -> Tensor:
    """Returns the original index of each packed input, or -1. Inputs go group by group, the widest codes first."""
    group_order = bit_widths.argsort(descending=True, stable=True)
    group_ranks = group_order.argsort()
    sorted_inputs = group_ranks[g_idx].argsort(stable=True)
    sorted_sizes = inputs_per_group[group_order]
    padding = _padding(sorted_sizes, group_size)
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(sorted_sizes)
    positions = torch.arange(len(g_idx)) + padding_before
    permutation = torch.full((round_up(int(positions[-1]) + 1, SCALE_BLOCK),), -1)
    permutation[positions] = sorted_inputs
    return permutation


def _find_segments(bits_by_input: Tensor) -> list[_Segment]:
    """Gives each block of `SCALE_BLOCK` packed inputs its widest bit width, and joins neighbours of equal width."""
    bits_by_block = bits_by_input.view(-1, SCALE_BLOCK).amax(1).tolist()
    return [_Segment(bit_width, SCALE_BLOCK * len(list(blocks))) for bit_width, blocks in groupby(bits_by_block)]


def _pack_codes(codes: Tensor, columns: Tensor | None, segments: Sequence[_Segment], is_signed: bool) -> Tensor:
    """Packs rows of one-byte codes into bit planes. It first gathers `columns`, or with none only pads the rows."""
    lengths = [segment.length for segment in segments]
    codes = codes.view(torch.uint8)
    codes = functional.pad(codes, (0, sum(lengths) - codes.shape[1])) if columns is None else codes[:, columns]
    planes = []
    for (bit_width, _), segment_codes in zip(segments, codes.split(lengths, 1), strict=True):
        unsigned = segment_codes + (1 << (bit_width - 1)) if is_signed else segment_codes
        # The first plane takes the largest power of two that the width has.
        low_bits = 1 << (bit_width.bit_length() - 1)
        planes.append(_pack_plane(unsigned, low_bits))
        if bit_width > low_bits:
            planes.append(_pack_plane(unsigned >> low_bits, bit_width - low_bits))
    return torch.cat(planes, 1)


def _pack_vectors(weight: VectorQuantized, source_inputs: Tensor, bit_width: int) -> MatrixTensors:
    """Packs the indices and signs of `source_inputs`. Every group is a multiple of 8, so no vector is divided."""
    device = source_inputs.device

    def gather(values: Tensor, inputs_per_value: int) -> Tensor:
        return values.to(device)[:, source_inputs[::inputs_per_value] // inputs_per_value]

    indices = gather(weight.codes, weight.codebook.vector_size)
    planes = [(indices & 255).byte()]
    if bit_width > 8:
        planes.append(_pack_plane((indices >> 8).byte(), bit_width - 8))
    if weight.signs is not None:
        planes.append(gather(weight.signs, SIGNS_PER_BYTE))
    return MatrixTensors(torch.cat(planes, 1)[None], codebook=_pack_codebook(weight.codebook, device))


@cache
def _pack_codebook(codebook: Codebook, device: torch.device) -> Tensor:
    return (codebook.vectors.int() + ITEM_BIAS).to(device, torch.uint8).contiguous()


def _pack_plane(codes: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` of each code into bytes, filling each byte from its low end."""
    codes_per_byte = 8 // bits
    fields = (codes & ((1 << bits) - 1)).unflatten(1, (-1, codes_per_byte))
    plane: Tensor = fields[..., 0]
    for index in range(1, codes_per_byte):
        plane = plane | (fields[..., index] << (index * bits))
    return plane


def _padding(sizes: Tensor, multiple: Tensor | int) -> Tensor:
    """Returns what each size lacks to be a multiple of `multiple`."""
    return -sizes % multiple
