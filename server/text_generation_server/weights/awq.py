"""The loader for AWQ's GEMM format.

qweight  int32 [inputs, outputs / 8]   4-bit codes, packed and interleaved along the outputs
qzeros   int32 [groups, outputs / 8]   4-bit zero points, packed in the same way
scales   float [groups, outputs]
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing, read_in_slabs, round_down, round_up
from text_generation_server.weights.scales import ScaleBlocks
from text_generation_server.weights.tensors import FLOATS, Tensors

_PACKING = Packing(4)
_CODES_PER_WORD = 8
# Output i of a word's eight is stored in this nibble.
_NIBBLE_OF_OUTPUT = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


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

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        def read_slab(slab: range) -> Tensor:
            return _read_interleaved(tensors, f"{prefix}.qweight", slab, columns)

        region = self._blocks(tensors, prefix, shape).region(rows, columns)
        return GroupedInteger(
            codes=read_in_slabs(rows, len(columns), torch.int8, read_slab),
            scales=region.read_scales(tensors, f"{prefix}.scales", transposed=True),
            zeros=region.zeros_grid(_read_interleaved(tensors, f"{prefix}.qzeros", rows, region.groups)),
        )

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> ScaleBlocks:
        return ScaleBlocks.from_transposed_scale(tensors, f"{prefix}.scales", FLOATS, shape, self.scheme.group_size)


def _read_interleaved(tensors: Tensors, name: str, outputs: range, stored_rows: range) -> Tensor:
    """Returns the signed codes [`outputs`, `stored_rows`] of `qweight` or `qzeros`."""
    # An output can be anywhere in its word, so whole words are read.
    aligned = range(round_down(outputs.start, _CODES_PER_WORD), round_up(outputs.stop, _CODES_PER_WORD))
    interleaved = _PACKING.to_signed(_PACKING.read_rows(tensors, name, stored_rows, aligned)).T.contiguous()
    wanted = torch.arange(outputs.start, outputs.stop) - aligned.start
    index_in_word = wanted % _CODES_PER_WORD
    return interleaved.index_select(0, wanted - index_in_word + _NIBBLE_OF_OUTPUT[index_in_word])
