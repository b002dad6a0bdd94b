"""The ops on every back end, against torch's own functions in float64."""

import pytest
import torch
from torch.nn import functional

from op_cases import (
    LAYOUTS,
    activations,
    assert_close,
    dense,
    expert_output,
    fp4,
    fp8,
    int8,
    mixed_widths,
    product,
    stacked,
)
from text_generation_kernels.backend import Chunk, HyperConnectionGates, Rotation
from text_generation_kernels.moe import Expert, Routing, TopK


@pytest.mark.parametrize("layout", [*LAYOUTS, stacked])
def test_linear(ops, layout):
    weight, bias = layout(150, 200), torch.randn(150)
    matrix = ops.pack_matrix(weight, bias)
    for rows in (1, 5, 200):
        x = activations(ops, rows, 260)[:, 30:230]
        assert_close(ops, ops.linear(x, matrix), product(x, weight) + bias)


def test_a_float32_input_gets_a_float32_product(ops):
    weight, x = dense(64, 100), torch.randn(3, 100)
    torch.testing.assert_close(ops.linear(x, ops.pack_matrix(weight)), product(x, weight).float())


@pytest.mark.parametrize(("rows", "inputs"), [(0, 40), (1, 2048), (200, 2100)])
def test_split_k(ops, rows, inputs):
    weight, x = dense(24, inputs), torch.randn(rows, inputs)
    torch.testing.assert_close(ops.linear(x, ops.pack_split_k(weight)), product(x, weight).float())


def test_linear_by_head(ops):
    weights, x = [dense(40, 24) for _ in range(3)], activations(ops, 5, 3, 30)[..., :24]
    expected = torch.stack([product(x[:, head], weight) for head, weight in enumerate(weights)], dim=1)
    assert_close(ops, ops.linear_by_head(x, ops.pack_heads(weights)), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embed(ops, layout):
    weight, ids = layout(70, 45), torch.tensor([69, 0, 33, 33])
    assert torch.equal(ops.embed(ids, ops.pack_embedding(weight)), weight.dequantize()[ids].to(ops.activation_dtype))


def test_gather_rows(ops):
    table, ids = torch.randint(256, (70, 6)), torch.tensor([69, 0, 33, 33])
    assert ops.gather_rows(ids, table).tolist() == [table[id].tolist() for id in ids]


def test_concat(ops):
    whole = activations(ops, 300, 3, 50)
    assert torch.equal(ops.concat(whole.split([30, 1, 19], dim=2)), whole)


def test_rms_norm(ops):
    x, residual, weight = activations(ops, 300, 150)[:, :123], activations(ops, 300, 123), torch.randn(123)
    assert_close(ops, ops.rms_norm(x, weight, 0.1), functional.rms_norm(x.double(), [123], weight.double(), 0.1))
    total = x.double() + residual
    assert_close(ops, ops.rms_norm(x, weight, 0.1, residual), functional.rms_norm(total, [123], weight.double(), 0.1))
    assert_close(ops, residual, total)


def test_layer_norm(ops):
    x, weight, bias = activations(ops, 9, 150)[:, :123] + 1, torch.randn(123), torch.randn(123)
    centred = x.double() - x.double().mean(1, keepdim=True)
    assert_close(
        ops, ops.layer_norm(x, weight, bias, 0.1), functional.rms_norm(centred, [123], weight.double(), 0.1) + bias
    )


@pytest.mark.parametrize(("tokens", "count", "hidden"), [(1, 4, 4096), (70, 4, 100), (5, 3, 33), (2, 1, 16)])
def test_hyper_connections(ops, tokens, count, hidden):
    streams, y = activations(ops, tokens, count, hidden) * 3, activations(ops, tokens, hidden)
    logits, (scale, base) = torch.randn(tokens, count * (count + 2)) * 3, torch.randn(2, count * (count + 2))
    wide = streams.double()
    g = logits / (wide.square().mean((1, 2))[:, None] + 0.2).sqrt() * scale + base
    pre, post, matrix = g.split([count, count, count * count], 1)
    matrix = matrix.view(-1, count, count).softmax(2) + 0.01
    for iteration in range(3):
        matrix = matrix / (matrix.sum(2, keepdim=True) + 0.01) if iteration else matrix
        matrix = matrix / (matrix.sum(1, keepdim=True) + 0.01)
    expected = ((pre.sigmoid() + 0.01)[..., None] * wide).sum(1)

    x, _ = ops.hc_pre(streams, logits[:, :count], HyperConnectionGates(scale[:count], base[:count], 0.2, 0.01, 3))
    assert_close(ops, x, expected)
    x, mixing = ops.hc_pre(streams, logits, HyperConnectionGates(scale, base, 0.2, 0.01, 3))
    assert_close(ops, x, expected)
    mixed = 2 * post.sigmoid()[..., None] * y[:, None] + matrix.mT @ wide
    ops.hc_post(streams, y, mixing)
    assert_close(ops, streams, mixed)


@pytest.mark.parametrize(
    ("style", "real", "imaginary"),
    [("interleaved", slice(4, 24, 2), slice(5, 24, 2)), ("halves", slice(4, 14), slice(14, 24))],
)
def test_apply_rope(ops, style, real, imaginary):
    x, angles = activations(ops, 700, 3, 24), torch.randn(700, 10)
    expected = x.double()
    rotated = torch.complex(expected[..., real], expected[..., imaginary]) * (1j * angles.double()[:, None]).exp()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    ops.apply_rope(x[..., 4:], angles.cos(), angles.sin(), style)
    assert_close(ops, x, expected)


@pytest.mark.parametrize("style", ["interleaved", "halves"])
def test_apply_rope_and_cache_does_what_its_parts_do(ops, style):
    x, angles, slot_mapping = activations(ops, 9, 7, 24), torch.randn(9, 12), torch.randperm(3 * 32)[:9]
    rotation, rotated = Rotation(angles.cos(), angles.sin(), style), x.clone()
    caches, expected = (torch.zeros(2, 3, 2, 32, 24, dtype=ops.dtype) for _ in range(2))
    ops.apply_rope(rotated[:, :5], *rotation)
    ops.write_cache(rotated[:, 3:5], slot_mapping, expected[0])
    ops.write_cache(rotated[:, 5:], slot_mapping, expected[1])
    ops.apply_rope_and_cache(*x.split([3, 2, 2], 1), rotation, slot_mapping, list(caches))
    assert torch.equal(x[:, :3], rotated[:, :3])
    assert torch.equal(caches, expected)


def test_rope_is_accurate_at_far_positions(exact_ops):
    positions, frequencies = torch.tensor([0, 7, 163_839]), torch.tensor([1, 0.3, 1e-4])
    # Models are trained with the angle itself rounded to float32.
    expected = 1.5 * (1j * (positions[:, None] * frequencies).double()).exp()
    cos, sin = exact_ops.rope_cos_sin(positions + 3, frequencies, 1.5, back=3)
    assert_close(exact_ops, torch.stack([cos, sin]), torch.stack([expected.real, expected.imag]))


def route(ops, scores, **routing):
    logits = torch.tensor([scores]).logit() if routing.get("scoring") == "sigmoid" else torch.tensor([scores]).log()
    topk = ops.moe.route(logits, ops.moe.pack_routing(Routing(**routing)))
    return dict(zip(topk.ids[0].tolist(), topk.weights[0].tolist(), strict=True))


def test_routing_scales_or_normalises_the_best_scores(exact_ops):
    scores = [0.1, 0.4, 0.2, 0.3]
    assert route(exact_ops, scores, top_k=2, scale=10) == pytest.approx({1: 4, 3: 3})
    assert route(exact_ops, scores, top_k=2, normalize=True, scale=14) == pytest.approx({1: 8, 3: 6})


def test_groups_rank_by_their_best_one_or_two(exact_ops):
    scores, groups = [0.4, 0.05, 0.3, 0.25], {"top_k": 2, "groups": 2, "kept_groups": 1}
    assert route(exact_ops, scores, **groups) == pytest.approx({0: 0.4, 1: 0.05})
    assert route(exact_ops, scores, **groups, group_score_terms=2) == pytest.approx({2: 0.3, 3: 0.25})


def test_the_bias_chooses_but_does_not_weigh_and_never_lets_in_a_dropped_group(exact_ops):
    routing = {"scoring": "sigmoid", "bias": torch.tensor([-3.0, -3, -1, -2]), "groups": 2, "group_score_terms": 2}
    assert route(exact_ops, [0.9, 0.8, 0.1, 0.6], top_k=1, **routing) == pytest.approx({2: 0.1})


def test_the_root_of_softplus_scores_experts_that_are_chosen_or_given(exact_ops):
    logits, bias = torch.randn(40, 12) * 12, torch.randn(12)
    routing = exact_ops.moe.pack_routing(Routing(3, "sqrtsoftplus", bias, normalize=True, scale=1.5))
    scores, given = logits.double().exp().log1p().sqrt(), torch.randint(12, (40, 3))
    for ids, expected in [(None, (scores + bias).topk(3).indices), (given, given)]:
        topk, weights = exact_ops.moe.route(logits, routing, ids), scores.gather(1, expected)
        assert topk.ids.tolist() == expected.tolist()
        assert_close(exact_ops, topk.weights, 1.5 * weights / weights.sum(1, keepdim=True))


def test_nan_logits_still_choose_real_experts(exact_ops):
    topk = exact_ops.moe.route(torch.full((1, 8), torch.nan), exact_ops.moe.pack_routing(Routing(3, groups=2)))
    assert set(topk.ids[0].tolist()) < set(range(8))


@pytest.mark.parametrize("tokens", [1, 9, 450])
def test_experts_of_mixed_layouts(ops, tokens):
    # The last is shared, and wide enough that its hidden states are not all held at once.
    kinds = [(fp8, fp8, fp8, 72), (dense, fp8, int8, 40), (mixed_widths, fp4, mixed_widths, 33), (fp8, fp8, fp8, 3000)]
    weights = [(gate(width, 50), up(width, 50), down(50, width)) for gate, up, down, width in kinds]
    packed = [Expert(*map(ops.moe.pack_projection, three)) for three in weights]
    x = activations(ops, tokens, 50)
    topk = TopK(torch.rand(tokens, 3).topk(2).indices, torch.rand(tokens, 2))
    outputs = torch.stack([expert_output(x, three) for three in weights], dim=1)
    routed = (outputs.take_along_dim(topk.ids[..., None], 1) * topk.weights[..., None]).sum(1)
    assert_close(ops, ops.moe.experts(x, ops.moe.pack_experts(packed[:3], None), topk), routed)
    assert_close(ops, ops.moe.experts(x, ops.moe.pack_experts(packed[:3], packed[3]), topk), routed + outputs[:, 3])
    assert_close(ops, ops.moe.experts(x, ops.moe.pack_experts([], packed[3]), None), outputs[:, 3])


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_swiglu_limit_bounds_every_expert_and_one_may_be_chosen_twice(ops, tokens):
    weights = [(dense(40, 50), dense(40, 50), dense(50, 40)) for _ in range(3)]
    *routed, shared = (Expert(*map(ops.moe.pack_projection, three)) for three in weights)
    x, topk = activations(ops, tokens, 50), TopK(torch.randint(2, (tokens, 3)), torch.rand(tokens, 3))
    hidden = [functional.silu(product(x, g).clamp(max=0.7)) * product(x, u).clamp(-0.7, 0.7) for g, u, _ in weights]
    outputs = torch.stack([product(own, down) for own, (*_, down) in zip(hidden, weights, strict=True)], dim=1)
    expected = (outputs.take_along_dim(topk.ids[..., None], 1) * topk.weights[..., None]).sum(1) + outputs[:, 2]
    assert_close(ops, ops.moe.experts(x, ops.moe.pack_experts(routed, shared, 0.7), topk), expected)


def test_a_negative_id_is_skipped(ops):
    weights = [(dense(40, 50), dense(40, 50), dense(50, 40)) for _ in range(2)]
    experts, x = (
        ops.moe.pack_experts([Expert(*map(ops.moe.pack_projection, three)) for three in weights], None),
        activations(ops, 3, 50),
    )
    topk = TopK(torch.tensor([[-1, 1], [-1, -1], [0, -1]]), torch.full((3, 2), 2.0))
    expected = torch.stack([expert_output(x[0], weights[1]), torch.zeros(50), expert_output(x[2], weights[0])])
    assert_close(ops, ops.moe.experts(x, experts, topk), 2 * expected)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "qk_head_dim", "v_head_dim", "values_in_keys"),
    [(9, 3, 64, 64, False), (2, 2, 192, 128, False), (16, 1, 576, 512, True), (4, 2, 10, 6, False)],
    ids=["grouped", "expanded", "absorbed", "tiny"],
)
@pytest.mark.parametrize("window", [None, 40])
def test_attention(ops, window, num_heads, num_kv_heads, qk_head_dim, v_head_dim, values_in_keys):
    # Unwritten slots hold NaN, as a failed request may have left there.
    keys, values = (
        torch.full((40, num_kv_heads, 32, n), torch.nan, dtype=ops.dtype) for n in (qk_head_dim, v_head_dim)
    )
    values = keys[..., :v_head_dim] if values_in_keys else values
    free, chunks, queries, expected = torch.randperm(40).tolist(), [], [], []
    for start, length in [(0, 1), (600, 1), (0, 70), (63, 2), (33, 31)]:
        chunk = Chunk(start, length, [free.pop() for _ in range(0, start + length, 32)])
        slot_mapping = torch.tensor([chunk.block_table[at // 32] * 32 + at % 32 for at in range(chunk.end)])
        k = activations(ops, chunk.end, num_kv_heads, qk_head_dim)
        v = k[..., :v_head_dim] if values_in_keys else activations(ops, chunk.end, num_kv_heads, v_head_dim)
        ops.write_cache(k, slot_mapping, keys)
        if not values_in_keys:
            ops.write_cache(v, slot_mapping, values)
        q = activations(ops, length, num_heads, qk_head_dim)
        by_head = (x.double().transpose(0, 1) for x in (q, k.to(ops.dtype), v.to(ops.dtype)))
        visible = torch.ones(length, chunk.end, dtype=torch.bool).tril(start).triu(start + 1 - (window or chunk.end))
        out = functional.scaled_dot_product_attention(*by_head, visible, scale=0.05, enable_gqa=True)
        chunks.append(chunk)
        queries.append(q)
        expected.append(out.transpose(0, 1))
    assert_close(
        ops,
        ops.attention(torch.cat(queries), keys, values, ops.build_attention_metadata(chunks), 0.05, window),
        torch.cat(expected),
    )
