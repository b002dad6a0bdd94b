"""A quantised layout in the form that the native packer takes. `gemm/unpacked.rs` describes each field."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.bit_fields import BitField, PackedValues
from text_generation_kernels.bit_packed import BitPacked, PackedGrid
from text_generation_kernels.layouts import (
    Codebook,
    Grid,
    GroupedInteger,
    OffsetInteger,
    Quantized,
    ScaledFloat,
    TableInteger,
    VectorQuantized,
)


class Values(NamedTuple):
    field: _native.BitField
    # One of these two is set.
    rows: Tensor | None
    word_columns: Tensor | None
    start: int
    stop: int
    dtype: str

    @classmethod
    def of(cls, values: Tensor | PackedValues) -> Self:
        if isinstance(values, Tensor) and values.is_floating_point() and values.itemsize == 1:
            values = values.bfloat16()
        packed = PackedValues.of(values) if isinstance(values, Tensor) else values
        data, columns = packed.data, packed.columns
        has_rows = data.stride(1) == 1
        rows = data.view(torch.uint8) if has_rows else None
        word_columns = None if has_rows else data.T.view(torch.uint32)
        dtype = str(packed.field.dtype).removeprefix("torch.")
        return cls(_pack_field(packed.field), rows, word_columns, columns.start, columns.stop, dtype)

    @classmethod
    def by_row(cls, grid: Grid | PackedGrid) -> Self:
        """Returns a grid's values with a row for each output."""
        if isinstance(grid, PackedGrid) or len(grid.values) == len(grid.rows):
            return cls.of(grid.values)
        return cls.of(grid.values.index_select(0, grid.rows))


class ScalarCodes(NamedTuple):
    encoding: str
    values: Values
    table: tuple[int, ...] | None = None


class VectorCodes(NamedTuple):
    codebook: _native.Codebook
    indices: Values
    signs: Values | None


class Factors(NamedTuple):
    values: Values
    groups: Tensor


class ScaleGrid(NamedTuple):
    values: Values
    factors: Factors | None

    @classmethod
    def of(cls, values: Grid | PackedGrid, factors: Grid | PackedGrid | None) -> Self:
        if factors is None:
            return cls(Values.by_row(values), None)
        factor_values = Values.of(factors.values) if len(factors.values) == 1 else Values.by_row(factors)
        return cls(Values.by_row(values), Factors(factor_values, factors.columns.view(torch.uint32)))


class QuantizedMatrix(NamedTuple):
    codes: ScalarCodes | VectorCodes
    groups: Tensor
    scales: ScaleGrid
    zeros: Values | None
    offsets: ScaleGrid | None
    is_embedding: bool

    @classmethod
    def of(cls, weight: Quantized | BitPacked, is_embedding: bool) -> Self:
        layout, fields = (
            (weight.layout, weight.fields) if isinstance(weight, BitPacked) else (type(weight), vars(weight))
        )
        zeros, offsets = fields.get("zeros"), fields.get("offsets")
        return cls(
            codes=_codes(layout, fields),
            groups=fields["scales"].columns.view(torch.uint32),
            scales=ScaleGrid.of(fields["scales"], fields.get("factors")),
            zeros=None if zeros is None else Values.by_row(zeros),
            offsets=None if offsets is None else ScaleGrid.of(offsets, fields.get("offset_factors")),
            is_embedding=is_embedding,
        )


def _codes(layout: type[Quantized], fields: Mapping[str, Any]) -> ScalarCodes | VectorCodes:
    codes = Values.of(fields["codes"])
    if layout is GroupedInteger:
        return ScalarCodes("integer", codes)
    if layout is OffsetInteger:
        return ScalarCodes("unsigned", codes)
    if layout is TableInteger:
        return ScalarCodes("table", codes, fields["table"])
    if layout is ScaledFloat:
        return ScalarCodes(fields["encoding"], codes)
    if layout is VectorQuantized:
        signs = fields.get("signs")
        return VectorCodes(_pack_codebook(fields["codebook"]), codes, None if signs is None else Values.of(signs))
    raise TypeError(f"the cpu back end cannot pack {layout.__name__}")


# All the matrices of a type share one packed codebook, so that it stays in the CPU's cache from expert to expert.
@lru_cache
def _pack_codebook(codebook: Codebook) -> _native.Codebook:
    return _native.Codebook(codebook.codes, codebook.table)


@lru_cache(maxsize=256)
def _pack_field(field: BitField) -> _native.BitField:
    table = None
    if field.table is not None:
        table = field.table.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[field.dtype.itemsize]).tolist()
    return _native.BitField(field.block_bits, [list(bits) for bits in field.positions], field.bias, table)
