"""`text-generation-server quantize` as a real process, and what it leaves when it is stopped."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from api_client import http_client
from fake_hub import fake_hub
from serving import LAUNCHER, TIMEOUT, serve
from tiny_models import write_deepseek

SERVER = LAUNCHER.with_name("text-generation-server")
EARLIER_CONFIG = '{"model_type": "llama"}'
PAUSED = "Paused after the first job"
# This runs the command with a progress bar whose first update never returns. The main thread then waits with a weights
# file open and the other jobs under way, so a signal is certain to arrive before the conversion ends.
PAUSING_SERVER = f"""
import time, tqdm
from text_generation_server.cli import main

def pause(*_):
    print({PAUSED!r}, flush=True)
    while True:
        time.sleep(0.01)

tqdm.tqdm.update = pause
main()
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A checkpoint with enough experts that its weights file outgrows a limit of 1 MB."""
    return write_deepseek(tmp_path_factory.mktemp("source"), hidden_size=160, n_routed_experts=64)


@pytest.fixture
def out(tmp_path):
    """An output folder from an earlier run, with nothing else in its parent folder."""
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text(EARLIER_CONFIG)
    return tmp_path / "out"


def start(*arguments, pause=False, **options):
    program = [sys.executable, "-c", PAUSING_SERVER] if pause else [SERVER]
    command = [*program, "quantize", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    output, _ = process.communicate(timeout=TIMEOUT)
    assert "Traceback" not in output
    return process.returncode, output


def assert_untouched(out):
    assert [path.name for path in out.parent.rglob("*")] == ["out", "config.json"]
    assert (out / "config.json").read_text() == EARLIER_CONFIG


def stop_half_way(process, out, number):
    while PAUSED not in process.stdout.readline():
        assert process.poll() is None
    assert any(out.parent.glob(".out.partial/*.safetensors"))
    process.send_signal(number)
    assert finish(process)[0] != 0


def test_from_the_hub_to_a_checkpoint_that_serves(source, tmp_path):
    with fake_hub() as hub:
        hub.publish("deepseek-ai/DeepSeek-V2-Lite-Chat", {file.name: file.read_bytes() for file in source.iterdir()})
        env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "cache"}
        flags = ["--scheme=fp8-block", "--format=compressed-tensors", "--activations=token", "--ignore=lm_head"]
        status, output = finish(start("deepseek-v2-lite", tmp_path / "new/out", *flags, env=env))
    assert status == 0
    assert all(words in output for words in ["100% done", "Size: ", "The worst layers:"])
    with serve(tmp_path / "new/out", "--quantize", "compressed-tensors") as server:
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        assert http_client(server).post("/v1/chat/completions", json=request).json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_everything_as_it_was(source, out, number):
    stop_half_way(start(source, out, "--scheme=nvfp4", "--overwrite", pause=True), out, number)
    assert_untouched(out)


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(source, tmp_path):
    out = tmp_path / "out"
    stop_half_way(start(source, out, "--scheme=nvfp4", pause=True), out, signal.SIGKILL)
    assert not out.exists()
    assert not any(tmp_path.rglob("config.json"))
    assert finish(start(source, out, "--scheme=int4"))[0] == 0
    assert list(tmp_path.iterdir()) == [out]


def test_a_write_that_fails_keeps_the_earlier_output(source, out):
    process = start(source, out, "--scheme=int8", "--overwrite")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
    status, output = finish(process)
    assert status == 1
    assert f"{out} was not written: File too large" in output
    assert_untouched(out)


def test_an_existing_folder_and_the_source_are_refused(source, out):
    for arguments, message in [((out,), "already exists"), ((source, "--overwrite"), "overwrite the source")]:
        status, output = finish(start(source, *arguments, "--scheme=int8"))
        assert status == 1
        assert message in output
    assert_untouched(out)


def test_overwrite_is_refused_before_any_work_if_it_would_lose_a_file(source, out):
    (out / "sub").mkdir()
    (out / "sub/thesis.tex").write_text("Chapter 1")
    status, output = finish(start(source, out, "--scheme=int8", "--overwrite"))
    assert (status, "sub/thesis.tex" in output, "Quantising" in output) == (1, True, False)
    assert (out / "sub/thesis.tex").read_text() == "Chapter 1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--help"], "--overwrite"), (["a", "b", "--scheme=int4", "--format=native"], "has no --format native")],
)
def test_help_and_wrong_flags_do_not_wait_for_torch(arguments, message):
    command = [sys.executable, "-X", "importtime", SERVER, "quantize", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert message in result.stdout
    assert "torch" not in result.stderr
