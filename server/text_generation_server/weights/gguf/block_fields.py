"""Reading the fields of GGUF blocks: bytes, float16s and lists of codes that are narrower than a byte."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = {4: torch.float32, 8: torch.float64}


@dataclass(frozen=True)
class Blocks:
    """Blocks of one type. Each method reads the field at byte `start` of every block, and returns [blocks, `count`]."""

    # uint8 [blocks, a block's bytes].
    data: Tensor

    def values(self, start: int, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Returns a copy of little-endian values, which need not be aligned."""
        stored = self.data[:, start : start + count * dtype.itemsize]
        return stored.clone(memory_format=torch.contiguous_format).view(dtype)

    def half(self, start: int) -> Tensor:
        # Two long copies are faster than one of two bytes for each block.
        low, high = self.data[:, start].short(), self.data[:, start + 1].short()
        return (low | high << 8).view(torch.float16)[:, None]

    def bits(self, start: int, count: int, *, width: int, run: int, shift: int = 0) -> Tensor:
        """Returns codes of `width` bits in uint8, shifted left by `shift`.

        They are stored in runs of `run` bytes, which is 1, 4 or a multiple of 8. A run gives the lowest code of each of
        its bytes, then the next code of each, and so on.
        """
        stored = self.values(start, count * width // 8)
        if run == 1:
            codes = _codes_of_bytes(width, shift).index_select(0, stored.flatten().int())
        else:
            # Torch is several times faster on words than on bytes. The mask removes the bits that cross between bytes.
            word_bytes = min(run, 8)
            words = stored.view(-1, run).view(_WORDS[word_bytes])
            mask = int.from_bytes(bytes([(1 << width) - 1 << shift]) * word_bytes, signed=True)
            moved = [words >> low - shift if low >= shift else words << shift - low for low in range(0, 8, width)]
            # `cat` has a fast path for floats, and only copies their bits.
            joined = torch.cat([part.view(_FLOATS[word_bytes]) for part in moved], dim=1)
            codes = joined.view(words.dtype).bitwise_and_(mask)
        return codes.view(torch.uint8).view(-1, count)


@cache
def _codes_of_bytes(width: int, shift: int) -> Tensor:
    """Returns a word for each of the 256 bytes, which has a byte for each of its codes."""
    codes = split_bits(torch.arange(256)[:, None], width, 8 // width) << shift
    return codes.to(torch.uint8).view(_WORDS[8 // width]).flatten()


def split_bits(words: Tensor, width: int, count: int) -> Tensor:
    """Returns the lowest `count` fields of `width` bits of each word: [blocks, n] → [blocks, n × `count`]."""
    fields = torch.stack([words >> width * index for index in range(count)], dim=-1)
    return fields.bitwise_and_((1 << width) - 1).flatten(1)
