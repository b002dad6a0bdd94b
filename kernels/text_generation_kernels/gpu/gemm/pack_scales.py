"""Packing all that a matrix's groups have beside their codes: scales, zero points, offsets and their factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.gpu.gemm.matrix import SCALE_BLOCK, MatrixTensors, WeightFormat
from text_generation_kernels.layouts import Grid, GroupedInteger, OffsetInteger, Quantized, ScaledFloat


class _ScaleCodes(NamedTuple):
    """Evenly spaced scales, held as unsigned codes: scale = base + step × code."""

    bits: int
    base: float
    step: float

    def can_hold(self, scales: set[float]) -> bool:
        return scales <= {self.base + self.step * code for code in range(1 << self.bits)}

    def pack(self, scales: Tensor) -> Tensor:
        codes = ((scales.float() - self.base) / self.step).byte()
        return codes if self.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


# Scales that have factors take the first of these that holds them exactly: a nibble's odd multiples of a power of two,
# a nibble, or an int8. The list is short and fixed, so that experts of one stored type agree, and can be stacked.
_SCALE_CODES = (
    *(_ScaleCodes(4, unit, 2 * unit) for unit in (1 / 8, 1 / 4, 1 / 2, 1.0)),
    _ScaleCodes(4, 0.0, 1.0),
    _ScaleCodes(8, -128.0, 1.0),
)


def outputs_per_scale(weight: Quantized) -> int:
    """Returns `SCALE_BLOCK` if every aligned block of that many outputs shares its scales, and 1 otherwise."""
    if _output_factors(weight):
        return 1
    scale_rows = weight.scales.rows.cpu()
    blockwise_rows = scale_rows[::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK)[: len(scale_rows)]
    return SCALE_BLOCK if torch.equal(scale_rows, blockwise_rows) else 1


def scale_bytes(weight: Quantized) -> float:
    """Returns the most memory that a group's scale, zero point and offset take, for each output."""
    return sum(grid.values.element_size() for grid in _first_level(weight).values()) / outputs_per_scale(weight)


def pack_scales(
    weight: Quantized, permutation: Tensor, weight_format: WeightFormat, tensors: MatrixTensors
) -> tuple[WeightFormat, MatrixTensors]:
    """Completes the format and the tensors of packed codes. `permutation` has each packed input's index, or -1."""
    device = tensors.codes.device
    # A group's first input stands for it. It is -1 in the groups that pad the end of a row.
    group_inputs = permutation[:1] if weight_format.has_one_group else permutation[:: weight_format.group_size]

    def pack_grid(grid: Grid, inputs: Tensor) -> Tensor:
        by_output = grid.values.to(device)[grid.rows[:: weight_format.outputs_per_scale].to(device)]
        return by_output[:, _columns(grid, inputs).to(device)].T.contiguous()[None]

    packed = {name: pack_grid(grid, group_inputs) for name, grid in _first_level(weight).items()}
    if packed["scales"].element_size() == 1:
        packed["scales"] = packed["scales"].bfloat16()
    if isinstance(weight, ScaledFloat) and weight.encoding == "e4m3":
        # Decoding without FP8 hardware loses a NaN code, so the scales carry the NaN.
        has_nan = (tensors.codes | 0x80).amax() == 0xFF
        packed["scales"] = packed["scales"].masked_fill(has_nan, torch.nan)

    if factors := _output_factors(weight):
        max_groups = 1 if weight_format.has_one_group else SCALE_BLOCK // weight_format.group_size
        groups_per_factor = min(_groups_per_factor(grid, group_inputs, max_groups) for grid in factors.values())
        weight_format = weight_format._replace(groups_per_factor=groups_per_factor)
        small = {name: packed[name] for name in ("scales", "offsets") if name in packed}
        if codes := _choose_scale_codes(list(small.values()), allow_nibbles=max_groups > 1):
            weight_format = weight_format._replace(scale_bits=codes.bits, scale_base=codes.base, scale_step=codes.step)
            packed |= {name: codes.pack(values) for name, values in small.items()}
        packed |= {name: pack_grid(grid, group_inputs[::groups_per_factor]) for name, grid in factors.items()}
    elif weight.factors is not None:
        columns = _columns(weight.factors, group_inputs).to(device)
        packed["factors"] = weight.factors.values.to(device, torch.float32)[:, columns]
    return weight_format, tensors._replace(**packed)


def _first_level(weight: Quantized) -> dict[str, Grid]:
    """Returns the grids that have a value for each group, under their names in `MatrixTensors`."""
    grids = {"scales": weight.scales}
    if isinstance(weight, GroupedInteger) and weight.zeros is not None:
        grids["zeros"] = weight.zeros
    if isinstance(weight, OffsetInteger):
        grids["offsets"] = weight.offsets
    return grids


def _output_factors(weight: Quantized) -> dict[str, Grid]:
    """Returns the factors that are packed for each output. There are none if all outputs can share one row."""
    offset_factors = weight.offset_factors if isinstance(weight, OffsetInteger) else None
    if offset_factors is None and (weight.factors is None or len(weight.factors.values) == 1):
        return {}
    grids = {"output_factors": weight.factors, "offset_factors": offset_factors}
    return {name: grid for name, grid in grids.items() if grid is not None}


def _columns(grid: Grid, inputs: Tensor) -> Tensor:
    """Returns the grid's column for each of `inputs`. Padding gets the first input's."""
    return grid.columns.cpu()[inputs.clamp(min=0)].long()


def _groups_per_factor(factors: Grid, group_inputs: Tensor, max_groups: int) -> int:
    """Returns the longest aligned run of packed groups that always shares a factor. A cut can make it shorter."""
    columns = _columns(factors, group_inputs)
    run = max_groups
    while ((columns != columns[::run].repeat_interleave(run)) & (group_inputs >= 0)).any():
        run //= 2
    return run


def _choose_scale_codes(grids: list[Tensor], allow_nibbles: bool) -> _ScaleCodes | None:
    scales = {scale for values in grids for scale in values.unique().tolist()}
    candidates = (codes for codes in _SCALE_CODES if allow_nibbles or codes.bits == 8)
    return next((codes for codes in candidates if codes.can_hold(scales)), None)
