import json
import os
import subprocess
import sys
from dataclasses import fields
from ipaddress import ip_address
from pathlib import Path

import pytest
from typer.testing import CliRunner

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher import cli, launch
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.secrets import split_secrets
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.commands import (
    router_command,
    router_variables,
    shard_command,
    tokenizer_check_command,
)
from text_generation_server.system import gpus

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
}
FOR_THE_CHECK = {
    "tokenizer-config-path": "/config.json",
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


@pytest.fixture
def invoke(monkeypatch):
    """Runs the command up to the point where it would start, so that nothing is bound or downloaded."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpus, "ask_driver", lambda _: [])
    monkeypatch.setattr(gpus, "_amd_architectures", lambda _: [])

    def invoke(*arguments, **env):
        launched = []
        monkeypatch.setattr(launch, "launch", launched.append)
        os.environ.clear()
        os.environ.update(env)
        result = CliRunner().invoke(cli.build_app(), arguments, catch_exceptions=False)
        assert bool(launched) == (result.exit_code == 0)
        return launched[0] if launched else None, result.output

    return invoke


def test_defaults(invoke):
    settings, _ = invoke("--model-id", "m")
    assert (settings.host, settings.port) == (ip_address("127.0.0.1"), 3000)
    assert (settings.world_size, settings.max_batch_prefill_tokens, settings.max_concurrent_requests) == (1, 1024, 128)
    assert (settings.quantize, settings.dtype, settings.backend) == (None, None, "auto")


def test_each_tgi_flag_has_tgis_variable(invoke):
    from_flags, _ = invoke(*as_flags(EVERY_FLAG | IGNORED))
    from_variables, _ = invoke(**as_variables(EVERY_FLAG | IGNORED))
    assert from_flags is not None
    assert from_variables == from_flags


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(invoke):
    settings, _ = invoke("-p", "81", MODEL_ID="m", PORT="80", QUANTIZE="", MAX_INPUT_TOKENS="")
    assert (settings.port, settings.quantize, settings.max_input_tokens) == (81, None, None)


@pytest.mark.parametrize("name", ["API_KEY", "API_KEY_FILE", "TLS_CERT", "TLS_KEY", "MASTER_SECRET"])
@pytest.mark.parametrize("value", ["", "\n"])
def test_but_an_empty_credential_is_refused(invoke, name, value):
    settings, output = invoke(MODEL_ID="m", **{name: value})
    assert settings is None
    assert name in output


def test_secrets_are_moved_from_the_command_line_to_variables():
    arguments = ["--api-key", "a=b", "--port", "80", "--master-secret=c", "--api-key-file", "keys"]
    others, variables = split_secrets(arguments)
    assert (others, variables) == (["--port", "80", "--api-key-file", "keys"], {"API_KEY": "a=b", "MASTER_SECRET": "c"})


def test_flags_reach_the_children(invoke):
    settings, _ = invoke(*as_flags(EVERY_FLAG), "--backend", "triton", "--device", "cuda:1", PREFIX_CACHING="0")
    shared = {"--max-total-tokens=200", "--max-batch-prefill-tokens=50", "--max-concurrent-requests=7", "--json-output"}
    assert set(shard_command(settings, CHECKPOINT, Path("/s-1"), None)) >= shared | {
        *("/models/m", "--uds-path=/s-1", "--quantize=fp8", "--dtype=float16", "--backend=triton"),
        *("--device=cuda:1", "--max-batch-total-tokens=400", "--speculate=3", *as_flags(FOR_THE_SHARDS)),
    }
    assert set(router_command(settings, CHECKPOINT, ["unix:/s-0", "unix:/s-1"])[1:]) == shared | {
        *("--model-id=-odd name", "--model-path=/models/m", "--model-sha=abc", "--hostname=127.0.0.2", "--port=8080"),
        *("--max-input-tokens=100", "--speculate=3", "--shard-address=unix:/s-0", "--shard-address=unix:/s-1"),
        "--graceful-termination-timeout=90",
        *(*as_flags(FOR_THE_ROUTER), *(f"--{name}" for name in SWITCHES), "--no-prefix-caching"),
    }
    assert set(tokenizer_check_command(settings, CHECKPOINT)) >= set(as_flags(FOR_THE_CHECK))


def test_the_router_keeps_its_own_defaults(invoke):
    settings, _ = invoke(MODEL_ID="m", PREFIX_CACHING="true", JSON_OUTPUT="false", NGROK="false")
    given = {word.partition("=")[0].removeprefix("--") for word in router_command(settings, CHECKPOINT, [])}
    assert not given & {*FOR_THE_ROUTER, *SWITCHES, "no-prefix-caching"}


def test_older_and_other_spellings(invoke):
    origins = ["--cors-allow-origin", "http://a,http://b", "--cors-allow-origin=http://c"]
    settings, _ = invoke(*origins, "-g", "0", MODEL_ID="m", MAX_INPUT_LENGTH="5", REQUEST_LOGPROBS="1", CUDA_GRAPHS="0")
    assert set(router_command(settings, CHECKPOINT, [])) >= {
        *("--max-input-tokens=5", "--enable-prefill-logprobs"),
        *(f"--cors-allow-origin=http://{host}" for host in "abc"),
    }
    assert "--cuda-graphs=0" in shard_command(settings, CHECKPOINT, Path("/s"), None)
    assert settings.graceful_termination_timeout == 0


@pytest.mark.parametrize(
    ("arguments", "env", "shards"),
    [
        ("", {"CUDA_VISIBLE_DEVICES": "0,2, 3", "NVIDIA_VISIBLE_DEVICES": "0"}, 3),
        ("", {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 1),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1,-1,2"}, 2),
        ("--sharded true", {"NVIDIA_VISIBLE_DEVICES": "GPU-8f2c,GPU-11aa"}, 2),
        ("", {"NVIDIA_VISIBLE_DEVICES": "all"}, 4),
        ("", {"NVIDIA_VISIBLE_DEVICES": "void"}, 4),
        ("", {"NVIDIA_VISIBLE_DEVICES": "none"}, 1),
        ("--device cuda", {}, 4),
        ("--sharded false", {}, 1),
        ("--sharded false --num-shard 2", {}, 2),
        ("--backend cpu", {}, 1),
        ("--device cpu", {}, 1),
        ("--device cuda:1", {}, 1),
        ("--nnodes 2 --master-addr a", {"MASTER_SECRET": "s"}, 8),
        ("--nnodes 2 --master-addr a --device cpu", {"MASTER_SECRET": "s"}, 2),
    ],
)
def test_shards_on_a_machine_with_four_gpus(invoke, monkeypatch, arguments, env, shards):
    monkeypatch.setattr(gpus, "ask_driver", lambda _: ["GPU-0", "GPU-1", "GPU-2", "GPU-3"])
    settings, _ = invoke(*arguments.split(), MODEL_ID="m", **env)
    assert settings.world_size == shards


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--quantize bitsandbytes-nf4", "'bitsandbytes-nf4' is not built"),
        ("--quantize fp9", "'fp9' is unknown"),
        ("--backend tpu", "--backend"),
        ("--kv-cache-dtype fp4", "--kv-cache-dtype"),
        ("--cuda-graphs 1,-2", "--cuda-graphs"),
        ("--cuda-memory-fraction 0", "--cuda-memory-fraction"),
        ("--cuda-memory-fraction nan", "--cuda-memory-fraction"),
        ("--cuda-memory-fraction half", "--cuda-memory-fraction"),
        ("--validation-workers 0", "--validation-workers"),
        ("--max-batch-size 0", "--max-batch-size"),
        ("--sharded", "--sharded"),
        ("--sharded true", "at least 2 visible GPUs"),
        ("--max-input-tokens 8 --max-input-length 8", "give only one"),
        ("--nnodes 2", "needs --master-addr"),
        ("--nnodes 2 --master-addr a", "needs MASTER_SECRET"),
        ("--api-key --json-output", "what follows it is another flag"),
        ("--node-rank 1", "must be below --nnodes"),
        ("--nnodes 2 --num-shard 3", "must be a multiple of --nnodes"),
        ("--nnodes 2 --master-addr a --port 29500", "both 29500"),
        ("--otlp-endpoint https://collector", "TLS is not built"),
        ("--api-key=", "--api-key (API_KEY) is empty"),
        ("--api-key-file=", "'--api-key-file'"),
        ("--tls-cert /tls.crt", "give both or neither"),
        ("--tls-key /tls.key", "give both or neither"),
        ("--read-timeout 0", "--read-timeout"),
        ("--dtype int8", "--dtype"),
        ("--backend cpu --device cuda:0", "use --backend reference"),
        ("--port 0", "--port"),
        ("--port 65536", "--port"),
        ("--num-shard 0", "--num-shard"),
        ("--max-concurrent-requests 0", "--max-concurrent-requests"),
        ("--max-batch-prefill-tokens -1", "--max-batch-prefill-tokens"),
        ("--speculate 33", "--speculate"),
        ("--max-total-tokens 1", "--max-total-tokens"),
        ("--max-total-tokens 4294967296", "--max-total-tokens"),
        ("--max-input-tokens 8 --max-total-tokens 8", "must be below --max-total-tokens (8)"),
        ("--max-input-tokens 8 --max-batch-total-tokens 8", "must be below --max-batch-total-tokens (8)"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "cannot exceed --max-batch-total-tokens (8)"),
        ("--num-shard 2 --master-port 3000", "both 3000"),
        ("--lora-adapters x", "--lora-adapters (LORA_ADAPTERS) is not supported"),
        ("--rope-scaling linear", "--rope-scaling (ROPE_SCALING) is not supported"),
        ("--rope-factor 2", "--rope-factor (ROPE_FACTOR) is not supported"),
        ("--ngrok", "--ngrok (NGROK) is not supported"),
    ],
)
def test_refused_at_once(invoke, arguments, message):
    settings, output = invoke("--model-id", "m", *arguments.split(), CUDA_VISIBLE_DEVICES="")
    assert settings is None
    assert message in output


@pytest.mark.parametrize(
    ("value", "meaning"), [("int4", "int4"), ("eetq", "int8"), ("compressed-tensors", "compressed-tensors")]
)
def test_quantize_values(invoke, value, meaning):
    settings, _ = invoke(MODEL_ID="m", QUANTIZE=value)
    assert settings.quantize == meaning


def test_limits_at_their_edges_are_accepted(invoke):
    settings, _ = invoke(MODEL_ID="m", MAX_INPUT_TOKENS="7", MAX_TOTAL_TOKENS="8", MAX_BATCH_TOTAL_TOKENS="8")
    assert (settings.max_input_tokens, settings.max_total_tokens, settings.max_batch_total_tokens) == (7, 8, 8)


def test_a_stale_cache_size_does_not_stop_a_gpu_server(invoke):
    settings, _ = invoke("--device=cuda", MODEL_ID="m", MAX_TOTAL_TOKENS="9", MAX_BATCH_TOTAL_TOKENS="8")
    assert settings is not None


def test_service_links_are_ignored_with_a_warning_in_the_logs_format(invoke):
    links = dict.fromkeys(["PORT", "MASTER_PORT", "PROMETHEUS_PORT"], "tcp://127.0.0.1:6379")
    settings, output = invoke("--json-output", MODEL_ID="m", **links)
    assert (settings.port, settings.master_port) == (3000, None)
    warnings = [line["message"] for line in map(json.loads, output.splitlines()) if line["level"] == "WARN"]
    assert [message.partition("=")[0] for message in warnings] == [f"Ignoring {name}" for name in links]


def test_the_key_reaches_the_router_in_a_variable_alone(invoke):
    settings, output = invoke(MODEL_ID="m", API_KEY="hunter2\n", LOG_LEVEL="debug")
    assert router_variables(settings)["API_KEY"] == "hunter2"
    commands = router_command(settings, CHECKPOINT, []), shard_command(settings, CHECKPOINT, Path("/s"), None)
    assert "hunter2" not in f"{output} {settings} {commands}"
    assert "hunter" not in invoke(MODEL_ID="m", API_KEY="hunter\n2")[1]


def test_the_router_has_one_malloc_arena_unless_the_operator_chose(invoke, monkeypatch):
    settings, _ = invoke(MODEL_ID="m")
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert router_variables(settings)["MALLOC_ARENA_MAX"] == "1"
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    assert router_variables(settings)["MALLOC_ARENA_MAX"] == "8"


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


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/launcher.md").read_text()
    assert [field.name for field in fields(Settings) if f"`{flag_name(field.name)}`" not in manual] == []


@pytest.mark.parametrize(("module", "heavy"), [("cli", "huggingface_hub"), ("launch", "torch")])
def test_imports_stay_light(module, heavy):
    code = f"import sys, text_generation_server.launcher.{module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
