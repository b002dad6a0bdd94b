"""FP4 codes, two to a byte: MXFP4, and NVFP4 as compressed-tensors and ModelOpt each store it."""

from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import ScaledFloat, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import Scheme
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.packing import Packing, in_bands
from text_generation_server.weights.scales import E8M0, MX_BLOCK, Blocks, finite, scale_name
from text_generation_server.weights.tensors import FLOATS, Tensors

NIBBLES = Packing(4, word_bits=8)
# The first divides the group scales, and the second multiplies them.
GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")

_NVFP4_GROUP = 16


@dataclass(frozen=True)
class Fp4Loader(WeightsLoader):
    scheme: Scheme
    # The suffix of the tensor with the codes.
    codes: str

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        codes, scale = f"{prefix}.{self.codes}", scale_name(tensors, prefix)
        tensors.check(codes, ["U8", "I8"], [shape[0], NIBBLES.words(shape[1])])
        global_scales = tensors.present(prefix, GLOBAL_SCALES)
        if not global_scales and tensors.header(scale).dtype == "F8_E4M3":
            names = " or ".join(f"{prefix}.{suffix}" for suffix in GLOBAL_SCALES)
            raise StartupError(f"{prefix} is NVFP4 but has no global scale: the checkpoint has no tensor {names}")
        dtypes = ("F8_E4M3",) if global_scales else E8M0 + FLOATS
        tensors.check(scale, dtypes, self._blocks(tensors, prefix, shape).grid)
        if not global_scales:
            return Format("MXFP4", ("mxfp4",), (codes, scale))
        tensors.check(global_scales[0], FLOATS, [], [1])
        return Format("NVFP4", ("nvfp4",), (codes, scale, global_scales[0]))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> ScaledFloat:
        name = f"{prefix}.{self.codes}"
        codes = in_bands(rows, len(columns), torch.uint8, lambda band: NIBBLES.read_rows(tensors, name, band, columns))
        scales = self._blocks(tensors, prefix, shape).window(rows, columns).scales(tensors, scale_name(tensors, prefix))
        factors = None
        for name in tensors.present(prefix, GLOBAL_SCALES):
            factor = tensors.read(name).float()
            factors = scales.with_factors(finite(name, 1 / factor if name.endswith(GLOBAL_SCALES[0]) else factor))
        return ScaledFloat(codes, scales, "e2m1", factors=factors)

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> Blocks:
        if not tensors.present(prefix, GLOBAL_SCALES):
            return Blocks(shape, MX_BLOCK)
        declared = Blocks(shape, (1, self.scheme.group_size or _NVFP4_GROUP))
        fits = declared.grid == tensors.header(scale_name(tensors, prefix)).shape
        return declared if fits else Blocks(shape, (1, _NVFP4_GROUP))
