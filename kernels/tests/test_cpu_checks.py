"""The native kernels refuse what would make them read or write out of bounds."""

from types import SimpleNamespace

import pytest
import torch

from text_generation_kernels.backend import Chunk, CompressorWeights, HyperConnectionGates, Rotation
from text_generation_kernels.cpu import backend
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.layouts import Dense
from text_generation_kernels.moe import Expert, Routing, TopK
from text_generation_kernels.paging import BlockTables, PagedCache

OPS = CpuBackend(torch.float32, threads=2)
MATRIX = OPS.pack_matrix(Dense(torch.ones(8, 8)))
EXPERTS = OPS.moe.pack_experts([Expert(MATRIX, MATRIX, MATRIX)], None)
CACHE = torch.zeros(2, 1, 4, 8)
X = torch.ones(2, 8)
ANGLES = torch.ones(2, 4)

MISTAKES = {
    "type": (TypeError, lambda: OPS.linear(X.double(), MATRIX)),
    "device": (TypeError, lambda: OPS.linear(X.to("meta"), MATRIX)),
    "axes": (TypeError, lambda: OPS.linear(X[0], MATRIX)),
    "width": (ValueError, lambda: OPS.linear(X[:, :7], MATRIX)),
    "strided": (ValueError, lambda: OPS.linear(torch.ones(2, 16)[:, ::2], MATRIX)),
    "token id": (ValueError, lambda: OPS.embed(torch.tensor([8]), MATRIX)),
    "expert id": (ValueError, lambda: OPS.moe.experts(X, EXPERTS, TopK(torch.tensor([[0], [1]]), X[:, :1]))),
    "slot": (ValueError, lambda: OPS.write_cache(X[:, None], torch.tensor([0, 8]), CACHE)),
    "block": (
        ValueError,
        lambda: OPS.attention(X[:, None], CACHE, CACHE, OPS.build_attention_metadata([Chunk(0, 2, [2])]), 1),
    ),
    "table": (
        ValueError,
        lambda: OPS.attention(X[:, None], CACHE, CACHE, OPS.build_attention_metadata([Chunk(3, 2, [0])]), 1),
    ),
    "overlap": (ValueError, lambda: OPS.apply_rope(X[:, None].expand(2, 3, 8), ANGLES, ANGLES, "halves")),
}


@pytest.mark.parametrize(("error", "call"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_an_exception_and_the_engine_survives(error, call):
    with pytest.raises(error):
        call()
    assert torch.equal(OPS.linear(X, MATRIX), torch.full((2, 8), 8.0))


def rows(ends=(3, 8), firsts=(0, 0), blocks=(1, 0), cache=CACHE, **fields):
    return PagedCache(cache, BlockTables(*map(torch.tensor, (ends, firsts, blocks)), 4, 8), **fields)


def attend(source, value_width=8, sinks=None):
    return OPS.sparse_attention(X[:, None], [source], value_width, 1, sinks)


def compress(projections, stride=2, bias=ANGLES, angles=ANGLES[:, :1]):
    entries = rows(cache=torch.zeros(2, 1, 2, 4), compress_ratio=stride)
    OPS.compress(projections, CompressorWeights(bias, ANGLES[0], 1), Rotation(angles, angles, "interleaved"), entries)


ROW_READERS = {
    "attention": attend,
    "selection": lambda keys: OPS.indexer_topk(X[:, None], X[:, :1], keys, 1),
    "compression": compress,
}
BAD_ROWS = {
    "an end past the list": (rows(ends=(3, 9)), "outside the list"),
    "a huge end": (rows(ends=(3, 2**63 - 1)), "outside the list"),
    "a negative end": (rows(ends=(-1, 8)), "outside the list"),
    "a negative first": (rows(firsts=(0, -1)), "outside the list"),
    "a block past the cache": (rows(blocks=(1, 2)), "outside the cache"),
    "a negative block": (rows(blocks=(1, -1)), "outside the cache"),
    "too few places": (rows(ends=(3,)), "each token needs a place"),
    "narrow rows": (rows(cache=CACHE[..., :7]), "wrong shape"),
    "strided rows": (rows(cache=torch.zeros(2, 1, 4, 16)[..., ::2]), "contiguous"),
}


@pytest.mark.parametrize("read", ROW_READERS.values(), ids=ROW_READERS)
@pytest.mark.parametrize(("bad", "cause"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_rows_are_checked(read, bad, cause):
    with pytest.raises(ValueError, match=cause):
        read(bad)


STREAMS = torch.ones(2, 2, 8)
GATES = HyperConnectionGates(X[0], X[0], 1, 1, 1)
ROUTING = OPS.moe.pack_routing(Routing(1))
CAUSES = {
    "cannot see a row": lambda: attend(rows(topk_indices=torch.tensor([[3], [3]]).int())),
    "needs its chosen rows": lambda: attend(rows(topk_indices=torch.tensor([[0]]).int())),
    "both a window and a choice": lambda: attend(rows(window=2, topk_indices=torch.tensor([[0], [0]]).int())),
    "stride must be positive": lambda: attend(rows(compress_ratio=0)),
    "a part of its row": lambda: attend(rows(), value_width=9),
    "needs a sink": lambda: attend(rows(), sinks=X[0]),
    "needs a source": lambda: OPS.sparse_attention(X[:, None], [], 8, 1),
    "needs a bias": lambda: compress(rows(), stride=3),
    "one run or two": lambda: compress(rows(), bias=X[:, :5]),
    "angles do not fit": lambda: compress(rows(), angles=ANGLES),
    "the same tokens": lambda: compress(rows(ends=(3, 7))),
    "do not fit the streams": lambda: OPS.hc_pre(STREAMS, X[:, :7], GATES),
    "a scale and a base": lambda: OPS.hc_pre(STREAMS, X[:, :2], GATES),
    "streams must be contiguous": lambda: OPS.hc_post(STREAMS[..., :4], X[:, :4], X[:, :6]),
    "past the table": lambda: OPS.gather_rows(torch.tensor([-1]), X.long()),
    "the same rows": lambda: OPS.concat([STREAMS, STREAMS[:1]]),
    "slices must cover": lambda: OPS.linear(X[:, :7], OPS.pack_split_k(Dense(X))),
    "expert does not exist": lambda: OPS.moe.route(X, ROUTING, torch.tensor([[0], [8]])),
    "limit must be positive": lambda: OPS.moe.experts(
        X, OPS.moe.pack_experts([], Expert(MATRIX, MATRIX, MATRIX), 0), None
    ),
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
        ([0.02, 0.03, 0.03, 0.03, 0.01], 4),
        ([0.02, 0.01, 0.03, 0.03, 0.03], 1),
        ([0.02, *[0.0199] * 4], 0),
        ([0.001, *[1e-4] * 4], 0),
    ],
    ids=["last", "second", "within noise", "in cache"],
)
def test_tuning_keeps_the_fastest_way_to_stream(monkeypatch, seconds, expected):
    ops, chosen, taken = CpuBackend(torch.bfloat16, threads=1), [], []
    monkeypatch.setattr(ops, "_engine", SimpleNamespace(choose_streaming=chosen.append))
    monkeypatch.setattr(backend, "time", SimpleNamespace(perf_counter=lambda: sum(taken)))
    ops.tune(lambda: taken.append(seconds[chosen[-1]]))
    assert chosen[-1] == expected
    assert sum(taken) < 1
