"""The launcher's flags and variables, from the command line to the commands of the router and the shards."""

import json
import subprocess
import sys
from importlib import metadata
from ipaddress import ip_address
from pathlib import Path

import pytest
from typer.testing import CliRunner

from scripted_shard import ROUTER
from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.resolve import SHORT_NAMES
from text_generation_server.launcher import cli
from text_generation_server.launcher.args.declare import flag_name, flag_specs
from text_generation_server.launcher.args.flags import Flags
from text_generation_server.launcher.args.tgi_compat import TgiFlags
from text_generation_server.launcher.args.vllm_compat import VllmFlags
from text_generation_server.launcher.commands import (
    router_command,
    router_env,
    shard_command,
    tokenizer_check_command,
)
from text_generation_server.shard.settings import ShardConfig

FLAGS = {
    "model-id": "owner/name",
    "revision": "refs/pr/3",
    "quantize": "fp8",
    "dtype": "float16",
    "hostname": "127.0.0.2",
    "port": "8080",
    "max-input-tokens": "100",
    "max-total-tokens": "200",
    "max-batch-prefill-tokens": "50",
    "max-batch-total-tokens": "400",
    "max-concurrent-requests": "7",
    "speculate": "3",
    "num-shard": "2",
    "master-addr": "127.0.0.3",
    "master-port": "29501",
    "shard-uds-path": "/run/shards",
    "sharded": "true",
    "api-key": "hunter2",
    "huggingface-hub-cache": "/cache",
    "weights-cache-override": "/weights",
    "nnodes": "2",
    "master-secret": "hunter3",
    "node-rank": "1",
}
FOR_THE_SHARDS = {
    "kv-cache-dtype": "fp8_e4m3fn",
    "cuda-graphs": "1,2,8",
    "cuda-memory-fraction": "0.5",
    "expert-parallel": "true",
    "expert-cache-size": "300MB",
}
FOR_THE_CHECK = {
    "tokenizer-config-path": "/config.json",
    "chat-template": "/template.jinja",
    "api-key-file": "/keys",
    "tls-cert": "/tls.crt",
    "tls-key": "/tls.key",
    "override-generation-config": '{"temperature": 1, "top_p": null}',
}
FOR_THE_ROUTER = FOR_THE_CHECK | {
    "validation-workers": "3",
    "max-best-of": "4",
    "max-stop-sequences": "0",
    "max-top-n-tokens": "6",
    "max-client-batch-size": "9",
    "max-batch-size": "5",
    "payload-limit": "1000",
    "cors-allow-origin": "https://a.example",
    "allowed-host": "proxy.example",
    "read-timeout": "5",
    "idle-timeout": "6",
    "served-model-name": "ours",
    "otlp-endpoint": "http://collector:4317",
    "otlp-service-name": "our-router",
}
SWITCHES = ["enable-prefill-logprobs", "disable-grammar-support", "allow-control-tokens", "json-output"]
IGNORED = {
    "waiting-served-ratio": "0.3",
    "max-waiting-tokens": "20",
    "prometheus-port": "9000",
    "watermark-gamma": "0.5",
    "watermark-delta": "2.0",
    "ngrok-authtoken": "hunter2",
    "ngrok-edge": "edge",
    "usage-stats": "off",
    "trust-remote-code": "true",
    "disable-custom-kernels": "true",
}
EVERY_FLAG = FLAGS | FOR_THE_SHARDS | FOR_THE_ROUTER | dict.fromkeys(SWITCHES, "true")
CHECKPOINT = Checkpoint("-odd name", Path("/models/m"), {}, "abc")


def as_flags(values):
    return [
        f"--{name}" if value == "true" and name != "sharded" else f"--{name}={value}" for name, value in values.items()
    ]


def as_variables(values):
    return {name.upper().replace("-", "_"): value for name, value in values.items()}


def config_in(command):
    [config] = [word.removeprefix("--config=") for word in command if word.startswith("--config=")]
    return ShardConfig.from_json(config)


def test_defaults(invoke):
    settings, _ = invoke("--model-id", "m")
    assert (settings.bind_address, settings.port) == (ip_address("127.0.0.1"), 3000)
    assert (settings.world_size, settings.max_batch_prefill_tokens, settings.max_concurrent_requests) == (1, None, 128)
    assert (settings.quantize, settings.dtype, settings.backend) == (None, None, "auto")


def test_each_tgi_flag_has_tgis_variable(invoke):
    from_flags, flags_output = invoke(*as_flags(EVERY_FLAG | IGNORED))
    from_variables, variables_output = invoke(**as_variables(EVERY_FLAG | IGNORED))
    assert from_flags is not None
    assert from_variables == from_flags
    assert variables_output.count("has no effect") == flags_output.count("has no effect") == len(IGNORED)


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(invoke):
    settings, _ = invoke("-p", "81", MODEL_ID="m", PORT="80", QUANTIZE="", MAX_INPUT_TOKENS="")
    assert (settings.port, settings.quantize, settings.max_input_tokens) == (81, None, None)


def test_flags_reach_the_shards(invoke):
    settings, _ = invoke(*as_flags(EVERY_FLAG), "--backend", "triton", "--device", "cuda:1")
    command = shard_command(settings, CHECKPOINT, Path("/s-1"), None)
    assert set(command) >= {"/models/m", "--uds-path=/s-1", "--json-output"}
    assert config_in(command) == ShardConfig(
        max_batch_prefill_tokens=50,
        max_concurrent_requests=7,
        max_batch_total_tokens=400,
        max_total_tokens=200,
        max_prompt_tokens=100,
        speculate=3,
        quantize="fp8",
        dtype="float16",
        backend="triton",
        device="cuda:1",
        kv_cache_dtype="fp8_e4m3fn",
        cuda_graphs=(1, 2, 8),
        cuda_memory_fraction=0.5,
        expert_parallel=True,
        expert_cache_size=300_000_000,
    )


def test_the_prefix_caches_folder_reaches_the_shards_as_a_path(invoke):
    settings, _ = invoke(MODEL_ID="m", HOME="/home/me", PREFIX_CACHE_DIR="~/kv", PREFIX_CACHE_SIZE="2GiB")
    command = shard_command(settings, CHECKPOINT, Path("/s"), None, "abc")
    assert config_in(command) == ShardConfig(prefix_cache_dir=Path("/home/me/kv"), prefix_cache_size=2 << 30)
    assert "--checkpoint-digest=abc" in command


def test_with_no_flags_the_shards_get_the_default_config(invoke):
    settings, _ = invoke(MODEL_ID="m")
    assert config_in(shard_command(settings, CHECKPOINT, Path("/s"), None)) == ShardConfig()


def test_flags_reach_the_router(invoke):
    settings, _ = invoke(*as_flags(EVERY_FLAG), "--backend", "triton", "--device", "cuda:1", PREFIX_CACHING="0")
    assert set(router_command(settings, CHECKPOINT, ["unix:/s-0", "unix:/s-1"])[1:]) == {
        "--model-id=-odd name",
        "--model-path=/models/m",
        "--model-sha=abc",
        "--hostname=127.0.0.2",
        "--port=8080",
        "--max-input-tokens=100",
        "--max-total-tokens=200",
        "--max-batch-prefill-tokens=50",
        "--max-concurrent-requests=7",
        "--speculate=3",
        "--shard-address=unix:/s-0",
        "--shard-address=unix:/s-1",
        "--graceful-termination-timeout=90",
        "--no-prefix-caching",
        *as_flags(FOR_THE_ROUTER),
        *(f"--{name}" for name in SWITCHES),
    }
    assert set(tokenizer_check_command(settings, CHECKPOINT)) >= set(as_flags(FOR_THE_CHECK))


def test_the_router_knows_every_flag_that_is_forwarded_to_it():
    router_help = subprocess.run([ROUTER, "--help"], capture_output=True, text=True, check=True).stdout
    forwarded = {flag_name(name) for name, spec in flag_specs(Flags).items() if spec.to_router}
    assert forwarded <= set(router_help.split())


def test_the_router_keeps_its_own_defaults(invoke):
    settings, _ = invoke(MODEL_ID="m", PREFIX_CACHING="true", JSON_OUTPUT="false", NGROK="false")
    given = {word.partition("=")[0].removeprefix("--") for word in router_command(settings, CHECKPOINT, [])}
    assert not given & {*FOR_THE_ROUTER, *SWITCHES, "no-prefix-caching"}


def test_the_router_gets_a_name_in_utf_8(invoke):
    settings, _ = invoke(MODEL_ID="m")
    checkpoint = Checkpoint("caf\udce9 é.gguf", CHECKPOINT.folder, {})
    assert "--model-id=caf? é.gguf" in router_command(settings, checkpoint, [])


def test_older_and_other_spellings(invoke):
    origins = ["--cors-allow-origin", "http://a,http://b", "--cors-allow-origin=http://c"]
    settings, _ = invoke(*origins, "-g", "0", MODEL_ID="m", MAX_INPUT_LENGTH="5", REQUEST_LOGPROBS="1", CUDA_GRAPHS="0")
    assert set(router_command(settings, CHECKPOINT, [])) >= {
        "--max-input-tokens=5",
        "--enable-prefill-logprobs",
        *(f"--cors-allow-origin=http://{host}" for host in "abc"),
    }
    assert config_in(shard_command(settings, CHECKPOINT, Path("/s"), None)).cuda_graphs == ()
    assert settings.graceful_termination_timeout == 0


def test_service_links_are_ignored_with_a_warning_in_the_logs_format(invoke):
    links = dict.fromkeys(["PORT", "MASTER_PORT", "PROMETHEUS_PORT"], "tcp://127.0.0.1:6379")
    settings, output = invoke("--json-output", MODEL_ID="m", **links)
    assert (settings.port, settings.master_port) == (3000, None)
    warnings = [line["message"] for line in map(json.loads, output.splitlines()) if line["level"] == "WARN"]
    assert [message.partition("=")[0] for message in warnings] == [f"Ignoring {name}" for name in links]


def test_the_key_reaches_the_router_in_a_variable_alone(invoke):
    settings, output = invoke(MODEL_ID="m", API_KEY="hunter2\n", LOG_LEVEL="debug")
    assert router_env(settings)["API_KEY"] == "hunter2"
    commands = router_command(settings, CHECKPOINT, []), shard_command(settings, CHECKPOINT, Path("/s"), None)
    assert "hunter2" not in f"{output} {settings} {commands}"
    assert "hunter" not in invoke(MODEL_ID="m", API_KEY="hunter\n2")[1]


def test_the_router_has_one_malloc_arena_unless_the_operator_chose(invoke, monkeypatch):
    settings, _ = invoke(MODEL_ID="m")
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert router_env(settings)["MALLOC_ARENA_MAX"] == "1"
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    assert router_env(settings)["MALLOC_ARENA_MAX"] == "8"


def test_each_option_without_effect_is_named_once(invoke):
    others = {"ATTENTION": "paged", "PREFILL_CHUNKING": "0", "USE_FLASH_ATTENTION": "1"}
    settings, output = invoke(*as_flags(IGNORED), MODEL_ID="m", **others)
    assert settings is not None
    named = [line.partition("launcher: ")[2].split()[0] for line in output.splitlines() if "has no effect" in line]
    assert sorted(named) == sorted([*others, *(f"--{name}" for name in IGNORED)])
    assert "hunter2" not in output


def test_help_begins_with_what_matters_and_shows_no_secret():
    output = CliRunner().invoke(cli.build_app(), ["--help"], env={"API_KEY": "hunter2"}).output
    assert output.index("Main options:") < output.index("--model-id") < output.index("--max-total-tokens")
    assert output.index("have no effect:") < output.index("--usage-stats") < output.index("are refused:")
    assert "hunter2" not in output


@pytest.mark.parametrize("name", ["launcher", "server", "router"])
def test_every_command_prints_its_version(name):
    command = Path(ROUTER).with_name(f"text-generation-{name}")
    output = subprocess.run([command, "--version"], capture_output=True, text=True, check=True).stdout
    assert output == f"{command.name} {metadata.version('benthic')}\n"


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/launcher.md").read_text()
    flags = [flag_name(name) for name in flag_specs(Flags) | flag_specs(TgiFlags) | flag_specs(VllmFlags)]
    assert [flag for flag in flags if f"`{flag}`" not in manual] == []


@pytest.mark.parametrize(("module", "heavy"), [("cli", "huggingface_hub"), ("launch", "torch")])
def test_imports_stay_light(module, heavy):
    code = f"import sys, text_generation_server.launcher.{module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_help_lists_every_short_name():
    """The help spells them out, because importing them would make --help wait for the Hub client."""
    words = CliRunner().invoke(cli.build_app(), ["--help"], terminal_width=1000).output.replace(",", " ")
    assert set(SHORT_NAMES) <= {word.strip("()") for word in words.split()}
