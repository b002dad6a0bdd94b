"""Process supervision: the launcher, the router and the shards start together, and stop together on any failure."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from serving import launch, refusal, serve, stream, wait_for
from tiny_models import read_tensors, write_deepseek, write_tensors

# No test waits long enough for an answer of this many tokens to end.
ENDLESS = 16_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model"), max_position_embeddings=2 * ENDLESS)


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "a model's {copy}")


def generates(server):
    request = {"inputs": "Hello", "parameters": {"max_new_tokens": 2}}
    return httpx.post(f"{server.url}/generate", json=request, timeout=120).status_code == 200


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works_and_no_code_of_the_model_runs(copy):
    for module in ["typer", "torch", "text_generation_server"]:
        (copy / f"{module}.py").write_text("raise SystemExit('code from the model folder ran')")
    with serve(".", cwd=copy) as server:
        server.wait_for_log("Connected")
        line = server.wait_for_log("curl ")
        reply = json.loads(subprocess.run(line, shell=True, check=True, capture_output=True).stdout)
    assert reply["choices"][0]["message"]["role"] == "assistant"
    assert [printed for printed in server.log.splitlines() if printed.startswith("curl ")] == [line]
    assert f"at {server.url}" in server.log


def test_two_sharded_servers_need_only_different_ports(model):
    shared = {"MASTER_PORT": None, "TMPDIR": None}
    with launch(model, "--num-shard", 2, env=shared) as first, serve(model, "--num-shard", 2, env=shared) as second:
        first.wait_until_ready()
        assert generates(first)
        first.stop()
        assert generates(second)


@pytest.mark.parametrize("as_systemd_does", [False, True])
def test_sigterm_lets_running_requests_finish(model, as_systemd_does):
    with serve(model) as server, stream(server, 300) as events:
        # The shard is paused, so that the request is certain to be running when the signal comes.
        server.shard().suspend()
        for process in [server.process, *server.children() * as_systemd_does]:
            process.terminate()
        server.wait_for_log("Stopping once")
        server.shard().resume()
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
        server.shard()
        os.killpg(server.process.pid, stop)
        assert server.wait() == 0
        server.assert_left_nothing()


def test_a_frozen_shard_cannot_hold_up_the_exit(model):
    with launch(model) as server:
        server.shard().suspend()
        server.drain()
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
        server.shard(1).kill()
        assert any("error" in json.loads(event) for event in events if event != "[DONE]")
        assert server.wait() == 1
        assert not server.children()
        assert "Shard 1 was killed by SIGKILL, which usually means" in server.log


def test_a_frozen_shard_fails_the_probes_then_its_clients_then_the_launcher(model):
    with serve(model) as server, stream(server, ENDLESS) as events:
        server.shard().suspend()
        wait_for(lambda: httpx.get(f"{server.url}/health/ready").status_code == 503, "readiness to fail")
        assert "error" in json.loads(list(events)[-2])
        assert server.wait() == 1
        server.assert_left_nothing()
        assert "shard 0 has not answered" in server.log


def test_json_logs_hold_no_secret_and_no_prompt(model):
    secrets = {"API_KEY": "key-4f7a", "HF_TOKEN": "hf_9c1e", "NGROK_AUTHTOKEN": "tunnel-22b0"}
    with serve(model, "--json-output", "--env", "--num-shard", 2, env=secrets) as server:
        request = {"inputs": "private words", "parameters": {"max_new_tokens": 2}}
        for key, status in [("key-4f7a", 200), ("KEY-4F7A", 401)]:
            reply = httpx.post(f"{server.url}/generate", json=request, headers={"Authorization": f"Bearer {key}"})
            assert reply.status_code == status
        command_lines = str([child.cmdline() for child in server.children()])
        secrets["shards"] = server.shard().environ()["BENTHIC_SHARD_TOKEN"]
        assert "API_KEY" not in server.shard().environ()
        server.drain()
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(line.keys() >= {"timestamp", "level", "message", "target"} for line in lines)
    assert {"Success", "Stopped"} <= {line["message"] for line in lines}
    assert {"launcher", "shard 0", "shard 1"} <= {line.get("process") for line in lines}
    assert "Versions: benthic" in server.log
    assert not [text for text in (*secrets.values(), "private words") if text in server.log + command_lines]


def test_nan_logits_fail_only_their_own_request(copy):
    tensors, poison = read_tensors(copy), 300
    tensors["model.embed_tokens.weight"][poison] = float("nan")
    write_tensors(copy, tensors)
    # The prompts share two blocks, and the KV cache is so small that another request soon reuses the NaN blocks.
    prefix = list(range(5, 75))
    with serve(copy, "--dtype", "float32", "--max-batch-total-tokens", 384) as server:

        def complete(last):
            request = {"prompt": [*prefix, last, *prefix[:30]], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=120).json()
            return reply["choices"][0]["text"] if "choices" in reply else reply["error"]["message"]

        alone = {last: complete(last) for last in (7, 8, poison)}
        assert [last for last in alone if "not finite" in alone[last]] == [poison]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(complete, [*alone] * 6)) == [*alone.values()] * 6


def test_a_dead_router_stops_everything(model):
    with serve(model) as server:
        server.router().send_signal(signal.SIGUSR1)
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


def test_a_wrong_cap_on_the_instruction_set_is_found_before_the_model_is_looked_at():
    log = refusal("/no/model", env={"BENTHIC_MAX_ISA": "sse2"})
    assert 'BENTHIC_MAX_ISA must be one of portable, neon, avx2, avx512, not "sse2"' in log


def test_a_missing_weights_file_is_named(copy):
    max(copy.glob("*.safetensors")).unlink()
    assert ".safetensors" in refusal(copy)


def test_a_truncated_weights_file_is_named(copy):
    file = max(copy.glob("*.safetensors"))
    os.truncate(file, file.stat().st_size - 100)
    log = refusal(copy)
    assert file.name in log
    assert "Shard 0 exited with status 1" in log


def test_an_unknown_architecture_is_refused(copy):
    (copy / "config.json").write_text('{"model_type": "mamba"}')
    assert "'mamba' is not supported. Supported: deepseek_v2" in refusal(copy)
