"""How a matrix product is cut into programs. These are rules and not measurements, so nothing is tuned at run time."""

from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.gemm.pack import BLOCK, Matrix

FEW_ROWS, SOME_ROWS, MANY_ROWS = 16, 64, 128
MOST_SPLITS = 8
_FEW_OUTPUTS = 64
# Below this, a split's share is mostly the filling and draining of its pipeline.
_LEAST_SPLIT_INPUTS = 2 * BLOCK


class Tile(NamedTuple):
    """What a product's kernel is compiled for, beside the matrix's format."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # Both factors are E4M3, on FP8 tensor cores. Otherwise weights are decoded to the activations' type.
    in_fp8: bool
    has_fp8: bool
    swapped: bool
    precision: str

    @property
    def can_split(self) -> bool:
        return self.rows < MANY_ROWS


def tile_rows(rows: int, outputs: int) -> int:
    """Each range includes a power of two, so a warm-up over those meets every tile."""
    # With one tile of outputs, as the gates of residual streams have, tall tiles would leave most processors idle.
    if rows <= FEW_ROWS or outputs <= _FEW_OUTPUTS:
        return FEW_ROWS
    return SOME_ROWS if rows <= 256 else MANY_ROWS


def expert_tile_rows(choices: int, experts: int) -> int:
    """Some experts get twice the mean, and should still need only one tile."""
    return FEW_ROWS if choices <= 8 * experts else SOME_ROWS if choices <= 96 * experts else MANY_ROWS


def choose_tile(gpu: Gpu, matrix: Matrix, x: Tensor, rows: int, exact: bool, may_round: bool = True) -> Tile:
    """`rows` is from one of the functions above. Without `may_round`, activations are never rounded to FP8."""
    form, size = matrix.format, x.element_size()
    is_dense = form.encoding == "dense"
    weight_size = matrix.weights.codes.element_size()
    # Few rows wait on memory alone, so rounding them would cost a launch and some precision for nothing.
    in_fp8 = may_round and gpu.has_fp8 and (form.encoding, form.group, size) == ("e4m3", BLOCK, 2) and rows > FEW_ROWS
    if size == 4:
        outputs, inputs = 64, 64 if rows == FEW_ROWS or exact else 32
    elif rows == FEW_ROWS:
        outputs, inputs = 64, 128
    elif in_fp8:
        outputs, inputs, size = 128, 128, 1
    else:
        is_plain = is_dense and matrix.weights.codes.dtype == x.dtype
        outputs, inputs = 256 if is_plain and rows == MANY_ROWS and gpu.has_wide_mma else 128, 64
    # Scales take some too, as do decoded weights on their way to some tensor cores.
    other_bytes = (8 << 10) + (0 if in_fp8 or is_dense else outputs * inputs * size)
    return Tile(
        rows=rows,
        outputs=outputs,
        inputs=inputs,
        warps=8 if rows == MANY_ROWS else 4,
        stages=gpu.stages(2 if size == 4 and exact else 4, inputs * (rows * size + outputs * weight_size), other_bytes),
        in_fp8=in_fp8,
        has_fp8=gpu.has_fp8,
        swapped=gpu.has_wide_mma and size == 2 and not is_dense,
        # Three TF32 products are as good as float32 to about 2^-21.
        precision="tf32x3" if size == 4 and not exact and gpu.platform == "cuda" else "ieee",
    )


def most_programs(gpu: Gpu, rows: int) -> int:
    """How many the GPU runs at once. Small tiles need several on each processor to keep its loads in flight."""
    return gpu.processors * (4 if rows == FEW_ROWS else 2)


def count_splits(gpu: Gpu, tile: Tile, tiles: int, inputs: int) -> int:
    """Into how many parts the inputs are cut, where the tiles alone would leave processors idle."""
    if not tile.can_split:
        return 1
    return max(1, min(most_programs(gpu, tile.rows) // tiles, inputs // _LEAST_SPLIT_INPUTS, MOST_SPLITS))
