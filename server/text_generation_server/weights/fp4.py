"""The loader for FP4 (E2M1) weights, which are packed two to a byte along the inputs.

MXFP4 has a power-of-two scale for each 32 inputs. NVFP4 has an E4M3 scale for each 16, and a global scale.
"""

from dataclasses import dataclass

from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.layouts import ScaledFloat, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing
from text_generation_server.weights.scales import E8M0, MX_BLOCK, ScaleBlocks, check_finite, scale_name
from text_generation_server.weights.tensors import Tensors

NIBBLES = Packing(4, word_bits=8)

# compressed-tensors' global scale divides the group scales, and ModelOpt's multiplies them.
_GLOBAL_DIVISOR = "weight_global_scale"
_GLOBAL_MULTIPLIER = "weight_scale_2"
GLOBAL_SCALES = (_GLOBAL_DIVISOR, _GLOBAL_MULTIPLIER)

_NVFP4_GROUP_SIZE = 16


@dataclass(frozen=True)
class Fp4Loader(WeightsLoader):
    """The loader for a layer in MXFP4 or NVFP4. It is NVFP4 if it has a global scale."""

    scheme: LayerScheme
    # The codes are in the tensor `weight` or `weight_packed`.
    codes_suffix: str

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        num_outputs, num_inputs = shape
        codes = f"{prefix}.{self.codes_suffix}"
        scale = scale_name(tensors, prefix)
        tensors.check(codes, ["U8", "I8"], [num_outputs, NIBBLES.num_words(num_inputs)])
        grid = self._blocks(tensors, prefix, shape).grid

        if global_scales := tensors.present(prefix, GLOBAL_SCALES):
            global_scale = global_scales[0]
            tensors.check(scale, ["F8_E4M3"], grid)
            tensors.check(global_scale, FLOATS, [], [1])
            return LayerFormat("NVFP4", FormatFamily.NVFP4.aliases(), (codes, scale, global_scale))

        if tensors.header(scale).dtype == "F8_E4M3":
            names = " or ".join(f"{prefix}.{suffix}" for suffix in GLOBAL_SCALES)
            raise StartupError(f"{prefix} is NVFP4 but has no global scale: the checkpoint has no tensor {names}")
        tensors.check(scale, E8M0 + FLOATS, grid)
        return LayerFormat("MXFP4", FormatFamily.MXFP4.aliases(), (codes, scale))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> BitPacked:
        codes = NIBBLES.read_rows(tensors, f"{prefix}.{self.codes_suffix}", rows, columns)
        region = self._blocks(tensors, prefix, shape).region(rows, columns)
        scales = region.read_scales(tensors, scale_name(tensors, prefix))
        factors = None
        for name in tensors.present(prefix, GLOBAL_SCALES):
            global_scale = tensors.read(name).float()
            factor = 1 / global_scale if name.endswith(_GLOBAL_DIVISOR) else global_scale
            factors = scales.with_factors(check_finite(name, factor))
        return BitPacked(ScaledFloat, {"codes": codes, "scales": scales, "encoding": "e2m1", "factors": factors})

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> ScaleBlocks:
        if not tensors.present(prefix, GLOBAL_SCALES):
            return ScaleBlocks(shape, MX_BLOCK)
        # In a checkpoint that mixes formats, the config's group size may be another layer's.
        declared = ScaleBlocks(shape, (1, self.scheme.group_size or _NVFP4_GROUP_SIZE))
        if declared.grid == tensors.header(scale_name(tensors, prefix)).shape:
            return declared
        return ScaleBlocks(shape, (1, _NVFP4_GROUP_SIZE))
