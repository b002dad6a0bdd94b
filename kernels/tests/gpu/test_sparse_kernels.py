"""What the shared tests of the sparse ops do not reach: splits, slabs, FP8 caches, spare rows and huge caches."""

import pytest
import torch

from op_cases import activations, assert_close
from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.paging import BlockTables, PagedCache
from text_generation_kernels.reference import ReferenceBackend
from triton_backends import DEVICE, INTERPRETED, FromHost, needs_triton, triton_backend

pytestmark = needs_triton

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
BLOCK = 32
each_fp8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def backend(dtype=torch.float32, **gpu):
    return FromHost(triton_backend(dtype, **gpu))


def places_of(*sequences, longest=None):
    """Each sequence is its tokens' ends."""
    counts = [-(-max(ends) // BLOCK) for ends in sequences]
    tokens = [(end, sum(counts[:index])) for index, ends in enumerate(sequences) for end in ends]
    ends, firsts = torch.tensor(tokens).T.contiguous()
    return BlockTables(ends, firsts, torch.randperm(sum(counts)), BLOCK, longest or int(ends.max()))


def random_rows(places, width, stride=1, dtype=torch.float32, **narrowed):
    return PagedCache(
        torch.randn(len(places.blocks), 1, -(-BLOCK // stride), width).to(dtype), places, stride, **narrowed
    )


def assert_selects(ops, places, count, stride=1, dtype=torch.float32, spread=300, heads=3, width=16):
    """On small integers, whose scores are exact in any order. A low `spread` makes many of them equal."""
    keys, tokens = random_rows(places, width, stride), len(places.seq_lens)
    keys = keys._replace(cache=keys.cache.round().to(dtype))
    queries = torch.randint(-2, 3, (tokens, heads, width)).to(ops.dtype)
    weights = torch.randint(-spread, spread + 1, (tokens, heads)).to(ops.dtype)
    expected = REFERENCE.indexer_topk(queries, weights, keys, count)
    assert torch.equal(ops.indexer_topk(queries, weights, keys, count), expected)


@pytest.mark.parametrize("spread", [1, 300])
def test_rows_that_are_ranked_in_parts(spread):
    # Three parts, of which the last has fewer rows than are kept; two whole ones; one; and too few rows to rank.
    assert_selects(backend(processors=8), places_of([8200], [8192], [300], [20]), 50, spread=spread)


def test_the_rows_of_a_part_and_the_finalists_may_take_several_turns():
    assert_selects(backend(processors=1), places_of([18_000]), 1100)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize(("longest", "stride", "count"), [(163_840, 1, 2048), (1 << 20, 4, 512)], ids=["v3.2", "v4"])
def test_the_published_indexers_at_their_longest_contexts(longest, stride, count):
    for places in places_of([longest], [9000], [100]), places_of(range(20_000, 20_100), [longest]):
        assert_selects(backend(torch.bfloat16), places, count, stride, torch.bfloat16, spread=50, heads=64, width=128)


def test_a_prompts_tokens_share_keys_across_slabs_and_not_across_sequences(monkeypatch):
    monkeypatch.setattr("text_generation_kernels.gpu.attention.indexer._MOST_SCORES", 31 * 48)
    assert_selects(backend(), places_of(range(10, 45), [90], range(60, 90), [70], [71]), 7, stride=2)


@each_fp8
@pytest.mark.parametrize("has_fp8", [{}, {"has_fp8": False}], ids=["own", "sm_80"])
def test_fp8_caches_are_read(dtype, has_fp8):
    ops, places = backend(torch.bfloat16, **has_fp8), places_of([300], [7, 8])
    assert_selects(ops, places, 20, 4, dtype)
    queries, sources = activations(ops, 3, 4, 96), [random_rows(places, 96, stride, dtype) for stride in (1, 4)]
    expected = REFERENCE.sparse_attention(queries.float(), sources, 64, 0.1)
    assert_close(ops, ops.sparse_attention(queries, sources, 64, 0.1), expected)


@each_fp8
def test_entries_are_rounded_to_an_fp8_cache(dtype):
    places, angles = places_of([7, 8], [4]), torch.randn(3, 4)
    projections, entries = random_rows(places, 96), random_rows(places, 24, 4, dtype)
    expected = entries._replace(cache=entries.cache.clone())
    how = CompressorWeights(torch.randn(4, 48), torch.randn(24), 0.1), Rotation(angles.cos(), angles.sin(), "halves")
    REFERENCE.compress(projections, *how, expected)
    backend().compress(projections, *how, entries)
    assert torch.equal(entries.cache.float(), expected.cache.float())


@pytest.mark.parametrize("heads", [3, 70])
def test_rows_that_are_split_among_programs_count_the_sink_once(heads):
    # More parts than are merged at once, a part that has some of each source, and a token too short to split.
    ops, places = backend(processors=256), places_of([2500], [9])
    sources = [random_rows(places, 16, window=100), random_rows(places, 16, 2)]
    queries, sinks = torch.randn(2, heads, 16), torch.randn(heads) + 7
    sinks[0] = -torch.inf
    expected = REFERENCE.sparse_attention(queries.float(), sources, 16, 0.2, sinks)
    assert_close(ops, ops.sparse_attention(queries, sources, 16, 0.2, sinks), expected)


def test_spare_rows_read_and_write_nothing_under_the_grids_of_a_million_positions():
    ops, places = backend(), places_of([0, 0], longest=1 << 20)._replace(block_ids=torch.tensor([0]))
    projections, entries = (PagedCache(torch.full((1, 1, BLOCK // n, 32 // n), torch.nan), places, n) for n in (1, 2))
    rotation = Rotation(*torch.ones(2, 2, 4), "interleaved")
    projections.cache.fill_(1)
    ops.compress(projections, CompressorWeights(torch.ones(2, 16), torch.ones(16), 0.1), rotation, entries)
    assert entries.cache.isnan().all()
    queries = torch.randn(2, 3, 16)
    chosen = ops.indexer_topk(queries, torch.ones(2, 3), entries, 5)
    assert (chosen == -1).all()
    for source, sinks in (entries, torch.ones(3)), (entries._replace(topk_indices=chosen), None):
        assert torch.equal(ops.sparse_attention(queries, [source], 16, 1, sinks), torch.zeros(2, 3, 16))


def test_caches_past_two_billion_elements():
    ops, blocks, results = triton_backend(torch.float16), 2**31 // (BLOCK * 64) + 2, []
    cache = torch.empty(blocks, 1, BLOCK, 64, dtype=torch.float16, device=DEVICE)
    rows, queries = (torch.randn(shape, dtype=torch.float16, device=DEVICE) for shape in ((BLOCK, 64), (1, 2, 64)))
    ones = torch.ones(4, 32, device=DEVICE)
    for block in 1, blocks - 1:
        cache[block] = rows
        source = PagedCache(
            cache, BlockTables(*(torch.tensor([n], device=DEVICE) for n in (BLOCK, 0, block)), BLOCK, BLOCK)
        )
        # The entry lands in the block's eighth row.
        entries = PagedCache(cache[:, :, : BLOCK // 4, :32], source.block_tables, 4)
        ops.compress(
            source, CompressorWeights(ones, ones[0], 0.1), Rotation(ones[:1, :4], ones[:1, :4], "halves"), entries
        )
        chosen = ops.indexer_topk(queries, queries[:, :, 0].contiguous(), source, 20)
        attended = ops.sparse_attention(queries, [source._replace(topk_indices=chosen)], 64, 0.1)
        results.append((cache[block].clone(), chosen, attended))
        cache[block] = torch.nan
    assert not torch.equal(results[0][0][0], rows)
    torch.testing.assert_close(*results, rtol=0, atol=0)
