"""Codes narrower than the words that they are stored in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.weights.tensors import Tensors

# How many codes are unpacked at a time, which bounds the temporaries whatever the matrix's size.
_BAND = 1 << 22


@dataclass(frozen=True)
class Packing:
    """Unsigned codes end to end, from the lowest bit of each word."""

    bits: int
    word_bits: int = 32
    # If not, a word's spare high bits are left empty where the next code would not fit.
    straddles: bool = True

    def words(self, count: int) -> int:
        """How many words hold `count` codes."""
        codes, words = self._period
        return math.ceil(count * words / codes)

    def span(self, indices: range) -> range:
        """The words that `unpack` needs for the codes at `indices`."""
        codes, words = self._period
        return range(indices.start // codes * words, self.words(indices.stop))

    def unpack(self, words: Tensor, indices: range) -> Tensor:
        """From [streams, `span(indices)`] to [streams, `indices`], in uint8."""
        codes, period = self._period
        words = functional.pad(words, (0, -words.shape[1] % period)).contiguous()
        if self.straddles or not self.word_bits % self.bits:
            # Words are little-endian, so their bytes are the same stream, and a quarter of the work.
            unpacked = _fields(words.flatten().view(torch.uint8), self.bits, math.lcm(self.bits, 8) // self.bits)
        else:
            unpacked = _fields(words.flatten(), self.bits, codes)
        return unpacked.view(len(words), -1).narrow(1, indices.start % codes, len(indices))

    def read_rows(self, tensors: Tensors, name: str, rows: range, indices: range) -> Tensor:
        """[`rows`, `indices`], from a tensor with a stream along each row."""
        return self.unpack(tensors.read(name, rows, self.span(indices)), indices)

    def read_columns(self, tensors: Tensors, name: str, columns: range, indices: range, first: int = 0) -> Tensor:
        """[`columns`, `indices`], from a tensor with a stream down each column from row `first`."""
        span = self.span(indices)
        return self.unpack(tensors.read(name, range(first + span.start, first + span.stop), columns).T, indices)

    def centre(self, codes: Tensor) -> Tensor:
        """Each code less 2^(bits-1), in int8."""
        return (codes - (1 << self.bits - 1)).view(torch.int8)

    @property
    def _period(self) -> tuple[int, int]:
        """After this many codes and words, both start together again."""
        if not self.straddles:
            return self.word_bits // self.bits, 1
        period = math.lcm(self.bits, self.word_bits)
        return period // self.bits, period // self.word_bits


def _fields(units: Tensor, bits: int, count: int) -> Tensor:
    """Splits each run of `units` that holds `count` codes."""
    width = 8 * units.element_size()
    units = units.view(-1, math.ceil(count * bits / width))
    codes = torch.empty(len(units), count, dtype=torch.uint8)
    for index in range(count):
        unit, shift = divmod(index * bits, width)
        field = units[:, unit] >> shift
        if shift + bits > width:
            field |= units[:, unit + 1] << width - shift
        codes[:, index] = field & (1 << bits) - 1
    return codes


def in_bands(rows: range, width: int, dtype: torch.dtype, read: Callable[[range], Tensor]) -> Tensor:
    """[`rows`, `width`], from calls to `read` for some of the rows at a time."""
    codes, step = torch.empty(len(rows), width, dtype=dtype), math.ceil(_BAND / width)
    for top in range(0, len(rows), step):
        codes[top : top + step] = read(rows[top : top + step])
    return codes
