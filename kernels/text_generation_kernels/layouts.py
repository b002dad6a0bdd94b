"""The few forms that a weight matrix takes in memory, whichever format it was stored in.

Every layout is exact, is shaped [outputs, inputs], and can be cut anywhere.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

Shape = tuple[int, int]


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


@dataclass(frozen=True)
class Grid:
    """A value for each weight, shared within groups: weight [n, k] has `values[rows[n], columns[k]]`.

    Carrying the indices keeps a cut exact when it falls inside a group.
    """

    values: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of_blocks(cls, values: Tensor, shape: Shape, block: Shape) -> Self:
        """Blocks start at the origin, and the last ones may be short."""
        rows, columns = (torch.arange(size, dtype=torch.int32) // step for size, step in zip(shape, block, strict=True))
        return cls(values, rows, columns)

    def cut(self, rows: range, columns: range) -> Self:
        kept_rows, new_rows = self.rows[as_slice(rows)].unique(return_inverse=True)
        kept_columns, new_columns = self.columns[as_slice(columns)].unique(return_inverse=True)
        return type(self)(self.values[kept_rows][:, kept_columns], new_rows.int(), new_columns.int())

    def by_row(self) -> Tensor:
        """[outputs, column groups], in float32."""
        return self.values.float()[self.rows]

    def expand(self) -> Tensor:
        return self.by_row()[:, self.columns]

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device), self.rows.to(device), self.columns.to(device))


class Layout(ABC):
    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The weights, in a float type that holds them without rounding."""

    @abstractmethod
    def cut(self, rows: range, columns: range) -> "Layout": ...

    @abstractmethod
    def to(self, device: torch.device) -> Self: ...


@dataclass(frozen=True)
class Dense(Layout):
    """bfloat16, float16 or float32."""

    values: Tensor

    @property
    def shape(self) -> Shape:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self) -> Tensor:
        return self.values

    def cut(self, rows: range, columns: range) -> Self:
        return type(self)(self.values[as_slice(rows), as_slice(columns)])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device).contiguous())


@dataclass(frozen=True)
class Quantized(Layout):
    """A weight is its code's value times its scale."""

    codes: Tensor
    scales: Grid

    @abstractmethod
    def _decode(self) -> Tensor: ...

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        return self._decode() * self.scales.expand()

    def cut(self, rows: range, columns: range) -> Self:
        return replace(self, codes=self.codes[as_slice(rows), as_slice(columns)], scales=self.scales.cut(rows, columns))

    def to(self, device: torch.device) -> Self:
        return replace(self, codes=self.codes.to(device).contiguous(), scales=self.scales.to(device))


_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


class ScaledFloat(Quantized):
    """FP8 E4M3 codes, held as uint8 since not every device has the type."""

    def _decode(self) -> Tensor:
        return _E4M3_VALUES.to(self.codes.device)[self.codes.int()]


class GroupedInteger(Quantized):
    """int8 codes."""

    def _decode(self) -> Tensor:
        return self.codes.float()


@dataclass(frozen=True)
class Stacked(Layout):
    """Matrices with the same inputs, their outputs end to end. Each keeps its own layout and scales."""

    parts: tuple[Layout, ...]

    @property
    def shape(self) -> Shape:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() for part in self.parts])

    def cut(self, rows: range, columns: range) -> Self:
        parts, first = [], 0
        for part in self.parts:
            if own := range(max(rows.start - first, 0), min(rows.stop - first, part.shape[0])):
                parts.append(part.cut(own, columns))
            first += part.shape[0]
        return type(self)(tuple(parts))

    def to(self, device: torch.device) -> Self:
        return type(self)(tuple(part.to(device) for part in self.parts))
