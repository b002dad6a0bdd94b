"""Where a shard's routed experts go, and how its memory is divided when they stay on disk."""

import random
from dataclasses import replace

import pytest

from text_generation_server.checkpoint.memory import kv_cache_budget
from text_generation_server.checkpoint.placement import Requested, ShardNeeds, ShardWeights, plan_experts
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup.placement import requested_by
from text_generation_server.system.errors import StartupError

MB, GB = 10**6, 10**9
# These are V2-Lite's sizes in bf16.
WEIGHTS = ShardWeights(3 * GB, 30 * GB, 29 * GB, 18 * MB, 8 * MB, peak_load_bytes=3 * GB)
NEEDS = ShardNeeds(hidden_size=2048, num_local_heads=16, kv_bytes_per_token=31_104)


def plan(free_gb, weights=WEIGHTS, **requested):
    return plan_experts(weights, NEEDS, Requested(**requested), int(free_gb * GB))


def test_a_model_that_fits_stays_in_memory_unless_a_cache_is_asked_for():
    assert plan(34) is None
    assert plan(34, expert_cache_bytes=GB).expert_cache_bytes == GB
    assert plan(1, replace(WEIGHTS, expert_bytes=0), expert_cache_bytes=GB) is None


def test_a_model_that_does_not_fit_gives_most_of_the_memory_to_experts():
    chosen = plan(24)
    assert 15 * GB < chosen.expert_cache_bytes < 19 * GB
    assert chosen.kv_cache_bytes // NEEDS.kv_bytes_per_token > 60_000


def test_only_a_model_whose_other_weights_do_not_fit_is_refused():
    assert plan(3.5) is not None
    with pytest.raises(StartupError, match=r"even with its routed experts on disk: each shard needs 3\.4 GB"):
        plan(3.1)
    with pytest.raises(StartupError, match=r"each shard needs 4\.0 GB"):
        plan(3.5, replace(WEIGHTS, peak_load_bytes=4 * GB))


def test_the_less_is_cached_the_longer_a_step_is():
    assert plan(33).step_tokens < plan(16).step_tokens
    assert plan(64, expert_cache_bytes=40 * GB).step_tokens == 1024
    assert plan(64, expert_cache_bytes=GB).step_tokens == 8192
    assert plan(16, step_tokens=100).step_tokens == 100


def test_a_long_context_may_push_the_experts_to_disk():
    assert plan(35, min_kv_tokens=160_000).kv_cache_bytes >= 160_000 * NEEDS.kv_bytes_per_token
    # The sizing of the KV cache refuses this one, by the flag's name.
    assert plan(35, min_kv_tokens=10**7) is None


def test_a_model_that_nearly_fits_gives_the_kv_cache_only_one_context():
    chosen = plan(700, replace(WEIGHTS, expert_bytes=699 * GB), longest_request=163_840)
    assert chosen.kv_cache_bytes == 163_840 * NEEDS.kv_bytes_per_token
    assert chosen.expert_cache_bytes > 685 * GB


def test_a_model_stays_in_memory_only_if_the_requested_context_then_fits():
    for free_gb in (free / 10 for free in range(340, 420)):
        if plan(free_gb, min_kv_tokens=160_000) is None:
            assert kv_cache_budget(int((free_gb - 33) * GB), 1024, 2048) >= 160_000 * NEEDS.kv_bytes_per_token


def test_the_longest_prompt_gets_room_in_the_kv_cache():
    assert requested_by(ShardConfig(max_prompt_tokens=49_984), Ranks(), 163_840).min_kv_tokens > 49_984


def test_every_plan_fits_the_free_memory():
    rng, num_plans = random.Random(0), 0
    for _ in range(2000):
        free = int(10 ** rng.uniform(9.4, 11))
        cache, step, context = (rng.choice([None, int(10 ** rng.uniform(*ends))]) for ends in [(0, 12), (0, 4), (2, 5)])
        needs = replace(NEEDS, min_sliding_window_bytes=rng.choice([0, 20 * MB]))
        try:
            chosen = plan_experts(WEIGHTS, needs, Requested(cache, step, context, context), free)
        except StartupError:
            continue
        if chosen:
            num_plans += 1
            step_bytes = needs.step_bytes(min(chosen.step_tokens, context or chosen.step_tokens))
            store_bytes = min(chosen.expert_cache_bytes, 1.1 * WEIGHTS.expert_bytes)
            assert WEIGHTS.resident_bytes + store_bytes + chosen.kv_cache_bytes + step_bytes <= free - 256 * MB
            assert chosen.expert_cache_bytes <= (cache or free)
            assert chosen.kv_cache_bytes >= (context or 512) * needs.kv_bytes_per_token
    assert num_plans > 1000
