"""The loader for the matrices of a GGUF file, each of which may have any type."""

from dataclasses import replace

import torch
from torch import Tensor

from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.layouts import Dense, Grid, Layout, OffsetInteger, Quantized, Shape
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.weights.gguf.container import decode
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import round_down, round_up
from text_generation_server.weights.scales import check_finite
from text_generation_server.weights.tensors import Tensors

_WEIGHT_TYPES = tuple(name for name in BLOCK_SIZES if name != "I32")


class GgufLoader(WeightsLoader):
    """The loader for a `weight` in any GGUF type. An optional `scale` multiplies it, as NVFP4 and FP8 need."""

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        weight = f"{prefix}.weight"
        type_name = tensors.check(weight, _WEIGHT_TYPES, shape).dtype
        scales = tensors.present(prefix, ["scale"])
        for scale in scales:
            tensors.check(scale, FLOATS, [1])
        aliases = () if type_name in FLOATS and not scales else FormatFamily.GGUF.aliases()
        return LayerFormat(type_name, aliases, (weight, *scales))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        name = f"{prefix}.weight"
        type_name = tensors.header(name).dtype
        block_size = BLOCK_SIZES[type_name].weights
        blocks = range(round_down(columns.start, block_size), round_up(columns.stop, block_size))
        layout = decode(type_name, tensors.read(name, rows, blocks), tensors.label(name))
        for scale in tensors.present(prefix, ["scale"]):
            layout = _scaled(layout, check_finite(tensors.label(scale), tensors.read(scale).float()))
        if blocks != columns:
            layout = layout.cut(range(len(rows)), range(columns.start - blocks.start, columns.stop - blocks.start))
        return layout


def _scaled(layout: Layout, scale: Tensor) -> Layout:
    """Multiplies a matrix by a number. A quantised one keeps its codes and scales, and takes it as a factor."""
    if isinstance(layout, BitPacked) and not layout.fields.keys() & {"factors", "offsets"}:
        # This is NVFP4's case, in which every matrix has a scale. So its codes stay packed.
        scales = layout.fields["scales"]
        rows = torch.zeros(len(scales.values), dtype=torch.int32)
        shared = Grid(scale.expand(1, len(scales.values.columns)), rows, scales.columns)
        return replace(layout, fields={**layout.fields, "factors": shared})
    layout = layout.unpack()
    if not isinstance(layout, Quantized):
        return Dense(layout.dequantize().float() * scale)

    def factors(first_level: Grid, second_level: Grid | None) -> Grid:
        if second_level is None:
            return first_level.with_factors(scale)
        return replace(second_level, values=second_level.values.float() * scale)

    if isinstance(layout, OffsetInteger):
        layout = replace(layout, offset_factors=factors(layout.offsets, layout.offset_factors))
    return replace(layout, factors=factors(layout.scales, layout.factors))
