"""The layout of a quantised matrix that has not been unpacked from its stored format yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.bit_fields import PackedValues
from text_generation_kernels.layouts import SIGNS_PER_BYTE, Grid, Layout, Quantized, Shape, as_slice


class PackedGrid(NamedTuple):
    """A `Grid` with a row for each output, whose values are still packed."""

    values: PackedValues
    columns: Tensor

    def cut(self, rows: range, columns: range) -> "PackedGrid":
        return PackedGrid(self.values.cut(rows, range(len(self.values.columns))), self.columns[as_slice(columns)])

    def unpack(self) -> Grid:
        # A cut leaves groups that have no input, and a `Grid` has none of those.
        first, last = int(self.columns[0]), int(self.columns[-1])
        values = self.values.cut(range(len(self.values)), range(first, last + 1))
        return Grid.of_groups(values.unpack(), self.columns - first)


@lru_cache(maxsize=256)
def equal_groups(num_inputs: int, num_groups: int) -> Tensor:
    """Returns the group of each input, in int32. Callers share the tensor."""
    return torch.arange(num_inputs, dtype=torch.int32) // (num_inputs // num_groups)


@dataclass(frozen=True)
class BitPacked(Layout):
    """A `Quantized` layout whose codes, and perhaps its scales, are still bit fields in the bytes that were read.

    Loaders return it so that the cpu back end can go from those bytes to its panels with no byte for each code between.
    """

    layout: type[Quantized]
    # The layout's arguments. `PackedValues` may stand for a tensor, and a `PackedGrid` for a `Grid`.
    fields: Mapping[str, Any]
    # Is given the values of each `PackedGrid` that is unpacked, and raises an error unless all are finite.
    check_finite: Callable[[Tensor], object] = lambda _: None

    @property
    def shape(self) -> Shape:
        return len(self.fields["codes"]), len(self.fields["scales"].columns)

    def unpack(self) -> Quantized:
        fields = dict(self.fields)
        for name, field in self.fields.items():
            if isinstance(field, PackedValues | PackedGrid):
                fields[name] = field.unpack()
            if isinstance(field, PackedGrid):
                self.check_finite(fields[name].values)
        return self.layout(**fields)

    def dequantize(self) -> Tensor:
        return self.unpack().dequantize()

    def cut(self, rows: range, columns: range) -> Layout:
        if "codebook" in self.fields and (columns.start % SIGNS_PER_BYTE or columns.stop % SIGNS_PER_BYTE):
            return self.unpack().cut(rows, columns)
        _, num_inputs = self.shape
        fields = dict(self.fields)
        for name, field in self.fields.items():
            if isinstance(field, PackedValues):
                step = num_inputs // len(field.columns)
                fields[name] = field.cut(rows, range(columns.start // step, columns.stop // step))
            elif isinstance(field, Grid | PackedGrid):
                fields[name] = field.cut(rows, columns)
        return replace(self, fields=fields)

    def to(self, device: torch.device) -> Quantized:
        return self.unpack().to(device)
