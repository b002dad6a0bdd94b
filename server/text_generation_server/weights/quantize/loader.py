"""Quantising at load time. Each matrix is quantised as it is read, so the unquantised model is never in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import round_down, round_up
from text_generation_server.weights.quantize.blocks import BlockQuantizer, finite_absmax
from text_generation_server.weights.tensors import Tensors


@dataclass(frozen=True)
class QuantizingLoader(WeightsLoader):
    """A loader that quantises what `source` reads."""

    source: WeightsLoader
    quantizer: BlockQuantizer
    # The device that does the rounding and holds the result. None means the CPU.
    device: torch.device | None = None
    # The back end's own, faster form of the quantiser, if it has one. It takes the weight, the codes and the scales.
    native: Callable[[Tensor, Tensor, Tensor], bool] | None = None

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        return self.source.describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        # A block that a shard's edge cuts through is quantised whole, so every world size gives the same model.
        num_outputs, num_inputs = shape
        block_rows, block_columns = self.quantizer.block
        aligned_rows = _align_to_blocks(rows, block_rows, num_outputs)
        aligned_columns = _align_to_blocks(columns, block_columns, num_inputs)

        weight = self.source.read(tensors, prefix, shape, aligned_rows, aligned_columns).dequantize().to(self.device)
        quantized = self.quantizer.quantize_natively(weight, self.native) if self.native else None
        if quantized is None:
            # Only the check for NaN and infinity is wanted here.
            finite_absmax(weight, tensors.label(f"{prefix}.weight"))
            quantized = self.quantizer.quantize(weight)
        if (rows, columns) != (aligned_rows, aligned_columns):
            quantized = quantized.cut(_relative_to(rows, aligned_rows), _relative_to(columns, aligned_columns))
        return quantized.to(self.device) if self.device else quantized


def _align_to_blocks(indices: range, block_size: int, axis_size: int) -> range:
    return range(round_down(indices.start, block_size), min(round_up(indices.stop, block_size), axis_size))


def _relative_to(inner: range, outer: range) -> range:
    return range(inner.start - outer.start, inner.stop - outer.start)
