"""Tests that `run.py` keeps to its deadline, and loses no stage's output to another's failure."""

import os
import subprocess

import pytest
from gpu.stages import Stage, run_stages

# Only a hang should reach this.
AMPLE_SECONDS = 3600


def shell(script: str) -> list[str]:
    return ["sh", "-c", script]


def test_a_failure_keeps_no_other_command_from_running(capfd: pytest.CaptureFixture[str]) -> None:
    stages = [Stage("A", [shell("echo one"), shell("echo two; exit 1")], 1), Stage("B", [shell("echo three")], 1)]
    assert not run_stages(stages, AMPLE_SECONDS)
    output = capfd.readouterr().out
    assert output.startswith("\n== A\none\ntwo\n\n== B\nthree\n\n== Summary\nA: FAILED")
    assert "B: passed" in output


def test_only_a_required_stage_can_fail_the_run() -> None:
    assert run_stages([Stage("A", [["false"]], 1, is_required=False), Stage("B", [["true"]], 1)], AMPLE_SECONDS)


def test_a_stage_that_hangs_is_stopped_with_its_workers(
    capfd: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("gpu.stages._SECONDS_TO_STOP", 0.1)
    read_end, write_end = os.pipe()
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: popen(*args, **kwargs, pass_fds=[write_end]))
    # A shell's background job ignores interrupts.
    stages = [Stage("A", [shell("sleep 7200 & wait")], 0.2), Stage("B", [["true"]], AMPLE_SECONDS)]
    assert not run_stages(stages, AMPLE_SECONDS)
    output = capfd.readouterr().out
    assert "A: RAN OUT OF TIME" in output
    assert "B: passed" in output
    # The pipe ends only once every process that inherited it has.
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        assert pipe.read() == ""
