"""GGUF's quantised types on the triton back end, against the weights that the `gguf` package finds in the blocks."""

from dataclasses import replace

import pytest
import torch

from gguf_blocks import QUANTIZED_TYPES, dequantize, extreme_blocks, random_blocks
from op_cases import activations, assert_close, expert_output, grid, product, two_levels
from text_generation_kernels.layouts import Dense, Grid, GroupedInteger, OffsetInteger, ScaledFloat, Stacked
from text_generation_kernels.moe import Expert, TopK
from text_generation_server.weights.gguf.blocks import describe_blocks
from triton_backends import FromHost, needs_triton, triton_backend

pytestmark = needs_triton

each_type = pytest.mark.parametrize("type_name", QUANTIZED_TYPES)


def backend(dtype=torch.float32):
    return FromHost(triton_backend(dtype))


def decoded(type_name, blocks):
    """Returns the layout, and the same weights as the `gguf` package gives them."""
    return describe_blocks(type_name, torch.from_numpy(blocks), "weight"), Dense(
        torch.from_numpy(dequantize(type_name, blocks))
    )


def random_matrix(type_name, outputs, inputs):
    seed = int(torch.randint(1 << 30, ()))
    return decoded(type_name, random_blocks(type_name, (outputs, inputs), seed, std=inputs**-0.5))


@each_type
def test_every_weight_is_exact_wherever_it_is_cut(type_name):
    ops = backend()
    # A GPU may flush MXFP4's smallest weights to zero, and its largest overflow.
    blocks = (random_blocks if type_name == "MXFP4" else extreme_blocks)(type_name, (16, 512))
    weight, expected = decoded(type_name, blocks)
    # The cuts are at a super-block, at a group, at a vector, inside one, and within one group.
    for columns in range(512), range(192, 400), range(216, 304), range(251, 300), range(32, 48):
        matrix = ops.pack_matrix(weight.cut(range(16), columns))
        assert torch.equal(ops.embed(torch.arange(16), matrix), expected.cut(range(16), columns).values), columns


@each_type
def test_a_type_multiplies_and_takes_little_more_than_in_the_file(type_name):
    ops = backend(torch.float16)
    blocks = random_blocks(type_name, (70, 256), std=0.05)
    weight, expected = decoded(type_name, blocks)
    matrix = ops.pack_matrix(weight)
    for rows in 2, 20:
        x = activations(ops, rows, 256)
        assert_close(ops, ops.linear(x, matrix), product(x, expected), tolerance=2**-9)
    # One copy of a codebook serves the whole model.
    tensors = matrix[0].tensors._replace(codebook=None)
    assert sum(tensor.nbytes for tensor in tensors if tensor is not None) <= 1.15 * blocks.nbytes


@each_type
def test_matrices_of_one_type_can_be_stacked(type_name):
    ops = backend()
    heads = [random_matrix(type_name, 32, 256)[0] for _ in range(8)]
    assert len(ops.pack_heads(heads)) == 1


def test_only_neighbours_of_one_type_are_fused_or_stacked():
    ops = backend()
    # The last two have codes and scales of the same widths, but different codebooks.
    pairs = [random_matrix(name, 16, 256) for name in ("Q2_K", "Q2_K", "IQ3_S", "IQ3_S", "IQ2_XS", "IQ2_XS")]
    weights, expected = map(list, zip(*pairs, strict=True))
    last = weights[-1].unpack()
    weights[-1] = replace(last, codebook=replace(last.codebook, vectors=last.codebook.vectors.flip(0)))
    expected[-1] = weights[-1]
    x = torch.randn(2, 6, 256)

    matrix = ops.pack_matrix(Stacked(tuple(weights)))
    assert [part.num_outputs for part in matrix] == [32, 32, 16, 16]
    assert_close(ops, ops.linear(x[:, 0], matrix), product(x[:, 0], Stacked(tuple(expected))))
    heads = ops.pack_heads(weights)
    assert [part.num_matrices for part in heads] == [2, 2, 1, 1]
    by_head = torch.stack([product(x[:, head], weight) for head, weight in enumerate(expected)], dim=1)
    assert_close(ops, ops.linear_by_head(x, heads), by_head)


@pytest.mark.parametrize(
    ("gate_up", "down", "is_shared_sliced"),
    [("Q4_K", "Q6_K", False), ("IQ2_XXS", "Q2_K", True), ("IQ1_M", "IQ4_XS", True), ("Q5_1", "IQ3_XXS", False)],
)
def test_experts_with_a_wider_shared_one(gate_up, down, is_shared_sliced):
    ops = backend()
    pairs = [
        [random_matrix(gate_up, width, 256), random_matrix(gate_up, width, 256), random_matrix(down, 256, width)]
        for width in (256, 256, 256, 512)
    ]
    # An expert that was pruned to zeros fits narrower codes and scales than the others.
    pairs[1][2] = decoded(down, 0 * random_blocks(down, (256, 256)))
    *routed, shared = (Expert(*(ops.moe.pack_projection(weight) for weight, _ in three)) for three in pairs)
    experts = ops.moe.pack_experts(routed, shared)
    assert (experts._unsliced_shared is None) == is_shared_sliced

    x = torch.randn(2, 256)
    topk = TopK(torch.tensor([[2, 1], [0, 2]]), torch.rand(2, 2))
    outputs = torch.stack([expert_output(x, [expected for _, expected in three]) for three in pairs], dim=1)
    mixed = (outputs.take_along_dim(topk.ids[..., None], 1) * topk.weights[..., None]).sum(1)
    assert_close(ops, ops.moe.experts(x, experts, topk), mixed + outputs[:, 3])


def test_combinations_that_the_layouts_allow_and_gguf_lacks():
    ops = backend()
    shape = 20, 512
    codes = torch.randint(8, shape, dtype=torch.uint8)
    large_groups, factors = two_levels(shape, 128, range(16), 10)
    one_factor = Grid.of_blocks(torch.tensor([[0.3]]), shape, shape)
    x = torch.randn(2, 512)
    for weight in [
        GroupedInteger(codes.char(), large_groups, factors=factors),
        GroupedInteger(codes.char(), grid(*shape, 32, 1), factors=factors),
        ScaledFloat(codes, grid(*shape, 16, 1), "e2m1", factors=one_factor),
        OffsetInteger(codes, grid(*shape, 128, 1), grid(*shape, 128, -1), factors=one_factor),
    ]:
        matrix = ops.pack_matrix(weight)
        assert_close(ops, ops.linear(x, matrix), product(x, weight))
        torch.testing.assert_close(ops.embed(torch.arange(20), matrix), weight.dequantize())
