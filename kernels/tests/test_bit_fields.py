"""Bit fields unpack, in torch and natively, to what their bits spell when they are read one at a time."""

import random

import pytest
import torch

from text_generation_kernels.bit_fields import BitField, PackedValues
from text_generation_kernels.bit_packed import BitPacked, PackedGrid, equal_groups
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_kernels.layouts import GroupedInteger


def random_field(rng, block_bytes, count, bits, **meaning):
    """Returns a field whose values are made of runs of bits, from anywhere in the block."""
    positions = []
    for _ in range(count):
        value = []
        while len(value) < bits:
            length = rng.randint(1, min(bits - len(value), 8 * block_bytes))
            start = rng.randint(0, 8 * block_bytes - length)
            value += range(start, start + length)
        positions.append(value)
    return BitField(8 * block_bytes, positions, **meaning)


def spelled(rows, field, columns):
    def value(row, column):
        block, index = divmod(column, len(field.positions))
        return sum((row >> block * field.block_bits + at & 1) << bit for bit, at in enumerate(field.positions[index]))

    numbers = [int.from_bytes(bytes(row), "little") for row in rows.tolist()]
    return torch.tensor([[value(row, column) for column in columns] for row in numbers])


@pytest.mark.parametrize("seed", range(40))
def test_any_field_is_read_bit_for_bit(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    block_bytes, count, num_blocks, bits = rng.randint(1, 70), rng.randint(1, 40), rng.randint(1, 9), rng.randint(2, 8)
    as_word_columns = seed % 4 == 0
    num_blocks *= 4 if as_word_columns else 1
    rows = torch.randint(256, (rng.choice([1, 31, 33]), num_blocks * block_bytes), dtype=torch.uint8)
    data = rows.view(torch.int32).T.contiguous().T if as_word_columns else rows
    codes = random_field(rng, block_bytes, count, bits, dtype=torch.int8, bias=1 << bits - 1)
    scale_bits = rng.randint(1, 8)
    table = torch.randn(1 << scale_bits).bfloat16()
    scales = random_field(rng, block_bytes, 1, scale_bits, dtype=table.dtype, table=table)

    num_inputs = num_blocks * count
    grid = PackedGrid(PackedValues(data, scales, range(num_blocks)), equal_groups(num_inputs, num_blocks))
    whole = BitPacked(GroupedInteger, {"codes": PackedValues(data, codes, range(num_inputs)), "scales": grid})
    expected = (spelled(rows, codes, range(num_inputs)) - codes.bias).float()
    expected *= table[spelled(rows, scales, range(num_blocks))].repeat_interleave(count, 1)

    start, stop = sorted(rng.sample(range(num_inputs + 1), 2))
    part = whole.cut(range(len(rows)), range(start, stop))
    assert torch.equal(part.dequantize(), expected[:, start:stop])
    for instruction_set in instruction_sets():
        ops = CpuBackend(torch.float32, 1, instruction_set)
        assert torch.equal(ops.embed(torch.arange(len(rows)), ops.pack_embedding(part)), expected[:, start:stop])


def test_rows_that_are_too_short_for_their_values_are_refused():
    values = PackedValues(torch.zeros(4, 31, dtype=torch.uint8), BitField.plain(torch.int8), range(32))
    scales = PackedGrid(PackedValues.of(torch.ones(4, 1)), equal_groups(32, 1))
    with pytest.raises(ValueError, match="too short"):
        CpuBackend(torch.float32, 1).pack_matrix(BitPacked(GroupedInteger, {"codes": values, "scales": scales}))
