"""Quantising each matrix as it is read, so that the unquantised model is never in memory."""

from dataclasses import dataclass

import torch

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.quantize.blocks import BlockQuantizer, finite_peak
from text_generation_server.weights.tensors import Tensors


@dataclass(frozen=True)
class QuantizingLoader(WeightsLoader):
    source: WeightsLoader
    quantizer: BlockQuantizer
    # Where the rounding is done, and the result left, if that is not the CPU.
    device: torch.device | None = None

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        return self.source.describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        # A block that a cut passes through is quantised whole, so every shard count gives the same model.
        all_rows, all_columns = map(_whole_blocks, (rows, columns), self.quantizer.block, shape)
        weight = self.source.read(tensors, prefix, shape, all_rows, all_columns).dequantize().to(self.device)
        finite_peak(weight, f"{prefix}.weight")
        own = self.quantizer.quantize(weight).cut(_within(rows, all_rows), _within(columns, all_columns))
        return own.to(self.device) if self.device else own


def _whole_blocks(indices: range, block: int, size: int) -> range:
    return range(indices.start - indices.start % block, min(indices.stop + -indices.stop % block, size))


def _within(inner: range, outer: range) -> range:
    return range(inner.start - outer.start, inner.stop - outer.start)
