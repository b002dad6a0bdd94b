"""The native kernels refuse what would make them read or write out of bounds."""

import pytest
import torch

from text_generation_kernels.backend import Choice, Expert, Span
from text_generation_kernels.cpu import CpuBackend
from text_generation_kernels.layouts import Dense

OPS = CpuBackend(torch.float32, threads=2)
MATRIX = OPS.pack_matrix(Dense(torch.ones(8, 8)))
EXPERTS = OPS.pack_experts([Expert(MATRIX, MATRIX, MATRIX)], None)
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
    "expert id": (ValueError, lambda: OPS.experts(X, EXPERTS, Choice(torch.tensor([[0], [1]]), X[:, :1]))),
    "slot": (ValueError, lambda: OPS.write_cache(X[:, None], torch.tensor([0, 8]), CACHE)),
    "block": (ValueError, lambda: OPS.attention(X[:, None], CACHE, CACHE, OPS.pack_spans([Span(0, 2, [2])]), 1)),
    "table": (ValueError, lambda: OPS.attention(X[:, None], CACHE, CACHE, OPS.pack_spans([Span(3, 2, [0])]), 1)),
    "overlap": (ValueError, lambda: OPS.rotate(X[:, None].expand(2, 3, 8), ANGLES, ANGLES, "halves")),
}


@pytest.mark.parametrize(("error", "call"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_an_exception_and_the_engine_survives(error, call):
    with pytest.raises(error):
        call()
    assert torch.equal(OPS.linear(X, MATRIX), torch.full((2, 8), 8.0))


def test_a_float16_cache_saturates():
    cache = CACHE.half()
    OPS.write_cache(X[:, None] * 1e6, torch.tensor([0, 1]), cache)
    assert cache.max() == torch.finfo(torch.float16).max
