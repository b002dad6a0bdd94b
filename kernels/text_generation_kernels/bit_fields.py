"""Values as a checkpoint stores them: bit fields in blocks that repeat along a row.

A format's loader only says where each value's bits are. The cpu back end packs them from there in one native pass
(`gemm/bit_field.rs`), and everything else unpacks them here, in torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

_WORD_BITS = 32
# About this many values are unpacked at a time, so the temporaries stay in the CPU's cache.
_SLAB_VALUES = 1 << 20
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

# For each value in a block, the place in the block of each of its bits. Bits and bytes count from the lowest.
Positions = Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class BitField:
    """The place of some values in a block, and how their bits become numbers.

    A value is the entry of `table` that its bits select, if there is a table. Otherwise it is its bits minus `bias`,
    wrapped around and viewed as `dtype`. Matrices share one object, so that what is derived from it can be cached.
    """

    block_bits: int
    positions: Positions
    dtype: torch.dtype = torch.uint8
    bias: int = 0
    table: Tensor | None = None

    @staticmethod
    @cache
    def plain(dtype: torch.dtype) -> "BitField":
        """Returns the field of an ordinary tensor's elements."""
        bits = 8 * dtype.itemsize
        return BitField(bits, [range(bits)], dtype)


@dataclass(frozen=True)
class PackedValues:
    """A matrix of values that are still packed as they were stored."""

    # The stored rows, in any integer dtype. Either the rows are contiguous, or they are int32 and the columns are.
    data: Tensor
    field: BitField
    # The matrix's columns, among all the values in a stored row.
    columns: range

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """Describes an ordinary matrix, whose elements have at most 32 bits."""
        rows = values if values.stride(1) == 1 else values.clone(memory_format=torch.contiguous_format)
        return cls(rows.view(torch.uint8), BitField.plain(values.dtype), range(values.shape[1]))

    def __len__(self) -> int:
        return len(self.data)

    def cut(self, rows: range, columns: range) -> Self:
        return replace(self, data=self.data[rows.start : rows.stop], columns=self.columns[columns.start : columns.stop])

    def unpack(self) -> Tensor:
        """Returns the values, in a tensor that shares no memory with `data`."""
        field = self.field
        integer = torch.uint8 if field.table is not None else _INTEGER_OF_SIZE[field.dtype.itemsize]
        terms = _plan(field, self.columns, 8 * integer.itemsize)
        out = torch.empty(len(self), len(self.columns), dtype=field.dtype)
        slab_rows = math.ceil(_SLAB_VALUES / len(self.columns))
        for data, slab in zip(self.data.split(slab_rows), out.split(slab_rows), strict=True):
            values = _gather(_as_words(data), terms).view(integer)[:, : len(self.columns)]
            if field.table is None:
                torch.sub(values, _wrapped(field.bias, integer), out=slab.view(integer))
            else:
                torch.index_select(field.table, 0, values.flatten().int(), out=slab.view(-1))
        return out


class _Term(NamedTuple):
    """For each word of unpacked values, some bits of one stored word: `words[source] << left >> right & mask`."""

    # None stands for the same words as in the term before.
    source: Tensor | None
    left: Tensor
    right: Tensor
    mask: Tensor


@lru_cache(maxsize=256)
def _plan(field: BitField, columns: range, slot_bits: int) -> list[_Term]:
    """Returns the terms whose OR has the values in `columns`, each in `slot_bits` bits of a word."""
    values_per_word = _WORD_BITS // slot_bits
    # The pattern repeats once both the stored and the unpacked values have come to the end of a word.
    period_blocks = math.lcm(_WORD_BITS // math.gcd(field.block_bits, _WORD_BITS), values_per_word)
    period = range(columns.start, columns.start + min(period_blocks * len(field.positions), len(columns)))
    masks: list[dict[tuple[int, int], int]] = [{} for _ in period[::values_per_word]]
    for index, column in enumerate(period):
        block, value = divmod(column, len(field.positions))
        word, slot = divmod(index, values_per_word)
        for place, position in enumerate(field.positions[value], slot * slot_bits):
            source, stored_place = divmod(block * field.block_bits + position, _WORD_BITS)
            key = source, place - stored_place
            masks[word][key] = masks[word].get(key, 0) | 1 << place

    num_words = math.ceil(len(columns) / values_per_word)
    repeat, in_period = torch.arange(num_words) // len(masks), torch.arange(num_words) % len(masks)
    # Past the last column, a term's source may be past the row.
    last_block = (columns.stop - 1) // len(field.positions)
    last_values = field.positions[: columns.stop - last_block * len(field.positions)]
    last_source = (last_block * field.block_bits + max(map(max, last_values))) // _WORD_BITS
    terms: list[_Term] = []
    previous = torch.empty(0)
    for depth in range(max(map(len, masks))):
        entries = [list(word.items())[min(depth, len(word) - 1)] for word in masks]
        source, shift, mask = torch.tensor([(*key, mask) for key, mask in entries])[in_period].T
        source = (source + repeat * (period_blocks * field.block_bits // _WORD_BITS)).clamp(max=last_source)
        shifts = shift.clamp(min=0).int(), (-shift).clamp(min=0).int()
        terms.append(_Term(None if source.equal(previous) else source, *shifts, mask.int()))
        previous = source
    return terms


def _gather(words: Tensor, terms: Sequence[_Term]) -> Tensor:
    out = selected = torch.zeros(len(words), len(terms[0].mask), dtype=torch.int32)
    for source, left, right, mask in terms:
        if source is not None:
            selected = words.gather(1, source.expand(len(words), -1))
        out |= (selected << left).bitwise_right_shift_(right).bitwise_and_(mask)
    return out


def _as_words(data: Tensor) -> Tensor:
    if data.dtype == torch.int32:
        return data
    stored = data.view(torch.uint8)
    words = torch.zeros(len(stored), math.ceil(stored.shape[1] / 4), dtype=torch.int32)
    words.view(torch.uint8)[:, : stored.shape[1]] = stored
    return words


def _wrapped(value: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value).to(dtype)
