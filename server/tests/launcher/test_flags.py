import os
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
from typer.testing import CliRunner

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.launcher import cli, launch
from text_generation_server.launcher.commands import router_command, shard_command
from text_generation_server.launcher.variables import drop_service_links
from text_generation_server.logs import configure_logging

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
}
COMMAND_LINE = [f"--{name}={value}" for name, value in FLAGS.items()]


@pytest.fixture
def invoke(monkeypatch):
    """Runs the command up to the point where it would start, so that nothing is bound or downloaded."""
    monkeypatch.setattr(os, "environ", {})
    configure_logging()

    def invoke(*arguments, **env):
        launched = []
        monkeypatch.setattr(launch, "launch", launched.append)
        os.environ.update(env)
        drop_service_links()
        result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
        os.environ.clear()
        assert bool(launched) == (result.exit_code == 0)
        return launched[0] if launched else None, result.output

    return invoke


def test_defaults(invoke):
    settings, _ = invoke("--model-id", "m")
    assert (settings.host, settings.port) == (ip_address("0.0.0.0"), 3000)
    assert (settings.num_shard, settings.max_batch_prefill_tokens, settings.max_concurrent_requests) == (1, 1024, 128)
    assert (settings.quantize, settings.dtype, settings.backend) == (None, None, "auto")


def test_each_tgi_flag_has_tgis_variable(invoke):
    from_flags, _ = invoke(*COMMAND_LINE)
    from_variables, _ = invoke(**{name.upper().replace("-", "_"): value for name, value in FLAGS.items()})
    assert from_flags is not None
    assert from_variables == from_flags


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(invoke):
    settings, _ = invoke("-p", "81", MODEL_ID="m", PORT="80", QUANTIZE="", MAX_INPUT_TOKENS="")
    assert (settings.port, settings.quantize, settings.max_input_tokens) == (81, None, None)


def test_flags_reach_the_children(invoke):
    settings, _ = invoke(*COMMAND_LINE, "--backend", "reference", "--device", "cuda:1")
    checkpoint = Checkpoint("-odd name", Path("/models/m"), {}, "abc")
    shared = {"--max-total-tokens=200", "--max-batch-prefill-tokens=50", "--max-concurrent-requests=7"}
    assert set(shard_command(settings, checkpoint, Path("/s-1"))) >= shared | {
        *("/models/m", "--uds-path=/s-1", "--quantize=fp8", "--dtype=float16", "--backend=reference"),
        *("--device=cuda:1", "--max-batch-total-tokens=400"),
    }
    assert set(router_command(settings, checkpoint, [Path("/s-0"), Path("/s-1")])[1:]) == shared | {
        *("--model-id=-odd name", "--model-path=/models/m", "--model-sha=abc", "--hostname=127.0.0.2", "--port=8080"),
        *("--max-input-tokens=100", "--speculate=3", "--shard-address=unix:/s-0", "--shard-address=unix:/s-1"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--quantize bitsandbytes-nf4", "'bitsandbytes-nf4' is not built"),
        ("--quantize fp9", "'fp9' is unknown"),
        ("--backend triton", "'triton' is not built"),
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
        ("--lora-adapters x", "--lora-adapters"),
    ],
)
def test_refused_at_once(invoke, arguments, message):
    settings, output = invoke("--model-id", "m", *arguments.split())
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


def test_service_links_are_ignored_with_a_warning(invoke, capsys):
    settings, _ = invoke(MODEL_ID="m", MASTER_PORT="tcp://127.0.0.1:6379")
    assert settings.master_port is None
    assert "Ignoring MASTER_PORT" in capsys.readouterr().out


def test_an_api_key_is_refused_rather_than_serving_without_it(invoke):
    settings, output = invoke(MODEL_ID="m", API_KEY="hunter2")
    assert settings is None
    assert "API_KEY" in output
    assert "hunter2" not in output


def test_other_tgi_variables_are_named_as_having_no_effect(invoke):
    settings, output = invoke(MODEL_ID="m", TRUST_REMOTE_CODE="true")
    assert settings is not None
    assert "without effect in this version: TRUST_REMOTE_CODE" in output


@pytest.mark.parametrize(("module", "heavy"), [("cli", "huggingface_hub"), ("launch", "torch")])
def test_imports_stay_light(module, heavy):
    code = f"import sys, text_generation_server.launcher.{module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
