"""Weights in every layout, and what ops should make of them in float64."""

import math

import torch
from torch.nn import functional

from text_generation_kernels.layouts import (
    Codebook,
    Dense,
    Grid,
    GroupedInteger,
    OffsetInteger,
    ScaledFloat,
    Stacked,
    TableInteger,
    VectorQuantized,
)

# These are errors as a share of the result's size. A float32 sum of n ≤ 3000 terms drifts by about √n roundings.
# The 16-bit modes keep 8 bits of each factor, in bfloat16 or in int8 groups, over a few chained GEMMs.
TOLERANCES = {torch.float32: 3000**0.5 * 2**-24, torch.bfloat16: 0.02, torch.float16: 0.02}


def assert_close(ops, actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= (tolerance or TOLERANCES[ops.dtype]) * expected.norm()


def activations(ops, *shape):
    return torch.randn(shape).to(ops.activation_dtype)


def dense(outputs, inputs):
    return Dense((torch.randn(outputs, inputs) / inputs**0.5).bfloat16())


def fp8(outputs, inputs):
    """The weights are cut from a larger matrix, so that they start inside a block."""
    shape = outputs + 50, inputs + 80
    codes = (torch.randn(shape) * 90).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (torch.rand(math.ceil(shape[0] / 128), math.ceil(shape[1] / 128)) + 0.5) / 90 / inputs**0.5
    return ScaledFloat(codes, Grid.of_blocks(scales, shape, (128, 128))).cut(range(50, shape[0]), range(80, shape[1]))


def grid(outputs, inputs, group, size):
    scales = (torch.rand(outputs, math.ceil(inputs / group)) + 0.5) / size / inputs**0.5
    return Grid.of_blocks(scales.bfloat16(), (outputs, inputs), (1, group))


def int8(outputs, inputs):
    return GroupedInteger(torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), grid(outputs, inputs, 32, 70))


def mixed_widths(outputs, inputs):
    """The weights have codes of several widths, zero points, and inputs that are out of order."""
    scales = grid(outputs, inputs, 32, 10)
    scales = Grid(scales.values, scales.rows, scales.columns[torch.randperm(inputs)])
    codes = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8) >> (2 + scales.columns % 5).char()
    zeros = Grid(torch.randint(-2, 2, scales.values.shape, dtype=torch.int8), scales.rows, scales.columns)
    return GroupedInteger(codes, scales, zeros)


def fp4(outputs, inputs):
    scales, codes = grid(outputs, inputs, 16, 1), torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    return ScaledFloat(codes, scales, "e2m1", factors=scales.with_factors(torch.tensor(0.3)))


def e5m2(outputs, inputs):
    codes = torch.randn(outputs, inputs).to(torch.float8_e5m2).view(torch.uint8)
    return ScaledFloat(codes, grid(outputs, inputs, inputs, 1), "e5m2")


def two_levels(shape, group, integers, size):
    """Returns scales from the range `integers`, and the float16 factors of super-blocks, as GGUF's K types have."""
    outputs, inputs = shape
    scales = torch.randint(integers.start, integers.stop, (outputs, math.ceil(inputs / group)))
    factors = (torch.rand(outputs, math.ceil(inputs / 256)) + 0.5) / size / inputs**0.5
    return Grid.of_blocks(scales.bfloat16(), shape, (1, group)), Grid.of_blocks(factors.half(), shape, (1, 256))


def from_inside_a_super_block(make, outputs, inputs):
    """Cuts a matrix so that it starts inside a group, and soon crosses into the next super-block."""
    first = 232
    return make((outputs, math.ceil((first + inputs) / 256) * 256)).cut(range(outputs), range(first, first + inputs))


def offsets(outputs, inputs):
    def make(shape):
        scales, factors = two_levels(shape, 32, range(64), 200)
        offsets, offset_factors = two_levels(shape, 32, range(64), -200 / 7.5)
        codes = torch.randint(16, shape, dtype=torch.uint8)
        return OffsetInteger(codes, scales, offsets, offset_factors, factors=factors)

    return from_inside_a_super_block(make, outputs, inputs)


def table(outputs, inputs):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    return TableInteger(codes, grid(outputs, inputs, 32, 70), tuple(torch.randint(-127, 128, (16,)).tolist()))


def vectors(outputs, inputs):
    """With a number of inputs that is no multiple of 8, the cut gives a table in place of the codebook."""

    def make(shape):
        codebook = Codebook(torch.tensor([3, 20, 63], dtype=torch.int8)[torch.randint(3, (512, 8))], has_signs=True)
        scales, factors = two_levels(shape, 16, range(16), 200)
        codes, signs = torch.randint(512, (2, outputs, shape[1] // 8))
        return VectorQuantized(codes.short(), scales, codebook, signs.byte(), factors=factors)

    return from_inside_a_super_block(make, outputs, inputs)


LAYOUTS = [dense, fp8, e5m2, fp4, int8, mixed_widths, offsets, table, vectors]


def stacked(outputs, inputs):
    return Stacked((fp8(7, inputs), dense(40, inputs), int8(outputs - 47, inputs)))


def product(x, weight):
    return x.double() @ weight.dequantize().double().T


def expert_output(x, weights):
    gate, up, down = weights
    return product(functional.silu(product(x, gate)) * product(x, up), down)
