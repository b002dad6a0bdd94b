"""The probes, the drain's deadline and the watchdog, with a shard that a test can pause."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from api_client import events, http_client
from scripted_shard import serve_scripted, write_tokenizer
from serving import scrape, wait_for

SHORT = {"inputs": "x", "parameters": {"max_new_tokens": 3}}
WITH_GRAMMAR = {"inputs": "x", "parameters": {"grammar": {"type": "regex", "value": "a"}}}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def test_every_probe_passes_while_the_queue_is_full(folder):
    with serve_scripted(folder, max_concurrent_requests=1) as (router, shard), http_client(router) as http:
        shard.may_run.clear()
        with http.stream("POST", "/generate_stream", json=SHORT):
            assert http.post("/generate", json=SHORT).status_code == 429
            for route in ("/", "/ping", "/health", "/health/live", "/health/ready"):
                assert http.get(route).status_code == 200


@pytest.mark.parametrize(
    ("flag", "status", "reason"),
    [("--graceful-termination-timeout", 0, "still running after 6s"), ("--step-timeout", 1, "has not ended in 6 s")],
)
def test_at_a_deadline_every_waiting_client_gets_an_error(folder, flag, status, reason):
    with (
        serve_scripted(folder, flag, 6, "--max-batch-size", 1) as (router, shard),
        http_client(router) as http,
        ThreadPoolExecutor() as pool,
    ):
        shard.may_run.clear()
        shard.may_compile.clear()
        compiling = pool.submit(http.post, "/generate", json=WITH_GRAMMAR)
        wait_for(lambda: scrape(router)["tgi_request_count"] == 1, "the first request to arrive")
        with (
            http.stream("POST", "/generate_stream", json=SHORT) as running,
            http.stream("POST", "/generate_stream", json=SHORT) as queued,
        ):
            if status == 0:
                router.process.terminate()
            errors = [*events(running), *events(queued), compiling.result().json()]
        assert [error["error_type"] for error in errors] == ["incomplete_generation"] * 3
        assert router.wait() == status
        assert reason in router.log


def test_requests_that_the_kernel_had_accepted_before_sigterm_are_answered(folder):
    body = json.dumps(SHORT)
    request = f"POST /generate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with serve_scripted(folder) as (router, _):
        # The router is paused, so that the connections wait in the listen backlog.
        process = psutil.Process(router.process.pid)
        process.suspend()
        connections = [socket.create_connection((router.address, router.port)) for _ in range(20)]
        for connection in connections:
            connection.sendall(request.encode())
        process.terminate()
        process.resume()
        for connection in connections:
            with connection, connection.makefile() as reply:
                assert reply.read().endswith('{"generated_text":"!!!"}')
        assert router.wait() == 0
