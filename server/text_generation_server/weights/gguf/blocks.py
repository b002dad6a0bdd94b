"""GGUF's quantised types, each as a layout that holds exactly the same weights.

A block holds 32 to 256 consecutive weights of a row. Each type has a function here that says where a block's fields
are, under the names that the layout gives them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from gguf import quants
from torch import Tensor

from text_generation_kernels.bit_fields import BitField, PackedValues
from text_generation_kernels.bit_packed import BitPacked, PackedGrid, equal_groups
from text_generation_kernels.layouts import (
    FLOAT_VALUES,
    GroupedInteger,
    OffsetInteger,
    Quantized,
    ScaledFloat,
    TableInteger,
    VectorQuantized,
)
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.weights.gguf.block_fields import Field, half, negated_half, runs, words
from text_generation_server.weights.gguf.codebooks import iq1_codebook, signed_codebook
from text_generation_server.weights.scales import check_finite

# A layout's arguments, with a `Field` in place of each tensor and each grid.
Fields = dict[str, Any]
_Description = Callable[[], Fields]

_GRIDS = ("scales", "factors", "offsets", "offset_factors")
_TYPES: dict[str, tuple[type[Quantized], _Description]] = {}


def describe_blocks(type_name: str, rows: Tensor, label: str) -> BitPacked:
    """Returns the layout of a matrix whose `rows` are uint8 [outputs, a row's bytes], without reading them.

    A scale that is infinite or not a number is refused when the layout is used. The error calls the tensor `label`.
    """
    block_weights, block_bytes = BLOCK_SIZES[type_name]
    num_blocks = rows.shape[1] // block_bytes
    layout, block_fields = _fields_of(type_name)
    fields = dict(block_fields)
    for name, field in block_fields.items():
        if isinstance(field, BitField):
            num_values = num_blocks * len(field.positions)
            fields[name] = PackedValues(rows, field, range(num_values))
            if name in _GRIDS:
                fields[name] = PackedGrid(fields[name], equal_groups(num_blocks * block_weights, num_values))
    return BitPacked(layout, fields, partial(check_finite, label))


@cache
def _fields_of(type_name: str) -> tuple[type[Quantized], dict[str, Any]]:
    layout, describe = _TYPES[type_name]
    size = BLOCK_SIZES[type_name].bytes
    return layout, {name: part.in_block(size) if isinstance(part, Field) else part for name, part in describe().items()}


def _describes(type_name: str, layout: type[Quantized]) -> Callable[[_Description], _Description]:
    def register(describe: _Description) -> _Description:
        _TYPES[type_name] = layout, describe
        return describe

    return register


# Blocks of 32 integers.


@_describes("Q4_0", GroupedInteger)
def _q4_0() -> Fields:
    return {"codes": runs(2, 32, width=4, run=16).centred(), "scales": half(0)}


@_describes("Q5_0", GroupedInteger)
def _q5_0() -> Fields:
    return {"codes": runs(6, 32, width=4, run=16).below(runs(2, 32, width=1)).centred(), "scales": half(0)}


@_describes("Q8_0", GroupedInteger)
def _q8_0() -> Fields:
    return {"codes": runs(2, 32, width=8).viewed_as(torch.int8), "scales": half(0)}


@_describes("Q4_1", OffsetInteger)
def _q4_1() -> Fields:
    return {"codes": runs(4, 32, width=4, run=16), "scales": half(0), "offsets": half(2)}


@_describes("Q5_1", OffsetInteger)
def _q5_1() -> Fields:
    return {"codes": runs(8, 32, width=4, run=16).below(runs(4, 32, width=1)), "scales": half(0), "offsets": half(2)}


# The K types: super-blocks of 256 integers, with a small integer scale for each 16 or 32.


def _centred_scales(field: Field) -> Field:
    return field.scales(lambda stored: stored - (1 << field.width - 1))


@_describes("Q2_K", OffsetInteger)
def _q2_k() -> Fields:
    return {
        "codes": runs(16, 256, width=2, run=32),
        "scales": words(0, 16, stride=1, width=4).scales(),
        "factors": half(80),
        "offsets": words(0, 16, stride=1, first_bit=4, width=4).scales(),
        "offset_factors": negated_half(82),
    }


@_describes("Q3_K", GroupedInteger)
def _q3_k() -> Fields:
    return {
        "codes": runs(32, 256, width=2, run=32).below(runs(0, 256, width=1, run=32)).centred(),
        "scales": _centred_scales(runs(96, 16, width=4, run=8).below(runs(104, 16, width=2, run=4))),
        "factors": half(108),
    }


@_describes("Q4_K", OffsetInteger)
def _q4_k() -> Fields:
    return {"codes": runs(16, 256, width=4, run=32), **_six_bit_scales_and_offsets()}


@_describes("Q5_K", OffsetInteger)
def _q5_k() -> Fields:
    codes = runs(48, 256, width=4, run=32).below(runs(16, 256, width=1, run=32))
    return {"codes": codes, **_six_bit_scales_and_offsets()}


def _six_bit_scales_and_offsets() -> Fields:
    """Describes the first 16 bytes of Q4_K and Q5_K.

    The first four groups have the low six bits of a byte each. The others have a nibble, under that byte's top bits.
    """

    def eight(start: int, nibble: int) -> Field:
        nibbles = words(12, 4, stride=1, first_bit=4 * nibble, width=4)
        split = nibbles.below(words(start, 4, stride=1, first_bit=6, width=2))
        return words(start, 4, stride=1, width=6).then(split).scales()

    return {"scales": eight(4, 0), "factors": half(0), "offsets": eight(8, 1), "offset_factors": negated_half(2)}


@_describes("Q6_K", GroupedInteger)
def _q6_k() -> Fields:
    return {
        "codes": runs(0, 256, width=4, run=64).below(runs(128, 256, width=2, run=32)).centred(),
        "scales": runs(192, 16, width=8).scales(lambda byte: (byte + 128) % 256 - 128),
        "factors": half(208),
    }


# Codes of four bits that are not evenly spaced.

_IQ4_TABLE: tuple[int, ...] = quants.IQ4_NL.kvalues


@_describes("IQ4_NL", TableInteger)
def _iq4_nl() -> Fields:
    return {"codes": runs(2, 32, width=4, run=16), "scales": half(0), "table": _IQ4_TABLE}


@_describes("IQ4_XS", TableInteger)
def _iq4_xs() -> Fields:
    return {
        "codes": runs(8, 256, width=4, run=16),
        "scales": _centred_scales(runs(4, 8, width=4).below(runs(2, 8, width=2))),
        "factors": half(0),
        "table": _IQ4_TABLE,
    }


@_describes("MXFP4", ScaledFloat)
def _mxfp4() -> Fields:
    # The byte e stands for 2^(e − 127). The last is E8M0's NaN.
    scales = runs(0, 1, width=8).looked_up(torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).bfloat16())
    return {"codes": runs(1, 32, width=4, run=16), "scales": scales, "encoding": "e2m1"}


@_describes("NVFP4", ScaledFloat)
def _nvfp4() -> Fields:
    # These are E4M3 without a sign or a NaN. llama.cpp ignores the top bit, and takes 0x7F as zero but 0xFF as 480.
    magnitudes = FLOAT_VALUES["e4m3"][:0x7F].tolist()
    scales = runs(0, 4, width=8).looked_up(torch.tensor([*magnitudes, 0, *magnitudes, 480], dtype=torch.bfloat16))
    return {"codes": runs(4, 64, width=4, run=8), "scales": scales, "encoding": "e2m1"}


# Super-blocks of 256 weights, in vectors of 4 or 8 from a codebook.

# Where seven sign bits are stored, the eighth makes the number of negative weights even.
_SIGNS_WITH_PARITY = torch.tensor([signs | signs.bit_count() % 2 << 7 for signs in range(128)], dtype=torch.uint8)


def _odd_scales(field: Field, unit: float) -> Field:
    return field.scales(lambda stored: (2 * stored + 1) * unit)


def _signs_and_scales(start: int, stride: int, unit: float) -> Fields:
    """Describes a word of 32 bits for each 32 weights, which has four times seven sign bits, and a scale on top."""
    return {
        "signs": words(start, 8, stride=stride, width=7, per_word=4).looked_up(_SIGNS_WITH_PARITY),
        "scales": _odd_scales(words(start, 8, stride=stride, first_bit=28, width=4), unit),
    }


@_describes("IQ2_XXS", VectorQuantized)
def _iq2_xxs() -> Fields:
    return {
        "codes": words(2, 8, stride=8, width=8, per_word=4).viewed_as(torch.int16),
        **_signs_and_scales(6, 8, 1 / 8),
        "factors": half(0),
        "codebook": signed_codebook("IQ2_XXS"),
    }


@_describes("IQ2_XS", VectorQuantized)
def _iq2_xs() -> Fields:
    return {
        "codes": words(2, 32, stride=2, width=9).viewed_as(torch.int16),
        "signs": words(2, 32, stride=2, first_bit=9, width=7).looked_up(_SIGNS_WITH_PARITY),
        "scales": _odd_scales(runs(66, 16, width=4), 1 / 8),
        "factors": half(0),
        "codebook": signed_codebook("IQ2_XS"),
    }


@_describes("IQ2_S", VectorQuantized)
def _iq2_s() -> Fields:
    return {
        "codes": runs(2, 32, width=8).below(runs(66, 32, width=2)).viewed_as(torch.int16),
        "signs": runs(34, 32, width=8),
        "scales": _odd_scales(runs(74, 16, width=4), 1 / 8),
        "factors": half(0),
        "codebook": signed_codebook("IQ2_S"),
    }


@_describes("IQ3_XXS", VectorQuantized)
def _iq3_xxs() -> Fields:
    return {
        "codes": runs(2, 64, width=8).viewed_as(torch.int16),
        **_signs_and_scales(66, 4, 1 / 4),
        "factors": half(0),
        "codebook": signed_codebook("IQ3_XXS"),
    }


@_describes("IQ3_S", VectorQuantized)
def _iq3_s() -> Fields:
    return {
        "codes": runs(2, 64, width=8).below(runs(66, 64, width=1)).viewed_as(torch.int16),
        "signs": runs(74, 32, width=8),
        "scales": _odd_scales(runs(106, 8, width=4), 1),
        "factors": half(0),
        "codebook": signed_codebook("IQ3_S"),
    }


@_describes("IQ1_S", VectorQuantized)
def _iq1_s() -> Fields:
    # A word of 16 bits has three high bits for each of four indices, then a scale, and then the sign of their ⅛.
    indices = runs(2, 32, width=8).below(words(34, 8, stride=2, width=3, per_word=4))
    return {
        "codes": indices.below(words(34, 8, stride=2, first_bit=15, width=1)).viewed_as(torch.int16),
        "scales": _odd_scales(words(34, 8, stride=2, first_bit=12, width=3), 1 / 8),
        "factors": half(0),
        "codebook": iq1_codebook(),
    }


@_describes("IQ1_M", VectorQuantized)
def _iq1_m() -> Fields:
    # A word of 16 bits has four scales, and then a nibble of the super-block's float16.
    nibbles = words(48, 4, stride=2, first_bit=12, width=4).positions
    return {
        "codes": runs(0, 32, width=8).below(runs(32, 32, width=4)).viewed_as(torch.int16),
        "scales": _odd_scales(words(48, 4, stride=2, width=3, per_word=4), 1 / 8),
        "factors": Field([[position for nibble in nibbles for position in nibble]], torch.float16),
        "codebook": iq1_codebook(),
    }
