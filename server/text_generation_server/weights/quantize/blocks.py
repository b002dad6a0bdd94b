"""Symmetric rounding to the nearest code, with a scale for each block. It needs no calibration data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Grid, GroupedInteger, Quantized, ScaledFloat, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.quantize.rounding import (
    ScaleRule,
    away_from_zero,
    fitted_to_int4,
    peak_at,
    power_of_two_below,
    to_fp4,
    to_fp8,
    to_int4,
    to_int8,
)

# Rows are taken about this many weights at a time, so that the float32 copies stay in cache.
_SLAB = 1 << 19
# On a GPU, enough that launching is not what takes the time.
_GPU_SLAB = 1 << 25
# A block wider than any matrix.
WHOLE_ROW = (1, 1 << 30)


@dataclass(frozen=True)
class BlockQuantizer:
    layout: Callable[[Tensor, Grid], Quantized]
    block: Shape
    choose_scales: ScaleRule
    encode: Callable[[Tensor], Tensor]
    scale_dtype: torch.dtype = torch.float32

    def grid_shape(self, shape: Shape) -> Shape:
        return math.ceil(shape[0] / self.block[0]), math.ceil(shape[1] / self.block[1])

    def quantize(self, weight: Tensor, given_scales: Tensor | None = None) -> Quantized:
        """`given_scales`, one for each block, take the place of those that the quantiser would choose."""
        shape, inputs = (weight.shape[0], weight.shape[1]), weight.shape[1]
        rows, columns = self.block[0], min(self.block[1], inputs)
        step = math.ceil((_SLAB if weight.is_cpu else _GPU_SLAB) / (rows * inputs))
        codes = self.encode(torch.empty(0)).new_empty(shape, device=weight.device)
        scales = torch.empty(self.grid_shape(shape), dtype=self.scale_dtype, device=weight.device)
        for top in range(0, len(scales), step):
            own_blocks, own_rows = slice(top, top + step), slice(top * rows, (top + step) * rows)
            slab = weight[own_rows]
            padded = functional.pad(slab, (0, -inputs % columns, 0, -len(slab) % rows)).float()
            blocks = padded.view(-1, rows, scales.shape[1], columns)
            chosen = self.choose_scales(blocks) if given_scales is None else given_scales[own_blocks]
            scales[own_blocks] = away_from_zero(chosen, self.scale_dtype)
            scaled = blocks.div_(scales[own_blocks, None, :, None].float()).view_as(padded)
            codes[own_rows] = self.encode(scaled)[: len(slab), :inputs]
        return self.layout(codes, Grid.of_blocks(scales, shape, self.block))


def finite_peak(tensor: Tensor, name: str) -> float:
    """The largest magnitude. Rounding would turn a NaN or an infinity into plausible codes, so those are refused."""
    lowest, highest = map(float, tensor.aminmax())
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise StartupError(f"Tensor {name} holds NaN or infinite values: the checkpoint is damaged")
    return max(-lowest, highest)


_FP4 = partial(ScaledFloat, encoding="e2m1")

FP8_BLOCKS = BlockQuantizer(ScaledFloat, (128, 128), peak_at(448), to_fp8)
FP8_ROWS = BlockQuantizer(ScaledFloat, WHOLE_ROW, peak_at(448), to_fp8)
# Also for the output head, where FP8's three bits of mantissa would nearly double the whole model's error.
INT8_GROUPS = BlockQuantizer(GroupedInteger, (1, 32), peak_at(127), to_int8, torch.bfloat16)
INT8_ROWS = BlockQuantizer(GroupedInteger, WHOLE_ROW, peak_at(127), to_int8)
INT4_GROUPS = BlockQuantizer(GroupedInteger, (1, 32), fitted_to_int4, to_int4, torch.bfloat16)
MXFP8 = BlockQuantizer(ScaledFloat, (1, 32), power_of_two_below(448), to_fp8, torch.float8_e8m0fnu)
# Up to 7, clipping the peak to 6 costs no more than rounding it would under a scale twice as large.
MXFP4 = BlockQuantizer(_FP4, (1, 32), power_of_two_below(7), to_fp4, torch.float8_e8m0fnu)
# Its scales have a narrow range, into which the caller must first bring the weights.
NVFP4 = BlockQuantizer(_FP4, (1, 16), peak_at(6), to_fp4, torch.float8_e4m3fn)

# What `--quantize` does to the linear layers of an unquantised checkpoint.
AT_LOAD = {"fp8": FP8_BLOCKS, "int8": INT8_GROUPS, "int4": INT4_GROUPS}
