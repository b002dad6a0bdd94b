"""Declaring and launching Triton kernels, and the forms in which they take tensors.

A *program* is Triton's word for a thread block. A size whose name ends in `_pow2` is padded to a power of two, which
`tl.arange` requires.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import triton
from torch import Tensor

Kernel = Any

# `tl.dot` takes no operand with a shorter side.
MIN_DOT_SIZE = 16


def jit(*do_not_specialize: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Declares a kernel or a device function. Name each integer argument that changes from step to step.

    Triton compiles a kernel again when an integer argument is 1 or a multiple of 16. That helps for a model's sizes and
    strides, as it proves loads aligned. For a count of tokens, it would compile while a request waits.

    Named tuples as arguments have these limits in Triton 3.6:

    - A field of a constexpr tuple is read as a plain Python value. Copy it to a constexpr local before passing it to
      `tl.static_range`, or to another function if it is a string.
    - No field may be named `value` or `type`.
    - A tuple of tensors cannot be compared with None if one of its fields is None.
    """
    decorator: Callable[[Callable[..., Any]], Kernel] = triton.jit(do_not_specialize=do_not_specialize)
    return decorator


def launch(kernel: Kernel, grid: tuple[int, ...], *arguments: object, num_warps: int = 4, num_stages: int = 1) -> None:
    """Launches `kernel`. An empty grid runs nothing, but still compiles it."""
    kernel[grid](*arguments, num_warps=num_warps, num_stages=num_stages, enable_fp_fusion=True)


class Strided(NamedTuple):
    """A [tokens, heads, head_dim] tensor with its strides. Inside a kernel, `data` is a pointer."""

    data: Any
    token_stride: Any
    head_stride: Any

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """A 2-D tensor has one head. A single head's stride is arbitrary, and would cause recompiles, so it is 0."""
        has_heads = x.dim() == 3 and x.shape[1] > 1
        return cls(x, x.stride(0), x.stride(1) if has_heads else 0)


def fp8_as_bytes(x: Tensor) -> Tensor:
    """Views an FP8 tensor as uint8, since not every GPU has the type. Other tensors are returned as they are."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


# Triton's functions of these names are wrapped for use in kernels, which slows every call from the host.
def cdiv(numerator: int, denominator: int) -> int:
    """Divides, rounding up."""
    return (numerator + denominator - 1) // denominator


def next_power_of_2(number: int) -> int:
    """Returns the smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def round_up(number: int, multiple: int) -> int:
    return cdiv(number, multiple) * multiple


def pad_for_dot(size: int) -> int:
    """Pads a side of a tile to a size that `tl.dot` takes."""
    return max(MIN_DOT_SIZE, next_power_of_2(size))
