"""Connection limits: clients that stall, flood or never read cannot starve a well-behaved client."""

import contextlib
import json
import os
import resource
import socket
from pathlib import Path

import psutil
import pytest

from api_client import http_client, send_headers, send_without_reading, status_on
from chat_families import FAMILIES
from scripted_shard import launch_router, scripted_model
from serving import TIMEOUT, scrape, wait_for

GENERATE = {"inputs": "x", "parameters": {"max_new_tokens": 3}}
# This is the default of --payload-limit.
LIMIT = 2_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))


def connect(model):
    return socket.create_connection(("127.0.0.1", model.router.port), TIMEOUT)


def peak_bytes(model):
    """Returns the router's peak resident memory."""
    lines = Path(f"/proc/{model.router.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


needs_linux = pytest.mark.skipif(not psutil.LINUX, reason="it reads or sets what only Linux has")


def test_headers_bodies_and_idle_connections_have_deadlines(folder):
    with scripted_model(folder, "--read-timeout=1", "--idle-timeout=2") as model, contextlib.ExitStack() as stack:
        silent, half_sent = (stack.enter_context(connect(model)) for _ in range(2))
        half_sent.sendall(b"POST /generate HTTP/1.1\r\nHost: loc")
        stalled = stack.enter_context(send_headers(model.router, "/generate", 100))
        idle = stack.enter_context(send_without_reading(model.router, "/generate", GENERATE))
        assert [status_on(one) for one in (silent, half_sent, stalled, idle)] == [None, None, 408, 200]
        while idle.recv(1000):
            pass

        # Neither timeout applies while the client waits for its answer.
        model.shard.may_run.clear()
        patient = stack.enter_context(send_without_reading(model.router, "/generate", GENERATE))
        for _ in range(3):
            assert status_on(stack.enter_context(connect(model))) is None
        model.shard.may_run.set()
        assert status_on(patient) == 200


@needs_linux
def test_idle_connections_and_stalled_uploads_give_way_when_no_file_descriptor_is_left(folder):
    with scripted_model(folder, "--read-timeout=3600") as model, contextlib.ExitStack() as stack:
        resource.prlimit(model.router.process.pid, resource.RLIMIT_NOFILE, (100, 100))
        model.shard.may_run.clear()
        running = stack.enter_context(send_without_reading(model.router, "/generate", GENERATE))
        wait_for(lambda: model.shard.admitted, "the request to start")
        for _ in range(100):
            stack.enter_context(connect(model))
            stack.enter_context(send_headers(model.router, "/generate", 100))
        model.shard.may_run.set()
        assert (model.http.post("/generate", json=GENERATE).status_code, status_on(running)) == (200, 200)


def test_a_request_is_refused_before_its_body_is_sent(folder):
    key = {"x-api-key": "key"}
    with scripted_model(folder, max_concurrent_requests=1, env={"API_KEY": "key"}) as model:

        def status(route, length, headers):
            with send_headers(model.router, route, length, headers) as connection:
                return status_on(connection)

        assert [status("/generate", LIMIT, {}), status("/generate", LIMIT + 1, key)] == [401, 413]
        with send_without_reading(model.router, "/generate", {"inputs": "x"}, key):
            wait_for(lambda: model.shard.admitted, "the only slot to be taken")
            for route in ("/generate", "/tokenize", "/chat_tokenize", "/v1/messages/count_tokens"):
                assert status(route, LIMIT, key) == 429


@needs_linux
def test_stalled_uploads_hold_no_slot_and_bounded_memory(folder):
    with scripted_model(folder, max_concurrent_requests=4) as model, contextlib.ExitStack() as stack:
        before, uploads = peak_bytes(model), []
        for _ in range(60):
            uploads.append(stack.enter_context(send_headers(model.router, "/generate", LIMIT)))
            with contextlib.suppress(ConnectionError):
                uploads[-1].sendall(b" " * (LIMIT - 1))
        assert model.http.post("/generate", json=GENERATE).status_code == 200
        assert status_on(uploads[0]) == 429
        assert peak_bytes(model) - before < 20 * LIMIT


def test_uploads_that_trickle_evict_nobody(folder):
    body = json.dumps(GENERATE).encode()
    with scripted_model(folder, max_concurrent_requests=4) as model, contextlib.ExitStack() as stack:
        distant = stack.enter_context(send_headers(model.router, "/generate", len(body)))
        for _ in range(40):
            stack.enter_context(send_headers(model.router, "/generate", LIMIT)).sendall(b" ")
        assert model.http.get("/health").is_success
        distant.sendall(body)
        assert status_on(distant) == 200


def test_a_route_that_only_tokenises_takes_more_than_the_model_but_not_without_limit(folder):
    with scripted_model(folder, "--max-total-tokens=2048") as model:
        for text, is_served in [("a b" * 5000, True), ("a b" * 660_000, False)]:
            chat = {"messages": [{"role": "user", "content": text}]}
            for route, body in {
                "/tokenize": {"inputs": text},
                "/chat_tokenize": chat,
                "/v1/messages/count_tokens": chat,
            }.items():
                reply = model.http.post(route, json=body)
                assert (reply.is_success, "500000 tokens" in reply.text) == (is_served, not is_served)


@needs_linux
def test_parsing_and_tokenising_are_bounded(folder):
    nested, long = [[[[[0]]]]] * 150_000, "a b" * 660_000
    with scripted_model(folder, "--max-total-tokens=2048") as model:
        before = peak_bytes(model)
        for route, body, status, text in [
            ("/generate", GENERATE | {"ignored": nested}, 200, "generated_text"),
            ("/vertex", {"instances": [GENERATE | {"ignored": nested}]}, 200, "predictions"),
            (
                "/invocations",
                {"messages": [{"role": "user", "content": "x", "more": nested}]},
                422,
                "lists and objects",
            ),
            ("/v1/responses", {"input": "x", "metadata": nested}, 400, "`metadata`"),
            ("/generate", GENERATE | {str(number): 0 for number in range(100_000)}, 422, "1024 fields"),
            ("/generate", {"inputs": long}, 422, "must have less than 2047 tokens"),
            ("/generate", {"inputs": long, "parameters": {"truncate": 9, "max_new_tokens": 1}}, 200, "generated_text"),
            ("/v1/completions", {"prompt": [long[:30_000]] * 64}, 400, "context_length_exceeded"),
            ("/v1/messages", {"messages": [{"role": "user", "content": long}], "max_tokens": 1}, 400, "too long"),
            ("/v1/completions", {"prompt": long[:2000], "echo": True, "logprobs": 20, "n": 128}, 400, "5000000"),
        ]:
            reply = model.http.post(route, json=body)
            assert (reply.status_code, text in reply.text) == (status, True), (route, reply.text[:200])
        assert peak_bytes(model) - before < 50 * LIMIT


def test_an_echo_for_many_choices_is_bounded(folder):
    with scripted_model(folder) as model:
        reply = model.http.post("/v1/completions", json={"prompt": [7] * 7900, "echo": True, "max_tokens": 0, "n": 128})
        assert (reply.status_code, "`echo` may repeat up to 1000000 tokens" in reply.text) == (400, True)


def test_a_body_from_a_file_that_windows_saved_is_read(folder):
    with scripted_model(folder) as model:
        content = json.dumps(GENERATE, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        assert model.http.post("/generate", content=content, headers={"Content-Type": "application/json"}).is_success


@pytest.mark.parametrize("reader_has_gone", [False, True])
def test_a_log_that_nobody_reads_holds_up_no_request_and_no_exit(folder, reader_has_gone):
    reading, writing = os.pipe()
    with contextlib.ExitStack() as stack:
        pipe = stack.enter_context(os.fdopen(reading))
        router, _ = stack.enter_context(launch_router(folder, "--json-output", output=writing))
        os.close(writing)
        if reader_has_gone:
            pipe.close()
        router.wait_until_ready()
        http = stack.enter_context(http_client(router))
        # Each choice logs a line, so these requests overflow the pipe and the log's queue.
        for _ in range(90):
            http.post("/v1/completions", json={"prompt": "x", "max_tokens": 1, "n": 128}).raise_for_status()
        assert http.get("/health").is_success
        if not reader_has_gone:
            wait_for(lambda: scrape(router)["benthic_dropped_log_lines_total"], "the dropped lines to be counted")
        router.drain()
