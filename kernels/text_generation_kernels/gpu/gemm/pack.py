"""Packing a layout for the kernels.

However its groups lie, a quantised matrix is brought to one form: each aligned run of `group` inputs shares a scale.
Where that takes moving or padding inputs, `order` says how, and activations are rearranged to match before a product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.gpu.device import blocks_of
from text_generation_kernels.layouts import Dense, Grid, GroupedInteger, Layout, Quantized, ScaledFloat, as_slice

# The most inputs or outputs that share a packed scale. Quantised inputs are padded to a multiple of it.
BLOCK = 128
# Larger groups are faster, and worth this much more memory than the most compact ones.
_GROUP_ALLOWANCE = 1.15
# Mixed widths are kept apart only if they take less than this share of the widest.
_MIXED_SHARE = 0.95
# Rows are packed about this many codes at a time, which bounds the temporary copies.
_SLAB = 1 << 26


class Format(NamedTuple):
    """What a kernel is compiled for."""

    # "dense", "integer" or a `FloatEncoding`.
    encoding: str
    # The bits of a code, in each run of inputs.
    widths: tuple[int, ...] = (8,)
    # How many inputs share a scale, and how many outputs.
    group: int = BLOCK
    block: int = 1
    # A whole row shares a scale, which is kept once.
    is_one_group: bool = False


class Weights(NamedTuple):
    """Matrices of one format and shape, along the first axis. In a kernel these are pointers."""

    # [matrices, outputs, a row's bytes or dense values]. A row has its runs end to end. A run of 3, 5 or 6 bits has a
    # plane of each code's low 2 or 4 bits, then a plane of the others. Integer codes are offset to be unsigned.
    codes: Any
    # [matrices, groups, outputs / block].
    scales: Any = None
    zeros: Any = None
    # [matrices, groups]
    factors: Any = None
    # [matrices, outputs]
    bias: Any = None


@dataclass(frozen=True)
class Matrix:
    format: Format
    weights: Weights
    inputs: int
    # Where each run of packed inputs ends.
    ends: tuple[int, ...]
    # [matrices, packed inputs]: the input that each one is, or -1 for padding.
    order: Tensor | None = None

    @property
    def count(self) -> int:
        return len(self.weights.codes)

    @property
    def outputs(self) -> int:
        return int(self.weights.codes.shape[1])

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for matrices that can be stacked."""
        tensors = [None if x is None else (x.dtype, *x.shape[1:]) for x in (*self.weights, self.order)]
        return self.format, self.inputs, self.ends, *tensors

    def cut_outputs(self, outputs: range) -> Self:
        """The cut must fall between blocks."""
        codes, scales, zeros, factors, bias = self.weights
        rows, blocks = as_slice(outputs), as_slice(_shrunk(outputs, self.format.block))
        parts = codes[:, rows], _cut(scales, 2, blocks), _cut(zeros, 2, blocks), factors, _cut(bias, 1, rows)
        return replace(self, weights=Weights(*parts))

    def can_cut_inputs(self, step: int) -> bool:
        has_planes = len(self.ends) > 1 or self.format.widths[0] not in (2, 4, 8)
        return self.order is None and self.weights.bias is None and not has_planes and not step % BLOCK

    def cut_inputs(self, inputs: range) -> Self:
        codes, scales, zeros, factors, _ = self.weights
        groups = slice(None) if self.format.is_one_group else as_slice(_shrunk(inputs, self.format.group))
        codes = codes[..., as_slice(_shrunk(inputs, 8 // self.format.widths[0]))]
        weights = Weights(codes, *(_cut(x, 1, groups) for x in (scales, zeros, factors)))
        return replace(self, weights=weights, inputs=len(inputs), ends=(len(inputs),))


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Matrices of one `kind`, in one."""
    weights = Weights(*(_join(parts, 0) for parts in zip(*(matrix.weights for matrix in matrices), strict=True)))
    return replace(matrices[0], weights=weights, order=_join([matrix.order for matrix in matrices], 0))


def join_outputs(parts: Sequence[Matrix]) -> list[Matrix]:
    """The same outputs, from as few matrices as their formats allow."""
    joined = [parts[0]]
    for part in parts[1:]:
        if _can_join(last := joined[-1], part):
            codes, scales, zeros, factors, bias = zip(last.weights, part.weights, strict=True)
            weights = Weights(_join(codes, 1), _join(scales, 2), _join(zeros, 2), factors[0], _join(bias, 1))
            joined[-1] = replace(last, weights=weights)
        else:
            joined.append(part)
    return joined


def _can_join(first: Matrix, second: Matrix) -> bool:
    shared = (first.order, second.order), (first.weights.factors, second.weights.factors)
    return (
        not first.outputs % first.format.block
        and first.cut_outputs(range(0)).kind == second.cut_outputs(range(0)).kind
        and all(a is None or b is None or torch.equal(a, b) for a, b in shared)
    )


def pack(weight: Layout, bias: Tensor | None, device: torch.device) -> Matrix:
    if isinstance(weight, Dense):
        inputs = weight.shape[1]
        matrix = Matrix(Format("dense"), Weights(weight.to(device).values[None]), inputs, (inputs,))
    else:
        assert isinstance(weight, Quantized)
        matrix = _pack_quantized(weight, device)
    if bias is None:
        return matrix
    return replace(matrix, weights=matrix.weights._replace(bias=bias.to(device, torch.float32).contiguous()[None]))


def _pack_quantized(weight: Quantized, device: torch.device) -> Matrix:
    (outputs, inputs), columns, rows = weight.shape, weight.scales.columns.cpu().long(), weight.scales.rows.cpu()
    block = BLOCK if torch.equal(rows, rows[::BLOCK].repeat_interleave(BLOCK)[:outputs]) else 1
    sizes = columns.bincount()
    widths = _widths(weight, columns, sizes)
    zeros = weight.zeros if isinstance(weight, GroupedInteger) else None
    group = _group_size(sizes, widths, (weight.scales.values.element_size() + (zeros is not None)) / block)
    order = _order(columns, sizes, widths, group)
    # Padding repeats the first input, and meets activations of zero.
    sources = order.clamp(min=0)
    block_widths = (widths[columns[sources]] * (order >= 0)).view(-1, BLOCK).amax(1).tolist()
    runs = [(width, BLOCK * len(list(run))) for width, run in groupby(block_widths)]
    is_in_place = torch.equal(order[:inputs], torch.arange(inputs))
    groups = (columns[sources[::group]] if len(sizes) > 1 else columns[:1]).to(device)

    def by_group(grid: Grid) -> Tensor:
        return grid.values.to(device)[grid.rows[::block].to(device)][:, groups].T.contiguous()[None]

    codes = weight.codes.to(device)
    scales = by_group(weight.scales)
    if scales.element_size() == 1:
        scales = scales.bfloat16()
    if isinstance(weight, ScaledFloat) and weight.encoding == "e4m3":
        # Decoding from bytes loses a NaN, so the scales carry it.
        scales = scales.masked_fill((codes | 0x80).amax() == 0xFF, torch.nan)
    moved, is_signed = None if is_in_place else sources.to(device), isinstance(weight, GroupedInteger)
    slabs = [_pack_codes(slab, moved, runs, is_signed) for slab in codes.split(blocks_of(_SLAB, inputs))]
    weights = Weights(
        codes=torch.cat(slabs)[None],
        scales=scales,
        zeros=zeros and by_group(zeros),
        factors=weight.factors and weight.factors.values.to(device, torch.float32)[:1, groups],
    )
    encoding = weight.encoding if isinstance(weight, ScaledFloat) else "integer"
    run_widths, lengths = zip(*runs, strict=True)
    kept_order = None if is_in_place else order.to(device, torch.int32)[None]
    form = Format(encoding, run_widths, group, block, is_one_group=len(sizes) == 1)
    return Matrix(form, weights, inputs, tuple(accumulate(lengths)), kept_order)


def _widths(weight: Quantized, columns: Tensor, sizes: Tensor) -> Tensor:
    """The bits that each group's codes are to take."""
    if isinstance(weight, ScaledFloat):
        return torch.full_like(sizes, 4 if weight.encoding == "e2m1" else 8)
    peaks = torch.maximum(weight.codes.amax(0), ~weight.codes.amin(0)).cpu().long()
    peaks = torch.zeros_like(sizes).scatter_reduce(0, columns, peaks, "amax")
    widths = torch.tensor([2, 3, 4, 5, 6, 8])[torch.bucketize(peaks, torch.tensor([2, 4, 8, 16, 32]), right=True)]
    widest = int(widths.max())
    return widths if (widths * sizes).sum() < _MIXED_SHARE * widest * len(columns) else torch.full_like(sizes, widest)


def _group_size(sizes: Tensor, widths: Tensor, scale_bytes: float) -> int:
    """Each of the layout's groups is padded to a multiple of this, and its scale repeated to match."""
    candidates = BLOCK >> torch.arange(BLOCK.bit_length())
    padded = (sizes + -sizes % candidates[:, None]).sum(1)
    costs = (padded + -padded % BLOCK) * (widths.float().mean() / 8 + scale_bytes / candidates)
    return int(candidates[costs <= _GROUP_ALLOWANCE * costs.min()][0])


def _order(columns: Tensor, sizes: Tensor, widths: Tensor, group: int) -> Tensor:
    """The input at each packed place: group by group, the widest first."""
    ranked = widths.argsort(descending=True, stable=True)
    inputs = ranked.argsort()[columns].argsort(stable=True)
    padding = -sizes[ranked] % group
    places = torch.arange(len(columns)) + (padding.cumsum(0) - padding).repeat_interleave(sizes[ranked])
    order = torch.full((BLOCK * blocks_of(int(places[-1]) + 1, BLOCK),), -1)
    order[places] = inputs
    return order


def _pack_codes(codes: Tensor, sources: Tensor | None, runs: Sequence[tuple[int, int]], is_signed: bool) -> Tensor:
    lengths = [length for _, length in runs]
    codes = codes.view(torch.uint8)
    codes = functional.pad(codes, (0, sum(lengths) - codes.shape[1])) if sources is None else codes[:, sources]
    planes = []
    for (width, _), run in zip(runs, codes.split(lengths, 1), strict=True):
        unsigned = run + (1 << width - 1) if is_signed else run
        low = 1 << width.bit_length() - 1
        planes.append(_plane(unsigned, low))
        if width > low:
            planes.append(_plane(unsigned >> low, width - low))
    return torch.cat(planes, 1)


def _plane(codes: Tensor, bits: int) -> Tensor:
    """The low `bits` of each code, from each byte's low end up."""
    fields = (codes & (1 << bits) - 1).unflatten(1, (-1, 8 // bits))
    plane: Tensor = fields[..., 0]
    for index in range(1, 8 // bits):
        plane = plane | fields[..., index] << index * bits
    return plane


def _shrunk(indices: range, step: int) -> range:
    return range(indices.start // step, blocks_of(indices.stop, step))


def _cut(x: Tensor | None, axis: int, part: slice) -> Tensor | None:
    return None if x is None else x[(*[slice(None)] * axis, part)]


def _join(parts: Sequence[Any], axis: int) -> Tensor | None:
    return None if parts[0] is None else torch.cat(list(parts), axis)
