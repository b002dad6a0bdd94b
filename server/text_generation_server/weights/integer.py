"""Integer codes as compressed-tensors and LightCompress store them: one to an element, or packed along the inputs."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import Scheme
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.packing import Packing, in_bands
from text_generation_server.weights.scales import Blocks, Window, read_groups, scale_name
from text_generation_server.weights.tensors import FLOATS, Tensors

SIGNED = ("I8", "I32")


def width_aliases(bits: int) -> tuple[str, ...]:
    """The `--quantize` value for integers of this width, if there is one."""
    return (f"int{bits}",) if bits in (4, 8) else ()


@dataclass(frozen=True)
class _IntegerLoader(WeightsLoader):
    """The scales, zero points and group index, which are the same however the codes are stored."""

    scheme: Scheme

    @abstractmethod
    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        """Their width, and their tensors."""

    @abstractmethod
    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Tensor: ...

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        bits, names = self._check_codes(tensors, prefix, shape)
        blocks = self._blocks(tensors, prefix, shape)
        traits, names = [f"int{bits}", str(blocks)], (*names, scale_name(tensors, prefix))
        # A layer of another width or grouping is not the one that the config speaks of.
        promised = self.scheme.promised if bits == self.scheme.bits and self._is_declared(blocks) else ()
        if (zeros := f"{prefix}.weight_zero_point") in tensors or "weight_zero_point" in promised:
            self._check_zeros(tensors, prefix, blocks)
            traits, names = [*traits, "zero points"], (*names, zeros)
        if (index := f"{prefix}.weight_g_idx") in tensors or ("weight_g_idx" in promised and blocks.grid[1] > 1):
            tensors.check(index, ["I32", "I64"], shape[1:])
            traits, names = [*traits, "act-order"], (*names, index)
        return Format(", ".join(traits), (*width_aliases(bits), "compressed-tensors"), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        blocks = self._blocks(tensors, prefix, shape)
        window = blocks.window(rows, columns, read_groups(tensors, f"{prefix}.weight_g_idx", blocks.grid[1]))
        zeros = None
        if f"{prefix}.weight_zero_point" in tensors:
            zeros = window.zeros(self._read_zeros(tensors, prefix, shape, window))
        codes = in_bands(
            rows, len(columns), torch.int8, lambda band: self._read_codes(tensors, prefix, shape, band, columns)
        )
        return GroupedInteger(codes, window.scales(tensors, scale_name(tensors, prefix)), zeros)

    def _blocks(self, tensors: Tensors, prefix: str, shape: Shape) -> Blocks:
        return Blocks.of_scale(tensors, scale_name(tensors, prefix), FLOATS, shape, self.scheme.block)

    def _is_declared(self, blocks: Blocks) -> bool:
        return self.scheme.block in (None, blocks.block)

    def _check_zeros(self, tensors: Tensors, prefix: str, blocks: Blocks) -> None:
        tensors.check(f"{prefix}.weight_zero_point", SIGNED, tensors.header(scale_name(tensors, prefix)).shape)

    def _read_zeros(self, tensors: Tensors, prefix: str, shape: Shape, window: Window) -> Tensor:
        name = f"{prefix}.weight_zero_point"
        return _narrowed(name, window.read(tensors, name))


class PlainIntegerLoader(_IntegerLoader):
    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        tensors.check(f"{prefix}.weight", SIGNED, shape)
        declared = self.scheme.bits if self._is_declared(self._blocks(tensors, prefix, shape)) else None
        return declared or 8, (f"{prefix}.weight",)

    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Tensor:
        return _narrowed(f"{prefix}.weight", tensors.read(f"{prefix}.weight", rows, columns))


class PackedIntegerLoader(_IntegerLoader):
    """Codes are offset by half their range. Zero points are too, and are packed along the outputs."""

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        for name in tensors.present(prefix, ["weight_shape"]):
            if (stated := tensors.read(name).tolist()) != list(shape):
                raise StartupError(f"Tensor {name} holds {stated}, but config.json implies {list(shape)}")
        return super().read(tensors, prefix, shape, rows, columns)

    def _check_codes(self, tensors: Tensors, prefix: str, shape: Shape) -> tuple[int, tuple[str, ...]]:
        packing, stated_shape = self._packing(tensors, prefix, shape), tensors.present(prefix, ["weight_shape"])
        tensors.check(f"{prefix}.weight_packed", ["I32"], [shape[0], packing.words(shape[1])])
        for name in stated_shape:
            tensors.check(name, ["I64", "I32"], [2])
        return packing.bits, (f"{prefix}.weight_packed", *stated_shape)

    def _read_codes(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Tensor:
        packing = self._packing(tensors, prefix, shape)
        return packing.centre(packing.read_rows(tensors, f"{prefix}.weight_packed", rows, columns))

    def _check_zeros(self, tensors: Tensors, prefix: str, blocks: Blocks) -> None:
        name, (rows, groups) = f"{prefix}.weight_zero_point", blocks.grid
        if tensors.header(name).dtype == "I8":
            super()._check_zeros(tensors, prefix, blocks)
        else:
            tensors.check(name, ["I32"], [self._packing(tensors, prefix, blocks.shape).words(rows), groups])

    def _read_zeros(self, tensors: Tensors, prefix: str, shape: Shape, window: Window) -> Tensor:
        name, packing = f"{prefix}.weight_zero_point", self._packing(tensors, prefix, shape)
        if tensors.header(name).dtype == "I8":
            return super()._read_zeros(tensors, prefix, shape, window)
        return packing.centre(packing.read_columns(tensors, name, window.groups, window.rows)).T

    def _packing(self, tensors: Tensors, prefix: str, shape: Shape) -> Packing:
        """The tensor's width decides. The config breaks ties, as between 8 bits and 7 that never straddle."""
        bits, straddles = self.scheme.bits or 4, self.scheme.codes_straddle
        declared = [Packing(bits, straddles=straddles), Packing(bits, straddles=not straddles)]
        stored = tensors.header(f"{prefix}.weight_packed").shape[1:]
        candidates = (*declared, *map(Packing, range(8, 1, -1)))
        return next((packing for packing in candidates if (packing.words(shape[1]),) == stored), declared[0])


def _narrowed(name: str, values: Tensor) -> Tensor:
    narrow = values.to(torch.int8)
    if narrow is not values and not torch.equal(narrow.int(), values):
        raise StartupError(f"Tensor {name} holds values that do not fit in 8 bits")
    return narrow
