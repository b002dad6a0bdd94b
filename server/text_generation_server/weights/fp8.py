"""FP8 codes with a scale for the tensor, each channel, each block, or (as MXFP8) each 32 inputs."""

from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import FloatEncoding, ScaledFloat, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import Scheme
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.scales import E8M0, MX_BLOCK, Blocks, scale_name
from text_generation_server.weights.tensors import FLOATS, Tensors

FP8_ENCODINGS: dict[str, FloatEncoding] = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}


@dataclass(frozen=True)
class Fp8Loader(WeightsLoader):
    scheme: Scheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        dtype = tensors.check(f"{prefix}.weight", FP8_ENCODINGS, shape).dtype
        scale, blocks = self._scale(tensors, prefix, shape)
        names = f"{prefix}.weight", scale, *tensors.present(prefix, ["weight_zero_point"])
        encoding = "" if dtype == "F8_E4M3" else " E5M2"
        if blocks.block == MX_BLOCK and tensors.header(scale).dtype in E8M0:
            return Format(f"MXFP8{encoding}", ("mxfp8", "fp8"), names)
        return Format(f"FP8{encoding}, {blocks}", ("fp8",), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> ScaledFloat:
        # Early compressed-tensors releases saved zero points for symmetric schemes too.
        for name in tensors.present(prefix, ["weight_zero_point"]):
            if tensors.read(name).float().any():
                raise StartupError(f"Tensor {name} is not all zeros, and FP8 with zero points is not supported")
        scale, blocks = self._scale(tensors, prefix, shape)
        codes = tensors.read(f"{prefix}.weight", rows, columns).view(torch.uint8)
        encoding = FP8_ENCODINGS[tensors.header(f"{prefix}.weight").dtype]
        return ScaledFloat(codes, blocks.window(rows, columns).scales(tensors, scale), encoding)

    def _scale(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[str, Blocks]:
        name = scale_name(tensors, prefix)
        return name, Blocks.of_scale(tensors, name, FLOATS + E8M0, shape, self.scheme.block)
