"""The few forms that a weight matrix takes in memory, whichever format it was stored in.

Every layout is exact, is shaped [outputs, inputs], and can be cut anywhere. Codes take a byte each here, whatever
their width, and a back end packs them for its kernels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

Shape = tuple[int, int]


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


@dataclass(frozen=True)
class Grid:
    """A value for each weight, shared within groups: weight [n, k] has `values[rows[n], columns[k]]`.

    Carrying the indices keeps a cut exact when it falls inside a group, and lets groups be unequal or scattered.
    """

    values: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of_blocks(cls, values: Tensor, shape: Shape, block: Shape) -> Self:
        """Blocks start at the origin, and the last ones may be short."""
        rows, columns = (torch.arange(size, dtype=torch.int32) // step for size, step in zip(shape, block, strict=True))
        return cls(values, rows, columns)

    @classmethod
    def of_groups(cls, values: Tensor, columns: Tensor) -> Self:
        """`values` is [outputs, groups], and `columns` has each input's group."""
        return cls(values, torch.arange(len(values), dtype=torch.int32), columns.int())

    def with_factors(self, factors: Tensor) -> Self:
        """A grid with these columns and one row of `factors`: one for each column group, or one for all."""
        values = factors.float().flatten().expand(self.values.shape[1])[None]
        return type(self)(values, torch.zeros_like(self.rows), self.columns)

    def cut(self, rows: range, columns: range) -> Self:
        kept_rows, new_rows = self.rows[as_slice(rows)].unique(return_inverse=True)
        kept_columns, new_columns = self.columns[as_slice(columns)].unique(return_inverse=True)
        return type(self)(self.values[kept_rows][:, kept_columns], new_rows.int(), new_columns.int())

    def by_row(self) -> Tensor:
        """[outputs, column groups], in float32."""
        return self.values.float()[self.rows]

    def expand(self) -> Tensor:
        return self.by_row().gather(1, self.columns.long().expand(len(self.rows), -1))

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
    # Multiplies the scales, with one row of values and the same columns. Formats that store a few bits for each
    # scale and a float for many of them keep the two apart, so that the scales can stay small.
    factors: Grid | None = field(default=None, kw_only=True)

    @abstractmethod
    def _decode(self) -> Tensor: ...

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        scales = self.scales.expand()
        return self._decode() * (scales if self.factors is None else scales * self.factors.expand())

    def cut(self, rows: range, columns: range) -> Self:
        grids: dict[str, Any] = {name: grid.cut(rows, columns) for name, grid in self._grids().items()}
        return replace(self, codes=self.codes[as_slice(rows), as_slice(columns)], **grids)

    def to(self, device: torch.device) -> Self:
        grids: dict[str, Any] = {name: grid.to(device) for name, grid in self._grids().items()}
        return replace(self, codes=self.codes.to(device).contiguous(), **grids)

    def _grids(self) -> dict[str, Grid]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Grid)}


FloatEncoding = Literal["e4m3", "e5m2", "e2m1"]

_BYTES = torch.arange(256, dtype=torch.uint8)
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FLOAT_VALUES: dict[FloatEncoding, Tensor] = {
    "e4m3": _BYTES.view(torch.float8_e4m3fn).float(),
    "e5m2": _BYTES.view(torch.float8_e5m2).float(),
    "e2m1": torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
}


@dataclass(frozen=True)
class ScaledFloat(Quantized):
    """FP8 or FP4 codes, held as uint8 since not every device has those types."""

    encoding: FloatEncoding = "e4m3"

    def _decode(self) -> Tensor:
        return (
            FLOAT_VALUES[self.encoding]
            .to(self.codes.device)
            .index_select(0, self.codes.flatten().int())
            .view(self.shape)
        )


@dataclass(frozen=True)
class GroupedInteger(Quantized):
    """int8 codes, less an int8 zero point that is grouped as the scales are.

    Codes of b bits are centred, from -2^(b-1) to 2^(b-1) - 1, which is how a back end knows to pack them in b bits.
    """

    zeros: Grid | None = None

    def _decode(self) -> Tensor:
        return self.codes.float() if self.zeros is None else self.codes - self.zeros.expand()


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
