"""What the kernels need to know of a GPU, and how they are declared and launched."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import triton
from torch import Tensor

# Settled when Triton is imported, by TRITON_INTERPRET.
INTERPRETED: bool = triton.knobs.runtime.interpret

Kernel = Any


class Gpu(NamedTuple):
    # As Triton names them: "cuda" with a compute capability such as 90, or "hip" with a name such as "gfx942".
    platform: str
    architecture: int | str
    processors: int
    # The most that one program may have.
    shared_bytes: int
    # Tensor cores and conversions for E4M3. gfx942's FP8 is another encoding.
    has_fp8: bool

    @classmethod
    def current(cls) -> Self:
        if INTERPRETED:
            # An H100's choice of kernels, on few processors, since programs run one after another.
            return cls("cuda", 90, processors=2, shared_bytes=227 << 10, has_fp8=True)
        driver = triton.runtime.driver.active
        target, properties = (
            driver.get_current_target(),
            driver.utils.get_device_properties(driver.get_current_device()),
        )
        sizes = properties["multiprocessor_count"], properties["max_shared_mem"]
        return cls(target.backend, target.arch, *sizes, has_fp8=target.backend == "cuda" and target.arch >= 89)

    @property
    def has_wide_mma(self) -> bool:
        """Hopper's and Blackwell's tensor cores, which take 64 rows at a time, straight from shared memory."""
        return isinstance(self.architecture, int) and 90 <= self.architecture < 120

    def stages(self, most: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """How deep a loop's loads can be pipelined. Only wide MMA holds a buffer for the stage that computes."""
        buffers = (self.shared_bytes - other_bytes) // stage_bytes
        return max(1, min(most if self.platform == "cuda" else 2, buffers + (not self.has_wide_mma)))

    def stages_behind(self, stages: int, look_ups: int) -> int:
        """As deep, for loads whose addresses take a chain of `look_ups`. Triton divides the stages among the links."""
        return (stages - 1) * (look_ups + 1) + 1 if self.platform == "cuda" else stages


def jit(*varying: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Declares a kernel, or a function of one. `varying` names its integer arguments that change between steps.

    Triton compiles anew for an integer that is 1 or a multiple of 16. That is wanted for a model's sizes and strides,
    as it proves loads aligned, but for a count of tokens it would compile while a request waits.

    Triton 3.6 gives a field of a constexpr tuple as a plain value. So a kernel copies a field to a constexpr local
    before it passes it on as a string, or to `static_range`. No field may be named `value` or `type`.
    Nor can it compare a tuple of tensors with None, if one of its fields is None.
    """
    decorator: Callable[[Callable[..., Any]], Kernel] = triton.jit(do_not_specialize=varying)
    return decorator


def launch(kernel: Kernel, grid: tuple[int, ...], *arguments: object, warps: int = 4, stages: int = 1) -> None:
    kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)


class Strided(NamedTuple):
    """A [tokens, heads, width] tensor as a kernel takes it, which is with a pointer for `data`."""

    data: Any
    token_stride: Any
    head_stride: Any

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """A tensor of two axes has one head. The stride of a lone head is arbitrary, so it is left out."""
        return cls(x, x.stride(0), x.stride(1) if x.dim() == 3 and x.shape[1] > 1 else 0)


def as_bytes(x: Tensor) -> Tensor:
    """Kernels take FP8 as bytes, since not every GPU has the type."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def blocks_of(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
