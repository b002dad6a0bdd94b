"""The loaders for integer weights as compressed-tensors and LightCompress store them, either unpacked or packed."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from text_generation_kernels.bit_fields import PackedValues
from text_generation_kernels.bit_packed import BitPacked
from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing
from text_generation_server.weights.scales import ScaleBlocks, ScaleRegion, read_group_index, scale_name
from text_generation_server.weights.tensors import Tensors

# The dtypes that hold unpacked codes and zero points.
SIGNED_DTYPES = ("I8", "I32")


@dataclass(frozen=True)
class _IntegerLoader(WeightsLoader):
    """A base class that handles the scales, the zero points and the group index. A subclass handles the codes."""

    scheme: LayerScheme

    @abstractmethod
    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        """Returns the codes' bit width, and the names of the tensors that were checked."""

    @abstractmethod
    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> PackedValues:
        """Returns signed codes, [`rows`, `columns`]."""

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        _, num_inputs = shape
        bits, code_names = self._check_codes(tensors, prefix, shape)
        blocks = self._blocks(tensors, prefix, shape)
        traits = [f"int{bits}", str(blocks)]
        names = [*code_names, scale_name(tensors, prefix)]
        # If a layer has another bit width or grouping than the config declares, the config is not about that layer.
        matches_config = bits == self.scheme.bits and self._has_declared_block(blocks)
        required = self.scheme.required_suffixes if matches_config else ()

        zero_point = f"{prefix}.weight_zero_point"
        if zero_point in tensors or "weight_zero_point" in required:
            self._check_zeros(tensors, prefix, blocks)
            traits.append("zero points")
            names.append(zero_point)

        group_index = f"{prefix}.weight_g_idx"
        if group_index in tensors or ("weight_g_idx" in required and blocks.num_groups > 1):
            tensors.check(group_index, ["I32", "I64"], [num_inputs])
            traits.append("act-order")
            names.append(group_index)
        return LayerFormat(", ".join(traits), FormatFamily.INTEGER.aliases(bits), tuple(names))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> BitPacked:
        blocks = self._blocks(tensors, prefix, shape)
        region = blocks.region(rows, columns, read_group_index(tensors, f"{prefix}.weight_g_idx", blocks.num_groups))
        zeros = None
        if f"{prefix}.weight_zero_point" in tensors:
            zeros = region.zeros_grid(self._read_zeros(tensors, prefix, shape, region))
        codes = self._read_codes(tensors, prefix, shape, rows, columns)
        scales = region.read_scales(tensors, scale_name(tensors, prefix))
        return BitPacked(GroupedInteger, {"codes": codes, "scales": scales, "zeros": zeros})

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> ScaleBlocks:
        return ScaleBlocks.from_scale(tensors, scale_name(tensors, prefix), FLOATS, shape, self.scheme.block)

    def _has_declared_block(self, blocks: ScaleBlocks) -> bool:
        return self.scheme.block in (None, blocks.block)

    def _check_zeros(self, tensors: Tensors, prefix: str, blocks: ScaleBlocks) -> None:
        tensors.check(f"{prefix}.weight_zero_point", SIGNED_DTYPES, tensors.header(scale_name(tensors, prefix)).shape)

    def _read_zeros(self, tensors: Tensors, prefix: str, shape: Shape, region: ScaleRegion) -> Tensor:
        name = f"{prefix}.weight_zero_point"
        return _checked_int8(name, region.read(tensors, name))


class PlainIntegerLoader(_IntegerLoader):
    """The loader for a `weight` tensor with one signed code in each element."""

    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        tensors.check(f"{prefix}.weight", SIGNED_DTYPES, shape)
        # The tensor does not show the bit width, so the config's is used if the config is about this layer.
        declared_bits = self.scheme.bits if self._has_declared_block(self._blocks(tensors, prefix, shape)) else None
        return declared_bits or 8, (f"{prefix}.weight",)

    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> PackedValues:
        return PackedValues.of(_checked_int8(f"{prefix}.weight", tensors.read(f"{prefix}.weight", rows, columns)))


class PackedIntegerLoader(_IntegerLoader):
    """The loader for a `weight_packed` tensor, whose codes are offset by 2^(bits − 1) and packed along the inputs.

    Zero points are either plain int8, or offset in the same way and packed along the outputs.
    """

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> BitPacked:
        name = f"{prefix}.weight_shape"
        if name in tensors and (stated_shape := tensors.read(name).tolist()) != list(shape):
            raise StartupError(f"Tensor {name} holds {stated_shape}, but config.json implies {list(shape)}")
        return super().read(tensors, prefix, shape, rows, columns)

    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        num_outputs, num_inputs = shape
        packing = self._packing(tensors, prefix, shape)
        tensors.check(f"{prefix}.weight_packed", ["I32"], [num_outputs, packing.num_words(num_inputs)])
        if f"{prefix}.weight_shape" in tensors:
            tensors.check(f"{prefix}.weight_shape", ["I64", "I32"], [2])
        return packing.bits, tensors.present(prefix, ["weight_packed", "weight_shape"])

    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> PackedValues:
        return self._packing(tensors, prefix, shape).read_rows(tensors, f"{prefix}.weight_packed", rows, columns)

    def _check_zeros(self, tensors: Tensors, prefix: str, blocks: ScaleBlocks) -> None:
        name = f"{prefix}.weight_zero_point"
        if tensors.header(name).dtype == "I8":
            super()._check_zeros(tensors, prefix, blocks)
        else:
            num_rows, num_groups = blocks.grid
            tensors.check(name, ["I32"], [self._packing(tensors, prefix, blocks.shape).num_words(num_rows), num_groups])

    def _read_zeros(self, tensors: Tensors, prefix: str, shape: Shape, region: ScaleRegion) -> Tensor:
        name = f"{prefix}.weight_zero_point"
        if tensors.header(name).dtype == "I8":
            return super()._read_zeros(tensors, prefix, shape, region)
        return self._packing(tensors, prefix, shape).read_columns(tensors, name, region.groups, region.rows).unpack().T

    def _packing(self, tensors: Tensors, prefix: str, shape: Shape) -> Packing:
        """Finds the packing from the width of `weight_packed`. The config breaks ties, and is the fallback.

        There can be ties: a word holds four codes of 8 bits, and also four of 7 bits that do not straddle.
        """
        _, num_inputs = shape
        declared = Packing(self.scheme.bits or 4, straddles=self.scheme.codes_straddle, is_signed=True)
        candidates = [declared, replace(declared, straddles=not declared.straddles)]
        candidates += [Packing(bits, is_signed=True) for bits in range(8, 1, -1)]
        stored_shape = tensors.header(f"{prefix}.weight_packed").shape
        for packing in candidates:
            if stored_shape[1:] == (packing.num_words(num_inputs),):
                return packing
        return declared


def _checked_int8(name: str, values: Tensor) -> Tensor:
    """Converts `values`, which come from the tensor `name`, to int8, and refuses any that does not fit."""
    if values.dtype == torch.int8:
        return values
    narrowed = values.to(torch.int8)
    if not torch.equal(narrowed.int(), values):
        raise StartupError(f"Tensor {name} holds values that do not fit in 8 bits")
    return narrowed
