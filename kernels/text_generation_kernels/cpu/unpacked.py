"""A quantised layout in the form that the native packer takes. `gemm/unpacked.rs` describes each field."""

from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from text_generation_kernels import _native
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


class ScalarCodes(NamedTuple):
    encoding: str
    values: Tensor
    table: tuple[int, ...] | None = None


class VectorCodes(NamedTuple):
    codebook: _native.Codebook
    indices: Tensor
    signs: Tensor | None


class Factors(NamedTuple):
    values: Tensor
    groups: Tensor


class ScaleGrid(NamedTuple):
    values: Tensor
    factors: Factors | None

    @classmethod
    def of(cls, values: Grid, factors: Grid | None) -> Self:
        if factors is None:
            return cls(values.by_row(), None)
        factor_values = factors.values.float() if len(factors.values) == 1 else factors.by_row()
        return cls(values.by_row(), Factors(factor_values, factors.columns.view(torch.uint32)))


class QuantizedMatrix(NamedTuple):
    codes: ScalarCodes | VectorCodes
    groups: Tensor
    scales: ScaleGrid
    zeros: Tensor | None
    offsets: ScaleGrid | None
    is_embedding: bool

    @classmethod
    def of(cls, weight: Quantized, is_embedding: bool) -> Self:
        zeros = weight.zeros if isinstance(weight, GroupedInteger) else None
        return cls(
            codes=_codes(weight),
            groups=weight.scales.columns.view(torch.uint32),
            scales=ScaleGrid.of(weight.scales, weight.factors),
            zeros=None if zeros is None else zeros.values[zeros.rows],
            offsets=ScaleGrid.of(weight.offsets, weight.offset_factors) if isinstance(weight, OffsetInteger) else None,
            is_embedding=is_embedding,
        )


def _codes(weight: Quantized) -> ScalarCodes | VectorCodes:
    match weight:
        case GroupedInteger():
            return ScalarCodes("integer", weight.codes.view(torch.uint8))
        case OffsetInteger():
            return ScalarCodes("unsigned", weight.codes)
        case TableInteger():
            return ScalarCodes("table", weight.codes, weight.table)
        case ScaledFloat():
            return ScalarCodes(weight.encoding, weight.codes.view(torch.uint8))
        case VectorQuantized():
            return VectorCodes(_pack_codebook(weight.codebook), weight.codes.view(torch.uint16), weight.signs)
    raise TypeError(f"the cpu back end cannot pack {type(weight).__name__}")


# All the matrices of a type share one packed codebook, so that it stays in the CPU's cache from expert to expert.
@lru_cache
def _pack_codebook(codebook: Codebook) -> _native.Codebook:
    return _native.Codebook(codebook.codes, codebook.table)
