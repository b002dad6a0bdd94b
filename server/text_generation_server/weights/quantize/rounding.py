"""The two halves of round-to-nearest quantisation: scale rules and encoders.

A scale rule maps `blocks`, [row blocks, rows in a block, column blocks, columns in a block], to a scale for each block.
An encoder maps weight / scale to the nearest code, and may overwrite its argument.
"""

from collections.abc import Callable

import torch
from torch import Tensor

ScaleRule = Callable[[Tensor], Tensor]

# The axes of `blocks` that lie within one block.
_BLOCK_AXES = (1, 3)


def clamp_away_from_zero(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps scales nonzero when they are stored as `dtype`, so that a block of zeros is not divided by zero."""
    min_magnitude = max(torch.finfo(dtype).tiny, torch.finfo().tiny)
    return scales.abs().clamp_(min=min_magnitude).copysign_(scales)


def absmax_scale(max_value: float) -> ScaleRule:
    """Returns the rule scale = max |w| / `max_value`."""

    def choose(blocks: Tensor) -> Tensor:
        return blocks.abs().amax(3).amax(1) / max_value

    return choose


def power_of_two_scale(max_value: float) -> ScaleRule:
    """Returns the rule that picks the smallest power of two with max |w| / scale ≤ `max_value`."""

    def choose(blocks: Tensor) -> Tensor:
        # The absmax scale is mantissa × 2^exponent, with a mantissa in [0.5, 1), or 0 for a block of zeros.
        mantissa, exponent = absmax_scale(max_value)(blocks).frexp()
        is_power_of_two = mantissa == 0.5
        return torch.ldexp(mantissa.ceil(), torch.where(is_power_of_two, exponent - 1, exponent))

    return choose


def least_squares_int4_scale(blocks: Tensor) -> Tensor:
    """Gives the weight of largest magnitude the code −8, and then fits the scale to the codes by least squares.

    About half of the scales are therefore negative. That lets every block use all 16 codes, although +8 is not one,
    and costs less perplexity than positive scales do.
    """
    highest = blocks.amax(_BLOCK_AXES, keepdim=True)
    lowest = blocks.amin(_BLOCK_AXES, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)
    codes = (blocks / clamp_away_from_zero(extreme / -8, torch.float32)).round_().clamp_(-8, 7)
    # scale = Σ code × w / Σ code²
    # In float64 the sum is exact, so every implementation gives the same scale, whatever order it adds in.
    return (codes * blocks).sum(_BLOCK_AXES, dtype=torch.float64).float() / codes.square_().sum(_BLOCK_AXES).clamp_(
        min=1
    )


def to_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).view(torch.uint8)


def to_fp4(x: Tensor) -> Tensor:
    # The codes 0 to 7 stand for the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign.
    # So for a magnitude m, code = round(min(2m, m + 2, m / 2 + 4)), up to 7.
    sign_bits = x.signbit().view(torch.uint8) << 3
    magnitude = x.abs_()
    codes = torch.minimum(magnitude * 2, magnitude + 2)
    codes.clamp_(max=magnitude.mul_(0.5).add_(4))
    return codes.round_().clamp_(max=7).to(torch.uint8) | sign_bits


def to_int8(x: Tensor) -> Tensor:
    return x.round_().clamp_(-128, 127).to(torch.int8)


def to_int4(x: Tensor) -> Tensor:
    return x.round_().clamp_(-8, 7).to(torch.int8)
