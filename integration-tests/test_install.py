"""Installing from a wheel or a git URL gives all three commands, and they serve with no checkout and no PATH."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from serving import serve
from text_generation_server.shard import shard_pb2
from tiny_models import write_deepseek

ROOT = Path(__file__).parents[1]
DEPENDENCIES = [
    Requirement(line) for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
]


def run(*command, cwd=None):
    # With the checkout's target folder and interpreter, cargo compiles only our own crates again.
    env = {"CARGO_TARGET_DIR": str(ROOT / "target"), "PYO3_PYTHON": sys.executable} | dict(os.environ)
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def source(tmp_path):
    """A fresh git repository that holds a snapshot of the working tree."""
    source = tmp_path / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Snapshot", cwd=source)
    yield source
    # Cargo compares file times, so it could mistake the snapshot's build for a build of later edits to the checkout.
    run("cargo", "clean", "--release", "-p", "text-generation-router", "-p", "text-generation-kernels", cwd=ROOT)


def as_wheel(source):
    # `build` makes the sdist, and the wheel from that, so this covers both.
    run(sys.executable, "-m", "build", source)
    [wheel] = source.glob("dist/benthic-*-cp311-abi3-*.whl")
    return wheel


def as_git_url(source):
    return f"git+{source.as_uri()}"


def link_dependencies(requirements, site_packages, extras=frozenset()):
    """Symlinks the declared dependencies only, so that torch is not downloaded and an undeclared import fails."""
    for requirement in requirements:
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            continue
        installed = metadata.distribution(requirement.name)
        entries = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
        unlinked = [entry for entry in entries if not (site_packages / entry).is_symlink()]
        for entry in unlinked:
            (site_packages / entry).symlink_to(installed.locate_file(entry))
        if unlinked or requirement.extras:
            link_dependencies(map(Requirement, installed.requires or []), site_packages, requirement.extras)


@pytest.mark.install
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installs_and_serves(package, source, tmp_path):
    environment = tmp_path / "environment"
    commands = environment / "bin"
    venv.create(environment, symlinks=True)
    link_dependencies(DEPENDENCIES, next(environment.glob("lib/python*/site-packages")))
    run(sys.executable, "-m", "pip", "--python", commands / "python", "install", package(source))
    shutil.rmtree(source)

    assert list(environment.glob("lib/python*/site-packages/text_generation_kernels/_native.abi3.so"))
    for name in ["launcher", "router", "server"]:
        assert "Usage" in run(commands / f"text-generation-{name}", "--help")
    model = write_deepseek(tmp_path / "model")
    options = {"launcher": commands / "text-generation-launcher", "cwd": tmp_path, "env": {"PATH": os.defpath}}
    with serve(model, "--quantize", "fp8", "--backend", "cpu", **options) as server:
        request = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60).json()
        programs = {Path(child.cmdline()[0]) for child in server.children()}
    assert reply["usage"]["completion_tokens"] == 3
    assert commands / "text-generation-router" in programs


def test_the_oldest_protobuf_allowed_accepts_the_generated_code():
    generator = re.search(r"Protobuf Python Version: (\S+)", Path(shard_pb2.__file__).read_text())[1]
    [protobuf] = [requirement for requirement in DEPENDENCIES if requirement.name == "protobuf"]
    assert str(protobuf.specifier) == f">={generator}"
