"""The sparse attention ops, on every back end, against unpaged sums in float64."""

import math

import pytest
import torch
from torch.nn import functional

from op_cases import TOLERANCES, activations, assert_close
from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.paging import BlockTables, PagedCache

BLOCK = 32
# Where each sequence's chunk starts and stops: first tokens, decoding far on, and chunks across blocks and groups.
CHUNKS = [(0, 1), (0, 9), (1151, 1152), (250, 260), (127, 129)]
TOKENS = [(sequence, position + 1) for sequence, chunk in enumerate(CHUNKS) for position in range(*chunk)]


class RandomCache:
    """Random rows for each sequence, and a cache that has them in shuffled blocks, with NaN everywhere else."""

    def __init__(self, ops, head_dim, compress_ratio=1):
        counts = [math.ceil(stop / BLOCK) for _, stop in CHUNKS]
        self.tables = torch.randperm(sum(counts) + 2)[2:].split(counts)
        seq_lens, table_starts = zip(*[(end, sum(counts[:sequence])) for sequence, end in TOKENS], strict=True)
        block_tables = BlockTables(
            torch.tensor(seq_lens), torch.tensor(table_starts), torch.cat(self.tables), BLOCK, 1200
        )
        cache = torch.full(
            (sum(counts) + 2, 1, math.ceil(BLOCK / compress_ratio), head_dim), torch.nan, dtype=ops.dtype
        )
        self.paged = PagedCache(cache, block_tables, compress_ratio)
        self.values = [torch.randn(stop // compress_ratio, head_dim).to(ops.dtype).double() for _, stop in CHUNKS]
        for sequence, values in enumerate(self.values):
            for number, row in enumerate(values):
                self.cached(sequence, number)[:] = row

    def cached(self, sequence, number):
        block, offset = divmod((number + 1) * self.paged.compress_ratio - 1, BLOCK)
        return self.paged.cache[self.tables[sequence][block], 0, offset // self.paged.compress_ratio]

    def visible(self, sequence, end):
        return self.values[sequence][: end // self.paged.compress_ratio]


@pytest.mark.parametrize(("ratio", "num_groups", "head_dim"), [(4, 2, 128), (128, 1, 512), (3, 1, 20), (5, 2, 20)])
def test_compress(ops, ratio, num_groups, head_dim):
    projections, entries = RandomCache(ops, 2 * num_groups * head_dim), RandomCache(ops, head_dim, ratio)
    compressor, angles = (
        CompressorWeights(torch.randn(ratio, num_groups * head_dim), torch.randn(head_dim), 0.1),
        torch.randn(len(TOKENS), 8),
    )
    before = entries.paged.cache.clone()
    ops.compress(projections.paged, compressor, Rotation(angles.cos(), angles.sin(), "interleaved"), entries.paged)
    for (sequence, end), angle in zip(TOKENS, angles.double(), strict=True):
        if end % ratio:
            continue
        values, gates = projections.visible(sequence, end).chunk(2, dim=1)
        weights = (gates + compressor.bias.repeat(end // ratio, 1)).exp()
        parts = [(slice(end - ratio, end), slice(-head_dim, None))]
        parts += [(slice(end - 2 * ratio, end - ratio), slice(head_dim))] if num_groups == 2 and end > ratio else []
        mean = sum((values * weights)[part].sum(0) for part in parts) / sum(weights[part].sum(0) for part in parts)
        expected = functional.rms_norm(mean, [head_dim], compressor.weight.double(), 0.1)
        torch.view_as_complex(expected[-16:].view(8, 2)).mul_((1j * angle).exp())
        stored = entries.cached(sequence, end // ratio - 1)
        assert_close(ops, stored, expected)
        stored[:] = entries.values[sequence][end // ratio - 1]
    torch.testing.assert_close(entries.paged.cache, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "compress_ratio", "top_k"), [(64, 128, 1, 48), (64, 128, 4, 16), (5, 20, 3, 100)]
)
def test_indexer_topk(ops, num_heads, head_dim, compress_ratio, top_k):
    keys = RandomCache(ops, head_dim, compress_ratio)
    queries, weights = (
        activations(ops, len(TOKENS), num_heads, head_dim),
        activations(ops, len(TOKENS), num_heads + 3)[:, 3:],
    )
    topk_indices = ops.indexer_topk(queries, weights, keys.paged, top_k)
    assert (topk_indices.shape, topk_indices.dtype) == ((len(TOKENS), top_k), torch.int32)
    for token, q, w, numbers in zip(TOKENS, queries.double(), weights.double(), topk_indices.tolist(), strict=True):
        scores = (keys.visible(*token) @ q.T).relu() @ w
        own = numbers[: len(scores)]
        assert numbers == sorted(set(own) - {-1}) + [-1] * (top_k - len(scores))
        if len(scores) > top_k:
            # Rounding may swap rows whose scores are that close.
            assert scores[own].min() >= scores.topk(top_k).values[-1] - 2 * TOLERANCES[ops.dtype] * scores.std()


def test_equal_scores_go_to_the_earlier_rows_and_nan_to_real_ones(exact_ops):
    keys, queries, weights = RandomCache(exact_ops, 16), torch.zeros(len(TOKENS), 4, 16), torch.randn(len(TOKENS), 4)
    expected = [[number if number < end else -1 for number in range(7)] for _, end in TOKENS]
    assert exact_ops.indexer_topk(queries, weights, keys.paged, 7).tolist() == expected
    topk_indices = exact_ops.indexer_topk(queries + torch.nan, weights * torch.nan, keys.paged, 7)
    for (_, end), numbers in zip(TOKENS, topk_indices.tolist(), strict=True):
        assert len(set(numbers) & set(range(end))) == min(end, 7)


def attend(q, keys, v_head_dim, sinks=None):
    weights = (q.double() @ keys.T * 0.05).exp()
    total = weights.sum(1) + (0 if sinks is None else sinks.exp())
    return weights @ keys[:, :v_head_dim] / total[:, None]


def choose(paged, top_k):
    """Returns random rows for each token, as `indexer_topk` would give them."""
    lists = [torch.randperm(len(paged.visible(*token)))[:top_k].sort().values for token in TOKENS]
    return lists, torch.stack([functional.pad(own, (0, top_k - len(own)), value=-1) for own in lists]).int()


@pytest.mark.parametrize(("num_heads", "head_dim", "v_head_dim", "top_k"), [(16, 576, 512, 700), (3, 22, 10, 5)])
def test_attention_over_top_k_rows(ops, num_heads, head_dim, v_head_dim, top_k):
    keys, queries = RandomCache(ops, head_dim), activations(ops, len(TOKENS), num_heads, head_dim)
    lists, topk_indices = choose(keys, top_k)
    cases = zip(TOKENS, queries, lists, strict=True)
    expected = torch.stack([attend(q, keys.visible(*token)[own], v_head_dim) for token, q, own in cases])
    assert_close(
        ops, ops.sparse_attention(queries, [keys.paged._replace(topk_indices=topk_indices)], v_head_dim, 0.05), expected
    )


@pytest.mark.parametrize(("num_heads", "head_dim"), [(64, 512), (2, 40)])
@pytest.mark.parametrize("compress_ratio", [None, 4, 128], ids=["alone", "with top-k entries", "with all entries"])
def test_attention_over_a_window_with_sinks(ops, num_heads, head_dim, compress_ratio):
    window, entries = RandomCache(ops, head_dim), RandomCache(ops, head_dim, compress_ratio or 1)
    queries, sinks = activations(ops, len(TOKENS), num_heads, head_dim), torch.randn(num_heads) + 2
    lists, topk_indices = (
        choose(entries, 16) if compress_ratio == 4 else ([slice(None if compress_ratio else 0)] * len(TOKENS), None)
    )
    sources = [window.paged._replace(window=40), entries.paged._replace(topk_indices=topk_indices)][
        : 2 if compress_ratio else 1
    ]
    expected = [
        attend(q, torch.cat([window.visible(*token)[-40:], entries.visible(*token)[own]]), head_dim, sinks)
        for token, q, own in zip(TOKENS, queries, lists, strict=True)
    ]
    assert_close(ops, ops.sparse_attention(queries, sources, head_dim, 0.05, sinks), torch.stack(expected))
