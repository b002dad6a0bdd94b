"""The size of the KV cache."""

import psutil
import pytest
import torch

from local_shard import LocalShard
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import kv_cache
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup import cache_size
from text_generation_server.system.errors import StartupError
from tiny_models import write_deepseek, write_deepseek_v4

BACKEND = CpuBackend(torch.bfloat16, threads=1)
TOKEN_BYTES = 3 * (160 + 64) * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return LocalShard(write_deepseek(tmp_path_factory.mktemp("model"))).model


@pytest.fixture
def tokens(model, monkeypatch):
    def tokens(free, requests=10**6, **limits):
        monkeypatch.setattr(cache_size, "available_memory", lambda: free)
        return (
            cache_size.count_blocks(
                model, BACKEND, Ranks(), ShardConfig(max_concurrent_requests=requests, **limits)
            ).full
            * kv_cache.BLOCK_SIZE
        )

    return tokens


def test_the_cache_takes_most_of_the_free_memory_but_no_more_than_requests_can_fill(tokens):
    assert 0.8e10 < tokens(10**10) * TOKEN_BYTES < 0.9e10
    assert tokens(10**10, requests=4) == 4 * 2048
    assert tokens(10**10, requests=4, max_total_tokens=64) == 4 * 64
    assert tokens(10**10, max_batch_total_tokens=100) == 128


@pytest.mark.parametrize("limit", ["max_batch_total_tokens", "max_total_tokens"])
def test_a_limit_beyond_the_memory_is_refused_with_one_that_works(tokens, limit):
    fitting = tokens(10**6)
    with pytest.raises(StartupError, match=f"--{limit.replace('_', '-')} {fitting + 1} .* holds {fitting} tokens"):
        tokens(10**6, **{limit: fitting + 1})
    assert tokens(10**6, **{limit: fitting}) == fitting


def test_allocating_touches_no_memory(model):
    before = psutil.Process().memory_info().rss
    caches = kv_cache.allocate(model, BACKEND, 10**9 // (TOKEN_BYTES * kv_cache.BLOCK_SIZE))
    assert psutil.Process().memory_info().rss - before < sum(layer[0].nbytes for layer in caches.layers) / 20


def test_sliding_windows_take_memory_by_the_request_and_never_all_of_it(tmp_path, monkeypatch):
    model = LocalShard(write_deepseek_v4(tmp_path)).model
    sizes, window_blocks = kv_cache.block_bytes(model, torch.bfloat16, torch.bfloat16), kv_cache.window_blocks(model)
    # A group of 128 tokens is pooled when its last one arrives.
    assert window_blocks == 4

    def blocks(free, requests, **limits):
        monkeypatch.setattr(cache_size, "available_memory", lambda: free)
        return cache_size.count_blocks(
            model,
            BACKEND,
            Ranks(),
            ShardConfig(max_batch_prefill_tokens=64, max_concurrent_requests=requests, **limits),
        )

    assert blocks(10**10, 10).sliding_window - blocks(10**10, 9).sliding_window == 2 * window_blocks + 1
    assert blocks(10**10, 100, max_batch_total_tokens=320) == (10, 10 + window_blocks + 1)
    crowded = blocks(10**8, 10**6)
    assert crowded.sliding_window * sizes.sliding_window == pytest.approx(crowded.full * sizes.full, rel=0.02)
    assert crowded.sliding_window * sizes.sliding_window + crowded.full * sizes.full < 10**8
