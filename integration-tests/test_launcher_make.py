"""Tests `make run` in a skeleton of the checkout, whose tools are stubs that print their arguments."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MAKE = shutil.which("make")
SOURCES = [
    "Cargo.lock",
    "pyproject.toml",
    "setup.py",
    "proto/a.proto",
    "router/src/a.rs",
    "kernels/cpu/src/isa/a.rs",
    "server/text_generation_server/launcher/args/router_defaults.json",
]
OTHER_FILES = ["router/tests/a.rs", "server/text_generation_server/shard/shard_pb2.py"]
TOOLS = {
    "tools/cargo": "echo cargo 1.100.0",
    "tools/cc": "",
    "tools/python3": "",
    ".venv/bin/python": 'echo "$@"',
    ".venv/bin/text-generation-launcher": r'printf "%s\n" "$@"',
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    for name in ["Makefile", "Cargo.toml"]:
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    for name in SOURCES + OTHER_FILES:
        write(tmp_path / name)
    for name, script in TOOLS.items():
        write(tmp_path / name, f"#!/bin/sh\n{script}\n")
    return tmp_path


def make_run(checkout, *variables):
    env = {"PATH": f"{checkout / 'tools'}:{os.defpath}", "HOME": str(checkout)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([MAKE, "run", *variables], cwd=checkout, env=env, **options).stdout


def test_the_default_is_a_small_model_on_loopback(checkout):
    expected = "--model-id=HuggingFaceTB/SmolLM2-135M-Instruct --quantize fp8 --hostname 127.0.0.1 --port=3000"
    assert make_run(checkout).splitlines()[-6:] == expected.split()


def test_model_and_port_arrive_as_typed(checkout):
    model = """my "best" model's $HOME $(shell echo x) `echo y`; #é"""
    arguments = make_run(checkout, f"MODEL={model}", "PORT=8080").splitlines()
    assert f"--model-id={model}" in arguments
    assert "--port=8080" in arguments


@pytest.mark.parametrize("changed", SOURCES + OTHER_FILES[:1])
def test_only_a_change_to_what_is_compiled_rebuilds(checkout, changed):
    assert "--editable" in make_run(checkout)
    assert "--editable" not in make_run(checkout)
    later = (checkout / ".venv/.installed").stat().st_mtime + 2
    os.utime(checkout / changed, (later, later))
    assert ("--editable" in make_run(checkout)) == (changed in SOURCES)


@pytest.mark.parametrize(
    ("tool", "script", "message"),
    [
        ("cargo", "echo cargo 1.9.0", "or newer, and found 1.9.0"),
        ("cargo", "exit 127", "or newer, and found none"),
        ("python3", "exit 1", "needs Python 3.11 or newer"),
    ],
)
def test_a_missing_or_old_toolchain_is_named(checkout, tool, script, message):
    write(checkout / "tools" / tool, f"#!/bin/sh\n{script}\n")
    output = make_run(checkout)
    assert message in output
    assert "--editable" not in output
