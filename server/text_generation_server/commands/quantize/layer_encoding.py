"""The tensors that a quantised layer is stored as. Checkpoints outlive releases, so none of this may change."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from text_generation_kernels.layouts import Quantized, Shape
from text_generation_server.commands.quantize.options import Activations, Dialect, Scheme, Target
from text_generation_server.commands.quantize.safetensors_writer import Spec
from text_generation_server.weights.quantize import blocks

# compressed-tensors' own names.
Storage = Literal[
    "float-quantized",
    "int-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
]

# The dtype that holds the codes, and its bits.
_WORDS: dict[Storage, tuple[str, int]] = {
    "float-quantized": ("F8_E4M3", 8),
    "int-quantized": ("I8", 8),
    "pack-quantized": ("I32", 32),
    "mxfp8-quantized": ("F8_E4M3", 8),
    "mxfp4-pack-quantized": ("U8", 8),
    "nvfp4-pack-quantized": ("U8", 8),
}
_SCALE_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "U8",
}


@dataclass(frozen=True)
class Recipe:
    """Tensors are named by what follows the layer's name."""

    quantizer: blocks.BlockQuantizer
    type: Literal["int", "float"]
    bits: int
    storage: Storage
    scale_name: str = "weight_scale"

    @property
    def group(self) -> int | None:
        """The inputs that share a scale, where readers insist on whole groups. FP8's last blocks may be short."""
        block = self.quantizer.block
        return block[1] if block[0] == 1 and block != blocks.WHOLE_ROW else None

    @property
    def has_global_scale(self) -> bool:
        return self.storage == "nvfp4-pack-quantized"

    def specs(self, shape: Shape) -> dict[str, Spec]:
        word, word_bits = _WORDS[self.storage]
        return {
            self._codes_name: Spec(word, (shape[0], shape[1] * self.bits // word_bits)),
            self.scale_name: Spec(_SCALE_DTYPES[self.quantizer.scale_dtype], self.quantizer.grid_shape(shape)),
            **({"weight_shape": Spec("I64", (2,))} if self.storage == "pack-quantized" else {}),
            **({"weight_global_scale": Spec("F32", (1,))} if self.has_global_scale else {}),
        }

    def pack_rows(self, rows: Quantized) -> dict[str, Tensor]:
        """The bytes that some whole blocks of rows add to the layer's tensors."""
        codes = rows.codes.view(torch.uint8)
        if self.storage == "pack-quantized":
            # From two's complement to offset binary: the sum wraps.
            codes = codes + (1 << self.bits - 1)
        if self.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        return {self._codes_name: codes, self.scale_name: rows.scales.values}

    def pack_constants(self, shape: Shape, global_scale: float) -> dict[str, Tensor]:
        """The tensors that describe the layer as a whole."""
        if self.storage == "pack-quantized":
            return {"weight_shape": torch.tensor(shape)}
        return {"weight_global_scale": torch.tensor([global_scale])} if self.has_global_scale else {}

    @property
    def _codes_name(self) -> str:
        return "weight_packed" if self.storage.endswith("pack-quantized") else "weight"


_RECIPES = {
    Scheme.FP8_BLOCK: Recipe(blocks.FP8_BLOCKS, "float", 8, "float-quantized"),
    Scheme.FP8_DYNAMIC: Recipe(blocks.FP8_ROWS, "float", 8, "float-quantized"),
    Scheme.INT8: Recipe(blocks.INT8_GROUPS, "int", 8, "pack-quantized"),
    Scheme.INT4: Recipe(blocks.INT4_GROUPS, "int", 4, "pack-quantized"),
    Scheme.MXFP8: Recipe(blocks.MXFP8, "float", 8, "mxfp8-quantized"),
    Scheme.MXFP4: Recipe(blocks.MXFP4, "float", 4, "mxfp4-pack-quantized"),
    Scheme.NVFP4: Recipe(blocks.NVFP4, "float", 4, "nvfp4-pack-quantized"),
}


def recipe_for(target: Target) -> Recipe:
    if target.dialect is Dialect.NATIVE:
        return replace(_RECIPES[target.scheme], scale_name="weight_scale_inv")
    if (target.scheme, target.activations) == (Scheme.INT8, Activations.TOKEN):
        # Integer products are scaled after the sum over a whole row, so W8A8 kernels take no groups.
        return Recipe(blocks.INT8_ROWS, "int", 8, "int-quantized")
    return _RECIPES[target.scheme]
