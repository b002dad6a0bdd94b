"""GPTQ: the transposed matrix, with codes packed along the inputs and zero points along the outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import Scheme
from text_generation_server.weights.integer import width_aliases
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.packing import Packing, in_bands
from text_generation_server.weights.scales import Blocks, Window, read_groups
from text_generation_server.weights.tensors import FLOATS, Tensors

# A word with a one in each field.
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqLoader(WeightsLoader):
    scheme: Scheme

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        packing = self._packing(tensors, prefix, shape)
        tensors.check(f"{prefix}.qweight", ["I32"], [packing.words(shape[1]), shape[0]])
        blocks = self._blocks(tensors, prefix, shape)
        tensors.check(f"{prefix}.qzeros", ["I32"], [blocks.grid[1], packing.words(shape[0])])
        act_order = "g_idx" in self.scheme.promised and blocks.grid[1] > 1
        if act_order or f"{prefix}.g_idx" in tensors:
            tensors.check(f"{prefix}.g_idx", ["I32", "I64"], shape[1:])
        return Format(
            f"GPTQ int{packing.bits}, {blocks}{', act-order' if act_order else ''}",
            ("gptq", "marlin", *width_aliases(packing.bits)),
            tensors.present(prefix, ["qweight", "qzeros", "scales", "g_idx"]),
        )

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        packing, blocks = self._packing(tensors, prefix, shape), self._blocks(tensors, prefix, shape)
        window = blocks.window(rows, columns, read_groups(tensors, f"{prefix}.g_idx", blocks.grid[1]))

        def read_band(band: range) -> Tensor:
            return packing.centre(packing.read_columns(tensors, f"{prefix}.qweight", band, columns))

        return GroupedInteger(
            in_bands(rows, len(columns), torch.int8, read_band),
            window.scales(tensors, f"{prefix}.scales", transposed=True),
            window.zeros(packing.centre(self._read_zeros(tensors, prefix, packing, window)).T),
        )

    def _read_zeros(self, tensors: Tensors, prefix: str, packing: Packing, window: Window) -> Tensor:
        words = tensors.read(f"{prefix}.qzeros", window.groups, packing.span(window.rows))
        if not self.scheme.zeros_less_one:
            return packing.unpack(words, window.rows)
        if packing.bits in _ONES:
            # The writer subtracted from whole words, so a zero point of 0 borrowed from its neighbour.
            return packing.unpack(words + _ONES[packing.bits], window.rows)
        return (packing.unpack(words, window.rows) + 1) % (1 << packing.bits)

    def _packing(self, tensors: Tensors, prefix: str, shape: Shape) -> Packing:
        stored = tensors.header(f"{prefix}.qweight").shape[:1]
        candidates = [Packing(bits) for bits in (self.scheme.bits, 4, 8, 3, 2) if bits in (2, 3, 4, 8)]
        return next((packing for packing in candidates if (packing.words(shape[1]),) == stored), candidates[0])

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> Blocks:
        name, size = f"{prefix}.scales", self.scheme.group_size
        stored = tensors.header(name).shape
        if f"{prefix}.g_idx" in tensors and stored and stored[0] not in (0, math.ceil(shape[1] / (size or shape[1]))):
            # The index places every input, so any size that gives this many groups will do.
            size = math.ceil(shape[1] / stored[0])
        return Blocks.of_groups(tensors, name, FLOATS, shape, size)


def skip_zero_biases(tensors: Tensors) -> None:
    """AutoGPTQ saves a bias of zeros for a layer that has none. For use once the model has read those that it has."""
    tensors.skipped.update(zero_biases(tensors, tensors.unused))


def zero_biases(tensors: Tensors, spare: Iterable[str]) -> list[str]:
    """Those of `spare`, tensors that the model has no use for, that are a GPTQ layer's bias. Each must be zero."""
    names = [name for name in spare if name.endswith(".bias") and f"{name.removesuffix('.bias')}.qweight" in tensors]
    for name in names:
        if tensors.read(name).any():
            raise StartupError(f"Tensor {name} is not all zeros, but config.json gives that layer no bias")
    return names
