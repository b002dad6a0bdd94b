"""AWQ's GEMM layout: the transposed matrix, with 4-bit codes and zero points interleaved along the outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.weights.declared.scheme import Scheme
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.packing import Packing, in_bands
from text_generation_server.weights.scales import Blocks
from text_generation_server.weights.tensors import FLOATS, Tensors

_PACKING = Packing(4)
# Where in its word each of eight outputs lies.
_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


@dataclass(frozen=True)
class AwqLoader(WeightsLoader):
    scheme: Scheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        words = _PACKING.words(shape[0])
        tensors.check(f"{prefix}.qweight", ["I32"], [shape[1], words])
        blocks = self._blocks(tensors, prefix, shape)
        tensors.check(f"{prefix}.qzeros", ["I32"], [blocks.grid[1], words])
        names = tensors.present(prefix, ["qweight", "qzeros", "scales"])
        return Format(f"AWQ int4, {blocks}", ("awq", "marlin", "int4"), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        window = self._blocks(tensors, prefix, shape).window(rows, columns)
        return GroupedInteger(
            in_bands(rows, len(columns), torch.int8, lambda band: _read(tensors, f"{prefix}.qweight", band, columns)),
            window.scales(tensors, f"{prefix}.scales", transposed=True),
            window.zeros(_read(tensors, f"{prefix}.qzeros", rows, window.groups)),
        )

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> Blocks:
        return Blocks.of_groups(tensors, f"{prefix}.scales", FLOATS, shape, self.scheme.group_size)


def _read(tensors: Tensors, name: str, outputs: range, stored_rows: range) -> Tensor:
    """[`outputs`, `stored_rows`], centred."""
    whole_words = range(outputs.start - outputs.start % 8, outputs.stop + -outputs.stop % 8)
    interleaved = _PACKING.centre(_PACKING.read_rows(tensors, name, stored_rows, whole_words)).T.contiguous()
    wanted = torch.arange(outputs.start, outputs.stop) - whole_words.start
    return interleaved.index_select(0, wanted - wanted % 8 + _PLACES[wanted % 8])
