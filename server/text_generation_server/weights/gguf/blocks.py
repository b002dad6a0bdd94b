"""Decoding GGUF's quantised types, each into a layout that holds exactly the same weights.

A block holds 32 to 256 consecutive weights of a row. Each type has a function here that says where a block's fields
are, and returns them under the names that the layout gives them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from gguf import quants
from torch import Tensor

from text_generation_kernels.layouts import (
    FLOAT_VALUES,
    Grid,
    GroupedInteger,
    OffsetInteger,
    Quantized,
    ScaledFloat,
    TableInteger,
    VectorQuantized,
)
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.weights.gguf.block_fields import Blocks, split_bits
from text_generation_server.weights.gguf.codebooks import iq1_codebook, signed_codebook

# A layout's arguments. The tensors are [blocks, values in a block].
Fields = dict[str, Any]
_Reader = Callable[[Blocks], Fields]

# About this many weights are decoded at a time, so the temporaries stay in the CPU's cache.
_SLAB_WEIGHTS = 1 << 21
_GRIDS = ("scales", "factors", "offsets", "offset_factors")
_TYPES: dict[str, tuple[type[Quantized], _Reader]] = {}


def decode_blocks(type_name: str, rows: Tensor) -> Quantized:
    """Returns the layout of a matrix whose `rows` are uint8 [outputs, a row's bytes]. It shares no memory with them.

    A scale that is infinite or not a number is passed on, for the caller to refuse.
    """
    layout, read = _TYPES[type_name]
    block_weights, block_bytes = BLOCK_SIZES[type_name]
    num_outputs, row_bytes = rows.shape
    num_inputs = row_bytes // block_bytes * block_weights

    fields: Fields = {}
    slab_rows = math.ceil(_SLAB_WEIGHTS / num_inputs)
    for start in range(0, num_outputs, slab_rows):
        slab = rows[start : start + slab_rows]
        for name, value in read(Blocks(slab.reshape(-1, block_bytes))).items():
            if not isinstance(value, Tensor):
                fields[name] = value
                continue
            if start == 0:
                fields[name] = value.new_empty(num_outputs, value.numel() // len(slab))
            fields[name][start : start + slab_rows] = value.reshape(len(slab), -1)

    for name in fields.keys() & _GRIDS:
        group_size = num_inputs // fields[name].shape[1]
        fields[name] = Grid.of_blocks(fields[name], (num_outputs, num_inputs), (1, group_size))
    return layout(**fields)


def _decodes(type_name: str, layout: type[Quantized]) -> Callable[[_Reader], _Reader]:
    def register(read: _Reader) -> _Reader:
        _TYPES[type_name] = layout, read
        return read

    return register


def _centred(codes: Tensor, bits: int) -> Tensor:
    """Returns code − 2^(bits − 1) in int8, overwriting `codes`."""
    return codes.view(torch.int8).sub_(1 << bits - 1)


# Blocks of 32 integers.


@_decodes("Q4_0", GroupedInteger)
def _q4_0(blocks: Blocks) -> Fields:
    return {"codes": _centred(blocks.bits(2, 32, width=4, run=16), 4), "scales": blocks.half(0)}


@_decodes("Q5_0", GroupedInteger)
def _q5_0(blocks: Blocks) -> Fields:
    codes = blocks.bits(6, 32, width=4, run=16) | blocks.bits(2, 32, width=1, run=1, shift=4)
    return {"codes": _centred(codes, 5), "scales": blocks.half(0)}


@_decodes("Q8_0", GroupedInteger)
def _q8_0(blocks: Blocks) -> Fields:
    return {"codes": blocks.values(2, 32, torch.int8), "scales": blocks.half(0)}


@_decodes("Q4_1", OffsetInteger)
def _q4_1(blocks: Blocks) -> Fields:
    return {"codes": blocks.bits(4, 32, width=4, run=16), "scales": blocks.half(0), "offsets": blocks.half(2)}


@_decodes("Q5_1", OffsetInteger)
def _q5_1(blocks: Blocks) -> Fields:
    codes = blocks.bits(8, 32, width=4, run=16) | blocks.bits(4, 32, width=1, run=1, shift=4)
    return {"codes": codes, "scales": blocks.half(0), "offsets": blocks.half(2)}


# The K types: super-blocks of 256 integers, with a small integer scale for each 16 or 32.


@_decodes("Q2_K", OffsetInteger)
def _q2_k(blocks: Blocks) -> Fields:
    pairs = blocks.values(0, 16)
    return {
        "codes": blocks.bits(16, 256, width=2, run=32),
        "scales": (pairs & 15).bfloat16(),
        "factors": blocks.half(80),
        "offsets": (pairs >> 4).bfloat16(),
        "offset_factors": -blocks.half(82),
    }


@_decodes("Q3_K", GroupedInteger)
def _q3_k(blocks: Blocks) -> Fields:
    codes = blocks.bits(32, 256, width=2, run=32) | blocks.bits(0, 256, width=1, run=32, shift=2)
    scales = blocks.bits(96, 16, width=4, run=8) | blocks.bits(104, 16, width=2, run=4, shift=4)
    return {"codes": _centred(codes, 3), "scales": _centred(scales, 6).bfloat16(), "factors": blocks.half(108)}


@_decodes("Q4_K", OffsetInteger)
def _q4_k(blocks: Blocks) -> Fields:
    return {"codes": blocks.bits(16, 256, width=4, run=32), **_six_bit_scales_and_offsets(blocks)}


@_decodes("Q5_K", OffsetInteger)
def _q5_k(blocks: Blocks) -> Fields:
    codes = blocks.bits(48, 256, width=4, run=32) | blocks.bits(16, 256, width=1, run=32, shift=4)
    return {"codes": codes, **_six_bit_scales_and_offsets(blocks)}


def _six_bit_scales_and_offsets(blocks: Blocks) -> Fields:
    """Reads the first 16 bytes of Q4_K and Q5_K.

    The first four groups have the low six bits of a byte each. The others have a nibble, under that byte's top bits.
    """
    whole = blocks.values(4, 8)
    split = blocks.bits(12, 8, width=4, run=4) | whole >> 6 << 4
    # Both have four scales and then four offsets.
    scales, offsets = torch.cat([(whole & 63).view(-1, 2, 4), split.view(-1, 2, 4)], dim=2).bfloat16().unbind(1)
    return {"scales": scales, "factors": blocks.half(0), "offsets": offsets, "offset_factors": -blocks.half(2)}


@_decodes("Q6_K", GroupedInteger)
def _q6_k(blocks: Blocks) -> Fields:
    codes = blocks.bits(0, 256, width=4, run=64) | blocks.bits(128, 256, width=2, run=32, shift=4)
    scales = blocks.values(192, 16, torch.int8)
    return {"codes": _centred(codes, 6), "scales": scales.bfloat16(), "factors": blocks.half(208)}


# Codes of four bits that are not evenly spaced.

_IQ4_TABLE: tuple[int, ...] = quants.IQ4_NL.kvalues
# The byte e stands for 2^(e − 127). The last is E8M0's NaN.
_MXFP4_SCALES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).bfloat16()
# These are E4M3 without a sign or a NaN. llama.cpp ignores the top bit, and takes 0x7F as zero but 0xFF as 480.
_E4M3_MAGNITUDES = FLOAT_VALUES["e4m3"][:0x7F].tolist()
_NVFP4_SCALES = torch.tensor([*_E4M3_MAGNITUDES, 0, *_E4M3_MAGNITUDES, 480], dtype=torch.bfloat16)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten().int()).view(indices.shape)


@_decodes("IQ4_NL", TableInteger)
def _iq4_nl(blocks: Blocks) -> Fields:
    return {"codes": blocks.bits(2, 32, width=4, run=16), "scales": blocks.half(0), "table": _IQ4_TABLE}


@_decodes("IQ4_XS", TableInteger)
def _iq4_xs(blocks: Blocks) -> Fields:
    scales = blocks.bits(4, 8, width=4, run=1) | blocks.bits(2, 8, width=2, run=1, shift=4)
    return {
        "codes": blocks.bits(8, 256, width=4, run=16),
        "scales": _centred(scales, 6).bfloat16(),
        "factors": blocks.half(0),
        "table": _IQ4_TABLE,
    }


@_decodes("MXFP4", ScaledFloat)
def _mxfp4(blocks: Blocks) -> Fields:
    scales = _look_up(_MXFP4_SCALES, blocks.values(0, 1))
    return {"codes": blocks.bits(1, 32, width=4, run=16), "scales": scales, "encoding": "e2m1"}


@_decodes("NVFP4", ScaledFloat)
def _nvfp4(blocks: Blocks) -> Fields:
    scales = _look_up(_NVFP4_SCALES, blocks.values(0, 4))
    return {"codes": blocks.bits(4, 64, width=4, run=8), "scales": scales, "encoding": "e2m1"}


# Super-blocks of 256 weights, in vectors of 4 or 8 from a codebook.

# Where seven sign bits are stored, the eighth makes the number of negative weights even.
_SIGNS_WITH_PARITY = torch.tensor([signs | signs.bit_count() % 2 << 7 for signs in range(128)], dtype=torch.uint8)


def _odd_scales(stored: Tensor, unit: float) -> Tensor:
    return (2 * stored.bfloat16() + 1) * unit


def _indices(low_bytes: Tensor, high_bits: Tensor) -> Tensor:
    return low_bytes.short() | high_bits.short() << 8


def _signs_and_scales(words: Tensor, unit: float) -> Fields:
    """Splits an int32 for each 32 weights, which has four times seven sign bits, and a scale on top."""
    signs = _look_up(_SIGNS_WITH_PARITY, split_bits(words, width=7, count=4))
    return {"signs": signs, "scales": _odd_scales(words >> 28 & 15, unit)}


@_decodes("IQ2_XXS", VectorQuantized)
def _iq2_xxs(blocks: Blocks) -> Fields:
    words = blocks.values(2, 16, torch.int32)
    return {
        "codes": words[:, ::2].contiguous().view(torch.uint8).short(),
        **_signs_and_scales(words[:, 1::2].contiguous(), 1 / 8),
        "factors": blocks.half(0),
        "codebook": signed_codebook("IQ2_XXS"),
    }


@_decodes("IQ2_XS", VectorQuantized)
def _iq2_xs(blocks: Blocks) -> Fields:
    words = blocks.values(2, 32, torch.int16)
    return {
        "codes": words & 511,
        "signs": _look_up(_SIGNS_WITH_PARITY, words >> 9 & 127),
        "scales": _odd_scales(blocks.bits(66, 16, width=4, run=1), 1 / 8),
        "factors": blocks.half(0),
        "codebook": signed_codebook("IQ2_XS"),
    }


@_decodes("IQ2_S", VectorQuantized)
def _iq2_s(blocks: Blocks) -> Fields:
    return {
        "codes": _indices(blocks.values(2, 32), blocks.bits(66, 32, width=2, run=1)),
        "signs": blocks.values(34, 32),
        "scales": _odd_scales(blocks.bits(74, 16, width=4, run=1), 1 / 8),
        "factors": blocks.half(0),
        "codebook": signed_codebook("IQ2_S"),
    }


@_decodes("IQ3_XXS", VectorQuantized)
def _iq3_xxs(blocks: Blocks) -> Fields:
    return {
        "codes": blocks.values(2, 64).short(),
        **_signs_and_scales(blocks.values(66, 8, torch.int32), 1 / 4),
        "factors": blocks.half(0),
        "codebook": signed_codebook("IQ3_XXS"),
    }


@_decodes("IQ3_S", VectorQuantized)
def _iq3_s(blocks: Blocks) -> Fields:
    return {
        "codes": _indices(blocks.values(2, 64), blocks.bits(66, 64, width=1, run=1)),
        "signs": blocks.values(74, 32),
        "scales": _odd_scales(blocks.bits(106, 8, width=4, run=1), 1),
        "factors": blocks.half(0),
        "codebook": signed_codebook("IQ3_S"),
    }


@_decodes("IQ1_S", VectorQuantized)
def _iq1_s(blocks: Blocks) -> Fields:
    # A word has three high bits for each of four indices, then a scale, and then the sign of their ⅛.
    words = blocks.values(34, 8, torch.int16)
    high_bits = split_bits(words, width=3, count=4) | (words >> 12 & 8).repeat_interleave(4, dim=1)
    return {
        "codes": _indices(blocks.values(2, 32), high_bits),
        "scales": _odd_scales(words >> 12 & 7, 1 / 8),
        "factors": blocks.half(0),
        "codebook": iq1_codebook(),
    }


@_decodes("IQ1_M", VectorQuantized)
def _iq1_m(blocks: Blocks) -> Fields:
    # A word has four scales, and then a nibble of the super-block's float16.
    words = blocks.values(48, 4, torch.int16)
    nibbles = (words >> 12 & 15).to(torch.uint8)
    return {
        "codes": _indices(blocks.values(0, 32), blocks.bits(32, 32, width=4, run=1)),
        "scales": _odd_scales(split_bits(words, width=3, count=4), 1 / 8),
        "factors": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.float16),
        "codebook": iq1_codebook(),
    }
