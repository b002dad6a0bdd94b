"""GGUF's quantised types, against the weights that the `gguf` package finds in the same blocks."""

from random import Random

import numpy as np
import pytest
import torch

from gguf_blocks import QUANTIZED_TYPES, dequantize, extreme_blocks, random_blocks
from op_cases import activations, assert_close, product
from text_generation_kernels import bit_fields
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_kernels.layouts import Dense
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gguf.blocks import describe_blocks

each_type = pytest.mark.parametrize("type_name", QUANTIZED_TYPES)


def decoded(type_name, blocks):
    """Returns the layout, and the same weights as the `gguf` package gives them."""
    # MXFP4's largest scales overflow.
    with np.errstate(over="ignore"):
        expected = Dense(torch.from_numpy(dequantize(type_name, blocks)))
    return describe_blocks(type_name, torch.from_numpy(blocks), "weight"), expected


def random_range(rng, size, step=1):
    start, stop = sorted(rng.sample(range(0, size + 1, step), 2))
    return range(start, stop)


def test_these_tests_cover_every_type_that_has_blocks():
    assert set(QUANTIZED_TYPES) == {name for name, size in BLOCK_SIZES.items() if size.weights > 1}


@each_type
def test_any_slice_is_exact_for_any_finite_scales(monkeypatch, type_name):
    # Small slabs make this matrix take several, as real ones do.
    monkeypatch.setattr(bit_fields, "_SLAB_VALUES", 20_000)
    weight, expected = decoded(type_name, extreme_blocks(type_name, (67, 1024)))
    assert torch.equal(weight.dequantize(), expected.values)
    rng = Random(type_name)
    for step in 1, 1, 8, 32:
        rows, columns = random_range(rng, 67), random_range(rng, 1024, step)
        assert torch.equal(weight.cut(rows, columns).dequantize(), expected.cut(rows, columns).values), (rows, columns)


@each_type
@pytest.mark.parametrize("num_rows", [1, 3])
def test_a_view_of_one_block_in_each_row_is_decoded_and_left_alone(type_name, num_rows):
    size = BLOCK_SIZES[type_name]
    blocks = random_blocks(type_name, (num_rows, 3 * size.weights))
    stored = torch.tensor(blocks)
    weight = describe_blocks(type_name, stored[:, size.bytes : 2 * size.bytes], "weight").unpack()
    assert np.array_equal(stored, blocks)
    stored.zero_()
    assert np.array_equal(weight.dequantize(), dequantize(type_name, blocks)[:, size.weights : 2 * size.weights])


@pytest.mark.parametrize("type_name", sorted(set(QUANTIZED_TYPES) - {"NVFP4"}))
def test_a_scale_that_is_not_a_number_is_refused_by_every_use(type_name):
    blocks = torch.from_numpy(random_blocks(type_name, (40, 512)))
    blocks[37, -BLOCK_SIZES[type_name].bytes :] = 255
    weight = describe_blocks(type_name, blocks, "blk.0.ffn_up")
    for use in weight.dequantize, lambda: CpuBackend(torch.bfloat16, threads=1).pack_matrix(weight):
        with pytest.raises(StartupError, match=r"blk\.0\.ffn_up gives a scale that is infinite or not a number"):
            use()


@each_type
def test_packed_weights_take_little_more_than_in_the_file(type_name):
    blocks = random_blocks(type_name, (256, 768), std=0.02)
    matrix = CpuBackend(torch.bfloat16, threads=1).pack_matrix(
        describe_blocks(type_name, torch.from_numpy(blocks), "weight")
    )
    assert matrix.whole.nbytes <= 1.15 * blocks.nbytes


@each_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_multiplies_by_any_slice(type_name, dtype):
    torch.manual_seed(0)
    weight, expected = decoded(type_name, random_blocks(type_name, (70, 768), std=0.02))
    rng = Random(type_name)
    for columns in range(768), range(128, 640), *(random_range(rng, 768, step) for step in (32, 8, 1)):
        part, expected_part = weight.cut(range(3, 70), columns), expected.cut(range(3, 70), columns)
        for instruction_set in instruction_sets():
            ops = CpuBackend(dtype, 1, instruction_set)
            matrix = ops.pack_matrix(part)
            for num_tokens in 1, 19:
                x = activations(ops, num_tokens, len(columns))
                assert_close(ops, ops.linear(x, matrix), product(x, expected_part))


@each_type
def test_the_cpu_reads_exact_rows_for_any_finite_scales(type_name):
    weight, expected = decoded(type_name, extreme_blocks(type_name, (40, 512)))
    ops = CpuBackend(torch.bfloat16, threads=1)
    assert torch.equal(ops.embed(torch.arange(40), ops.pack_embedding(weight)), expected.values)
