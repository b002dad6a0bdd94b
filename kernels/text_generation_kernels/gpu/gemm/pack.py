"""Packing a weight's layout into the form that the GEMM kernel reads.

Whatever its groups, a quantised matrix is brought to one form, in which each aligned group of `group_size` inputs
shares a scale. Act-order, odd group sizes and a shard boundary inside a group need inputs to be moved or padded for
that. The matrix then has a `permutation`, and the activations are permuted to match before each GEMM.

Inputs whose codes have the same bit width lie together, in a *segment*. Only mixed-precision formats such as EXL2 have
more than one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.gpu.launch import cdiv, round_up
from text_generation_kernels.layouts import Dense, Grid, GroupedInteger, Layout, Quantized, ScaledFloat, as_slice

# The most inputs, or outputs, that share a packed scale. Each segment is padded to a multiple of it.
SCALE_BLOCK = 128
# Larger groups are faster, so they are chosen if they take at most this multiple of the most compact choice's memory.
_MAX_GROUP_OVERHEAD = 1.15
# Mixed bit widths are kept only if they take less than this fraction of the memory that the widest alone would.
_MAX_MIXED_FRACTION = 0.95
# Rows are packed about this many codes at a time, which bounds the temporary copies.
_CODES_PER_SLAB = 1 << 26
_BIT_WIDTHS = 2, 3, 4, 5, 6, 8


class WeightFormat(NamedTuple):
    """The properties of a packed matrix that a kernel is compiled for."""

    # "dense", "integer" or a `FloatEncoding`.
    encoding: str
    # The bits of a code, in each segment.
    bit_widths: tuple[int, ...] = (8,)
    # A scale is shared by `group_size` inputs of `outputs_per_scale` outputs.
    group_size: int = SCALE_BLOCK
    outputs_per_scale: int = 1
    # True if all of a row's groups have the same scale, which is then stored once.
    has_one_group: bool = False


class MatrixTensors(NamedTuple):
    """The tensors of one or more matrices of the same format and shape. Inside a kernel, these are pointers."""

    # [matrices, outputs, a row's bytes or dense values]. A row has its segments end to end. A segment of 3, 5 or 6 bits
    # has a bit plane of each code's low 2 or 4 bits, then a plane of the rest. Integer codes are offset to be unsigned.
    codes: Any
    # Both are [matrices, groups, outputs / outputs_per_scale].
    scales: Any = None
    zeros: Any = None
    # Second-level scales: [matrices, groups].
    factors: Any = None
    # [matrices, outputs]
    bias: Any = None


@dataclass(frozen=True)
class GpuMatrix:
    """A packed weight matrix, or a stack of them: one for each head or expert."""

    format: WeightFormat
    tensors: MatrixTensors
    num_inputs: int
    # The packed input at which each segment ends.
    segment_ends: tuple[int, ...]
    # [matrices, packed inputs]: the original index of each packed input, or -1 for padding.
    permutation: Tensor | None = None

    @property
    def num_matrices(self) -> int:
        return len(self.tensors.codes)

    @property
    def num_outputs(self) -> int:
        return int(self.tensors.codes.shape[1])

    @property
    def num_packed_inputs(self) -> int:
        """The number of inputs, with their padding."""
        return self.segment_ends[-1]

    @property
    def stack_key(self) -> tuple[object, ...]:
        """A key that is equal for matrices that can be stacked."""
        tensor_types = [None if x is None else (x.dtype, *x.shape[1:]) for x in (*self.tensors, self.permutation)]
        return self.format, self.num_inputs, self.segment_ends, *tensor_types

    def slice_outputs(self, outputs: range) -> Self:
        """Returns a view of some outputs. The range must not divide outputs that share a scale."""
        codes, scales, zeros, factors, bias = self.tensors
        rows = as_slice(outputs)
        scale_rows = _scaled_slice(outputs, self.format.outputs_per_scale)
        tensors = MatrixTensors(
            codes=codes[:, rows],
            scales=_slice(scales, 2, scale_rows),
            zeros=_slice(zeros, 2, scale_rows),
            factors=factors,
            bias=_slice(bias, 1, rows),
        )
        return replace(self, tensors=tensors)

    def can_slice_inputs(self, step: int) -> bool:
        """Returns True if `slice_inputs` can cut this matrix at every multiple of `step`."""
        is_one_plane = len(self.segment_ends) == 1 and self.format.bit_widths[0] in (2, 4, 8)
        return is_one_plane and self.permutation is None and self.tensors.bias is None and step % SCALE_BLOCK == 0

    def slice_inputs(self, inputs: range) -> Self:
        """Returns a view of some inputs."""
        codes, scales, zeros, factors, _ = self.tensors
        groups = slice(None) if self.format.has_one_group else _scaled_slice(inputs, self.format.group_size)
        codes_per_element = 8 // self.format.bit_widths[0]
        tensors = MatrixTensors(
            codes=codes[..., _scaled_slice(inputs, codes_per_element)],
            scales=_slice(scales, 1, groups),
            zeros=_slice(zeros, 1, groups),
            factors=_slice(factors, 1, groups),
        )
        return replace(self, tensors=tensors, num_inputs=len(inputs), segment_ends=(len(inputs),))


class _Segment(NamedTuple):
    bit_width: int
    length: int


def stack(matrices: Sequence[GpuMatrix]) -> GpuMatrix:
    """Stacks matrices that have the same `stack_key`."""
    fields = zip(*(matrix.tensors for matrix in matrices), strict=True)
    tensors = MatrixTensors(*(_concat(field, 0) for field in fields))
    permutation = _concat([matrix.permutation for matrix in matrices], 0)
    return replace(matrices[0], tensors=tensors, permutation=permutation)


def fuse_outputs(parts: Sequence[GpuMatrix]) -> list[GpuMatrix]:
    """Concatenates neighbouring matrices along their outputs wherever their formats allow, to save launches."""
    fused = [parts[0]]
    for part in parts[1:]:
        previous = fused[-1]
        if not _can_fuse(previous, part):
            fused.append(part)
            continue
        codes, scales, zeros, _, bias = zip(previous.tensors, part.tensors, strict=True)
        tensors = MatrixTensors(
            codes=_concat(codes, 1),
            scales=_concat(scales, 2),
            zeros=_concat(zeros, 2),
            factors=previous.tensors.factors,
            bias=_concat(bias, 1),
        )
        fused[-1] = replace(previous, tensors=tensors)
    return fused


def _can_fuse(first: GpuMatrix, second: GpuMatrix) -> bool:
    if first.num_outputs % first.format.outputs_per_scale:
        return False
    # Empty slices compare everything but the number of outputs.
    if first.slice_outputs(range(0)).stack_key != second.slice_outputs(range(0)).stack_key:
        return False
    shared_by_outputs = (first.permutation, second.permutation), (first.tensors.factors, second.tensors.factors)
    return all(a is None or b is None or torch.equal(a, b) for a, b in shared_by_outputs)


def pack(weight: Layout, bias: Tensor | None, device: torch.device) -> GpuMatrix:
    """Packs a layout, which must not be `Stacked`, onto `device`."""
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
    is_integer = isinstance(weight, GroupedInteger)
    zeros = weight.zeros if isinstance(weight, GroupedInteger) else None

    # `g_idx`, as in GPTQ, has each input's group in the layout. Packed groups may be smaller than those.
    g_idx = weight.scales.columns.cpu().long()
    inputs_per_group = g_idx.bincount()
    has_one_group = len(inputs_per_group) == 1
    bit_widths = _choose_bit_widths(weight, g_idx, inputs_per_group)
    outputs_per_scale = _outputs_per_scale(weight)
    scale_bytes = weight.scales.values.element_size() + (0 if zeros is None else 1)
    group_size = _choose_group_size(inputs_per_group, bit_widths, scale_bytes / outputs_per_scale)

    permutation = _permute_inputs(g_idx, inputs_per_group, bit_widths, group_size)
    is_identity = torch.equal(permutation[:num_inputs], torch.arange(num_inputs))
    # Padding repeats the first input's codes, which are multiplied by activations of zero.
    source_inputs = permutation.clamp(min=0)
    segments = _find_segments(bit_widths[g_idx[source_inputs]].masked_fill(permutation < 0, 0))
    source_groups = (g_idx[:1] if has_one_group else g_idx[source_inputs[::group_size]]).to(device)

    def pack_grid(grid: Grid) -> Tensor:
        by_output = grid.values.to(device)[grid.rows[::outputs_per_scale].to(device)]
        return by_output[:, source_groups].T.contiguous()[None]

    codes = weight.codes.to(device)
    scales = pack_grid(weight.scales)
    if scales.element_size() == 1:
        scales = scales.bfloat16()
    if isinstance(weight, ScaledFloat) and weight.encoding == "e4m3":
        # Decoding without FP8 hardware loses a NaN code, so the scales carry the NaN.
        has_nan = (codes | 0x80).amax() == 0xFF
        scales = scales.masked_fill(has_nan, torch.nan)
    columns = None if is_identity else source_inputs.to(device)
    slabs = codes.split(cdiv(_CODES_PER_SLAB, num_inputs))
    tensors = MatrixTensors(
        codes=torch.cat([_pack_codes(slab, columns, segments, is_integer) for slab in slabs])[None],
        scales=scales,
        zeros=None if zeros is None else pack_grid(zeros),
        factors=None if weight.factors is None else weight.factors.values.to(device, torch.float32)[:1, source_groups],
    )
    weight_format = WeightFormat(
        encoding=weight.encoding if isinstance(weight, ScaledFloat) else "integer",
        bit_widths=tuple(segment.bit_width for segment in segments),
        group_size=group_size,
        outputs_per_scale=outputs_per_scale,
        has_one_group=has_one_group,
    )
    return GpuMatrix(
        weight_format,
        tensors,
        num_inputs,
        segment_ends=tuple(accumulate(segment.length for segment in segments)),
        permutation=None if is_identity else permutation.to(device, torch.int32)[None],
    )


def _outputs_per_scale(weight: Quantized) -> int:
    """Returns `SCALE_BLOCK` if every aligned block of that many outputs shares its scales, and 1 otherwise."""
    scale_rows = weight.scales.rows.cpu()
    blockwise_rows = scale_rows[::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK)[: len(scale_rows)]
    return SCALE_BLOCK if torch.equal(scale_rows, blockwise_rows) else 1


def _choose_bit_widths(weight: Quantized, g_idx: Tensor, inputs_per_group: Tensor) -> Tensor:
    """Returns the bit width at which to pack each of the layout's groups."""
    if isinstance(weight, ScaledFloat):
        return torch.full_like(inputs_per_group, 4 if weight.encoding == "e2m1" else 8)
    # A signed code c fits in b bits if max(c, ~c) < 2^(b − 1).
    max_by_input = torch.maximum(weight.codes.amax(0), ~weight.codes.amin(0)).cpu().long()
    max_by_group = torch.zeros_like(inputs_per_group).scatter_reduce(0, g_idx, max_by_input, "amax")
    choices = torch.tensor(_BIT_WIDTHS)
    bit_widths = choices[torch.bucketize(max_by_group, 2 ** (choices[:-1] - 1), right=True)]
    widest = int(bit_widths.max())
    if (bit_widths * inputs_per_group).sum() < _MAX_MIXED_FRACTION * widest * len(g_idx):
        return bit_widths
    return torch.full_like(inputs_per_group, widest)


def _choose_group_size(inputs_per_group: Tensor, bit_widths: Tensor, scale_bytes: float) -> int:
    """Returns the packed group size. Each of the layout's groups is padded to a multiple of it, and repeats its scale.

    `scale_bytes` is the memory of a group's scale and zero point, for each output.
    """
    # These are the powers of two, from the largest down.
    candidates = SCALE_BLOCK >> torch.arange(SCALE_BLOCK.bit_length())
    padded_inputs = (inputs_per_group + _padding(inputs_per_group, candidates[:, None])).sum(1)
    padded_inputs += _padding(padded_inputs, SCALE_BLOCK)
    row_bytes = padded_inputs * (bit_widths.float().mean() / 8 + scale_bytes / candidates)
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


def _scaled_slice(indices: range, step: int) -> slice:
    """Returns the slice that covers `indices` on an axis with one element for each `step` of them."""
    return slice(indices.start // step, cdiv(indices.stop, step))


def _slice(x: Tensor | None, axis: int, part: slice) -> Tensor | None:
    if x is None:
        return None
    leading_axes = (slice(None),) * axis
    return x[*leading_axes, part]


def _concat(parts: Sequence[Any], axis: int) -> Tensor | None:
    return None if parts[0] is None else torch.cat(list(parts), axis)
