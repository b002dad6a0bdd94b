"""Weight packing for the cpu back end: from a `Layout` to the native kernels' packed matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.layouts import Dense, GroupedInteger, Layout, ScaledFloat, Stacked


class CpuMatrix(NamedTuple):
    """A packed weight matrix. A `Stacked` layout has several parts, whose outputs lie end to end."""

    parts: list[_native.PackedMatrix]
    num_outputs: int
    num_inputs: int

    @property
    def whole(self) -> _native.PackedMatrix:
        """The only part of a matrix that is not `Stacked`."""
        (part,) = self.parts
        return part


class SplitKMatrix(NamedTuple):
    """A packed weight matrix for a split-K GEMM, cut into slices along its inputs."""

    slices: list[_native.PackedMatrix]
    num_outputs: int


def pack(engine: _native.Engine, weight: Layout, bias: Tensor | None = None, is_embedding: bool = False) -> CpuMatrix:
    """Packs a weight for GEMM. An embedding keeps its FP8 codes, so that its rows can be read exactly."""
    parts = _pack_parts(engine, weight.to(torch.device("cpu")), bias, is_embedding)
    return CpuMatrix(parts, *weight.shape)


def _pack_parts(
    engine: _native.Engine, weight: Layout, bias: Tensor | None, is_embedding: bool = False
) -> list[_native.PackedMatrix]:
    """Packs each part of a `Stacked` layout, or any other layout as one part."""
    if isinstance(weight, Stacked):
        sizes = [part.shape[0] for part in weight.parts]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        packed_parts = []
        for part, part_bias in zip(weight.parts, biases, strict=True):
            packed_parts += _pack_parts(engine, part, part_bias)
        return packed_parts

    bias_values = None if bias is None else bias.tolist()
    if isinstance(weight, Dense):
        return [engine.pack_dense(weight.values, bias_values)]
    assert isinstance(weight, ScaledFloat | GroupedInteger)
    zeros = weight.zeros if isinstance(weight, GroupedInteger) else None
    packed = engine.pack_quantized(
        encoding=weight.encoding if isinstance(weight, ScaledFloat) else "integer",
        codes=weight.codes.view(torch.uint8),
        groups=weight.scales.columns.view(torch.uint32),
        scales=weight.scales.by_row(),
        factors=None if weight.factors is None else weight.factors.values[0].tolist(),
        zeros=None if zeros is None else zeros.values[zeros.rows],
        is_embedding=is_embedding,
        bias=bias_values,
    )
    return [packed]
