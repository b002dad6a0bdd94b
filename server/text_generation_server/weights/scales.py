"""Quantisation scales: working out which weights share one, and reading those that a shard of a matrix needs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from text_generation_kernels.layouts import Grid, Shape, as_slice
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.tensors import Tensors

# The dtypes that an E8M0 scale is stored as. In either, the byte e stands for 2^(e − 127).
E8M0 = ("F8_E8M0", "U8")
# The microscaling (MX) formats have a scale for each 32 inputs.
MX_BLOCK = (1, 32)

# A scale multiplies the codes under any of these names, `weight_scale_inv` included.
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "scale")
# Group and block sizes are tried in this order when the config's does not fit, or it has none.
_COMMON_SIZES = (128, 64, 32, 16, 256, 512, 1024)


def scale_name(tensors: Tensors, prefix: str) -> str:
    """Returns the name of a layer's scale tensor."""
    if stored := tensors.present(prefix, SCALE_SUFFIXES):
        return stored[0]
    names = " or ".join(f"{prefix}.{suffix}" for suffix in SCALE_SUFFIXES)
    raise StartupError(f"{prefix} is quantised but has no scale: the checkpoint has no tensor {names}")


@dataclass(frozen=True)
class ScaleBlocks:
    """The granularity of a matrix's scales: it is tiled with blocks from its origin, and each block has one scale.

    The last blocks may be partial. A group is a block of one row, per-channel scaling has blocks of one whole row, and
    per-tensor scaling has a single block.
    """

    shape: Shape
    block: Shape

    @classmethod
    def from_scale(
        cls, tensors: Tensors, name: str, dtypes: Collection[str], shape: Shape, declared_block: Shape | None
    ) -> Self:
        """Infers the blocks from the shape of a scale tensor whose axes are in the same order as the matrix's."""
        header = tensors.check_dtype(name, dtypes)
        stored = header.shape
        if stored in ((), (1,)) or (stored == (1, 1) and not declared_block):
            return cls(shape, shape)

        num_outputs, _ = shape
        grid: tuple[int, ...]
        match stored:
            case (num_rows,) if num_rows == num_outputs:
                grid = num_rows, 1
            case (num_rows, 1, num_columns, 1):
                # ModelOpt keeps an axis of size 1 for each dimension of the block.
                grid = num_rows, num_columns
            case _:
                grid = stored

        # DeepSeek-V4's config declares only the block of its FP8 layers, so MX blocks are recognised regardless.
        if header.dtype in E8M0 and grid == cls(shape, MX_BLOCK).grid:
            return cls(shape, MX_BLOCK)
        if found := cls._from_grid(grid, shape, declared_block):
            return found
        raise _shape_error(name, stored, shape, cls(shape, declared_block).grid if declared_block else None)

    @classmethod
    def from_transposed_scale(
        cls, tensors: Tensors, name: str, dtypes: Collection[str], shape: Shape, group_size: int | None
    ) -> Self:
        """Infers the blocks from the shape of a scale tensor that is [groups, outputs], as in GPTQ and AWQ."""
        num_outputs, num_inputs = shape
        stored = tensors.check_dtype(name, dtypes).shape
        declared_block = 1, group_size or num_inputs
        if stored[1:] == (num_outputs,) and (found := cls._from_grid(stored[::-1], shape, declared_block)):
            return found
        raise _shape_error(name, stored, shape, cls(shape, declared_block).grid[::-1])

    @classmethod
    def _from_grid(cls, grid: Sequence[int], shape: Shape, declared_block: Shape | None) -> Self | None:
        """Returns the most likely blocks that give `grid`.

        The grid alone does not determine them: 288 inputs make 3 groups of either 96 or 128.
        """
        _, num_inputs = shape
        num_groups = grid[-1]
        candidates = [declared_block] if declared_block else []
        candidates.append((1, num_inputs))
        # A size that leaves a partial last group is not a safe guess if equal groups would fit too.
        equal_groups_fit = num_groups > 0 and num_inputs % num_groups == 0
        candidates += [(1, size) for size in _COMMON_SIZES if num_inputs % size == 0 or not equal_groups_fit]
        # Square blocks are guessed only if the config does not declare two-dimensional blocks itself.
        if not declared_block or declared_block[0] == 1:
            candidates += [(size, size) for size in _COMMON_SIZES]

        for block in candidates:
            blocks = cls(shape, block)
            if blocks.grid == tuple(grid):
                return blocks
        return None

    @property
    def grid(self) -> Shape:
        """The shape of the scale tensor."""
        num_outputs, num_inputs = self.shape
        block_rows, block_columns = self.block
        return math.ceil(num_outputs / block_rows), math.ceil(num_inputs / block_columns)

    @property
    def num_groups(self) -> int:
        """The number of blocks along the inputs."""
        _, num_groups = self.grid
        return num_groups

    def __str__(self) -> str:
        _, num_inputs = self.shape
        block_rows, block_columns = self.block
        if self.block == self.shape:
            return "per tensor"
        if block_rows > 1:
            return f"{block_rows}×{block_columns} blocks"
        return "per channel" if block_columns == num_inputs else f"groups of {block_columns}"

    def region(self, rows: range, columns: range, group_index: Tensor | None = None) -> "ScaleRegion":
        """Returns the scales that cover a slice of the matrix. With act-order, `group_index` has each input's group."""
        block_rows, _ = self.block
        if group_index is None:
            return _regular_region(self.block, rows, columns)
        return ScaleRegion.covering(torch.arange(rows.start, rows.stop) // block_rows, group_index[as_slice(columns)])


@dataclass(frozen=True)
class ScaleRegion:
    """The rectangle of a stored scale tensor, [`rows`, `groups`], that covers a slice of the matrix."""

    rows: range
    groups: range
    # With act-order, a slice may use only some of `groups`. These are their offsets from the first.
    _used_groups: Tensor
    # Each output's row in the rectangle, and each input's index in `_used_groups`.
    _row_index: Tensor
    _group_index: Tensor

    @classmethod
    def covering(cls, row_index: Tensor, group_index: Tensor) -> Self:
        """The arguments give the stored scale tensor's row for each output, and its group for each input."""
        used_groups, compact_group_index = group_index.unique(return_inverse=True)
        rows = range(int(row_index[0]), int(row_index[-1]) + 1)
        groups = range(int(used_groups[0]), int(used_groups[-1]) + 1)
        return cls(rows, groups, used_groups - groups.start, (row_index - rows.start).int(), compact_group_index.int())

    def grid(self, values: Tensor) -> Grid:
        """Makes a layout's `Grid` from `values`, which is [`rows`, `groups`]."""
        if len(self._used_groups) < len(self.groups):
            values = values[:, self._used_groups]
        return Grid(values.contiguous(), self._row_index, self._group_index)

    def zeros_grid(self, zero_points: Tensor) -> Grid | None:
        """Makes the `Grid` of zero points, or returns None if they are all zero and so need no memory."""
        return self.grid(zero_points) if zero_points.any() else None

    def read(self, tensors: Tensors, name: str) -> Tensor:
        """Reads [`rows`, `groups`] of a tensor in any shape that `ScaleBlocks.from_scale` accepts."""
        num_axes = len(tensors.header(name).shape)
        ranges = (self.rows, range(1), self.groups) if num_axes == 4 else (self.rows, self.groups)[:num_axes]
        return tensors.read(name, *ranges).view(len(self.rows), len(self.groups))

    def read_scales(self, tensors: Tensors, name: str, transposed: bool = False) -> Grid:
        scales = tensors.read(name, self.groups, self.rows).T if transposed else self.read(tensors, name)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        if scales.element_size() == 1:
            # bfloat16 holds every 8-bit scale exactly, and every device supports it.
            scales = scales.bfloat16()
        return self.grid(check_finite(name, scales))


# All the experts of a model have the same few regions.
@lru_cache(maxsize=64)
def _regular_region(block: Shape, rows: range, columns: range) -> ScaleRegion:
    block_rows, block_columns = block
    row_index = torch.arange(rows.start, rows.stop) // block_rows
    return ScaleRegion.covering(row_index, torch.arange(columns.start, columns.stop) // block_columns)


def check_finite(name: str, scales: Tensor) -> Tensor:
    """Returns `scales`, which come from the tensor `name`, unless one is infinite or NaN."""
    if not all(map(math.isfinite, scales.aminmax())):
        raise StartupError(f"Tensor {name} gives a scale that is infinite or not a number")
    return scales


def read_group_index(tensors: Tensors, name: str, num_groups: int) -> Tensor | None:
    """Reads the group of each input (`g_idx`), or returns None if the layer does not store it."""
    if name not in tensors:
        return None
    group_index = tensors.read(name)
    invalid = group_index[(group_index < 0) | (group_index >= num_groups)]
    if len(invalid) > 0:
        raise StartupError(
            f"Tensor {name} names group {int(invalid[0])}, but the layer's groups are 0 to {num_groups - 1}"
        )
    return group_index


def _shape_error(name: str, stored: Sequence[int], shape: Shape, expected: Sequence[int] | None) -> StartupError:
    message = f"Tensor {name} has shape {list(stored)}, which fits no known grouping of a {shape[0]}×{shape[1]} matrix"
    return StartupError(f"{message}: the config implies {list(expected)}" if expected else message)
