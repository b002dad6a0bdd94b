"""Conversions and products inside kernels.

Triton's interpreter has no bfloat16 arithmetic and rounds narrow floats wrongly. So kernels compute in float32, and
narrow or multiply only through these functions, which make up for it.
"""

import torch
import triton.language as tl

from text_generation_kernels.gpu.device import INTERPRETED, jit
from text_generation_kernels.layouts import FloatEncoding

FP8_ENCODINGS: dict[torch.dtype, FloatEncoding] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}

_INTERPRETED = tl.constexpr(INTERPRETED)


@jit()
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` in `dtype`, rounded to the nearest."""
    if x.dtype != dtype:
        x = x.to(tl.float32)
        if _INTERPRETED and dtype == tl.bfloat16:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
            x = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@jit()
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, swapped: tl.constexpr, precision: tl.constexpr) -> tl.tensor:
    """`total` + `a` × `b`. `precision` is for float32 factors.

    `swapped` computes the transpose. Wide MMA wants 64 rows on the left, and takes only that factor from registers.
    """
    if _INTERPRETED and a.dtype == tl.bfloat16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if swapped:
        total = tl.dot(b.T, a.T, total.T, input_precision=precision).T
    else:
        total = tl.dot(a, b, total, input_precision=precision)
    return total


@jit()
def decode_float(codes: tl.tensor, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """The float32 values of uint8 codes. Without `has_fp8`, E4M3's NaN comes out as 480.

    A code's bits are moved into a float16's, which keeps subnormals, and a factor corrects the exponent's bias.
    """
    if encoding == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif encoding == "e2m1":
        bits = codes.to(tl.uint16)
        values = (((bits << 9) | (bits << 12)) & 0x8E00).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@jit()
def encode_fp8(x: tl.tensor, encoding: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """The nearest uint8 code to each float32. Values past the largest get that, and NaN stays NaN."""
    if has_fp8 and encoding == "e4m3" and not _INTERPRETED:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        dropped: tl.constexpr = 20 if encoding == "e4m3" else 21
        bias: tl.constexpr = 7 if encoding == "e4m3" else 15
        size = tl.minimum(tl.abs(x), 448.0 if encoding == "e4m3" else 57344.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1 - ((127 - bias) << 23))) >> dropped
        # Added to a number whose last bit is worth the smallest subnormal, a size leaves its code in the low bits.
        subnormal = (size + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
        magnitude = tl.where(x == x, tl.where(size < 2.0 ** (1 - bias), subnormal, normal), 0x7F)
        codes = (magnitude | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return codes
