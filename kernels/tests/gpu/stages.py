"""Running stages of commands one after another, within a deadline."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

# After an interrupt, pytest needs a moment to print what it has found.
_SECONDS_TO_STOP = 5


class Stage(NamedTuple):
    """Commands that run at the same time, within a share of the deadline."""

    name: str
    commands: Sequence[Sequence[str]]
    # The stage's time, relative to the other stages' shares. It also gets the time that earlier stages left.
    share: float
    is_required: bool = True


def run_stages(stages: Sequence[Stage], seconds: float) -> bool:
    """Returns True if all the required stages passed. One that fails or runs out of time does not stop the others."""
    deadline = time.monotonic()
    total_share = sum(stage.share for stage in stages)
    passed = True
    summary = []
    for stage in stages:
        print(f"\n== {stage.name}", flush=True)
        started = time.monotonic()
        deadline += seconds * stage.share / total_share
        outcome = _run(stage.commands, deadline)
        if stage.is_required and outcome != "passed":
            passed = False
        summary.append(f"{stage.name}: {outcome} after {time.monotonic() - started:.0f} s")
    print("\n== Summary", *summary, sep="\n", flush=True)
    return passed


def _run(commands: Sequence[Sequence[str]], deadline: float) -> str:
    """Runs a stage, and returns its outcome. Only the first command prints as it goes, so that no output is mixed."""
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands[1:]]
        processes = []
        for command, log in zip(commands, [None, *logs], strict=True):
            # In a group of its own, a command can be stopped together with its workers.
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, process_group=0)))
            stack.callback(_signal, processes[-1], signal.SIGKILL)
        if _wait(processes, deadline):
            outcome = "FAILED" if any(process.returncode for process in processes) else "passed"
        else:
            outcome = "RAN OUT OF TIME"
            for process in processes:
                _signal(process, signal.SIGINT)
            _wait(processes, time.monotonic() + _SECONDS_TO_STOP)
        for log in logs:
            log.seek(0)
            print(log.read(), end="", flush=True)
    return outcome


def _wait(processes: Sequence[subprocess.Popen[bytes]], deadline: float) -> bool:
    """Returns True if every process ended before the deadline."""
    try:
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def _signal(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
