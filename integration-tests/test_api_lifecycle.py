"""Disconnects, overload, signals and a lost shard, with a shard that a test can pause."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_client import events, http_client, send_without_reading
from scripted_shard import ROUTER, launch_router, serve_scripted, write_tokenizer
from serving import wait_for

ENDLESS = {"inputs": "x", "prompt": "x"}
SHORT = {"inputs": "x", "parameters": {"max_new_tokens": 3}}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def is_accepting(router):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", router.port)) == 0


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("/generate", {}),
        ("/generate_stream", {}),
        ("/v1/completions", {"n": 2}),
        ("/v1/completions", {"n": 2, "stream": True}),
    ],
)
def test_a_disconnect_cancels_the_work_and_frees_the_slot(folder, route, options):
    with serve_scripted(folder, max_concurrent_requests=1) as (router, shard), http_client(router) as http:
        with send_without_reading(router, route, ENDLESS | options):
            wait_for(lambda: shard.live, "the request to start")
        wait_for(lambda: not shard.live, "the request to be cancelled")
        assert http.post("/generate", json=SHORT).status_code == 200


def test_a_client_that_never_reads_holds_up_nobody(folder):
    with serve_scripted(folder) as (router, shard), http_client(router) as http:
        with send_without_reading(router, "/generate_stream", ENDLESS):
            wait_for(lambda: shard.live, "the request to start")
            assert http.post("/generate", json=SHORT).json() == {"generated_text": "!!!"}
        assert len(shard.admitted) == 2


def test_a_stalled_reader_is_cut_off_with_an_error(folder):
    # A long model name makes each event large, which fills the connection's buffers sooner.
    request = {"prompt": "x", "stream": True, "model": "m" * 1000}
    with serve_scripted(folder) as (router, shard), http_client(router) as http:
        with http.stream("POST", "/v1/completions", json=request) as stalled:
            wait_for(lambda: shard.admitted and not shard.live, "the request to be cancelled")
            *chunks, error, done = events(stalled)
        assert {chunk["choices"][0]["text"] for chunk in chunks} == {"!"}
        assert (error["error_type"], done) == ("incomplete_generation", "[DONE]")
        assert "4096 tokens behind" in error["error"]["message"]


def test_a_grammar_that_is_slow_to_compile_holds_up_nobody(folder):
    constrained = {"inputs": "x", "parameters": {"max_new_tokens": 1, "grammar": {"type": "regex", "value": "!"}}}
    with serve_scripted(folder, "--validation-workers=1") as (router, shard), http_client(router) as http:
        shard.may_compile.clear()
        with send_without_reading(router, "/generate", constrained):
            wait_for(lambda: "tgi_request_count 1" in http.get("/metrics").text, "the request to arrive")
            assert http.post("/generate", json=SHORT).status_code == 200
            assert len(shard.admitted) == 1
            shard.may_compile.set()
            wait_for(lambda: len(shard.admitted) == 2, "the request to start")


def test_a_template_that_never_ends_is_stopped(folder):
    loop = "{% for _ in range(99999) if messages[0].content == 'loop' %}"
    (folder / "chat_template.jinja").write_text(f"{loop * 3}{'{% endfor %}' * 3}x")
    with serve_scripted(folder) as (router, _), http_client(router) as http:
        stopped, next_one = (
            http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": text}], "max_tokens": 1})
            for text in ("loop", "end")
        )
    assert (stopped.status_code, stopped.json()["error_type"], next_one.status_code) == (400, "template_error", 200)


def test_overload_is_refused_at_once_while_health_passes(folder):
    with serve_scripted(folder, max_concurrent_requests=1) as (router, shard), http_client(router) as http:
        shard.may_run.clear()
        with http.stream("POST", "/generate_stream", json=SHORT) as running:
            refused = http.post("/generate", json={"inputs": ""})
            assert refused.status_code == 429
            assert refused.json() == {"error": "Model is overloaded", "error_type": "overloaded"}
            refused = http.post("/v1/completions", json={"prompt": "x", "stream": True})
            assert (refused.status_code, refused.json()["error"]["message"]) == (429, "Model is overloaded")
            assert http.get("/health").status_code == 200
            shard.may_run.set()
            assert len(list(events(running))) == 3
        assert all(http.post("/generate", json=SHORT).status_code == 200 for _ in range(20))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_closes_the_port_and_lets_streams_finish(folder, stop):
    with serve_scripted(folder) as (router, shard), http_client(router) as http:
        shard.may_run.clear()
        with http.stream("POST", "/generate_stream", json=SHORT) as running:
            router.process.send_signal(stop)
            wait_for(lambda: not is_accepting(router), "the port to close")
            shard.may_run.set()
            assert list(events(running))[-1]["generated_text"] == "!!!"
        assert router.wait() == 0


def test_a_half_sent_request_cannot_keep_the_router_alive(folder):
    with serve_scripted(folder) as (router, _), socket.create_connection(("127.0.0.1", router.port)) as stalled:
        stalled.sendall(b"POST /generate HTTP/1.1\r\n")
        with http_client(router) as http:
            http.get("/health").raise_for_status()
        router.drain()


def test_losing_the_shard_fails_every_client_and_the_router(folder):
    with serve_scripted(folder) as (router, shard), http_client(router) as http, ThreadPoolExecutor() as pool:
        whole = pool.submit(http.post, "/generate", json=ENDLESS)
        wait_for(lambda: shard.live, "the request to start")
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as streamed:
            shard.stop()
            *_, error, done = events(streamed)
        assert (error["error_type"], done) == ("incomplete_generation", "[DONE]")
        assert (whole.result().status_code, whole.result().json()["error_type"]) == (500, "incomplete_generation")
        assert router.wait() == 1
        assert "shard 0" in router.log


def test_a_limit_that_cannot_be_served_stops_start_up(folder):
    with launch_router(folder, "--max-total-tokens", 2**30 + 1) as (router, _):
        assert router.wait() == 1
        assert f"set it to {2**30} or less" in router.log


def test_a_model_with_no_template_refuses_only_chat(folder):
    with serve_scripted(folder, "--no-overlap") as (router, _), http_client(router) as http:
        refused = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "x"}]})
        assert (refused.status_code, refused.json()["error_type"]) == (400, "template_error")
        assert http.post("/generate", json=SHORT).json() == {"generated_text": "!!!"}


def check(folder):
    """Runs the router's `--check`, which reads the model's files and exits."""
    return subprocess.run([ROUTER, "--check", "--model-path", folder], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"model": {"type": "BP'),
        ("tokenizer_config.json", b"[]"),
        ("generation_config.json", b"\xff\xfe"),
        ("chat_template.jinja", b"{% for message in messages %}"),
    ],
)
def test_check_names_a_broken_file_in_one_line(folder, file, content):
    assert check(folder).returncode == 0
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(content)
    result = check(folder)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert file in line
