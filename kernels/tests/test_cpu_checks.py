"""The cpu back end refuses whatever would make a kernel read or write out of bounds, and tunes its prefetching."""

from types import SimpleNamespace

import pytest
import torch

from text_generation_kernels.backend import Chunk, CompressorWeights, HyperConnectionGates, Rotation
from text_generation_kernels.cpu import tuning
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.layouts import Dense
from text_generation_kernels.moe import Expert, Routing, TopK
from text_generation_kernels.paging import BlockTables, PagedCache

OPS = CpuBackend(torch.float32, threads=2)
MATRIX = OPS.pack_matrix(Dense(torch.ones(8, 8)))
PROJECTION = OPS.moe.pack_projection(Dense(torch.ones(8, 8)))
EXPERT = Expert(gate=PROJECTION, up=PROJECTION, down=PROJECTION)
EXPERTS = OPS.moe.pack_experts([EXPERT], None)
# The KV cache has two blocks of four tokens, and one head of size 8.
CACHE = torch.zeros(2, 1, 4, 8)
X = torch.ones(2, 8)
ANGLES = torch.ones(2, 4)


def attend_chunk(chunk):
    return OPS.attention(X[:, None], CACHE, CACHE, OPS.build_attention_metadata([chunk]), scale=1)


MISTAKES = {
    "type": (TypeError, lambda: OPS.linear(X.double(), MATRIX)),
    "device": (TypeError, lambda: OPS.linear(X.to("meta"), MATRIX)),
    "axes": (TypeError, lambda: OPS.linear(X[0], MATRIX)),
    "width": (ValueError, lambda: OPS.linear(X[:, :7], MATRIX)),
    "strided": (ValueError, lambda: OPS.linear(torch.ones(2, 16)[:, ::2], MATRIX)),
    "token id": (ValueError, lambda: OPS.embed(torch.tensor([8]), MATRIX)),
    "expert id": (ValueError, lambda: OPS.moe.experts(X, EXPERTS, TopK(torch.tensor([[0], [1]]), X[:, :1]))),
    "slot": (ValueError, lambda: OPS.write_cache(X[:, None], torch.tensor([0, 8]), CACHE)),
    "block id": (ValueError, lambda: attend_chunk(Chunk(start=0, length=2, block_table=[2]))),
    "short block table": (ValueError, lambda: attend_chunk(Chunk(start=3, length=2, block_table=[0]))),
    "overlap": (ValueError, lambda: OPS.apply_rope(X[:, None].expand(2, 3, 8), ANGLES, ANGLES, "halves")),
}


@pytest.mark.parametrize(("error", "call"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_an_exception_and_the_engine_survives(error, call):
    with pytest.raises(error):
        call()
    assert torch.equal(OPS.linear(X, MATRIX), torch.full((2, 8), 8.0))


def paged_cache(seq_lens=(3, 8), table_starts=(0, 0), block_ids=(1, 0), cache=CACHE, **fields):
    """Returns a cache as two tokens see it. The default arguments are valid."""
    block_tables = BlockTables(
        torch.tensor(seq_lens), torch.tensor(table_starts), torch.tensor(block_ids), block_size=4, max_seq_len=8
    )
    return PagedCache(cache, block_tables, **fields)


def attend_sparse(source, v_head_dim=8, sinks=None):
    return OPS.sparse_attention(X[:, None], [source], v_head_dim, 1, sinks)


def compress(projections, compress_ratio=2, bias=ANGLES, angles=ANGLES[:, :1]):
    entries = paged_cache(cache=torch.zeros(2, 1, 2, 4), compress_ratio=compress_ratio)
    OPS.compress(projections, CompressorWeights(bias, ANGLES[0], 1), Rotation(angles, angles, "interleaved"), entries)


CACHE_READERS = {
    "sparse attention": attend_sparse,
    "indexer": lambda keys: OPS.indexer_topk(X[:, None], X[:, :1], keys, 1),
    "compressor": compress,
}
BAD_CACHES = {
    "a length past the block table": (paged_cache(seq_lens=(3, 9)), "outside the list"),
    "a huge length": (paged_cache(seq_lens=(3, 2**63 - 1)), "outside the list"),
    "a negative length": (paged_cache(seq_lens=(-1, 8)), "outside the list"),
    "a negative table start": (paged_cache(table_starts=(0, -1)), "outside the list"),
    "a block past the cache": (paged_cache(block_ids=(1, 2)), "outside the cache"),
    "a negative block": (paged_cache(block_ids=(1, -1)), "outside the cache"),
    "too few lengths": (paged_cache(seq_lens=(3,)), "each token needs a block table"),
    "narrow rows": (paged_cache(cache=CACHE[..., :7]), "wrong shape"),
    "strided rows": (paged_cache(cache=torch.zeros(2, 1, 4, 16)[..., ::2]), "contiguous"),
}


@pytest.mark.parametrize("read", CACHE_READERS.values(), ids=CACHE_READERS)
@pytest.mark.parametrize(("bad", "cause"), BAD_CACHES.values(), ids=BAD_CACHES)
def test_a_paged_cache_is_checked(read, bad, cause):
    with pytest.raises(ValueError, match=cause):
        read(bad)


RESIDUAL_STREAMS = torch.ones(2, 2, 8)
GATES = HyperConnectionGates(X[0], X[0], 1, 1, 1)
ROUTING = OPS.moe.pack_routing(Routing(1))
# Each key is a part of the message that its call must raise.
CAUSES = {
    "cannot see a row": lambda: attend_sparse(paged_cache(topk_indices=torch.tensor([[3], [3]]).int())),
    "needs its top-k indices": lambda: attend_sparse(paged_cache(topk_indices=torch.tensor([[0]]).int())),
    "both a window and top-k indices": lambda: attend_sparse(
        paged_cache(window=2, topk_indices=torch.tensor([[0], [0]]).int())
    ),
    "compress ratio must be positive": lambda: attend_sparse(paged_cache(compress_ratio=0)),
    "a part of its row": lambda: attend_sparse(paged_cache(), v_head_dim=9),
    "needs a sink": lambda: attend_sparse(paged_cache(), sinks=X[0]),
    "needs a source": lambda: OPS.sparse_attention(X[:, None], [], 8, 1),
    "needs a bias": lambda: compress(paged_cache(), compress_ratio=3),
    "one group or two": lambda: compress(paged_cache(), bias=X[:, :5]),
    "angles do not fit": lambda: compress(paged_cache(), angles=ANGLES),
    "the same tokens": lambda: compress(paged_cache(seq_lens=(3, 7))),
    "do not fit the streams": lambda: OPS.hc_pre(RESIDUAL_STREAMS, X[:, :7], GATES),
    "a scale and a base": lambda: OPS.hc_pre(RESIDUAL_STREAMS, X[:, :2], GATES),
    "streams must be contiguous": lambda: OPS.hc_post(RESIDUAL_STREAMS[..., :4], X[:, :4], X[:, :6]),
    "past the table": lambda: OPS.gather_rows(torch.tensor([-1]), X.long()),
    "the same rows": lambda: OPS.concat([RESIDUAL_STREAMS, RESIDUAL_STREAMS[:1]]),
    "slices must cover": lambda: OPS.linear(X[:, :7], OPS.pack_split_k(Dense(X))),
    "expert does not exist": lambda: OPS.moe.route(X, ROUTING, torch.tensor([[0], [8]])),
    "limit must be positive": lambda: OPS.moe.experts(X, OPS.moe.pack_experts([], EXPERT, swiglu_limit=0), None),
}


@pytest.mark.parametrize(("cause", "call"), CAUSES.items(), ids=CAUSES)
def test_a_refusal_names_its_cause(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_float16_cache_saturates():
    cache = CACHE.half()
    OPS.write_cache(X[:, None] * 1e6, torch.tensor([0, 1]), cache)
    assert cache.max() == torch.finfo(torch.float16).max


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([0.02, *[0.03] * 5, 0.01], 6),
        ([0.02, 0.01, *[0.03] * 5], 1),
        ([0.02, *[0.0199] * 6], 0),
        ([0.001, *[1e-4] * 6], 0),
    ],
    ids=["last", "second", "within noise", "in cache"],
)
def test_tuning_keeps_the_fastest_prefetch_strategy(monkeypatch, seconds, expected):
    """`seconds` is a step's time with each strategy, on a fake clock."""
    ops = CpuBackend(torch.bfloat16, threads=1)
    strategies_set = []
    step_times = []
    monkeypatch.setattr(ops, "_engine", SimpleNamespace(set_prefetch_strategy=strategies_set.append))
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: sum(step_times)))
    ops.tune(lambda: step_times.append(seconds[strategies_set[-1]]))
    assert strategies_set[-1] == expected
    assert sum(step_times) < 1
