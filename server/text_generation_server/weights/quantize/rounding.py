"""How a block's scale is chosen, and how a scaled weight becomes a code.

`blocks` is [row blocks, rows in a block, column blocks, columns in a block]. Encoders may overwrite their argument.
"""

from collections.abc import Callable

import torch
from torch import Tensor

ScaleRule = Callable[[Tensor], Tensor]


def away_from_zero(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps a block of zeros from dividing by zero, with scales that are to be stored as `dtype`."""
    return scales.abs().clamp_(min=max(torch.finfo(dtype).tiny, torch.finfo().tiny)).copysign_(scales)


def peak_at(target: float) -> ScaleRule:
    """Scales a block's largest magnitude to `target`."""
    return lambda blocks: blocks.abs().amax(3).amax(1) / target


def power_of_two_below(limit: float) -> ScaleRule:
    """The smallest power of two that brings a block's largest magnitude down to `limit`."""

    def choose(blocks: Tensor) -> Tensor:
        mantissa, exponent = peak_at(limit)(blocks).frexp()
        return torch.ldexp(mantissa.ceil(), exponent - (mantissa == 0.5).int())

    return choose


def fitted_to_int4(blocks: Tensor) -> Tensor:
    """Gives the peak the code -8, which has no positive twin, then fits the scale to the codes by least squares.

    So half of the scales are negative. With positive ones, SmolLM2's perplexity rises by 22% in place of 18%.
    """
    highest, lowest = blocks.amax((1, 3), keepdim=True), blocks.amin((1, 3), keepdim=True)
    first_guess = away_from_zero(torch.where(highest > -lowest, highest, lowest) / -8, torch.float32)
    codes = (blocks / first_guess).round_().clamp_(-8, 7)
    return (codes * blocks).sum((1, 3)) / codes.square_().sum((1, 3)).clamp_(min=1)


def to_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).view(torch.uint8)


def to_fp4(x: Tensor) -> Tensor:
    signs = x.signbit().view(torch.uint8) << 3
    # As a function of the magnitude, the code is the lowest of three lines: steps of 0.5, then 1, then 2.
    codes = torch.minimum(x.abs_() * 2, x + 2)
    return codes.clamp_(max=x.mul_(0.5).add_(4)).round_().clamp_(max=7).to(torch.uint8) | signs


def to_int8(x: Tensor) -> Tensor:
    return x.round_().clamp_(-128, 127).to(torch.int8)


def to_int4(x: Tensor) -> Tensor:
    return x.round_().clamp_(-8, 7).to(torch.int8)
