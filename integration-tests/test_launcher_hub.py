"""Downloads and the Hub cache: the real launcher and checkpoint commands, against a fake Hub on loopback."""

import json
import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from fake_hub import fake_hub, write_cache
from serving import free_port, launch, refusal, serve
from tiny_models import write_deepseek

REPO = "acme/tiny"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {file.name: file.read_bytes() for file in write_deepseek(tmp_path_factory.mktemp("model")).iterdir()}


@pytest.fixture(scope="module")
def weights(files):
    return sorted(name for name in files if name.endswith(".safetensors"))


@pytest.fixture
def hub():
    with fake_hub() as hub:
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    """Returns variables that point at the fake Hub, and hide the user's own cache, token and proxy."""
    unset = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN_PATH"]
    unset += ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"]
    return dict.fromkeys(unset) | {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "no_proxy": "127.0.0.1"}


def prepare(model, *flags, env):
    """Runs a launcher until it starts to load the model, and returns its log."""
    with launch(model, *flags, env=env) as server:
        server.wait_for_log("Loading ")
    return server.log


def run_tool(*arguments, env):
    variables = {name: str(value) for name, value in {**os.environ, **env}.items() if value is not None}
    command = [sys.executable, "-m", "text_generation_server", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def test_downloads_only_what_it_needs_and_serves_it(hub, env, files, weights):
    extras = ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "original/model.safetensors", "README.md"]
    commit = hub.publish(REPO, files | dict.fromkeys(extras, b"unwanted"))
    with serve(REPO, env=env) as server:
        info = httpx.get(f"{server.url}/info").json()
    assert (info["model_id"], info["model_sha"]) == (REPO, commit)
    assert sorted(hub.downloads) == sorted(files)
    assert f"Downloading file 1 of {len(weights)}" in server.log
    assert "\r" not in server.log


def test_deepseek_v2_from_an_offline_cache(hub, env, files, tmp_path):
    write_cache(tmp_path / "hub", "deepseek-ai/DeepSeek-V2-Lite-Chat", files)
    with serve("deepseek-v2", "--quantize", "fp8", env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=60).json()
    assert reply["usage"]["completion_tokens"] == 3
    assert "deepseek-v2 is short for deepseek-ai/DeepSeek-V2-Lite-Chat" in server.log
    assert hub.requests == []


def test_a_download_is_reused_with_the_hub_up_down_or_gone(hub, env, files):
    commit = hub.publish(REPO, files)
    prepare(REPO, env=env)
    hub.downloads.clear()
    assert "Downloading" not in prepare(REPO, env=env)
    hub.outage_status = 503
    assert commit in prepare(REPO, env=env)
    assert commit in prepare(REPO, env=env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert hub.downloads == []


def test_a_revision_is_fetched_and_then_known_offline(hub, env, files):
    hub.publish(REPO, files)
    commit = hub.publish(REPO, files | {"README.md": b"A proposal"}, "refs/pr/2")
    assert commit in prepare(REPO, "--revision", "refs/pr/2", env=env)
    offline = env | {"HF_HUB_OFFLINE": "true"}
    assert commit in prepare(REPO, "--revision", "refs/pr/2", env=offline)
    assert commit in prepare(REPO, "--revision", commit, env=offline)
    assert "revision main of acme/tiny is not in the cache" in refusal(REPO, env=offline)


def test_a_new_commit_reuses_unchanged_weights(hub, env, files):
    hub.publish(REPO, files)
    prepare(REPO, env=env)
    commit = hub.publish(REPO, files | {"README.md": b"Better words"})
    log = prepare(REPO, env=env)
    assert commit in log
    assert "Downloading" not in log


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"])
def test_cache_variables(env, files, tmp_path, variable):
    write_cache(tmp_path / "data", REPO, files)
    assert str(tmp_path / "data") in prepare(REPO, env=env | {"HF_HUB_OFFLINE": "1", variable: tmp_path / "data"})


@pytest.mark.parametrize(
    "tokens",
    [
        {"HF_TOKEN": "hf_secret"},
        {"HUGGING_FACE_HUB_TOKEN": "hf_secret"},
        {"HF_API_TOKEN": "hf_secret\n", "HF_TOKEN": "hf_expired"},
    ],
)
def test_a_token_opens_a_gated_model_and_stays_secret(hub, env, files, tokens):
    hub.publish(REPO, files)
    hub.gate_token = "hf_secret"
    with launch(REPO, env=env | tokens | {"LOG_LEVEL": "debug"}) as server:
        server.wait_for_log("Starting Shard 0")
    assert "hf_secret" not in server.log


def test_a_garbled_token_is_not_quoted(env):
    log = refusal(REPO, env=env | {"HF_API_TOKEN": "hf_sec\nret"})
    assert "Hub token" in log
    assert "hf_sec" not in log


def test_what_the_hub_refuses(hub, env, files):
    hub.publish(REPO, files)
    assert "acme/absent was not found on the Hub" in refusal("acme/absent", env=env)
    assert "The short names are deepseek-v2," in refusal("deepseek-v9", env=env)
    assert "has no revision 'v7'" in refusal(REPO, "--revision", "v7", env=env)
    hub.gate_token = "hf_secret"
    assert "acme/tiny is gated" in refusal(REPO, env=env)
    assert "cannot be reached" in refusal(REPO, env=env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})


def test_an_incomplete_cache(env, files, weights, tmp_path):
    write_cache(tmp_path / "hub", REPO, {name: files[name] for name in files if name != weights[-1]})
    assert "is incomplete" in refusal(REPO, env=env | {"HF_HUB_OFFLINE": "1"})


def test_a_cache_that_cannot_be_written(hub, env, files, tmp_path):
    hub.publish(REPO, files)
    (tmp_path / "file").touch()
    assert "cannot be downloaded" in refusal(REPO, env=env | {"HF_HUB_CACHE": tmp_path / "file/hub"})


def test_refusals_come_before_the_weights(hub, env, files, weights):
    config = json.loads(files["config.json"])
    hub.publish("acme/mamba", files | {"config.json": json.dumps(config | {"model_type": "mamba"}).encode()})
    assert "'mamba' is not supported" in refusal("acme/mamba", env=env)

    hub.publish("acme/garbled", files | {"tokenizer.json": b"{"})
    assert "tokenizer.json" in refusal("acme/garbled", env=env)

    hub.publish("acme/pickled", {"config.json": files["config.json"], "pytorch_model.bin": b""})
    assert "no .safetensors" in refusal("acme/pickled", env=env)

    hub.publish("deepseek-ai/DeepSeek-V2-Chat", files)
    hub.listed_sizes[weights[0]] = 10**17
    log = refusal("deepseek-v2-236b", "--device", "cpu", env=env)
    assert all(words in log for words in ["too big", "more disk space", "of memory", "would fit"])

    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]


def test_a_length_beyond_the_models_context_is_refused_before_the_weights(hub, env, files, weights):
    hub.publish(REPO, files)
    for flag, largest in [("--max-total-tokens", 2048), ("--max-input-tokens", 2047)]:
        log = refusal(REPO, f"{flag}={largest + 1}", env=env)
        assert f"{flag} is {largest + 1}, but the model takes 2048 tokens: set it to {largest} or less" in log
    assert not set(weights) & set(hub.downloads)


def test_a_bad_config_is_refused_before_the_weights(hub, env, files, weights):
    config = json.loads(files["config.json"])
    for change, message in [
        ({"kv_lora_rank": 0}, "config.json: kv_lora_rank (0) must be an integer of at least 1"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.quant_method ('hqq') is not supported"),
    ]:
        hub.publish(REPO, files | {"config.json": json.dumps(config | change).encode()})
        assert message in refusal(REPO, env=env)
    assert not set(weights) & set(hub.downloads)


@pytest.mark.parametrize("tool", ["download-weights", "quantize"])
def test_the_tools_refuse_an_unsupported_method_before_the_weights(hub, env, files, weights, tmp_path, tool):
    config = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "bitsandbytes"}}
    hub.publish(REPO, files | {"config.json": json.dumps(config).encode()})
    output = [str(tmp_path / "out"), "--scheme", "int8"] if tool == "quantize" else []
    result = run_tool(tool, REPO, *output, env=env)
    assert result.returncode == 1
    assert "quant_method ('bitsandbytes') is not supported" in result.stdout
    assert not set(weights) & set(hub.downloads)


def test_the_router_gets_the_tool_template_from_the_hub(hub, env, files):
    # The router names a template that it cannot decode, which shows that it has read the file.
    templates = {
        "chat_template.jinja": b"{{ messages[0].content }}",
        "additional_chat_templates/tool_use.jinja": b"\xff",
    }
    hub.publish(REPO, files | templates)
    assert "additional_chat_templates/tool_use.jinja" in refusal(REPO, env=env)


def test_side_files_are_fetched_and_a_contradiction_is_refused_before_the_weights(hub, env, files):
    hub.publish(REPO, files)
    assert "--quantize awq contradicts acme/tiny, which is not quantised" in refusal(REPO, "--quantize=awq", env=env)
    side_files = {"quantize_config.json": b'{"bits": 4}', "quant_config.json": b'{"w_bit": 4}'}
    side_files["hf_quant_config.json"] = b'{"quantization": {}}'
    hub.publish(REPO, files | side_files)
    assert "which is quantised as gptq" in refusal(REPO, "--quantize=fp8", env=env)
    assert side_files.keys() <= set(hub.downloads)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_cached_model_is_too_big_only_for_the_cpus_memory(env, files, weights, tmp_path):
    write_cache(tmp_path / "hub", REPO, files)
    size = psutil.virtual_memory().total
    header = json.dumps({"table": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with next(tmp_path.rglob(weights[0])).open("wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header)
        sparse.truncate(sparse.tell() + size)
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "of memory" in refusal(REPO, "--device", "cpu", env=offline)
    assert "too big" not in prepare(REPO, "--device", "cuda", env=offline)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_download_leaves_no_partial_file(hub, env, files, weights, tmp_path, stop):
    hub.publish(REPO, files)
    hub.stalled_file = weights[-1]
    with launch(REPO, env=env) as server:
        server.wait_until(lambda: hub.stalled_file in hub.downloads, "the download began")
        server.process.send_signal(stop)
        assert server.wait() == 0
        server.assert_left_nothing()
    assert list(tmp_path.rglob("*.incomplete")) == []
    hub.stalled_file = None
    assert "Downloading" in prepare(REPO, env=env)


def test_download_weights_fills_the_cache_for_an_offline_server(hub, env, files):
    commit = hub.publish(REPO, files | {"modeling.py": b"unwanted"}, "v2")
    done = run_tool("download-weights", REPO, "--revision", "v2", "--json-output", "--trust-remote-code", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert commit in [json.loads(line) for line in done.stdout.splitlines()][-1]["message"]
    assert sorted(hub.downloads) == sorted(files)
    assert commit in prepare(REPO, "--revision", "v2", env=env | {"HF_HUB_OFFLINE": "1"})
    refused = run_tool("download-weights", REPO, env=env)
    assert (refused.returncode, "has no revision 'main'" in refused.stdout) == (1, True)


def test_the_cache_flag_wins_over_the_variables(env, files, tmp_path):
    write_cache(tmp_path / "flag", REPO, files)
    offline = env | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": tmp_path / "variable"}
    assert str(tmp_path / "flag") in prepare(REPO, "--huggingface-hub-cache", tmp_path / "flag", env=offline)


def test_weights_come_from_the_override_and_the_rest_from_the_hub(hub, env, files, weights, tmp_path):
    commit = hub.publish(REPO, files | dict.fromkeys(weights, b"not these"))
    (tmp_path / "flat").mkdir()
    for name in weights[1:]:
        (tmp_path / "flat" / name).write_bytes(files[name])
    env |= {"WEIGHTS_CACHE_OVERRIDE": tmp_path / "flat"}
    assert re.search(f"--weights-cache-override .* is missing {weights[0]}", refusal(REPO, env=env))
    (tmp_path / "flat" / weights[0]).write_bytes(files[weights[0]])
    with serve(REPO, env=env) as server:
        assert httpx.get(f"{server.url}/info").json()["model_sha"] == commit
    assert commit in prepare(REPO, env=env | {"HF_HUB_OFFLINE": "1"})
    assert not set(weights) & set(hub.downloads)


def test_inspect_downloads_no_weights_and_keeps_its_log_out_of_the_json(hub, env, files, weights):
    hub.publish(REPO, files)
    done = run_tool("inspect", REPO, "--json", env=env | {"LOG_LEVEL": "info"})
    assert (done.returncode, json.loads(done.stdout)["shard_counts"]) == (0, [1, 2, 3, 4])
    assert re.search(rf"Z +INFO Model: {REPO} on the Hub", done.stderr)
    assert not set(weights) & set(hub.downloads)


def test_inspect_names_a_damaged_file_on_the_hub(hub, env, files, weights):
    hub.publish(REPO, files | {weights[0]: b"cut"})
    done = run_tool("inspect", REPO, "--json", env=env)
    assert done.returncode == 1
    assert f"{weights[0]} of {REPO} is damaged" in json.loads(done.stdout)["problem"]


def test_quantize_takes_the_licence_and_every_tokenizer_file_from_the_hub(hub, env, files, tmp_path):
    companions = {name: name.encode() for name in ("LICENSE", "tokenizer.model", "merges.txt", "modeling.py")}
    hub.publish(REPO, files | companions | {"pytorch_model.bin": b"weights"})
    done = run_tool("quantize", REPO, tmp_path / "out", "--scheme=fp8-block", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {name: (tmp_path / "out" / name).read_bytes() for name in companions} == companions
    assert "pytorch_model.bin" not in hub.downloads
