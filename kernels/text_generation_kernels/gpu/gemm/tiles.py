"""Choosing a GEMM's tile sizes and split-K. These are fixed heuristics, so nothing is autotuned at run time."""

from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.gemm.matrix import SCALE_BLOCK, GpuMatrix

SMALL_BLOCK_M = 16
MEDIUM_BLOCK_M = 64
LARGE_BLOCK_M = 128
MAX_SPLIT_K = 8
# A matrix with no more outputs than this has one tile along N.
_MAX_NARROW_N = 64
# A shorter split would spend most of its time filling and draining its pipeline.
_MIN_K_PER_SPLIT = 2 * SCALE_BLOCK
# Shared memory that is set aside for scales.
_SCALE_BUFFER_BYTES = 8 << 10


class GemmTile(NamedTuple):
    """The tile sizes and options that the GEMM kernel is compiled for, beside the weight's format."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    # True for W8A8: both operands are E4M3, on FP8 tensor cores. Otherwise weights are cast to the activations' dtype.
    use_fp8_mma: bool
    has_fp8: bool
    # These two are passed to `numerics.dot`.
    swap_ab: bool
    precision: str

    @property
    def can_split_k(self) -> bool:
        return self.BLOCK_M < LARGE_BLOCK_M


def choose_block_m(m: int, n: int) -> int:
    """Returns BLOCK_M for a plain GEMM. A warm-up over the powers of two meets every choice."""
    # With one tile along N, as the hyper-connections' gates have, tall tiles would leave most SMs idle.
    if m <= SMALL_BLOCK_M or n <= _MAX_NARROW_N:
        return SMALL_BLOCK_M
    return MEDIUM_BLOCK_M if m <= 256 else LARGE_BLOCK_M


def choose_grouped_block_m(m: int, num_experts: int) -> int:
    """Returns BLOCK_M for a grouped GEMM. An expert with twice the mean number of rows should still fit one tile."""
    if m <= 8 * num_experts:
        return SMALL_BLOCK_M
    return MEDIUM_BLOCK_M if m <= 96 * num_experts else LARGE_BLOCK_M


def choose_tile(gpu: Gpu, matrix: GpuMatrix, x: Tensor, block_m: int, exact: bool, allow_fp8: bool = True) -> GemmTile:
    """Completes a tile around `block_m`. `exact` forbids TF32, and `allow_fp8` permits quantising the activations."""
    is_dense = matrix.format.encoding == "dense"
    x_itemsize = x.element_size()
    is_float32 = x_itemsize == 4
    is_block_fp8 = matrix.format.encoding == "e4m3" and matrix.format.group_size == SCALE_BLOCK
    # A small M is bound by memory, so quantising its activations would cost a launch and some precision for nothing.
    use_fp8_mma = allow_fp8 and gpu.has_fp8 and is_block_fp8 and x_itemsize == 2 and block_m > SMALL_BLOCK_M

    if is_float32:
        block_n = 64
        block_k = 64 if block_m == SMALL_BLOCK_M or exact else 32
    elif block_m == SMALL_BLOCK_M:
        block_n = 64
        block_k = 128
    elif use_fp8_mma:
        block_n = 128
        block_k = 128
        x_itemsize = 1
    else:
        needs_no_cast = is_dense and matrix.tensors.codes.dtype == x.dtype
        block_n = 256 if needs_no_cast and block_m == LARGE_BLOCK_M and gpu.has_async_mma else 128
        block_k = 64

    stage_bytes = block_k * (block_m * x_itemsize + block_n * matrix.tensors.codes.element_size())
    other_bytes = _SCALE_BUFFER_BYTES
    if not (use_fp8_mma or is_dense):
        # On some GPUs, dequantised weights pass through shared memory on their way to the tensor cores.
        other_bytes += block_n * block_k * x_itemsize
    return GemmTile(
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=8 if block_m == LARGE_BLOCK_M else 4,
        num_stages=gpu.num_stages(2 if is_float32 and exact else 4, stage_bytes, other_bytes),
        use_fp8_mma=use_fp8_mma,
        has_fp8=gpu.has_fp8,
        swap_ab=gpu.has_async_mma and x_itemsize == 2 and not is_dense,
        # Three TF32 multiplications match float32 to about 2^-21.
        precision="tf32x3" if is_float32 and not exact and gpu.platform == "cuda" else "ieee",
    )


def max_resident_programs(gpu: Gpu, block_m: int) -> int:
    """Returns how many programs the GPU runs at once. Small tiles need more on each SM to keep its loads in flight."""
    return gpu.num_sms * (4 if block_m == SMALL_BLOCK_M else 2)


def choose_split_k(gpu: Gpu, tile: GemmTile, num_tiles: int, k: int) -> int:
    """Returns the number of splits along K, which is above 1 only where the output tiles alone would leave SMs idle."""
    if not tile.can_split_k:
        return 1
    splits_to_fill_gpu = max_resident_programs(gpu, tile.BLOCK_M) // num_tiles
    return max(1, min(splits_to_fill_gpu, k // _MIN_K_PER_SPLIT, MAX_SPLIT_K))
