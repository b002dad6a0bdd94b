"""Tests of the sparse kernels beyond the shared op tests: splits, slabs, FP8 caches, padding rows and huge caches."""

import math

import pytest
import torch

from op_cases import activations, assert_close
from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.paging import BlockTables, PagedCache
from text_generation_kernels.reference import ReferenceBackend
from triton_backends import DEVICE, INTERPRETED, FromHost, needs_triton, triton_backend

pytestmark = needs_triton

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
BLOCK_SIZE = 32
each_fp8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def backend(dtype=torch.float32, **gpu):
    return FromHost(triton_backend(dtype, **gpu))


def make_block_tables(*sequences, max_seq_len=None):
    """Returns shuffled block tables. Each sequence is given as the `seq_lens` of its tokens."""
    seq_lens = []
    table_starts = []
    num_blocks = 0
    for sequence in sequences:
        seq_lens += sequence
        table_starts += [num_blocks] * len(sequence)
        num_blocks += math.ceil(max(sequence) / BLOCK_SIZE)
    block_ids = torch.randperm(num_blocks)
    return BlockTables(
        torch.tensor(seq_lens), torch.tensor(table_starts), block_ids, BLOCK_SIZE, max_seq_len or max(seq_lens)
    )


def random_cache(tables, head_dim, compress_ratio=1, dtype=torch.float32, window=None):
    cache = torch.randn(len(tables.block_ids), 1, math.ceil(BLOCK_SIZE / compress_ratio), head_dim)
    return PagedCache(cache.to(dtype), tables, compress_ratio, window)


def assert_topk_matches(
    ops, tables, top_k, compress_ratio=1, dtype=torch.float32, max_weight=300, num_heads=3, head_dim=16
):
    """Checks the indexer on small integers, whose sums are exact in any order. A low `max_weight` makes many ties."""
    keys = random_cache(tables, head_dim, compress_ratio)
    tokens = len(tables.seq_lens)
    keys = keys._replace(cache=keys.cache.round().to(dtype))
    queries = torch.randint(-2, 3, (tokens, num_heads, head_dim)).to(ops.dtype)
    weights = torch.randint(-max_weight, max_weight + 1, (tokens, num_heads)).to(ops.dtype)
    expected = REFERENCE.indexer_topk(queries, weights, keys, top_k)
    assert torch.equal(ops.indexer_topk(queries, weights, keys, top_k), expected)


@pytest.mark.parametrize("max_weight", [1, 300])
def test_topk_in_two_stages(max_weight):
    # The first token has three splits, of which the last has fewer than k keys. The second has two whole splits, the
    # third has one, and the fourth has fewer than k keys in all.
    assert_topk_matches(backend(num_sms=8), make_block_tables([8200], [8192], [300], [20]), 50, max_weight=max_weight)


def test_topk_where_a_split_and_the_candidates_each_take_several_iterations():
    assert_topk_matches(backend(num_sms=1), make_block_tables([18_000]), 1100)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize(
    ("max_seq_len", "compress_ratio", "top_k"), [(163_840, 1, 2048), (1 << 20, 4, 512)], ids=["v3.2", "v4"]
)
def test_the_published_indexers_at_their_longest_contexts(max_seq_len, compress_ratio, top_k):
    for tables in (
        make_block_tables([max_seq_len], [9000], [100]),
        make_block_tables(range(20_000, 20_100), [max_seq_len]),
    ):
        assert_topk_matches(
            backend(torch.bfloat16),
            tables,
            top_k,
            compress_ratio,
            torch.bfloat16,
            max_weight=50,
            num_heads=64,
            head_dim=128,
        )


def test_a_prompts_tokens_share_keys_across_slabs_and_not_across_sequences(monkeypatch):
    monkeypatch.setattr("text_generation_kernels.gpu.attention.indexer._MAX_SCORES", 31 * 48)
    assert_topk_matches(
        backend(), make_block_tables(range(10, 45), [90], range(60, 90), [70], [71]), 7, compress_ratio=2
    )


@each_fp8
@pytest.mark.parametrize("has_fp8", [{}, {"has_fp8": False}], ids=["own", "sm_80"])
def test_fp8_caches_are_read(dtype, has_fp8):
    ops = backend(torch.bfloat16, **has_fp8)
    tables = make_block_tables([300], [7, 8])
    assert_topk_matches(ops, tables, 20, 4, dtype)
    queries = activations(ops, 3, 4, 96)
    sources = [random_cache(tables, 96, compress_ratio, dtype) for compress_ratio in (1, 4)]
    expected = REFERENCE.sparse_attention(queries.float(), sources, 64, 0.1)
    assert_close(ops, ops.sparse_attention(queries, sources, 64, 0.1), expected)


@each_fp8
def test_entries_are_rounded_to_an_fp8_cache(dtype):
    tables = make_block_tables([7, 8], [4])
    angles = torch.randn(3, 4)
    projections = random_cache(tables, 96)
    entries = random_cache(tables, 24, 4, dtype)
    expected = entries._replace(cache=entries.cache.clone())
    weights = CompressorWeights(torch.randn(4, 48), torch.randn(24), 0.1)
    rotation = Rotation(angles.cos(), angles.sin(), "halves")
    REFERENCE.compress(projections, weights, rotation, expected)
    backend().compress(projections, weights, rotation, entries)
    assert torch.equal(entries.cache.float(), expected.cache.float())


@pytest.mark.parametrize("num_heads", [3, 70])
def test_sparse_attention_with_split_kv_counts_the_sink_once(num_heads):
    # The first token has more splits than are merged at once, and one split has keys of both sources. The second token
    # has too few keys to split.
    ops = backend(num_sms=256)
    tables = make_block_tables([2500], [9])
    sources = [random_cache(tables, 16, window=100), random_cache(tables, 16, 2)]
    queries = torch.randn(2, num_heads, 16)
    sinks = torch.randn(num_heads) + 7
    sinks[0] = -torch.inf
    expected = REFERENCE.sparse_attention(queries.float(), sources, 16, 0.2, sinks)
    assert_close(ops, ops.sparse_attention(queries, sources, 16, 0.2, sinks), expected)


def test_padding_rows_read_and_write_nothing_in_grids_sized_for_a_million_positions():
    ops = backend()
    tables = make_block_tables([0, 0], max_seq_len=1 << 20)._replace(block_ids=torch.tensor([0]))
    projections = PagedCache(torch.ones(1, 1, BLOCK_SIZE, 32), tables)
    entries = PagedCache(torch.full((1, 1, BLOCK_SIZE // 2, 16), torch.nan), tables, compress_ratio=2)
    rotation = Rotation(*torch.ones(2, 2, 4), "interleaved")
    ops.compress(projections, CompressorWeights(torch.ones(2, 16), torch.ones(16), 0.1), rotation, entries)
    assert entries.cache.isnan().all()
    queries = torch.randn(2, 3, 16)
    topk_indices = ops.indexer_topk(queries, torch.ones(2, 3), entries, 5)
    assert (topk_indices == -1).all()
    for source, sinks in (entries, torch.ones(3)), (entries._replace(topk_indices=topk_indices), None):
        assert torch.equal(ops.sparse_attention(queries, [source], 16, 1, sinks), torch.zeros(2, 3, 16))


def test_caches_past_two_billion_elements():
    ops = triton_backend(torch.float16)
    blocks = 2**31 // (BLOCK_SIZE * 64) + 2
    results = []
    cache = torch.empty(blocks, 1, BLOCK_SIZE, 64, dtype=torch.float16, device=DEVICE)
    rows = torch.randn(BLOCK_SIZE, 64, dtype=torch.float16, device=DEVICE)
    queries = torch.randn(1, 2, 64, dtype=torch.float16, device=DEVICE)
    ones = torch.ones(4, 32, device=DEVICE)
    for block in 1, blocks - 1:
        cache[block] = rows
        tables = BlockTables(
            seq_lens=torch.tensor([BLOCK_SIZE], device=DEVICE),
            table_starts=torch.tensor([0], device=DEVICE),
            block_ids=torch.tensor([block], device=DEVICE),
            block_size=BLOCK_SIZE,
            max_seq_len=BLOCK_SIZE,
        )
        source = PagedCache(cache, tables)
        # The entry lands in the block's eighth row.
        entries = PagedCache(cache[:, :, : BLOCK_SIZE // 4, :32], tables, compress_ratio=4)
        rotation = Rotation(ones[:1, :4], ones[:1, :4], "halves")
        ops.compress(source, CompressorWeights(ones, ones[0], 0.1), rotation, entries)
        topk_indices = ops.indexer_topk(queries, queries[:, :, 0].contiguous(), source, 20)
        attended = ops.sparse_attention(queries, [source._replace(topk_indices=topk_indices)], 64, 0.1)
        results.append((cache[block].clone(), topk_indices, attended))
        cache[block] = torch.nan
    compressed_block, _, _ = results[0]
    assert not torch.equal(compressed_block[0], rows)
    torch.testing.assert_close(*results, rtol=0, atol=0)
