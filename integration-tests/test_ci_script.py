"""`.ci/run` refuses to start without the reference files, which `make test` would silently skip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci/run"
REFERENCE_FOLDERS = ["shared/reference", "shared/checkpoints", "shared/gguf"]


def run_script(parent: Path, folders: list[str]) -> subprocess.CompletedProcess[str]:
    """Runs a copy of the script in a clone beside `folders`. A stub of apt-get stops it before it installs anything."""
    script = parent / "clone/.ci/run"
    script.parent.mkdir(parents=True)
    shutil.copy(SCRIPT, script)
    for folder in folders:
        (parent / folder).mkdir(parents=True)

    stub = parent / "tools/apt-get"
    stub.parent.mkdir()
    stub.write_text("#!/bin/sh\necho apt-get was called\nexit 1\n")
    stub.chmod(0o755)
    return subprocess.run([script], env={"PATH": f"{stub.parent}:{os.defpath}"}, capture_output=True, text=True)


@pytest.mark.parametrize("folders", [[], ["shared"], REFERENCE_FOLDERS[1:], REFERENCE_FOLDERS[:-1]], ids=str)
def test_missing_reference_files_fail_the_run_before_anything_is_installed(tmp_path: Path, folders: list[str]) -> None:
    result = run_script(tmp_path, folders)
    assert result.returncode == 1
    assert "The reference files are missing" in result.stderr
    assert "../shared" in result.stderr
    assert result.stdout == ""


def test_the_run_goes_on_when_the_reference_files_are_there(tmp_path: Path) -> None:
    result = run_script(tmp_path, REFERENCE_FOLDERS)
    assert (result.stdout, result.stderr) == ("apt-get was called\n", "")
