"""DeepSeek's FP8: E4M3 codes, with a scale for each block."""

import math
from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import Grid, ScaledFloat, Shape
from text_generation_server.weights.loader import WeightsLoader
from text_generation_server.weights.tensors import Tensors


@dataclass(frozen=True)
class Fp8BlockLoader(WeightsLoader):
    # From the config. Last blocks may be short, so the scales' shape cannot tell it.
    block: Shape

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> ScaledFloat:
        codes = tensors.read(f"{prefix}.weight", shape, rows, columns, dtypes=["F8_E4M3"])
        grid_shape = [math.ceil(size / step) for size, step in zip(shape, self.block, strict=True)]
        # Despite its name, it multiplies.
        scales = tensors.read(f"{prefix}.weight_scale_inv", grid_shape)
        return ScaledFloat(codes.view(torch.uint8), Grid.of_blocks(scales, shape, self.block).cut(rows, columns))
