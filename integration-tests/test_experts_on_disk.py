"""A server whose routed experts stay on disk, over HTTP."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_client import http_client, openai_client
from oracle import Oracle, random_ids
from serving import refusal, scrape, serve
from tiny_models import V3_ROUTING, read_tensors, write_deepseek, write_tensors

PROMPTS = [random_ids(length) for length in (90, 30, 7)]


def score(server, ids):
    reply = openai_client(server).completions.create(model="tgi", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def complete(server):
    with http_client(server) as http:
        return http.post("/v1/completions", json={"prompt": PROMPTS[0], "max_tokens": 4})


@pytest.mark.parametrize("flags", [[], ["--num-shard=2"], ["--num-shard=2", "--expert-parallel"]], ids=" ".join)
def test_answers_are_exact_until_the_file_is_cut(tmp_path, flags):
    model = write_deepseek(tmp_path, **V3_ROUTING)
    expected = [Oracle(model).logprobs(ids) for ids in PROMPTS]
    with serve(model, "--dtype=float32", "--expert-cache-size=800kB", *flags) as server:
        with ThreadPoolExecutor(len(PROMPTS)) as callers:
            for actual, exact in zip(callers.map(lambda ids: score(server, ids), PROMPTS), expected, strict=True):
                assert actual == pytest.approx(exact, abs=1e-3)
        metrics = scrape(server)
        for name in "misses_total", "read_bytes_total", "wait_seconds_total":
            assert metrics[f"benthic_expert_cache_{name}"] > 0
        assert 0 < metrics["benthic_expert_cache_bytes"] <= 800_000

        for file in model.glob("*.safetensors"):
            os.truncate(file, 5000)
        reply = complete(server)
        assert reply.status_code >= 500
        assert "the model's files changed on disk" in reply.text
        assert str(tmp_path) not in reply.text
        assert server.wait() == 1
    assert "expect to read" in server.log
    assert ".safetensors was cut off while it was in use" in server.log
    assert "Traceback" not in server.log
    assert signal.SIGBUS.name not in server.log


def test_a_damaged_expert_is_named_when_it_is_first_read(tmp_path):
    model = write_deepseek(tmp_path, **V3_ROUTING)
    tensors = read_tensors(model)
    for name in tensors:
        if ".experts." in name:
            tensors[name][0, 0] = float("nan")
    write_tensors(model, tensors)
    log = refusal(model, "--quantize=fp8", "--expert-cache-size=1MB")
    assert "_proj.weight holds NaN or infinite values" in log
    assert "Traceback" not in log
