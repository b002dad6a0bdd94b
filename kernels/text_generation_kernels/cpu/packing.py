"""Weight packing for the cpu back end: from a `Layout` to the native kernels' packed matrices."""

from typing import NamedTuple

from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.cpu.unpacked import QuantizedMatrix
from text_generation_kernels.layouts import Dense, Layout, Quantized, Stacked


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
    parts = _pack_parts(engine, weight, bias, is_embedding)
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
        return [engine.pack_dense(weight.values.contiguous(), bias_values)]
    assert isinstance(weight, Quantized | BitPacked)
    packed = engine.pack_quantized(QuantizedMatrix.of(weight, is_embedding), bias_values)
    if not packed.has_finite_scales:
        # Scales that were still packed have not been checked yet. This raises their loader's error.
        weight.unpack()
    return [packed]
