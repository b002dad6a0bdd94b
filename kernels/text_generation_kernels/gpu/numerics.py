"""Float conversions and `tl.dot`, for use inside kernels.

Triton's interpreter has no bfloat16 arithmetic, and rounds to narrow floats wrongly. So kernels compute in float32, and
cast down or multiply matrices only through these functions, which work round those faults.
"""

import torch
import triton.language as tl

from text_generation_kernels.gpu.device import INTERPRETED
from text_generation_kernels.gpu.launch import jit
from text_generation_kernels.layouts import FloatEncoding

FP8_ENCODINGS: dict[torch.dtype, FloatEncoding] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# The largest finite values.
E4M3_MAX = tl.constexpr(448.0)
_E5M2_MAX = tl.constexpr(57344.0)

_INTERPRETED = tl.constexpr(INTERPRETED)


@jit()
def downcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Casts `x` to `dtype`, rounding to the nearest."""
    if x.dtype != dtype:
        x = x.to(tl.float32)
        if _INTERPRETED and dtype == tl.bfloat16:
            # Round the upper 16 bits by hand, with ties to even. NaN stays NaN.
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
            x = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@jit()
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, swap_ab: tl.constexpr, precision: tl.constexpr) -> tl.tensor:
    """Returns `acc` + `a` × `b`. `precision` applies to float32 operands.

    `swap_ab` computes it as (bᵀ × aᵀ)ᵀ. Asynchronous MMA needs 64 rows in its left operand, and takes only that
    operand from registers.
    """
    if _INTERPRETED and a.dtype == tl.bfloat16:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if swap_ab:
        acc = tl.dot(b.T, a.T, acc.T, input_precision=precision).T
    else:
        acc = tl.dot(a, b, acc, input_precision=precision)
    return acc


@jit()
def decode_float(codes: tl.tensor, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Converts FP8 or FP4 codes, held as uint8, to float32. Without `has_fp8`, E4M3's NaN comes out as 480.

    Without a hardware conversion, a code's bits are shifted into a float16's fields, which keeps subnormals. A factor
    of 2^(15 − the encoding's exponent bias) then corrects the exponent.
    """
    if encoding == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif encoding == "e2m1":
        bits = codes.to(tl.uint16)
        # The magnitude goes to bits 9 to 11, and the sign to bit 15.
        values = (((bits << 9) | (bits << 12)) & 0x8E00).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # Sign extension leaves the sign in bits 14 and 15, and bit 14 is cleared.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@jit()
def encode_fp8(x: tl.tensor, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Converts float32 to the nearest FP8 code, held as uint8. Large values saturate, and NaN stays NaN."""
    if has_fp8 and encoding == "e4m3" and not _INTERPRETED:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # FP8 keeps 3 or 2 of float32's 23 mantissa bits.
        dropped_bits: tl.constexpr = 20 if encoding == "e4m3" else 21
        exponent_bias: tl.constexpr = 7 if encoding == "e4m3" else 15
        magnitude = tl.minimum(tl.abs(x), E4M3_MAX if encoding == "e4m3" else _E5M2_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        # One addition rounds to the nearest, with ties to even, and changes the exponent's bias.
        round_and_rebias: tl.constexpr = (1 << (dropped_bits - 1)) - 1 - ((127 - exponent_bias) << 23)
        normal = (bits + ((bits >> dropped_bits) & 1) + round_and_rebias) >> dropped_bits
        # Adding a float whose last bit is worth the smallest subnormal leaves a subnormal's code in the low bits.
        subnormal = (magnitude + 2.0 ** (dropped_bits + 1 - exponent_bias)).to(tl.int32, bitcast=True) & 0xFF
        is_subnormal = magnitude < 2.0 ** (1 - exponent_bias)
        unsigned = tl.where(x == x, tl.where(is_subnormal, subnormal, normal), 0x7F)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (unsigned | sign).to(tl.uint8)
    return codes
