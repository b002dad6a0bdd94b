"""DeepSeek's FP8: E4M3 codes, with a scale for each block."""

import math
from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import Grid, ScaledFloat, Shape
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.tensors import FLOATS, Tensors


@dataclass(frozen=True)
class Fp8BlockLoader(WeightsLoader):
    # From the config. Last blocks may be short, so the scales' shape cannot tell it.
    block: Shape

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        names = f"{prefix}.weight", f"{prefix}.weight_scale_inv"
        tensors.check(names[0], ["F8_E4M3"], shape)
        tensors.check(names[1], FLOATS, [math.ceil(size / step) for size, step in zip(shape, self.block, strict=True)])
        return Format("FP8 blocks", ("fp8",), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> ScaledFloat:
        codes = tensors.read(f"{prefix}.weight", rows, columns)
        # Despite its name, it multiplies.
        scales = tensors.read(f"{prefix}.weight_scale_inv")
        return ScaledFloat(codes.view(torch.uint8), Grid.of_blocks(scales, shape, self.block).cut(rows, columns))
