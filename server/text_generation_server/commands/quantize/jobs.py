"""The jobs of a conversion: copy a tensor, dequantise a layer, or quantise one.

Each job streams its tensors a slice of rows at a time, which bounds its memory whatever the size of the matrix.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from text_generation_kernels.layouts import Grid, Layout, Quantized
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.commands.quantize.layer_encoding import LayerEncoding
from text_generation_server.commands.quantize.safetensors_writer import SafetensorsWriter, TensorSpec, total_bytes
from text_generation_server.model_loader.dry_run import MatrixInfo
from text_generation_server.weights.loader import WeightsLoader
from text_generation_server.weights.quantize.blocks import finite_absmax
from text_generation_server.weights.tensors import Tensors

_WEIGHTS_PER_SLICE = 1 << 21
# The largest weight that NVFP4 can hold is FP4's largest value times that of its E4M3 scale.
_NVFP4_MAX = 6 * 448
_MAX_GLOBAL_SCALE_EXPONENT = 64
_TORCH_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass
class ErrorStats:
    """The rounding error of a written layer against the source's, accumulated over its slices."""

    layer: str
    sum_squared_errors: float = 0
    sum_squared_weights: float = 0

    def add(self, weight: Tensor, written: Tensor, scale: float = 1) -> None:
        """Adds one slice. Both tensors are `scale` times the true weights."""
        self.sum_squared_errors += (float(torch.linalg.vector_norm(written - weight)) / scale) ** 2
        self.sum_squared_weights += (float(torch.linalg.vector_norm(weight)) / scale) ** 2

    @property
    def relative_rms(self) -> float:
        """‖written − weight‖ / ‖weight‖."""
        return math.sqrt(self.sum_squared_errors / self.sum_squared_weights) if self.sum_squared_weights else 0


@dataclass(frozen=True)
class SliceReader:
    """A reader of the source's matrices, a slice of rows at a time."""

    tensors: Tensors
    loader: WeightsLoader

    def slices(self, matrix: MatrixInfo, row_multiple: int = 1) -> Iterator[Layout]:
        """Yields the matrix from top to bottom. Every slice but the last has a multiple of `row_multiple` rows."""
        num_rows, num_columns = matrix.shape
        for rows in _row_ranges(num_rows, num_columns, row_multiple):
            yield self.loader.read(self.tensors, matrix.prefix, matrix.shape, rows, range(num_columns)).unpack()

    def absmax(self, matrix: MatrixInfo) -> float:
        return max(finite_absmax(layout.dequantize(), self.label(matrix)) for layout in self.slices(matrix))

    def label(self, matrix: MatrixInfo) -> str:
        """Names all of a layer's tensors for an error message, since a NaN in its weights may come from any of them."""
        return " or ".join(map(self.tensors.label, matrix.format.tensors))


class Job(Protocol):
    """A unit of work that writes some of the output's tensors."""

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The tensors that `run` writes, by name."""

    def run(self, reader: SliceReader, writer: SafetensorsWriter) -> ErrorStats | None:
        """Writes the tensors, and returns the rounding error if the job can cause any."""


def output_bytes(jobs: Iterable[Job]) -> int:
    return sum(total_bytes(job.specs.values()) for job in jobs)


@dataclass(frozen=True)
class CopyJob:
    """A job that copies one tensor unchanged."""

    name: str
    spec: TensorSpec

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {self.name: self.spec}

    def run(self, reader: SliceReader, writer: SafetensorsWriter) -> None:
        for values in self._read_slices(reader.tensors):
            if self.spec.dtype in FLOATS:
                finite_absmax(values, reader.tensors.label(self.name))  # This refuses NaN and infinity.
            writer.append(self.name, values)

    def _read_slices(self, tensors: Tensors) -> Iterator[Tensor]:
        if self.spec.shape == ():
            yield tensors.read(self.name)
        elif math.prod(self.spec.shape) > 0:
            num_rows, *row_shape = self.spec.shape
            for rows in _row_ranges(num_rows, math.prod(row_shape)):
                yield tensors.read(self.name, rows)


@dataclass(frozen=True)
class DequantizeJob:
    """A job that writes a quantised layer as floats.

    It serves a layer that is to stay out of the new scheme, because the new config could not describe its old format.
    """

    matrix: MatrixInfo
    # The dtype's name in safetensors.
    dtype: str

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {f"{self.matrix.prefix}.weight": TensorSpec(self.dtype, self.matrix.shape)}

    def run(self, reader: SliceReader, writer: SafetensorsWriter) -> ErrorStats:
        error = ErrorStats(self.matrix.prefix)
        for layout in reader.slices(self.matrix):
            weight = layout.dequantize().float()
            rounded = weight.to(_TORCH_FLOATS[self.dtype])
            finite_absmax(rounded, reader.label(self.matrix))  # This refuses NaN and infinity.
            error.add(weight, rounded)
            writer.append(f"{self.matrix.prefix}.weight", rounded)
        return error


@dataclass(frozen=True)
class QuantizeJob:
    """A job that quantises one layer, which may be stored in any format."""

    matrix: MatrixInfo
    encoding: LayerEncoding
    # The layers that engines fuse into one GEMM with this one, itself included. They must share a global scale.
    fused_layers: tuple[MatrixInfo, ...]

    @property
    def specs(self) -> dict[str, TensorSpec]:
        specs = self.encoding.specs(self.matrix.shape)
        return {f"{self.matrix.prefix}.{suffix}": spec for suffix, spec in specs.items()}

    def run(self, reader: SliceReader, writer: SafetensorsWriter) -> ErrorStats:
        quantizer = self.encoding.quantizer
        block_rows, _ = quantizer.block
        global_scale = 1.0
        if self.encoding.has_global_scale:
            global_scale = _nvfp4_global_scale(max(reader.absmax(layer) for layer in self.fused_layers))

        error = ErrorStats(self.matrix.prefix)
        for layout in reader.slices(self.matrix, block_rows):
            weight = layout.dequantize().float() * global_scale
            finite_absmax(weight, reader.label(self.matrix))  # This refuses NaN and infinity.
            quantized = _requantize_losslessly(self.encoding, layout, weight) or quantizer.quantize(weight)
            error.add(weight, quantized.dequantize(), global_scale)
            self._append(writer, self.encoding.pack_rows(quantized))
        self._append(writer, self.encoding.pack_constants(self.matrix.shape, global_scale))
        return error

    def _append(self, writer: SafetensorsWriter, tensors: dict[str, Tensor]) -> None:
        for suffix, values in tensors.items():
            writer.append(f"{self.matrix.prefix}.{suffix}", values)


def _requantize_losslessly(encoding: LayerEncoding, stored: Layout, weight: Tensor) -> Quantized | None:
    """Quantises `weight` with the scales that it was stored with. Returns None if that would change any weight.

    When the old and new codes are of one type, they then stay the same bit for bit.
    """
    if not isinstance(stored, Quantized):
        return None
    block_rows, block_columns = encoding.quantizer.block

    def at_first_weights(grid: Grid) -> Tensor:
        return grid.by_row()[::block_rows, grid.columns[::block_columns]]

    # Each new block takes the stored scale of its first weight. Only a global scale can take the place of a factor.
    scales = at_first_weights(stored.scales)
    if stored.factors is not None and not encoding.has_global_scale:
        scales = scales * at_first_weights(stored.factors)
    quantized = encoding.quantizer.quantize(weight, scales)
    return quantized if torch.equal(quantized.dequantize(), weight) else None


def _nvfp4_global_scale(absmax: float) -> float:
    """Returns the largest power of two that keeps `absmax` times itself within NVFP4's range.

    With a power of two, readers agree to the bit whether they divide by it or multiply by its reciprocal.
    """
    if absmax == 0:
        return 1.0
    exponent = math.floor(math.log2(_NVFP4_MAX / absmax))
    return 2.0 ** min(exponent, _MAX_GLOBAL_SCALE_EXPONENT)


def _row_ranges(num_rows: int, row_size: int, row_multiple: int = 1) -> Iterator[range]:
    rows_per_slice = row_multiple * math.ceil(_WEIGHTS_PER_SLICE / (row_multiple * row_size))
    for start in range(0, num_rows, rows_per_slice):
        yield range(start, min(start + rows_per_slice, num_rows))
