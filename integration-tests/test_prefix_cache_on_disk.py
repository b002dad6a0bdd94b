"""Real servers keep their prefix cache on disk, and their answers after a restart match transformers'."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_client import http_client
from oracle import Oracle, random_ids
from serving import free_port, launch, refusal, scrape, serve
from tiny_models import read_tensors, write_accurate_mtp, write_deepseek_v4, write_deepseek_v32, write_tensors

EXACT = ("--dtype", "float32")
NEW_TOKENS = 4
# Each prompt has seven full blocks, which are 224 tokens.
FIRST, SECOND = random_ids(230), random_ids(230, seed=1)
READ_FAILURES = 'benthic_disk_prefix_cache_blocks_total{event="read_failed"}'
# As sitecustomize.py, this keeps the shards from creating a file until there is one named "awake" beside it.
HANGING_DISK = """
import os, pathlib, tempfile, time

def mkstemp(*args, create=tempfile.mkstemp, **options):
    while "RANK" in os.environ and not pathlib.Path(__file__).with_name("awake").exists():
        time.sleep(0.01)
    return create(*args, **options)

tempfile.mkstemp = mkstemp
"""


def cached_tokens(server, oracle, prompt, key="none", **fields):
    """Checks the greedy answer's log-probabilities against the oracle's, and returns the length of the prefix hit."""
    request = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with http_client(server) as http:
        reply = (
            http.post("/v1/completions", json=request | fields, headers={"x-api-key": key}).raise_for_status().json()
        )
    expected = oracle.logprobs(prompt + oracle.greedy(prompt, NEW_TOKENS))[-NEW_TOKENS:]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def stop(server, signal_number):
    server.process.send_signal(signal_number)
    assert server.wait() == 0
    server.assert_left_nothing()


def test_a_hit_needs_the_same_key_salt_and_weights_and_outlives_eviction_and_ctrl_c(tmp_path):
    model, cache, keys = write_accurate_mtp(tmp_path / "model"), tmp_path / "cache", tmp_path / "keys"
    keys.write_text("hunter2\nhunter3\n")
    oracle = Oracle(model)
    # The KV cache holds one prompt, so each evicts the one before it.
    flags = (
        *EXACT,
        "--prefix-cache-dir",
        cache,
        "--api-key-file",
        keys,
        "--speculate",
        2,
        "--max-batch-total-tokens",
        256,
    )

    with serve(model, *flags) as server:
        assert [cached_tokens(server, oracle, prompt, "hunter2") for prompt in (FIRST, SECOND, FIRST)] == [0, 0, 224]
        assert cached_tokens(server, oracle, FIRST, "hunter2", cache_salt="pepper") == 0
        stop(server, signal.SIGINT)

    with serve(model, *flags) as server:
        assert cached_tokens(server, oracle, FIRST, "hunter2", cache_salt="pepper") == 224
        assert cached_tokens(server, oracle, FIRST, "hunter3") == 0
        with ThreadPoolExecutor() as pool:
            hits = pool.map(lambda prompt: cached_tokens(server, oracle, prompt, "hunter2"), [FIRST, SECOND] * 2)
        assert list(hits) == [224] * 4
        assert scrape(server)["benthic_disk_prefix_cache_hit_tokens_total"] >= 3 * 224
        stop(server, signal.SIGTERM)

    for path in cache.rglob("*"):
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or not any(secret in path.read_bytes() for secret in (b"hunter", b"pepper"))

    tensors = read_tensors(model)
    tensors["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"][7] *= 2
    write_tensors(model, tensors)
    with serve(model, *flags) as server:
        assert cached_tokens(server, Oracle(model), FIRST, "hunter2") == 0


def test_v4_on_two_shards_recovers_from_one_ranks_damaged_files(tmp_path):
    model, cache = write_deepseek_v4(tmp_path / "model"), tmp_path / "cache"
    oracle = Oracle(model)
    # The KV cache holds one prompt.
    flags = *EXACT, "--prefix-cache-dir", cache, "--num-shard", 2, "--max-batch-total-tokens", 288
    with serve(model, *flags, "--max-batch-prefill-tokens", 50) as server:
        assert [cached_tokens(server, oracle, prompt) for prompt in (FIRST, SECOND)] == [0, 0]
        stop(server, signal.SIGTERM)

    with serve(model, *flags) as server:
        # The rest of this prompt completes a group of 128 positions, from the compressor's loaded state.
        assert cached_tokens(server, oracle, FIRST + SECOND[:40]) == 224
        for path in cache.glob("*/*-1-*/*"):
            path.write_bytes(path.read_bytes()[::-1])
        assert [cached_tokens(server, oracle, prompt) for prompt in (SECOND, FIRST[::-1], SECOND)] == [0, 0, 224]
        assert scrape(server)[READ_FAILURES] > 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_two_hosts_answer_over_disks_that_hang_and_a_clean_stop_waits_for_them(tmp_path, signal_number):
    model = write_deepseek_v32(tmp_path / "model")
    oracle = Oracle(model)
    (tmp_path / "sitecustomize.py").write_text(HANGING_DISK)

    @contextlib.contextmanager
    def two_hosts():
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": 2, "MASTER_SECRET": "shared"}
        env["PYTHONPATH"] = tmp_path
        with (
            launch(model, *EXACT, "--prefix-cache-dir", tmp_path / "0", env=env) as leader,
            launch(model, *EXACT, "--prefix-cache-dir", tmp_path / "1", "--node-rank", 1, env=env) as follower,
        ):
            leader.wait_until_ready()
            yield leader, follower

    with two_hosts() as (leader, follower):
        assert cached_tokens(leader, oracle, FIRST) == 0
        follower.process.send_signal(signal_number)
        for host in (leader, follower):
            host.wait_for_log("Stopping once the prefix cache is written")
        (tmp_path / "awake").touch()
        for host in (leader, follower):
            assert host.wait() == 0
            host.assert_left_nothing()
    with two_hosts() as (leader, _):
        assert cached_tokens(leader, oracle, FIRST) == 224


def test_a_bad_folder_is_refused_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "file").touch()
    log = refusal(tmp_path / "no model", "--prefix-cache-dir", tmp_path / "file")
    assert f"--prefix-cache-dir {tmp_path}/file cannot be written: Not a directory" in log
