"""Block quantisers: symmetric round-to-nearest (RTN) with a scale for each block, which needs no calibration data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Grid, GroupedInteger, Quantized, ScaledFloat, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.packing import round_up
from text_generation_server.weights.quantize.rounding import (
    ScaleRule,
    absmax_scale,
    clamp_away_from_zero,
    least_squares_int4_scale,
    power_of_two_scale,
    to_fp4,
    to_fp8,
    to_int4,
    to_int8,
)

# A matrix is quantised in slabs of rows with about this many weights. On a CPU, a slab's float32 copies must stay in
# cache. On a GPU, a slab must be large enough that kernel launches do not dominate.
_CPU_SLAB_WEIGHTS = 1 << 19
_GPU_SLAB_WEIGHTS = 1 << 25

# A block that is wider than any matrix, which gives a scale for each output channel.
WHOLE_ROW = (1, 1 << 30)

_FP8_MAX = 448
_FP4_MAX = 6
_INT8_MAX = 127


@dataclass(frozen=True)
class BlockQuantizer:
    """A quantiser, which divides each block of weights by its scale and rounds the results to codes."""

    make_layout: Callable[[Tensor, Grid], Quantized]
    block: Shape
    choose_scales: ScaleRule
    encode: Callable[[Tensor], Tensor]
    scale_dtype: torch.dtype = torch.float32

    def grid_shape(self, shape: Shape) -> Shape:
        """Returns the shape of a matrix's scales."""
        num_outputs, num_inputs = shape
        block_rows, block_columns = self.block
        return math.ceil(num_outputs / block_rows), math.ceil(num_inputs / block_columns)

    def quantize(self, weight: Tensor, given_scales: Tensor | None = None) -> Quantized:
        """Quantises a matrix. `given_scales`, one for each block, replace those that the quantiser would choose."""
        num_outputs, num_inputs = weight.shape
        shape = num_outputs, num_inputs
        block_rows, _ = self.block
        codes = torch.empty(shape, dtype=self._code_dtype, device=weight.device)
        scales = torch.empty(self.grid_shape(shape), dtype=self.scale_dtype, device=weight.device)

        slab_weights = _CPU_SLAB_WEIGHTS if weight.is_cpu else _GPU_SLAB_WEIGHTS
        scale_rows_per_slab = math.ceil(slab_weights / (block_rows * num_inputs))
        for start in range(0, len(scales), scale_rows_per_slab):
            scale_rows = slice(start, start + scale_rows_per_slab)
            rows = slice(scale_rows.start * block_rows, scale_rows.stop * block_rows)
            slab_scales = None if given_scales is None else given_scales[scale_rows]
            codes[rows], scales[scale_rows] = self._quantize_slab(weight[rows], slab_scales)
        return self.make_layout(codes, Grid.of_blocks(scales, shape, self.block))

    def quantize_natively(self, weight: Tensor, op: Callable[[Tensor, Tensor, Tensor], bool]) -> Quantized | None:
        """Quantises a matrix with a back end's form of this quantiser. Returns None if a weight is infinite or NaN."""
        num_outputs, num_inputs = weight.shape
        shape = num_outputs, num_inputs
        codes, scales = torch.empty(shape, dtype=torch.uint8), torch.empty(self.grid_shape(shape))
        if not op(weight.contiguous(), codes, scales):
            return None
        return self.make_layout(codes.view(self._code_dtype), Grid.of_blocks(scales, shape, self.block))

    @cached_property
    def _code_dtype(self) -> torch.dtype:
        return self.encode(torch.empty(0)).dtype

    def _quantize_slab(self, slab: Tensor, given_scales: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the codes and the scales of a slab that starts at a block's first row."""
        num_rows, num_columns = slab.shape
        block_rows, block_columns = self.block
        block_columns = min(block_columns, num_columns)
        padded_rows = round_up(num_rows, block_rows)
        padded_columns = round_up(num_columns, block_columns)
        # `pad` always copies, so the steps that follow can work in place.
        padded = functional.pad(slab, (0, padded_columns - num_columns, 0, padded_rows - num_rows)).float()
        blocks = padded.view(-1, block_rows, padded_columns // block_columns, block_columns)

        scales = self.choose_scales(blocks) if given_scales is None else given_scales
        # The weights are divided by the scales as they will be stored, so that rounding a scale adds no error.
        scales = clamp_away_from_zero(scales, self.scale_dtype).to(slab.device, self.scale_dtype)
        scaled = blocks.div_(scales[:, None, :, None].float()).view_as(padded)
        return self.encode(scaled)[:num_rows, :num_columns], scales


def finite_absmax(tensor: Tensor, name: str) -> float:
    """Returns max |x|. It refuses NaN and infinity, because rounding would turn them into plausible codes."""
    lowest, highest = map(float, tensor.aminmax())
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise StartupError(f"Tensor {name} holds NaN or infinite values: the checkpoint is damaged")
    return max(-lowest, highest)


_fp4_layout = partial(ScaledFloat, encoding="e2m1")

FP8_BLOCKS = BlockQuantizer(ScaledFloat, (128, 128), absmax_scale(_FP8_MAX), to_fp8)
FP8_ROWS = BlockQuantizer(ScaledFloat, WHOLE_ROW, absmax_scale(_FP8_MAX), to_fp8)
# The output head always uses this one, because FP8's three mantissa bits there would nearly double the model's error.
INT8_GROUPS = BlockQuantizer(GroupedInteger, (1, 32), absmax_scale(_INT8_MAX), to_int8, torch.bfloat16)
INT8_ROWS = BlockQuantizer(GroupedInteger, WHOLE_ROW, absmax_scale(_INT8_MAX), to_int8)
INT4_GROUPS = BlockQuantizer(GroupedInteger, (1, 32), least_squares_int4_scale, to_int4, torch.bfloat16)
MXFP8 = BlockQuantizer(ScaledFloat, (1, 32), power_of_two_scale(_FP8_MAX), to_fp8, torch.float8_e8m0fnu)
# FP4's largest value is 6, but clipping up to 7 costs no more than rounding under a scale twice as large would.
MXFP4 = BlockQuantizer(_fp4_layout, (1, 32), power_of_two_scale(7), to_fp4, torch.float8_e8m0fnu)
# E4M3 scales have a narrow range, so the caller must first multiply the weights by a global scale.
NVFP4 = BlockQuantizer(_fp4_layout, (1, 16), absmax_scale(_FP4_MAX), to_fp4, torch.float8_e4m3fn)

# The quantiser that each value of `--quantize` applies to the linear layers of an unquantised checkpoint.
LOAD_TIME_QUANTIZERS = {"fp8": FP8_BLOCKS, "int8": INT8_GROUPS, "int4": INT4_GROUPS}
