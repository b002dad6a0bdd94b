"""The loader for the GPTQ format.

qweight  int32 [words for the inputs, outputs]   codes, packed along the inputs
qzeros   int32 [groups, words for the outputs]   zero points, packed along the outputs
scales   float [groups, outputs]
g_idx    int   [inputs]                          each input's group, which only act-order requires
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing
from text_generation_server.weights.scales import ScaleBlocks, ScaleRegion, read_group_index
from text_generation_server.weights.tensors import Tensors

# The most common come first.
_BIT_WIDTHS = (4, 8, 3, 2)
# For each bit width that divides a word, the word whose codes are all 1.
_WORD_OF_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqLoader(WeightsLoader):
    """The loader for a layer in GPTQ, with either the v1 or the v2 convention for zero points."""

    scheme: LayerScheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        num_outputs, num_inputs = shape
        packing = self._packing(tensors, prefix, num_inputs)
        tensors.check(f"{prefix}.qweight", ["I32"], [packing.num_words(num_inputs), num_outputs])
        blocks = self._blocks(tensors, prefix, shape)
        tensors.check(f"{prefix}.qzeros", ["I32"], [blocks.num_groups, packing.num_words(num_outputs)])
        act_order = "g_idx" in self.scheme.required_suffixes and blocks.num_groups > 1
        if act_order or f"{prefix}.g_idx" in tensors:
            tensors.check(f"{prefix}.g_idx", ["I32", "I64"], [num_inputs])
        return LayerFormat(
            name=f"GPTQ int{packing.bits}, {blocks}{', act-order' if act_order else ''}",
            aliases=FormatFamily.GPTQ.aliases(packing.bits),
            tensors=tensors.present(prefix, ["qweight", "qzeros", "scales", "g_idx"]),
        )

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> BitPacked:
        _, num_inputs = shape
        packing = self._packing(tensors, prefix, num_inputs)
        blocks = self._blocks(tensors, prefix, shape)
        region = blocks.region(rows, columns, read_group_index(tensors, f"{prefix}.g_idx", blocks.num_groups))
        codes = packing.read_columns(tensors, f"{prefix}.qweight", rows, columns)
        scales = region.read_scales(tensors, f"{prefix}.scales", transposed=True)
        zeros = region.zeros_grid(self._read_zeros(tensors, prefix, packing, region).T)
        return BitPacked(GroupedInteger, {"codes": codes, "scales": scales, "zeros": zeros})

    def _read_zeros(self, tensors: Tensors, prefix: str, packing: Packing, region: ScaleRegion) -> Tensor:
        """Returns the signed zero points, [groups, outputs]. The v1 convention stores each one minus 1."""
        words = tensors.read(f"{prefix}.qzeros", region.groups, packing.word_range(region.rows))
        if not self.scheme.zeros_minus_one:
            return packing.codes_in(words, region.rows).unpack()
        if packing.bits in _WORD_OF_ONES:
            # The writer subtracted from whole words, so a zero point of 0 borrowed from its neighbour.
            return packing.codes_in(words + _WORD_OF_ONES[packing.bits], region.rows).unpack()
        half_range = 1 << packing.bits - 1
        return (packing.codes_in(words, region.rows).unpack() + 1 + half_range) % (2 * half_range) - half_range

    def _packing(self, tensors: Tensors, prefix: str, num_inputs: int) -> Packing:
        """Finds the bit width from the length of `qweight`. The config's width breaks ties, and is the fallback."""
        stored_shape = tensors.header(f"{prefix}.qweight").shape
        candidates = [Packing(bits, is_signed=True) for bits in (self.scheme.bits, *_BIT_WIDTHS) if bits in _BIT_WIDTHS]
        for packing in candidates:
            if stored_shape[:1] == (packing.num_words(num_inputs),):
                return packing
        return candidates[0]

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> ScaleBlocks:
        _, num_inputs = shape
        name = f"{prefix}.scales"
        group_size = self.scheme.group_size
        stored_shape = tensors.header(name).shape
        num_stored_groups = stored_shape[0] if stored_shape else 0
        num_declared_groups = math.ceil(num_inputs / group_size) if group_size else 1
        if f"{prefix}.g_idx" in tensors and num_stored_groups not in (0, num_declared_groups):
            # `g_idx` assigns every input to its group, so any size that gives the stored number of groups will do.
            group_size = math.ceil(num_inputs / num_stored_groups)
        return ScaleBlocks.from_transposed_scale(tensors, name, FLOATS, shape, group_size)


def skip_zero_biases(tensors: Tensors) -> None:
    """Skips the biases of zeros that AutoGPTQ saves for layers with no bias. Call it after the model is built."""
    tensors.skipped.update(zero_biases(tensors, tensors.unused))


def zero_biases(tensors: Tensors, unused: Iterable[str]) -> list[str]:
    """Returns the biases of GPTQ layers among the `unused` tensors, and refuses any that is not all zeros."""
    names = [name for name in unused if name.endswith(".bias") and f"{name.removesuffix('.bias')}.qweight" in tensors]
    for name in names:
        if tensors.read(name).any():
            raise StartupError(f"Tensor {name} is not all zeros, but config.json gives that layer no bias")
    return names
