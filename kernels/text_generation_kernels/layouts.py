"""Weight layouts: the few forms that a matrix takes in memory, whichever format it was stored in.

Every layout is exact, is shaped [outputs, inputs], and can be cut anywhere. Codes take a byte each here, whatever
their width, and a back end packs them for its kernels. `bit_packed.py` has the form before that.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor

Shape = tuple[int, int]


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _copy_to(device: torch.device, values: Tensor) -> Tensor:
    return values.to(device, copy=True, memory_format=torch.contiguous_format)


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
        return type(self)(_copy_to(device, self.values), self.rows.to(device), self.columns.to(device))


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
    def to(self, device: torch.device) -> "Layout":
        """Returns a copy on `device`, which shares no memory with the buffer that the weights were read into."""

    def unpack(self) -> "Layout":
        """Returns the same weights in one of this module's layouts. Only `BitPacked` is not one already."""
        return self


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
        return type(self)(_copy_to(device, self.values))


@dataclass(frozen=True)
class Quantized(Layout):
    """Quantised weights: weight = value(code) × scale × factor."""

    codes: Tensor
    scales: Grid
    # The second level of scales, such as NVFP4's global scale or the scale of a GGUF super-block. Each of its groups is
    # made of whole groups of `scales`. Keeping the levels apart lets a back end hold each in as few bits as the format.
    factors: Grid | None = field(default=None, kw_only=True)

    @abstractmethod
    def _decode(self) -> Tensor: ...

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        return self._decode() * _expand_levels(self.scales, self.factors)

    def cut(self, rows: range, columns: range) -> Self:
        return replace(self, codes=self.codes[as_slice(rows), as_slice(columns)], **self._cut_grids(rows, columns))

    def to(self, device: torch.device) -> Self:
        grids: dict[str, Any] = {name: grid.to(device) for name, grid in self._grids().items()}
        return replace(self, codes=_copy_to(device, self.codes), **grids)

    def _grids(self) -> dict[str, Grid]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Grid)}

    def _cut_grids(self, rows: range, columns: range) -> dict[str, Any]:
        return {name: grid.cut(rows, columns) for name, grid in self._grids().items()}


def _expand_levels(values: Grid, factors: Grid | None) -> Tensor:
    return values.expand() if factors is None else values.expand() * factors.expand()


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Returns `table[indices]`, faster than indexing does."""
    items = table.to(indices.device).index_select(0, indices.flatten().int())
    return items.view(*indices.shape, *table.shape[1:])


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
        return _look_up(FLOAT_VALUES[self.encoding], self.codes)


@dataclass(frozen=True)
class GroupedInteger(Quantized):
    """Integer codes with scales and zero points: weight = (code − zero) × scale. Codes and zeros are int8.

    Codes of b bits are centred, from -2^(b-1) to 2^(b-1) - 1, which is how a back end knows to pack them in b bits.
    """

    zeros: Grid | None = None

    def _decode(self) -> Tensor:
        return self.codes.float() if self.zeros is None else self.codes - self.zeros.expand()


@dataclass(frozen=True)
class OffsetInteger(Quantized):
    """Unsigned codes with a float offset for each group: weight = code × scale × factor + offset × offset factor.

    The codes are uint8, and below 32. `offsets` has the same groups as `scales`, and `offset_factors` as `factors`.
    """

    offsets: Grid
    offset_factors: Grid | None = None

    def _decode(self) -> Tensor:
        return self.codes.float()

    def dequantize(self) -> Tensor:
        return super().dequantize() + _expand_levels(self.offsets, self.offset_factors)


# A table's entries are selected by codes of four bits.
TABLE_SIZE = 16


@dataclass(frozen=True)
class TableInteger(Quantized):
    """Non-uniform codes: weight = table[code] × scale × factor. The codes are uint8, and the table has 16 int8s."""

    table: tuple[int, ...]

    def _decode(self) -> Tensor:
        return _look_up(torch.tensor(self.table, dtype=torch.float32), self.codes)


@dataclass(frozen=True, eq=False)
class Codebook:
    """The vectors that a `VectorQuantized` matrix is made of. Matrices share one object, so back ends pack it once."""

    # int8 [entries, 4 or 8], with at most 4,096 entries. Their items lie between -63 and 63.
    vectors: Tensor
    # True if each weight has a sign bit. The items are then up to 8 distinct magnitudes, and otherwise up to 16 values.
    has_signs: bool

    @property
    def vector_size(self) -> int:
        return self.vectors.shape[1]

    @cached_property
    def table(self) -> tuple[int, ...]:
        """The values that a weight can have before it is scaled. With signs, entry i + 8 is entry i negated."""
        values: list[int] = self.vectors.unique().tolist()
        size = TABLE_SIZE // 2 if self.has_signs else TABLE_SIZE
        assert len(values) <= size, "the codebook has too many distinct items"
        values += values[-1:] * (size - len(values))
        return (*values, *(-value for value in values)) if self.has_signs else tuple(values)

    @cached_property
    def codes(self) -> Tensor:
        """The vectors with each item replaced by its index in `table`, in uint8."""
        return self.vectors.unique(return_inverse=True)[1].to(torch.uint8)  # type: ignore[no-any-return]


# The inputs whose sign bits share a byte.
SIGNS_PER_BYTE = 8
# For each byte of signs, what its eight weights add to their indices in `Codebook.table`.
_SIGN_CODES = (_BYTES[:, None] >> torch.arange(SIGNS_PER_BYTE, dtype=torch.uint8) & 1) * (TABLE_SIZE // 2)


@dataclass(frozen=True)
class VectorQuantized(Quantized):
    """Weights in short vectors from a codebook: weight = ± item of the vector × scale × factor.

    `codes` is int16 [outputs, inputs / vector size], and holds indices into the codebook. The number of inputs is a
    multiple of 8, and so is that of each group, whose inputs are consecutive.
    """

    codebook: Codebook
    # uint8 [outputs, inputs / 8], if the codebook has signs. Bit i of byte j is set if input 8j + i is negative.
    signs: Tensor | None = None

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], self.codes.shape[1] * self.codebook.vector_size

    def as_table(self) -> TableInteger:
        """Returns the same weights with a code for each, which takes four bits when it is packed."""
        codes = _look_up(self.codebook.codes, self.codes).flatten(1)
        if self.signs is not None:
            codes |= _look_up(_SIGN_CODES, self.signs).flatten(1)
        return TableInteger(codes, self.scales, self.codebook.table, factors=self.factors)

    def _decode(self) -> Tensor:
        return self.as_table()._decode()

    def cut(self, rows: range, columns: range) -> "Quantized":  # type: ignore[override]
        # A vector cannot be divided, but its items can.
        if columns.start % SIGNS_PER_BYTE or columns.stop % SIGNS_PER_BYTE:
            return self.as_table().cut(rows, columns)

        def part(values: Tensor, inputs_per_value: int) -> Tensor:
            return values[as_slice(rows), columns.start // inputs_per_value : columns.stop // inputs_per_value]

        codes = part(self.codes, self.codebook.vector_size)
        signs = None if self.signs is None else part(self.signs, SIGNS_PER_BYTE)
        return replace(self, codes=codes, signs=signs, **self._cut_grids(rows, columns))

    def to(self, device: torch.device) -> Self:
        return replace(super().to(device), signs=None if self.signs is None else self.signs.to(device).contiguous())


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
