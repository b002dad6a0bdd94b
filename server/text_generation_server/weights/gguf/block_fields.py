"""The vocabulary in which `blocks.py` says where the fields of a GGUF block are, and what their bits mean."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from text_generation_kernels.bit_fields import BitField

_F16_SIGN = 1 << 15


class Field(NamedTuple):
    """A `BitField` that does not know its block's size yet. The methods that change it return a new one."""

    positions: list[list[int]]
    dtype: torch.dtype = torch.uint8
    bias: int = 0
    table: Tensor | None = None

    @property
    def width(self) -> int:
        return len(self.positions[0])

    def below(self, high: "Field") -> "Field":
        """Puts the bits of `high` above these. If `high` has fewer values, each is shared by consecutive ones."""
        shared_by = len(self.positions) // len(high.positions)
        return Field([low + high.positions[index // shared_by] for index, low in enumerate(self.positions)])

    def then(self, later: "Field") -> "Field":
        return Field(self.positions + later.positions)

    def centred(self) -> Self:
        """The values are signed, and stored with 2^(width − 1) added."""
        return self._replace(dtype=torch.int8, bias=1 << self.width - 1)

    def viewed_as(self, dtype: torch.dtype) -> Self:
        return self._replace(dtype=dtype)

    def looked_up(self, table: Tensor) -> Self:
        return self._replace(dtype=table.dtype, table=table)

    def scales(self, value_of: Callable[[int], float] = float) -> Self:
        """The values are small scales, which layouts hold in bfloat16."""
        return self.looked_up(torch.tensor(list(map(value_of, range(1 << self.width))), dtype=torch.bfloat16))

    def in_block(self, block_bytes: int) -> BitField:
        return BitField(8 * block_bytes, *self)


def runs(start: int, count: int, *, width: int, run: int = 1) -> Field:
    """Returns `count` values of `width` bits, which are stored from byte `start` on, in runs of `run` bytes.

    A run gives the lowest value of each of its bytes, then the next value of each, and so on.
    """
    values_per_byte = 8 // width
    firsts = []
    for index in range(count):
        run_index, in_run = divmod(index, run * values_per_byte)
        place, byte = divmod(in_run, run)
        firsts.append(8 * (start + run_index * run + byte) + place * width)
    return _starting_at(firsts, width)


def words(start: int, count: int, *, stride: int, first_bit: int = 0, width: int, per_word: int = 1) -> Field:
    """Returns `per_word` consecutive values from `first_bit` of each of `count` words, `stride` bytes apart."""
    word_starts = [8 * (start + word * stride) + first_bit for word in range(count)]
    return _starting_at([first + index * width for first in word_starts for index in range(per_word)], width)


def half(start: int) -> Field:
    return _starting_at([8 * start], 16).viewed_as(torch.float16)


def negated_half(start: int) -> Field:
    return half(start)._replace(bias=_F16_SIGN)


def _starting_at(firsts: Sequence[int], width: int) -> Field:
    return Field([list(range(first, first + width)) for first in firsts])
