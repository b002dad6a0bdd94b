"""Bit packing: quantised codes that are narrower than the words that store them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from text_generation_kernels.bit_fields import BitField, PackedValues
from text_generation_server.weights.tensors import Tensors


@dataclass(frozen=True)
class Packing:
    """A bit packing, which lays unsigned codes end to end, starting from the lowest bit of each word."""

    bits: int
    word_bits: int = 32
    # If false, a code never crosses into the next word, and the high bits that are left over stay empty.
    straddles: bool = True
    # If true, a stored code c stands for c − 2^(bits − 1), in int8.
    is_signed: bool = False

    def num_words(self, num_codes: int) -> int:
        """Returns the number of words that hold `num_codes` codes."""
        period_codes, period_words = self._period
        return math.ceil(num_codes * period_words / period_codes)

    def word_range(self, indices: range) -> range:
        """Returns the words that hold the codes at `indices`, from the last word that begins with a code."""
        period_codes, period_words = self._period
        return range(indices.start // period_codes * period_words, self.num_words(indices.stop))

    def codes_in(self, words: Tensor, indices: range) -> PackedValues:
        """Returns the codes [rows, `indices`] that are in `words`, which is [rows, `word_range(indices)`]."""
        period_codes, _ = self._period
        first = indices.start % period_codes
        return PackedValues(words, _field_of(self), range(first, first + len(indices)))

    def read_rows(self, tensors: Tensors, name: str, rows: range, indices: range) -> PackedValues:
        """Returns the codes [`rows`, `indices`] of a tensor that is packed along each row."""
        return self.codes_in(tensors.read(name, rows, self.word_range(indices)), indices)

    def read_columns(
        self, tensors: Tensors, name: str, columns: range, indices: range, first_row: int = 0
    ) -> PackedValues:
        """Returns the codes [`columns`, `indices`] of a tensor that is packed down each column, from `first_row`."""
        words = self.word_range(indices)
        rows = range(first_row + words.start, first_row + words.stop)
        return self.codes_in(tensors.read(name, rows, columns).T, indices)

    @property
    def _period(self) -> tuple[int, int]:
        """The numbers of codes and of words after which a code starts at the lowest bit of a word again."""
        if not self.straddles:
            return self.word_bits // self.bits, 1
        period_bits = math.lcm(self.bits, self.word_bits)
        return period_bits // self.bits, period_bits // self.word_bits


@cache
def _field_of(packing: Packing) -> BitField:
    period_codes, period_words = packing._period
    positions = [range(index * packing.bits, (index + 1) * packing.bits) for index in range(period_codes)]
    dtype, bias = (torch.int8, 1 << packing.bits - 1) if packing.is_signed else (torch.uint8, 0)
    return BitField(period_words * packing.word_bits, positions, dtype, bias)


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def round_up(value: int, multiple: int) -> int:
    return round_down(value + multiple - 1, multiple)
