"""Tests of the triton back end beyond the shared op tests: FP8, split-K and split-KV, packing, and huge tensors."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from op_cases import LAYOUTS, activations, assert_close, dense, e5m2, expert_output, fp4, fp8, grid, int8, product
from text_generation_kernels.backend import Chunk
from text_generation_kernels.layouts import FLOAT_VALUES, Dense, Grid, GroupedInteger, ScaledFloat, Stacked
from text_generation_kernels.moe import Expert, Routing, TopK
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.weights.quantize.blocks import FP8_BLOCKS, FP8_ROWS, INT4_GROUPS, INT8_ROWS
from triton_backends import DEVICE, FromHost, needs_triton, triton_backend

pytestmark = needs_triton

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
# Every GPU can also run the kernels that are chosen for an A100, which has no FP8.
each_architecture = pytest.mark.parametrize("gpu", [{}, {"architecture": 80, "has_fp8": False}], ids=["own", "sm_80"])


def backend(dtype=torch.float32, **gpu):
    return FromHost(triton_backend(dtype, **gpu))


def quantized(quantizer):
    return lambda outputs, inputs: quantizer.quantize(dense(outputs, inputs).values)


def fake_quantize_fp8(x):
    """Rounds `x` to E4M3 and back, with a scale for each token and each 128 inputs."""
    groups = functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
    return ((groups * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, : x.shape[1]]


@each_architecture
@pytest.mark.parametrize("quantizer", [FP8_BLOCKS, FP8_ROWS], ids=["blocks", "rows"])
@pytest.mark.parametrize("rows", [16, 17, 260])
def test_an_fp8_gemm_of_many_rows_quantizes_activations_by_token_and_group(gpu, quantizer, rows):
    ops = backend(torch.float16, **gpu)
    weight = quantized(quantizer)(200, 300)
    x = activations(ops, rows, 300) * torch.logspace(-2, 2, 300).half()
    x[1] = 0
    rounded = fake_quantize_fp8(x) if rows > 16 and ops.gpu.has_fp8 else x
    # FP8 tensor cores add in about 14 bits. Any other rounding of the activations would give ten times this error.
    assert_close(ops, ops.linear(x, ops.pack_matrix(weight)), product(rounded, weight), tolerance=2**-9)


@each_architecture
@pytest.mark.parametrize("encoding", FLOAT_VALUES)
def test_every_code_is_decoded_exactly(gpu, encoding):
    ops = backend(**gpu)
    codes = FLOAT_VALUES[encoding].isfinite().nonzero().flatten()
    weight = ScaledFloat(codes.byte()[None], grid(1, len(codes), 32, 1), encoding)
    assert torch.equal(ops.embed(torch.tensor([0]), ops.pack_matrix(weight)), weight.dequantize())


@each_architecture
def test_a_nan_weight_is_not_lost(gpu):
    ops = backend(**gpu)
    weight = quantized(FP8_BLOCKS)(16, 16)
    weight.codes[3, 4] = 0xFF
    assert ops.linear(torch.ones(1, 16), ops.pack_matrix(weight))[0, 3].isnan()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(dtype):
    x = torch.arange(1 << 16, dtype=torch.int32).short().view(torch.float16).float().view(32, 1, -1)
    cache = torch.empty(1, 1, 32, x.shape[2], dtype=dtype)
    largest = torch.finfo(dtype).max
    backend().write_cache(x, torch.arange(32), cache)
    expected = x[:, 0].clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(cache[0, 0].float(), expected, rtol=0, atol=0, equal_nan=True)


def attention_case(extents, num_heads, head_dim, v_head_dim, dtype, block_size=32):
    """Returns the queries, keys, values and chunks of absorbed MLA, given each chunk's start and length.

    The values are a view of the keys' first columns. The cache holds NaN past each chunk's end.
    """
    block_counts = [math.ceil((start + length) / block_size) for start, length in extents]
    block_tables = torch.randperm(sum(block_counts)).split(block_counts)
    chunks = [Chunk(*extent, table.tolist()) for extent, table in zip(extents, block_tables, strict=True)]
    keys = torch.randn(sum(block_counts), 1, block_size, head_dim)
    for chunk in chunks:
        tokens_in_last_block = (chunk.end - 1) % block_size + 1
        keys[chunk.block_table[-1], :, tokens_in_last_block:] = torch.nan
    keys = keys.to(dtype)
    queries = torch.randn(sum(chunk.length for chunk in chunks), num_heads, head_dim)
    return queries, keys, keys[..., :v_head_dim], chunks


def assert_attends(ops, queries, keys, values, chunks, window=None):
    queries = queries.to(ops.dtype)
    expected = REFERENCE.attention(queries.float(), keys.float(), values.float(), chunks, 0.1, window)
    actual = ops.attention(queries, keys, values, ops.build_attention_metadata(chunks), 0.1, window)
    assert_close(ops, actual, expected.double())


@each_architecture
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_attention_over_an_fp8_cache(gpu, dtype):
    assert_attends(backend(torch.bfloat16, **gpu), *attention_case([(70, 1), (40, 5)], 4, 96, 64, dtype))


def test_nan_in_an_fp8_cache_shows_without_fp8_hardware():
    ops = backend(has_fp8=False)
    queries, keys, values, (chunk,) = attention_case([(5, 1)], 1, 16, 16, torch.float8_e4m3fn)
    # Position 6 is past the chunk that the cache was filled for, and so holds NaN.
    metadata = ops.build_attention_metadata([chunk._replace(start=6)])
    assert ops.attention(queries, keys, values, metadata, 1).isnan().all()


@pytest.mark.parametrize("window", [None, 1030])
def test_paged_attention_with_split_kv(window):
    # The first chunk has more splits than are merged at once, and the second is too short to split. Only some of the
    # third's rows see its last split.
    case = attention_case([(2400, 1), (3, 1), (1150, 3)], 2, 16, 16, torch.float32)
    assert_attends(backend(num_sms=64), *case, window)


@pytest.mark.parametrize(("heads", "block_size"), [(70, 32), (3, 5), (3, 1)])
def test_absorbed_mla_with_many_heads_or_odd_block_sizes(heads, block_size):
    case = attention_case([(40, 1), (9, 2)], heads, 576, 512, torch.float16, block_size)
    assert_attends(backend(torch.float16), *case)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [3, 40])
def test_a_gemm_with_split_k(layout, rows):
    ops = backend(num_sms=64)
    weight = layout(70, 900)
    bias = torch.randn(70)
    matrix = ops.pack_matrix(weight, bias)
    x = torch.randn(rows, 900)
    first = ops.linear(x, matrix)
    assert_close(ops, first, product(x, weight) + bias)
    # The counters are back at zero, and the order of the sum does not depend on timing.
    assert torch.equal(ops.linear(x, matrix), first)


def integers(bits, group):
    def layout(outputs, inputs):
        codes = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8) >> (8 - bits)
        scales = grid(outputs, inputs, group, 2**bits)
        return GroupedInteger(codes, scales, replace(scales, values=torch.randint_like(scales.values, -2, 2).char()))

    return layout


def packed_bytes(matrices):
    return sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors if tensor is not None)


@pytest.mark.parametrize(("bits", "group"), [(2, 16), (3, 128), (4, 128), (5, 40), (6, 64), (8, 256)])
def test_integer_codes_are_packed_at_their_bit_width(bits, group):
    ops = backend(torch.float16)
    weight = integers(bits, group)(20, 1280)
    matrix = ops.pack_matrix(weight)
    x = activations(ops, 2, 1280)
    assert_close(ops, ops.linear(x, matrix), product(x, weight), tolerance=2**-9)
    assert torch.equal(ops.embed(torch.arange(20), matrix), weight.dequantize().half())
    # A group of 40 is padded to 64. One of 256 has its scale twice.
    padded_group = 2 ** math.ceil(math.log2(group))
    padded_inputs = 1280 // group * padded_group
    # A scale and its zero point take 3 bytes.
    assert packed_bytes(matrix) == 20 * padded_inputs * (bits / 8 + 3 / min(padded_group, 128))


def test_mixed_bit_widths_are_packed_in_segments():
    ops = backend()
    groups = torch.randperm(768) // 128
    codes = torch.randint(-128, 128, (20, 768), dtype=torch.int8) >> torch.tensor([6, 0, 4, 2, 5, 3])[groups].char()
    weight = GroupedInteger(codes, Grid.of_groups(torch.rand(20, 6), groups))
    matrix = ops.pack_matrix(weight)
    x = torch.randn(2, 768)
    assert matrix[0].format.bit_widths == (8, 6, 5, 4, 3, 2)
    assert_close(ops, ops.linear(x, matrix), product(x, weight))
    assert torch.equal(ops.embed(torch.arange(20), matrix), weight.dequantize())


def test_stacked_matrices_of_one_format_are_fused():
    ops = backend()
    x = torch.randn(2, 200)
    weight = Stacked(tuple(quantized(FP8_BLOCKS)(outputs, 200) for outputs in (128, 150, 20)))
    matrix = ops.pack_matrix(weight)
    # The third part cannot be fused, because the second ends inside a scale block.
    assert [part.num_outputs for part in matrix] == [278, 20]
    assert_close(ops, ops.linear(x, matrix), product(x, weight))


def test_linear_by_head_with_mixed_layouts():
    ops = backend()
    x = torch.randn(3, 7, 200)
    weights = [layout(24, 200) for layout in (int8, int8, *LAYOUTS[:4], LAYOUTS[5])]
    expected = torch.stack([product(x[:, head], weight) for head, weight in enumerate(weights)], dim=1)
    assert_close(ops, ops.linear_by_head(x, ops.pack_heads(weights)), expected)


def act_order(outputs, inputs):
    weight = quantized(INT4_GROUPS)(outputs, inputs)
    return replace(weight, scales=replace(weight.scales, columns=weight.scales.columns[torch.randperm(inputs)]))


def assert_moe_matches(ops, layout, tokens, slices, tolerance=None):
    """Checks four routed experts, and a shared one that is as wide as `slices` of them."""
    weights = [(layout(width, 64), layout(width, 64), layout(64, width)) for width in [128] * 4 + [128 * slices]]
    *routed, shared = (Expert(*map(ops.moe.pack_projection, projections)) for projections in weights)
    experts = ops.moe.pack_experts(routed, shared)
    x = activations(ops, tokens, 64)
    # One expert is never chosen.
    topk = TopK(torch.rand(tokens, 3).topk(2).indices, torch.rand(tokens, 2))
    outputs = torch.stack([expert_output(x, projections) for projections in weights], dim=1)
    mixed = (outputs.take_along_dim(topk.ids[..., None], 1) * topk.weights[..., None]).sum(1)
    assert_close(ops, ops.moe.experts(x, experts, topk), mixed + outputs[:, 4], tolerance)
    return experts, x, outputs[:, 4]


@pytest.mark.parametrize(
    "layout",
    [dense, quantized(FP8_BLOCKS), quantized(INT8_ROWS), integers(4, 32), integers(3, 32), fp4, e5m2, act_order, fp8],
    ids=["dense", "fp8", "int8 rows", "int4", "int3", "fp4", "e5m2", "act-order", "cut fp8"],
)
def test_experts_of_one_layout_with_a_wider_shared_one(layout):
    ops = backend()
    experts, x, shared = assert_moe_matches(ops, layout, tokens=3, slices=2)
    assert_close(ops, ops.moe.experts(x, experts, None), shared)


@pytest.mark.parametrize("tokens", [20, 400])
def test_experts_on_fp8_tensor_cores(tokens):
    # E4M3 rounds by up to 2^-4, or 2^-4 / √3 on average, and the three GEMMs' errors add as squares.
    assert_moe_matches(backend(torch.bfloat16), quantized(FP8_BLOCKS), tokens, slices=1, tolerance=2**-4)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (64, Routing(6)),
        (160, Routing(6, groups=8, kept_groups=3, scale=16)),
        (256, Routing(8, "sigmoid", torch.linspace(-0.1, 0.1, 256), 8, 4, 2, normalize=True, scale=2.5)),
        (15, Routing(3, "sigmoid", groups=3, kept_groups=2, group_score_terms=2)),
    ],
    ids=["v2-lite", "v2", "v3", "odd"],
)
def test_routing_matches_the_reference(experts, routing):
    ops = backend()
    logits = torch.randn(11, experts)
    torch.testing.assert_close(
        ops.moe.route(logits, ops.moe.pack_routing(routing)), REFERENCE.moe.route(logits, routing)
    )


def widely_strided(*shape, dtype=torch.float16):
    """Returns a random tensor whose rows are over 2^30 elements apart. On a CPU, only written pages take memory."""
    values = torch.randn(shape)
    return torch.empty_strided(shape, (2**30 + 64, *values.stride()[1:]), dtype=dtype, device=DEVICE).copy_(values)


def test_activations_past_two_billion_elements():
    ops = triton_backend(torch.float16)
    x = widely_strided(3, 64)
    weight = dense(32, 64)
    compact = x.contiguous()
    norm_weight = torch.ones(64, device=DEVICE)
    for matrix in ops.pack_matrix(weight), ops.pack_matrix(act_order(32, 64)):
        assert torch.equal(ops.linear(x, matrix), ops.linear(compact, matrix))
    assert torch.equal(ops.rms_norm(x, norm_weight, 0.1), ops.rms_norm(compact, norm_weight, 0.1))


def test_a_cache_past_two_billion_elements():
    ops = triton_backend(torch.float16)
    blocks = 2**31 // (32 * 64) + 2
    cache = torch.empty(blocks, 1, 32, 64, dtype=torch.float16, device=DEVICE)
    x = torch.randn(5, 1, 64, dtype=torch.float16, device=DEVICE)
    results = []
    for block in 1, blocks - 1:
        ops.write_cache(x, block * 32 + torch.arange(5, device=DEVICE), cache)
        assert torch.equal(cache[block, 0, :5], x[:, 0])
        metadata = ops.build_attention_metadata([Chunk(0, 4, [block]), Chunk(4, 1, [block])])
        results.append(ops.attention(x, cache, cache, metadata, 1))
        cache[block] = torch.nan
    assert torch.equal(*results)


def test_weights_past_two_billion_elements():
    ops = triton_backend(torch.float16)
    outputs = 2**31 // 64 + 64
    values = torch.empty(outputs, 64, dtype=torch.float16, device=DEVICE)
    values[-64:] = last = torch.randn(64, 64, dtype=torch.float16, device=DEVICE)
    assert torch.equal(ops.embed(torch.tensor([outputs - 1], device=DEVICE), ops.pack_matrix(Dense(values))), last[-1:])

    # View the same memory as a stack of experts, and schedule two rows for the last of them.
    projection = ops.moe.pack_projection(Dense(last))
    experts = ops.moe.pack_experts([Expert(projection, projection, projection)], None)
    [(mlp, expert_map)] = experts._stacks
    huge_stack = replace(mlp.down, tensors=mlp.down.tensors._replace(codes=values.view(-1, 64, 64)))
    topk_ids = torch.zeros(2, 1, dtype=torch.int64, device=DEVICE)
    schedule = experts._sorter.sort(topk_ids, expert_map, num_matrices=1)
    schedule.tiles[:, 0] = huge_stack.num_matrices - 1
    x = last[:2]
    expected = ops.linear(x, ops.pack_matrix(Dense(last)))
    assert torch.equal(ops._gemm.linear(x, [huge_stack], schedule=schedule), expected)
