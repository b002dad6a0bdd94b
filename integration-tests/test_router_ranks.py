"""What the router makes of the reports of several ranks: the step size, the expert caches and a changed checkpoint."""

import contextlib
import tempfile

import pytest

from api_client import http_client
from scripted_shard import ScriptedShard, serve_scripted, write_tokenizer
from serving import scrape, wait_for

REQUEST = {"inputs": "x" * 40, "parameters": {"max_new_tokens": 1}}


@contextlib.contextmanager
def two_ranks(folder, *flags, **second_info):
    write_tokenizer(folder)
    with tempfile.TemporaryDirectory(prefix="benthic-") as scratch, contextlib.ExitStack() as stack:
        second = ScriptedShard(f"{scratch}/shard", folder, rank=1, world_size=2, **second_info)
        stack.callback(second.stop)
        flags = f"--shard-address=unix:{scratch}/shard", *flags
        router, first = stack.enter_context(serve_scripted(folder, *flags, info={"world_size": 2}))
        yield router, stack.enter_context(http_client(router)), (first, second)


@pytest.mark.parametrize(("flags", "budget"), [((), 10), (("--max-batch-prefill-tokens=8",), 8)])
def test_the_token_budget_is_the_flag_or_else_the_smallest_of_the_ranks(tmp_path, flags, budget):
    with two_ranks(tmp_path, *flags, max_step_tokens=10) as (router, http, _):
        assert http.get("/info").json()["max_batch_prefill_tokens"] == budget
        http.post("/generate", json=REQUEST).raise_for_status()
        assert scrape(router)['tgi_batch_inference_count{method="prefill"}'] == 40 // budget


def test_the_expert_caches_are_summed_and_the_longest_wait_is_kept(tmp_path):
    with two_ranks(tmp_path) as (router, http, ranks):
        for rank, factor in zip(ranks, (1, 10), strict=True):
            stats = {"hits": 1, "misses": 2, "read_bytes": 3, "cached_bytes": 4, "wait_nanoseconds": 25_000_000}
            rank.reply_fields = {"expert_cache": {name: factor * value for name, value in stats.items()}}
        http.post("/generate", json=REQUEST).raise_for_status()
        expected = {
            "benthic_expert_cache_hits_total": 11,
            "benthic_expert_cache_misses_total": 22,
            "benthic_expert_cache_read_bytes_total": 33,
            "benthic_expert_cache_bytes": 44,
            "benthic_expert_cache_wait_seconds_total": 0.25,
        }
        wait_for(lambda: expected.items() <= scrape(router).items(), "both ranks to be counted")
        assert "# TYPE benthic_expert_cache_wait_seconds_total counter\n" in http.get("/metrics").text


def test_a_changed_checkpoint_on_any_rank_stops_the_server_and_only_the_log_has_the_path(tmp_path):
    with two_ranks(tmp_path) as (router, http, (first, second)):
        # Rank 0 would be waiting for the other in a collective.
        first.may_run.clear()
        second.reply_fields = {"checkpoint_error": "/models/m.gguf has changed"}
        error = http.post("/generate", json=REQUEST).json()["error"]
        assert "the model's files changed on disk" in error
        assert "m.gguf" not in error
        assert router.wait() == 1
        assert "/models/m.gguf has changed" in router.log.splitlines()[-1]
