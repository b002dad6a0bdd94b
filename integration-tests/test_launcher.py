"""The launcher, the router and the shards live and die as one."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from serving import launch, refusal, serve, wait_for
from tiny_models import write_deepseek

ENDLESS = 16_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model"), max_position_embeddings=2 * ENDLESS)


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "a model's {copy}")


def child(server, pattern):
    """The child whose command line matches, once there is one."""

    def matches():
        with contextlib.suppress(psutil.Error):
            return [process for process in server.children() if re.search(pattern, " ".join(process.cmdline()))]

    server.wait_until(matches, f"{pattern} started")
    return matches()[0]


def shard(server, rank=0):
    return child(server, rf"--uds-path=\S+-{rank} ")


def router(server):
    return child(server, "--shard-address")


@contextlib.contextmanager
def stream(server, tokens):
    """The remaining events of a generation that is under way."""
    request = {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    request["stream_options"] = {"include_usage": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=request, timeout=120) as response:
        assert response.status_code == 200
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        next(events)
        yield events


def generates(server):
    request = {"inputs": "Hello", "parameters": {"max_new_tokens": 2}}
    return httpx.post(f"{server.url}/generate", json=request, timeout=120).status_code == 200


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works_and_no_code_of_the_model_runs(copy):
    for module in ["typer", "torch", "text_generation_server"]:
        (copy / f"{module}.py").write_text("raise SystemExit('code from the model folder ran')")
    with serve(".", cwd=copy) as server:
        server.wait_for_log("\ncurl ")
        [line] = [line for line in server.log.splitlines() if line.startswith("curl ")]
        reply = json.loads(subprocess.run(line, shell=True, check=True, capture_output=True).stdout)
    assert reply["choices"][0]["message"]["role"] == "assistant"
    assert f"at {server.url}" in server.log
    assert "Connected" in server.log


def test_two_sharded_servers_need_only_different_ports(model):
    shared = {"MASTER_PORT": None, "TMPDIR": None}
    with launch(model, "--num-shard", 2, env=shared) as first, serve(model, "--num-shard", 2, env=shared) as second:
        first.wait_until_ready()
        assert generates(first)
        first.stop()
        assert generates(second)


def test_sigterm_lets_running_requests_finish(model):
    with serve(model) as server, stream(server, 300) as events:
        # Paused, so that the request is certain to be running when the signal comes.
        shard(server).suspend()
        server.process.terminate()
        server.wait_for_log("Stopping once")
        shard(server).resume()
        *_, usage, done = events
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (300, "[DONE]")
        assert server.wait() == 0
        server.assert_left_nothing()
        assert "ERROR" not in server.log


@pytest.mark.parametrize("draining", [False, True])
def test_ctrl_c_does_not_wait_for_a_stream(model, draining):
    with serve(model) as server, stream(server, ENDLESS) as events:
        if draining:
            server.process.terminate()
            server.wait_for_log("Stopping once")
        # A terminal signals the whole foreground group.
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait() == 0
        server.assert_left_nothing()
        assert "ERROR" not in server.log
        with pytest.raises(httpx.TransportError):
            list(events)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stopping_during_the_load(model, stop):
    if stop == signal.SIGHUP and signal.getsignal(stop) == signal.SIG_IGN:
        pytest.skip("the launcher would inherit nohup")
    with launch(model, "--num-shard", 2) as server:
        shard(server)
        os.killpg(server.process.pid, stop)
        assert server.wait() == 0
        server.assert_left_nothing()


def test_a_frozen_shard_cannot_hold_up_the_exit(model):
    with launch(model) as server:
        shard(server).suspend()
        server.process.terminate()
        assert server.wait() == 0
        server.assert_left_nothing()


def test_a_killed_launcher_leaves_no_child_and_can_restart(model):
    with serve(model) as killed:
        killed.process.kill()
        wait_for(lambda: not killed.children(), "the children to exit")
        [stale] = [path for path in killed.scratch.rglob("*") if path.is_socket()]
        with serve(model, "--shard-uds-path", str(stale).removesuffix("-0"), port=killed.port) as restarted:
            assert generates(restarted)


def test_a_killed_shard_stops_everything_and_clients_are_told(model):
    with serve(model, "--num-shard", 2) as server, stream(server, ENDLESS) as events:
        shard(server, rank=1).kill()
        assert any("error" in json.loads(event) for event in events if event != "[DONE]")
        assert server.wait() == 1
        assert not server.children()
        assert "Shard 1 was killed by SIGKILL, which usually means" in server.log


def test_a_dead_router_stops_everything(model):
    with serve(model) as server:
        router(server).send_signal(signal.SIGUSR1)
        assert server.wait() == 1
        server.assert_left_nothing()
        assert f"The router was ended by signal {signal.SIGUSR1.value}" in server.log


def test_busy_ports_are_found_before_the_model_is_looked_at(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        in_use = f"Port {port} is already in use on 127.0.0.1: choose another with"
        master = ["--master-addr", "127.0.0.1", "--master-port", port]
        assert f"{in_use} --port" in refusal("/no/model", port=port)
        assert f"{in_use} --master-port" in refusal("/no/model", "--num-shard", 2, *master)
        with serve(model, *master) as one_shard:
            assert generates(one_shard)


def test_missing_weights(copy):
    max(copy.glob("*.safetensors")).unlink()
    assert ".safetensors" in refusal(copy)


def test_cut_off_weights(copy):
    file = max(copy.glob("*.safetensors"))
    os.truncate(file, file.stat().st_size - 100)
    log = refusal(copy)
    assert file.name in log
    assert "Shard 0 exited with status 1" in log


def test_an_unknown_architecture(copy):
    (copy / "config.json").write_text('{"model_type": "mamba"}')
    assert "'mamba' is not supported. Supported: deepseek_v2" in refusal(copy)
