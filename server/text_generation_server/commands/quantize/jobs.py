"""The three things that can happen to a source's tensors. Each works on a slab of rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from text_generation_kernels.layouts import Layout, Quantized
from text_generation_server.commands.quantize.layer_encoding import Recipe
from text_generation_server.commands.quantize.safetensors_writer import Spec, TensorFile
from text_generation_server.model_loader.dry_run import Matrix
from text_generation_server.weights.loader import WeightsLoader
from text_generation_server.weights.quantize.blocks import BlockQuantizer, finite_peak
from text_generation_server.weights.tensors import FLOATS, Tensors

# Weights in a slab. This bounds the memory, whatever the size of a matrix.
_SLAB = 1 << 21
# FP4's largest value times that of its E4M3 scale.
_NVFP4_RANGE = 6 * 448
_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass
class Loss:
    """How far a written layer is from the source's."""

    layer: str
    squared_error: float = 0
    squared_weights: float = 0

    def add(self, weight: Tensor, written: Tensor, scale: float = 1) -> None:
        """Both tensors are `scale` times the true weights."""
        self.squared_error += (float(torch.linalg.vector_norm(written - weight)) / scale) ** 2
        self.squared_weights += (float(torch.linalg.vector_norm(weight)) / scale) ** 2

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_weights else 0


class Reader(NamedTuple):
    tensors: Tensors
    loader: WeightsLoader

    def slabs(self, matrix: Matrix, unit: int = 1) -> Iterator[Layout]:
        outputs, inputs = matrix.shape
        for rows in _slabs(outputs, inputs, unit):
            yield self.loader.read(self.tensors, matrix.prefix, matrix.shape, rows, range(inputs))

    def peak(self, matrix: Matrix) -> float:
        return max(finite_peak(slab.dequantize(), _weight_name(matrix)) for slab in self.slabs(matrix))


class Job(Protocol):
    @property
    def specs(self) -> dict[str, Spec]:
        """The tensors that `run` fills."""

    def run(self, reader: Reader, file: TensorFile) -> Loss | None: ...


@dataclass(frozen=True)
class Copy:
    name: str
    spec: Spec

    @property
    def specs(self) -> dict[str, Spec]:
        return {self.name: self.spec}

    def run(self, reader: Reader, file: TensorFile) -> None:
        shape = self.spec.shape
        if 0 in shape:
            return
        for cut in [(rows,) for rows in _slabs(shape[0], math.prod(shape[1:]))] if shape else [()]:
            piece = reader.tensors.read(self.name, *cut)
            if self.spec.dtype in FLOATS:
                finite_peak(piece, self.name)
            file.append(self.name, piece)


@dataclass(frozen=True)
class Decode:
    """For a quantised layer that is to be left alone: the written config could not describe its old format."""

    matrix: Matrix
    dtype: str

    @property
    def specs(self) -> dict[str, Spec]:
        return {f"{self.matrix.prefix}.weight": Spec(self.dtype, self.matrix.shape)}

    def run(self, reader: Reader, file: TensorFile) -> Loss:
        loss = Loss(self.matrix.prefix)
        for slab in reader.slabs(self.matrix):
            weight = slab.dequantize().float()
            rounded = weight.to(_FLOAT_DTYPES[self.dtype])
            finite_peak(rounded, _weight_name(self.matrix))
            loss.add(weight, rounded)
            file.append(f"{self.matrix.prefix}.weight", rounded)
        return loss


@dataclass(frozen=True)
class Quantize:
    matrix: Matrix
    recipe: Recipe
    # The layers that engines multiply as one with this, itself included. They must agree on a global scale.
    fused: tuple[Matrix, ...]

    @property
    def specs(self) -> dict[str, Spec]:
        return {f"{self.matrix.prefix}.{name}": spec for name, spec in self.recipe.specs(self.matrix.shape).items()}

    def run(self, reader: Reader, file: TensorFile) -> Loss:
        matrix, quantizer = self.matrix, self.recipe.quantizer
        scale = _global_scale(max(map(reader.peak, self.fused))) if self.recipe.has_global_scale else 1
        loss = Loss(matrix.prefix)
        for slab in reader.slabs(matrix, quantizer.block[0]):
            weight = slab.dequantize().float() * scale
            finite_peak(weight, _weight_name(matrix))
            quantized = _without_loss(quantizer, slab, weight) or quantizer.quantize(weight)
            loss.add(weight, quantized.dequantize(), scale)
            self._append(file, self.recipe.pack_rows(quantized))
        self._append(file, self.recipe.pack_constants(matrix.shape, scale))
        return loss

    def _append(self, file: TensorFile, pieces: dict[str, Tensor]) -> None:
        for name, piece in pieces.items():
            file.append(f"{self.matrix.prefix}.{name}", piece)


def _without_loss(quantizer: BlockQuantizer, source: Layout, weight: Tensor) -> Quantized | None:
    """The weights under the source's own scales, if that changes none of them. Codes of one type then stay the same."""
    if not isinstance(source, Quantized):
        return None
    rows, columns = quantizer.block
    scales = source.scales.by_row()[::rows, source.scales.columns[::columns]]
    kept = quantizer.quantize(weight, scales)
    return kept if torch.equal(kept.dequantize(), weight) else None


def _global_scale(peak: float) -> float:
    """A power of two, so that readers agree to the bit whether they divide by it or multiply by its reciprocal."""
    return 2.0 ** min(math.floor(math.log2(_NVFP4_RANGE / peak)), 64) if peak else 1.0


def _slabs(rows: int, width: int, unit: int = 1) -> Iterator[range]:
    step = unit * math.ceil(_SLAB / (unit * width))
    return (range(top, min(top + step, rows)) for top in range(0, rows, step))


def _weight_name(matrix: Matrix) -> str:
    """A fault in a quantised layer may be in any of its tensors."""
    return " or ".join(matrix.format.tensors)
