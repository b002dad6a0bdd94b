"""The loader for AWQ's GEMM format.

qweight  int32 [inputs, outputs / 8]   4-bit codes, packed and interleaved along the outputs
qzeros   int32 [groups, outputs / 8]   4-bit zero points, packed in the same way
scales   float [groups, outputs]
"""

from dataclasses import dataclass

from torch.nn import functional

from text_generation_kernels.bit_fields import PackedValues
from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing
from text_generation_server.weights.scales import ScaleBlocks
from text_generation_server.weights.tensors import Tensors

_PACKING = Packing(4, is_signed=True)
_CODES_PER_WORD = 8
# Nibble i of a word has this one of its eight outputs.
_OUTPUT_OF_NIBBLE = 0, 2, 4, 6, 1, 3, 5, 7
# The distances, in rows and in nibbles, at which codes are swapped, and the nibbles of the lower row that move.
_SWAPS = (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)


@dataclass(frozen=True)
class AwqLoader(WeightsLoader):
    """The loader for a layer in AWQ int4."""

    scheme: LayerScheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        num_outputs, num_inputs = shape
        num_words = _PACKING.num_words(num_outputs)
        tensors.check(f"{prefix}.qweight", ["I32"], [num_inputs, num_words])
        blocks = self._blocks(tensors, prefix, shape)
        tensors.check(f"{prefix}.qzeros", ["I32"], [blocks.num_groups, num_words])
        names = tensors.present(prefix, ["qweight", "qzeros", "scales"])
        return LayerFormat(f"AWQ int4, {blocks}", FormatFamily.AWQ.aliases(), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> BitPacked:
        region = self._blocks(tensors, prefix, shape).region(rows, columns)
        codes = _read_transposed(tensors, f"{prefix}.qweight", rows, columns)
        scales = region.read_scales(tensors, f"{prefix}.scales", transposed=True)
        zeros = region.zeros_grid(_read_transposed(tensors, f"{prefix}.qzeros", rows, region.groups).unpack())
        return BitPacked(GroupedInteger, {"codes": codes, "scales": scales, "zeros": zeros})

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> ScaleBlocks:
        return ScaleBlocks.from_transposed_scale(tensors, f"{prefix}.scales", FLOATS, shape, self.scheme.group_size)


def _read_transposed(tensors: Tensors, name: str, outputs: range, stored_rows: range) -> PackedValues:
    """Returns the codes [`outputs`, `stored_rows`] of `qweight` or `qzeros`, packed along the rows as GPTQ's are."""
    stored = tensors.read(name, stored_rows, _PACKING.word_range(outputs))
    _, num_words = stored.shape
    if len(stored) % _CODES_PER_WORD:
        stored = functional.pad(stored, (0, 0, 0, -len(stored) % _CODES_PER_WORD))

    # The words of eight rows are a square of nibbles. Swapping quarters at three sizes transposes it, in place.
    for distance, mask in _SWAPS:
        upper, lower = stored.view(-1, 2, distance * num_words).unbind(1)
        difference = (upper >> 4 * distance).bitwise_xor_(lower).bitwise_and_(mask)
        lower.bitwise_xor_(difference)
        upper.bitwise_xor_(difference.bitwise_left_shift_(4 * distance))

    # Each row of a square now has one output.
    squares = stored.view(-1, _CODES_PER_WORD, num_words)
    words = stored.new_empty(len(squares), num_words * _CODES_PER_WORD)
    for row, output in enumerate(_OUTPUT_OF_NIBBLE):
        words[:, output::_CODES_PER_WORD] = squares[:, row]
    first = outputs.start % _CODES_PER_WORD
    return _PACKING.codes_in(words[:, first : first + len(outputs)].T, range(len(stored_rows)))
