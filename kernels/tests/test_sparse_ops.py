"""The ops that read some rows of a cache, on every back end, against unpaged sums in float64."""

import pytest
import torch
from torch.nn import functional

from op_cases import TOLERANCES, activations, assert_close
from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.paging import BlockTables, PagedCache

BLOCK = 32
# Where each sequence's chunk starts and stops: first tokens, decoding far on, and chunks across blocks and runs.
CHUNKS = [(0, 1), (0, 9), (1151, 1152), (250, 260), (127, 129)]
TOKENS = [(sequence, position + 1) for sequence, chunk in enumerate(CHUNKS) for position in range(*chunk)]


class Paged:
    """Random rows for each sequence, and a cache that has them in shuffled blocks, with NaN everywhere else."""

    def __init__(self, ops, width, stride=1):
        counts = [-(-stop // BLOCK) for _, stop in CHUNKS]
        self.tables = torch.randperm(sum(counts) + 2)[2:].split(counts)
        ends, firsts = zip(*[(end, sum(counts[:sequence])) for sequence, end in TOKENS], strict=True)
        places = BlockTables(torch.tensor(ends), torch.tensor(firsts), torch.cat(self.tables), BLOCK, 1200)
        cache = torch.full((sum(counts) + 2, 1, -(-BLOCK // stride), width), torch.nan, dtype=ops.dtype)
        self.rows = PagedCache(cache, places, stride)
        self.values = [torch.randn(stop // stride, width).to(ops.dtype).double() for _, stop in CHUNKS]
        for sequence, values in enumerate(self.values):
            for number, row in enumerate(values):
                self.cached(sequence, number)[:] = row

    def cached(self, sequence, number):
        block, offset = divmod((number + 1) * self.rows.compress_ratio - 1, BLOCK)
        return self.rows.cache[self.tables[sequence][block], 0, offset // self.rows.compress_ratio]

    def seen(self, sequence, end):
        return self.values[sequence][: end // self.rows.compress_ratio]


@pytest.mark.parametrize(("run", "runs", "width"), [(4, 2, 128), (128, 1, 512), (3, 1, 20), (5, 2, 20)])
def test_compress(ops, run, runs, width):
    projections, entries = Paged(ops, 2 * runs * width), Paged(ops, width, run)
    pooling, angles = (
        CompressorWeights(torch.randn(run, runs * width), torch.randn(width), 0.1),
        torch.randn(len(TOKENS), 8),
    )
    before = entries.rows.cache.clone()
    ops.compress(projections.rows, pooling, Rotation(angles.cos(), angles.sin(), "interleaved"), entries.rows)
    for (sequence, end), angle in zip(TOKENS, angles.double(), strict=True):
        if end % run:
            continue
        values, gates = projections.seen(sequence, end).chunk(2, dim=1)
        weights = (gates + pooling.bias.repeat(end // run, 1)).exp()
        parts = [(slice(end - run, end), slice(-width, None))]
        parts += [(slice(end - 2 * run, end - run), slice(width))] if runs == 2 and end > run else []
        mean = sum((values * weights)[part].sum(0) for part in parts) / sum(weights[part].sum(0) for part in parts)
        expected = functional.rms_norm(mean, [width], pooling.weight.double(), 0.1)
        torch.view_as_complex(expected[-16:].view(8, 2)).mul_((1j * angle).exp())
        stored = entries.cached(sequence, end // run - 1)
        assert_close(ops, stored, expected)
        stored[:] = entries.values[sequence][end // run - 1]
    torch.testing.assert_close(entries.rows.cache, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "width", "stride", "count"), [(64, 128, 1, 48), (64, 128, 4, 16), (5, 20, 3, 100)])
def test_select_rows(ops, heads, width, stride, count):
    keys = Paged(ops, width, stride)
    queries, weights = activations(ops, len(TOKENS), heads, width), activations(ops, len(TOKENS), heads + 3)[:, 3:]
    chosen = ops.indexer_topk(queries, weights, keys.rows, count)
    assert (chosen.shape, chosen.dtype) == ((len(TOKENS), count), torch.int32)
    for token, q, w, numbers in zip(TOKENS, queries.double(), weights.double(), chosen.tolist(), strict=True):
        scores = (keys.seen(*token) @ q.T).relu() @ w
        own = numbers[: len(scores)]
        assert numbers == sorted(set(own) - {-1}) + [-1] * (count - len(scores))
        if len(scores) > count:
            # Rounding may swap rows whose scores are that close.
            assert scores[own].min() >= scores.topk(count).values[-1] - 2 * TOLERANCES[ops.dtype] * scores.std()


def test_equal_scores_go_to_the_earlier_rows_and_nan_to_real_ones(exact_ops):
    keys, queries, weights = Paged(exact_ops, 16), torch.zeros(len(TOKENS), 4, 16), torch.randn(len(TOKENS), 4)
    expected = [[number if number < end else -1 for number in range(7)] for _, end in TOKENS]
    assert exact_ops.indexer_topk(queries, weights, keys.rows, 7).tolist() == expected
    chosen = exact_ops.indexer_topk(queries + torch.nan, weights * torch.nan, keys.rows, 7)
    for (_, end), numbers in zip(TOKENS, chosen.tolist(), strict=True):
        assert len(set(numbers) & set(range(end))) == min(end, 7)


def attend(q, keys, value_width, sinks=None):
    weights = (q.double() @ keys.T * 0.05).exp()
    total = weights.sum(1) + (0 if sinks is None else sinks.exp())
    return weights @ keys[:, :value_width] / total[:, None]


def choose(paged, count):
    """Random rows for each token, as `select_rows` would give them."""
    lists = [torch.randperm(len(paged.seen(*token)))[:count].sort().values for token in TOKENS]
    return lists, torch.stack([functional.pad(own, (0, count - len(own)), value=-1) for own in lists]).int()


@pytest.mark.parametrize(("heads", "width", "value_width", "count"), [(16, 576, 512, 700), (3, 22, 10, 5)])
def test_attention_over_chosen_rows(ops, heads, width, value_width, count):
    keys, queries = Paged(ops, width), activations(ops, len(TOKENS), heads, width)
    lists, chosen = choose(keys, count)
    cases = zip(TOKENS, queries, lists, strict=True)
    expected = torch.stack([attend(q, keys.seen(*token)[own], value_width) for token, q, own in cases])
    assert_close(
        ops, ops.sparse_attention(queries, [keys.rows._replace(topk_indices=chosen)], value_width, 0.05), expected
    )


@pytest.mark.parametrize(("heads", "width"), [(64, 512), (2, 40)])
@pytest.mark.parametrize("stride", [None, 4, 128], ids=["alone", "with chosen entries", "with all entries"])
def test_attention_over_a_window_with_sinks(ops, heads, width, stride):
    window, entries = Paged(ops, width), Paged(ops, width, stride or 1)
    queries, sinks = activations(ops, len(TOKENS), heads, width), torch.randn(heads) + 2
    lists, chosen = choose(entries, 16) if stride == 4 else ([slice(None if stride else 0)] * len(TOKENS), None)
    sources = [window.rows._replace(window=40), entries.rows._replace(topk_indices=chosen)][: 2 if stride else 1]
    expected = [
        attend(q, torch.cat([window.seen(*token)[-40:], entries.seen(*token)[own]]), width, sinks)
        for token, q, own in zip(TOKENS, queries, lists, strict=True)
    ]
    assert_close(ops, ops.sparse_attention(queries, sources, width, 0.05, sinks), torch.stack(expected))
