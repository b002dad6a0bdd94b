"""The tensors that a quantised layer is written as. Checkpoints outlive releases, so none of their bytes may change."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from text_generation_kernels.layouts import Quantized, Shape
from text_generation_server.checkpoint.safetensors_headers import DTYPE_BITS
from text_generation_server.commands.quantize.options import Activations, Dialect, Scheme, Target
from text_generation_server.commands.quantize.safetensors_writer import TensorSpec
from text_generation_server.weights.quantize import blocks

# These are the values of `format` in a compressed-tensors config.
CompressionFormat = Literal[
    "float-quantized",
    "int-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
]

# The safetensors dtype of the tensor that holds the codes. One element may pack several of them.
_CODES_DTYPES: dict[CompressionFormat, str] = {
    "float-quantized": "F8_E4M3",
    "int-quantized": "I8",
    "pack-quantized": "I32",
    "mxfp8-quantized": "F8_E4M3",
    "mxfp4-pack-quantized": "U8",
    "nvfp4-pack-quantized": "U8",
}
_SCALE_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "U8",
}


@dataclass(frozen=True)
class LayerEncoding:
    """The quantiser of a layer, and the packing of its codes and scales into tensors.

    The methods name each tensor by its suffix, which follows the layer's name.
    """

    quantizer: blocks.BlockQuantizer
    code_type: Literal["int", "float"]
    bits: int
    compression_format: CompressionFormat
    scale_suffix: str = "weight_scale"

    @property
    def group_size(self) -> int | None:
        """The number of inputs that share a scale, or None if the scales are for whole rows or for 2-D blocks.

        Readers insist on whole groups, whereas a matrix may end in a short 2-D block.
        """
        block_rows, block_columns = self.quantizer.block
        return block_columns if block_rows == 1 and self.quantizer.block != blocks.WHOLE_ROW else None

    @property
    def has_global_scale(self) -> bool:
        return self.compression_format == "nvfp4-pack-quantized"

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        """Returns the tensors of a layer of this shape, in the order in which they are laid out."""
        out_features, in_features = shape
        codes_dtype = _CODES_DTYPES[self.compression_format]
        elements_per_row = in_features * self.bits // DTYPE_BITS[codes_dtype]
        specs = {
            self._codes_suffix: TensorSpec(codes_dtype, (out_features, elements_per_row)),
            self.scale_suffix: TensorSpec(_SCALE_DTYPES[self.quantizer.scale_dtype], self.quantizer.grid_shape(shape)),
        }
        if self.compression_format == "pack-quantized":
            specs["weight_shape"] = TensorSpec("I64", (2,))
        if self.has_global_scale:
            specs["weight_global_scale"] = TensorSpec("F32", (1,))
        return specs

    def pack_rows(self, rows: Quantized) -> dict[str, Tensor]:
        """Returns the codes and scales to append for a slice of rows, which must start at a block's boundary."""
        codes = rows.codes.view(torch.uint8)
        if self.compression_format == "pack-quantized":
            # Adding 2^(bits − 1), modulo 256, turns two's complement into offset binary.
            codes = codes + 2 ** (self.bits - 1)
        if self.bits == 4:
            low_nibbles = codes[:, 0::2]
            high_nibbles = codes[:, 1::2]
            codes = low_nibbles | (high_nibbles << 4)
        return {self._codes_suffix: codes, self.scale_suffix: rows.scales.values}

    def pack_constants(self, shape: Shape, global_scale: float) -> dict[str, Tensor]:
        """Returns the tensors that describe the layer as a whole."""
        if self.compression_format == "pack-quantized":
            return {"weight_shape": torch.tensor(shape)}
        if self.has_global_scale:
            return {"weight_global_scale": torch.tensor([global_scale])}
        return {}

    @property
    def _codes_suffix(self) -> str:
        return "weight_packed" if self.compression_format.endswith("pack-quantized") else "weight"


_ENCODINGS = {
    Scheme.FP8_BLOCK: LayerEncoding(blocks.FP8_BLOCKS, "float", 8, "float-quantized"),
    Scheme.FP8_DYNAMIC: LayerEncoding(blocks.FP8_ROWS, "float", 8, "float-quantized"),
    Scheme.INT8: LayerEncoding(blocks.INT8_GROUPS, "int", 8, "pack-quantized"),
    Scheme.INT4: LayerEncoding(blocks.INT4_GROUPS, "int", 4, "pack-quantized"),
    Scheme.MXFP8: LayerEncoding(blocks.MXFP8, "float", 8, "mxfp8-quantized"),
    Scheme.MXFP4: LayerEncoding(blocks.MXFP4, "float", 4, "mxfp4-pack-quantized"),
    Scheme.NVFP4: LayerEncoding(blocks.NVFP4, "float", 4, "nvfp4-pack-quantized"),
}


def encoding_for(target: Target) -> LayerEncoding:
    if target.dialect is Dialect.NATIVE:
        return replace(_ENCODINGS[target.scheme], scale_suffix="weight_scale_inv")
    if target.scheme is Scheme.INT8 and target.activations is Activations.TOKEN:
        # W8A8 kernels scale an integer sum over a whole row, so they cannot take groups.
        return LayerEncoding(blocks.INT8_ROWS, "int", 8, "int-quantized")
    return _ENCODINGS[target.scheme]
