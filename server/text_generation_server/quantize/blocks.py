"""Symmetric rounding to the nearest code, with a scale for each block. It needs no calibration data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Grid, GroupedInteger, Quantized, ScaledFloat, Shape

# Rows are taken about this many weights at a time, so that the float32 copies stay in cache.
_SLAB = 1 << 19


@dataclass(frozen=True)
class BlockQuantizer:
    layout: type[Quantized]
    block: Shape
    # What a block's largest magnitude is scaled to.
    largest: float
    encode: Callable[[Tensor], Tensor]
    scale_dtype: torch.dtype = torch.float32

    def quantize(self, weight: Tensor) -> Quantized:
        outputs, inputs = weight.shape
        rows, columns = self.block
        step = rows * math.ceil(_SLAB / (rows * inputs))
        codes = self.encode(torch.empty(0)).new_empty(outputs, inputs)
        scales = torch.empty(math.ceil(outputs / rows), math.ceil(inputs / columns), dtype=self.scale_dtype)
        for slab, slab_codes, slab_scales in zip(
            weight.split(step), codes.split(step), scales.split(step // rows), strict=True
        ):
            padded = functional.pad(slab, (0, -inputs % columns, 0, -len(slab) % rows)).float()
            blocks = padded.view(-1, rows, scales.shape[1], columns)
            # The floor keeps a block of zeros from dividing by zero.
            slab_scales[:] = (blocks.abs().amax(3).amax(1) / self.largest).clamp(min=torch.finfo().tiny)
            scaled = blocks.div_(slab_scales[:, None, :, None]).view_as(padded)
            slab_codes[:] = self.encode(scaled)[: len(slab), :inputs]
        return self.layout(codes, Grid.of_blocks(scales, (outputs, inputs), self.block))


def _to_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).view(torch.uint8)


def _to_int8(x: Tensor) -> Tensor:
    # A scale that was rounded down can put the largest weight just past the last code.
    return x.round_().clamp_(-127, 127).to(torch.int8)


FP8_BLOCKS = BlockQuantizer(ScaledFloat, (128, 128), 448, _to_fp8)
# For the output head, where FP8's three bits of mantissa would nearly double the whole model's error.
INT8_GROUPS = BlockQuantizer(GroupedInteger, (1, 32), 127, _to_int8, torch.bfloat16)

# What `--quantize` does to the linear layers of an unquantised checkpoint.
AT_LOAD = {"fp8": FP8_BLOCKS}
