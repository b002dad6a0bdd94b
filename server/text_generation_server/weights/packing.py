"""Bit packing: unpacking quantised codes that are narrower than the words that store them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.weights.tensors import Tensors

# About this many codes are unpacked at a time, which bounds the temporaries whatever the matrix's size.
_SLAB_CODES = 1 << 22


@dataclass(frozen=True)
class Packing:
    """A bit packing, which lays unsigned codes end to end, starting from the lowest bit of each word."""

    bits: int
    word_bits: int = 32
    # If false, a code never crosses into the next word, and the high bits that are left over stay empty.
    straddles: bool = True

    def num_words(self, num_codes: int) -> int:
        """Returns the number of words that hold `num_codes` codes."""
        period_codes, period_words = self._period
        return math.ceil(num_codes * period_words / period_codes)

    def word_range(self, indices: range) -> range:
        """Returns the words that `unpack` needs for the codes at `indices`."""
        period_codes, period_words = self._period
        return range(indices.start // period_codes * period_words, self.num_words(indices.stop))

    def unpack(self, words: Tensor, indices: range) -> Tensor:
        """Unpacks each row of `words`: [rows, `word_range(indices)`] → uint8 [rows, `indices`]."""
        period_codes, period_words = self._period
        num_rows, num_words = words.shape
        words = functional.pad(words, (0, round_up(num_words, period_words) - num_words)).contiguous()
        has_no_gaps = self.straddles or self.word_bits % self.bits == 0
        if has_no_gaps:
            # Words are little-endian, so their bytes hold the same bits in the same order, and are cheaper to unpack.
            codes_per_byte_period = math.lcm(self.bits, 8) // self.bits
            codes = _split_fields(words.flatten().view(torch.uint8), self.bits, codes_per_byte_period)
        else:
            codes = _split_fields(words.flatten(), self.bits, period_codes)
        return codes.view(num_rows, -1).narrow(1, indices.start % period_codes, len(indices))

    def read_rows(self, tensors: Tensors, name: str, rows: range, indices: range) -> Tensor:
        """Returns the codes [`rows`, `indices`] of a tensor that is packed along each row."""
        return self.unpack(tensors.read(name, rows, self.word_range(indices)), indices)

    def read_columns(self, tensors: Tensors, name: str, columns: range, indices: range, first_row: int = 0) -> Tensor:
        """Returns the codes [`columns`, `indices`] of a tensor that is packed down each column, from `first_row`."""
        words = self.word_range(indices)
        rows = range(first_row + words.start, first_row + words.stop)
        return self.unpack(tensors.read(name, rows, columns).T, indices)

    def to_signed(self, codes: Tensor) -> Tensor:
        """Returns code − 2^(bits − 1), in int8."""
        offset = 1 << (self.bits - 1)
        return (codes - offset).view(torch.int8)

    @property
    def _period(self) -> tuple[int, int]:
        """The numbers of codes and of words after which a code starts at the lowest bit of a word again."""
        if not self.straddles:
            return self.word_bits // self.bits, 1
        period_bits = math.lcm(self.bits, self.word_bits)
        return period_bits // self.bits, period_bits // self.word_bits


def read_in_slabs(rows: range, num_columns: int, dtype: torch.dtype, read: Callable[[range], Tensor]) -> Tensor:
    """Returns the codes [`rows`, `num_columns`], calling `read` for one slab of consecutive rows at a time."""
    codes = torch.empty(len(rows), num_columns, dtype=dtype)
    slab_rows = math.ceil(_SLAB_CODES / num_columns)
    for start in range(0, len(rows), slab_rows):
        codes[start : start + slab_rows] = read(rows[start : start + slab_rows])
    return codes


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def round_up(value: int, multiple: int) -> int:
    return round_down(value + multiple - 1, multiple)


def _split_fields(words: Tensor, bits: int, period_codes: int) -> Tensor:
    """Splits a flat tensor of words of any integer dtype into uint8 [periods, `period_codes`]."""
    word_bits = 8 * words.element_size()
    periods = words.view(-1, math.ceil(period_codes * bits / word_bits))
    mask = (1 << bits) - 1
    codes = torch.empty(len(periods), period_codes, dtype=torch.uint8)
    for index in range(period_codes):
        word, shift = divmod(index * bits, word_bits)
        field = periods[:, word] >> shift
        if shift + bits > word_bits:
            field |= periods[:, word + 1] << (word_bits - shift)
        codes[:, index] = field & mask
    return codes
