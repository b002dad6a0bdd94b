"""The loader for FP8 weights, with a scale for the tensor, for each channel, for each block or for each group."""

from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import FloatEncoding, ScaledFloat, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.scales import E8M0, MX_BLOCK, ScaleBlocks, scale_name
from text_generation_server.weights.tensors import Tensors

FP8_ENCODINGS: dict[str, FloatEncoding] = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}


@dataclass(frozen=True)
class Fp8Loader(WeightsLoader):
    """The loader for a layer in FP8. It is MXFP8 if it has an E8M0 scale for each 32 inputs."""

    scheme: LayerScheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        dtype = tensors.check(f"{prefix}.weight", FP8_ENCODINGS, shape).dtype
        scale = scale_name(tensors, prefix)
        blocks = self._blocks(tensors, scale, shape)
        names = f"{prefix}.weight", scale, *tensors.present(prefix, ["weight_zero_point"])
        variant = "" if dtype == "F8_E4M3" else " E5M2"
        if blocks.block == MX_BLOCK and tensors.header(scale).dtype in E8M0:
            return LayerFormat(f"MXFP8{variant}", FormatFamily.MXFP8.aliases(), names)
        return LayerFormat(f"FP8{variant}, {blocks}", FormatFamily.FP8.aliases(), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> ScaledFloat:
        # Early compressed-tensors releases saved zero points for symmetric schemes too.
        zero_point = f"{prefix}.weight_zero_point"
        if zero_point in tensors and tensors.read(zero_point).float().any():
            raise StartupError(f"Tensor {zero_point} is not all zeros, and FP8 with zero points is not supported")

        scale = scale_name(tensors, prefix)
        region = self._blocks(tensors, scale, shape).region(rows, columns)
        return ScaledFloat(
            codes=tensors.read(f"{prefix}.weight", rows, columns).view(torch.uint8),
            scales=region.read_scales(tensors, scale),
            encoding=FP8_ENCODINGS[tensors.header(f"{prefix}.weight").dtype],
        )

    def _blocks(self, tensors: Tensors, scale: str, shape: Shape) -> ScaleBlocks:
        return ScaleBlocks.from_scale(tensors, scale, FLOATS + E8M0, shape, self.scheme.block)
