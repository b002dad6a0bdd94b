"""Weight layouts: the few forms that a matrix takes in memory, whichever format it was stored in.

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
    """A grid of scales or zero points, each shared by a group of weights: [n, k] has `values[rows[n], columns[k]]`.

    Carrying the indices keeps a cut exact when it falls inside a group, and lets groups be unequal or scattered.
    """

    values: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of_blocks(cls, values: Tensor, shape: Shape, block: Shape) -> Self:
        """Returns the grid for equal blocks that start at the origin. The last ones may be short."""
        rows = torch.arange(shape[0], dtype=torch.int32) // block[0]
        columns = torch.arange(shape[1], dtype=torch.int32) // block[1]
        return cls(values, rows, columns)

    @classmethod
    def of_groups(cls, values: Tensor, columns: Tensor) -> Self:
        """Returns a grid of row-wise groups. `values` is [outputs, groups], and `columns` maps inputs to groups."""
        return cls(values, torch.arange(len(values), dtype=torch.int32), columns.int())

    def with_factors(self, factors: Tensor) -> Self:
        """Returns a one-row grid with these columns. `factors` has a value for each column group, or one for all."""
        values = factors.float().flatten().expand(self.values.shape[1])[None]
        return type(self)(values, torch.zeros_like(self.rows), self.columns)

    def cut(self, rows: range, columns: range) -> Self:
        kept_rows, new_rows = self.rows[as_slice(rows)].unique(return_inverse=True)
        kept_columns, new_columns = self.columns[as_slice(columns)].unique(return_inverse=True)
        return type(self)(self.values[kept_rows][:, kept_columns], new_rows.int(), new_columns.int())

    def by_row(self) -> Tensor:
        """Returns the values as float32 [outputs, column groups]."""
        return self.values.float()[self.rows]

    def expand(self) -> Tensor:
        """Returns every weight's value, as float32 [outputs, inputs]."""
        return self.by_row().gather(1, self.columns.long().expand(len(self.rows), -1))

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device), self.rows.to(device), self.columns.to(device))


class Layout(ABC):
    """A weight matrix in memory, before a back end packs it."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Returns the weights, in a float type that holds them without rounding."""

    @abstractmethod
    def cut(self, rows: range, columns: range) -> "Layout": ...

    @abstractmethod
    def to(self, device: torch.device) -> Self: ...


@dataclass(frozen=True)
class Dense(Layout):
    """Unquantised weights, in bfloat16, float16 or float32."""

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
    """Quantised weights: weight = value(code) × scale × factor."""

    codes: Tensor
    scales: Grid
    # The second level of scales, such as NVFP4's global scale. It has one row, and the same columns as `scales`.
    # Keeping the two levels apart lets a back end hold each scale in as few bits as the format does.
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
    """FP8 or FP4 codes with scales. The codes are held as uint8 since not every device has those types."""

    encoding: FloatEncoding = "e4m3"

    def _decode(self) -> Tensor:
        table = FLOAT_VALUES[self.encoding].to(self.codes.device)
        return table.index_select(0, self.codes.flatten().int()).view(self.shape)


@dataclass(frozen=True)
class GroupedInteger(Quantized):
    """Integer codes with scales and zero points: weight = (code − zero) × scale. Codes and zeros are int8.

    Codes of b bits are centred, from -2^(b-1) to 2^(b-1) - 1, which is how a back end knows to pack them in b bits.
    """

    zeros: Grid | None = None

    def _decode(self) -> Tensor:
        return self.codes.float() if self.zeros is None else self.codes - self.zeros.expand()


@dataclass(frozen=True)
class Stacked(Layout):
    """A merged projection, such as QKV: matrices with the same inputs and their outputs end to end.

    Each keeps its own layout and scales.
    """

    parts: tuple[Layout, ...]

    @property
    def shape(self) -> Shape:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() for part in self.parts])

    def cut(self, rows: range, columns: range) -> Self:
        parts = []
        offset = 0
        for part in self.parts:
            if part_rows := range(max(rows.start - offset, 0), min(rows.stop - offset, part.shape[0])):
                parts.append(part.cut(part_rows, columns))
            offset += part.shape[0]
        return type(self)(tuple(parts))

    def to(self, device: torch.device) -> Self:
        return type(self)(tuple(part.to(device) for part in self.parts))
