"""Which weights share a scale, and reading the scales that a part of a matrix needs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from text_generation_kernels.layouts import Grid, Shape, as_slice
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.tensors import Tensors

# A byte e stands for 2^(e-127), under either dtype.
E8M0 = ("F8_E8M0", "U8")
MX_BLOCK = (1, 32)

# All three multiply, whatever the second's name suggests.
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "scale")
# Tried in this order where the config gives no size.
_USUAL_SIZES = (128, 64, 32, 16, 256, 512, 1024)


def scale_name(tensors: Tensors, prefix: str) -> str:
    if stored := tensors.present(prefix, SCALE_SUFFIXES):
        return stored[0]
    names = " or ".join(f"{prefix}.{suffix}" for suffix in SCALE_SUFFIXES)
    raise StartupError(f"{prefix} is quantised but has no scale: the checkpoint has no tensor {names}")


@dataclass(frozen=True)
class Blocks:
    """A matrix tiled from its origin, with a scale for each block. The last blocks may be short.

    A group is a block of one row. A scale for each channel, or one for all, is a block as large as that.
    """

    shape: Shape
    block: Shape

    @classmethod
    def of_scale(
        cls, tensors: Tensors, name: str, dtypes: Collection[str], shape: Shape, declared: Shape | None
    ) -> Self:
        """Goes by the shape of the tensor `name`, which is laid out as the matrix is."""
        header = tensors.check_dtype(name, dtypes)
        grid = stored = header.shape
        if stored in ((), (1,)) or (stored == (1, 1) and not declared):
            return cls(shape, shape)
        if stored == shape[:1]:
            grid = (*stored, 1)
        elif len(stored) == 4 and stored[1::2] == (1, 1):
            # ModelOpt leaves axes for the inside of a block.
            grid = stored[::2]
        # DeepSeek-V4's config gives only the block of its other layers.
        if header.dtype in E8M0 and grid == cls(shape, MX_BLOCK).grid:
            return cls(shape, MX_BLOCK)
        if found := cls._of_grid(grid, shape, declared):
            return found
        raise _misfit(name, stored, shape, declared and cls(shape, declared).grid)

    @classmethod
    def _of_grid(cls, grid: Sequence[int], shape: Shape, declared: Shape | None) -> Self | None:
        """The grid's shape alone cannot tell the block, since 288 inputs make 3 groups of either 96 or 128."""
        blocks = [declared] if declared else []
        blocks.append((1, shape[1]))
        # A size that leaves a short last group is no safe guess where equal groups would fit too.
        equal_groups_fit = grid[-1] > 0 and not shape[1] % grid[-1]
        blocks += [(1, size) for size in _USUAL_SIZES if not (shape[1] % size and equal_groups_fit)]
        if not declared or declared[0] == 1:
            blocks += [(size, size) for size in _USUAL_SIZES]
        return next((cls(shape, block) for block in blocks if cls(shape, block).grid == tuple(grid)), None)

    @classmethod
    def of_groups(cls, tensors: Tensors, name: str, dtypes: Collection[str], shape: Shape, size: int | None) -> Self:
        """For scales that are stored as [groups, outputs]."""
        stored = tensors.check_dtype(name, dtypes).shape
        declared = 1, size or shape[1]
        if stored[1:] == shape[:1] and (found := cls._of_grid(stored[::-1], shape, declared)):
            return found
        raise _misfit(name, stored, shape, cls(shape, declared).grid[::-1])

    @property
    def grid(self) -> Shape:
        return math.ceil(self.shape[0] / self.block[0]), math.ceil(self.shape[1] / self.block[1])

    def __str__(self) -> str:
        rows, columns = self.block
        if self.block == self.shape:
            return "per tensor"
        if rows > 1:
            return f"{rows}×{columns} blocks"
        return "per channel" if columns == self.shape[1] else f"groups of {columns}"

    def window(self, rows: range, columns: range, groups: Tensor | None = None) -> "Window":
        """`groups` has the group of each of the matrix's inputs, where they are not in order."""
        groups = torch.arange(self.shape[1]) // self.block[1] if groups is None else groups
        return Window.covering(torch.arange(rows.start, rows.stop) // self.block[0], groups[as_slice(columns)])


@dataclass(frozen=True)
class Window:
    """The rows and groups of a stored grid that cover a part of the matrix."""

    rows: range
    groups: range
    # Those of `groups` that the part uses, counted from the first, and where each output and input finds its value.
    _used: Tensor
    _row_of: Tensor
    _group_of: Tensor

    @classmethod
    def covering(cls, row_of: Tensor, group_of: Tensor) -> Self:
        used, group_of = group_of.unique(return_inverse=True)
        rows, groups = (range(int(indices[0]), int(indices[-1]) + 1) for indices in (row_of, used))
        return cls(rows, groups, used - groups.start, (row_of - rows.start).int(), group_of.int())

    def grid(self, values: Tensor) -> Grid:
        """`values` is [`rows`, `groups`]."""
        used = values if len(self._used) == len(self.groups) else values[:, self._used]
        return Grid(used.contiguous(), self._row_of, self._group_of)

    def read(self, tensors: Tensors, name: str) -> Tensor:
        """[`rows`, `groups`] of a tensor that `Blocks.of_scale` accepts."""
        axes = len(tensors.header(name).shape)
        ranges = (self.rows, range(1), self.groups) if axes == 4 else (self.rows, self.groups)[:axes]
        return tensors.read(name, *ranges).view(len(self.rows), len(self.groups))

    def scales(self, tensors: Tensors, name: str, transposed: bool = False) -> Grid:
        values = tensors.read(name, self.groups, self.rows).T if transposed else self.read(tensors, name)
        if values.dtype == torch.uint8:
            values = values.view(torch.float8_e8m0fnu)
        # bfloat16 holds every 8-bit scale exactly, and every device has it.
        return self.grid(finite(name, values.bfloat16() if values.element_size() == 1 else values))

    def zeros(self, values: Tensor) -> Grid | None:
        return self.grid(values) if values.any() else None


def _misfit(name: str, stored: Sequence[int], shape: Shape, expected: Sequence[int] | None) -> StartupError:
    misfit = f"Tensor {name} has shape {list(stored)}, which fits no known grouping of a {shape[0]}×{shape[1]} matrix"
    return StartupError(f"{misfit}: the config implies {list(expected)}" if expected else misfit)


def finite(name: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise StartupError(f"Tensor {name} gives a scale that is infinite or not a number")
    return scales


def read_groups(tensors: Tensors, name: str, count: int) -> Tensor | None:
    """The group of each input, out of `count`, if the layer stores that."""
    if name not in tensors:
        return None
    groups = tensors.read(name)
    if len(strays := groups[(groups < 0) | (groups >= count)]):
        raise StartupError(f"Tensor {name} names group {int(strays[0])}, but the layer's groups are 0 to {count - 1}")
    return groups
