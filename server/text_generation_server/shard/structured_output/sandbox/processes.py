"""The shard's side of the grammar processes. Every wait has a deadline, since any of them may be frozen."""

import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress

import psutil

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, Job, Reply, receive, send

# What one worker may allocate.
MOST_WORKER_BYTES = 256_000_000

_WORKER_MODULE = f"{__package__}.worker"
_SECONDS_TO_START = 30
# For a fork, and for a job beyond its share of a busy machine.
_SECONDS_TO_ANSWER = 5
_WORST_SLOWDOWN = 8


class WorkerLostError(Exception):
    """A process froze or was killed. That says nothing of the grammar."""


class ForkServer:
    """Its process starts when the first worker is needed, and again if it is lost."""

    def __init__(self, tokenizer_bytes: bytes) -> None:
        self._tokenizer_bytes = tokenizer_bytes
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._children: set[int] = set()
        self._tokenizer_error: str | None = None
        self._lock = threading.Lock()

    def fork(self) -> tuple[psutil.Process, socket.socket]:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            try:
                control = self._running[1] if self._running else self._start()
                send(control, None)
                socket.send_fds(control, [b"s"], [theirs.fileno()])
                process = psutil.Process(receive(control))
            except (OSError, psutil.Error) as error:
                self._stop()
                raise WorkerLostError(f"no grammar process could be started: {error}") from None
            self._children.add(process.pid)
            return process, ours

    def kill(self, worker: psutil.Process) -> int | None:
        """Its exit code, which is an earlier signal's if it had already died. None if that cannot be known."""
        with suppress(psutil.Error):
            worker.kill()
        with self._lock:
            if self._running is None or worker.pid not in self._children:
                return None
            self._children.remove(worker.pid)
            try:
                send(self._running[1], worker.pid)
                return int(receive(self._running[1]))
            except OSError:
                self._stop()
                return None

    def _start(self) -> socket.socket:
        if self._tokenizer_error:
            raise GrammarError(self._tokenizer_error)
        control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", _WORKER_MODULE, str(theirs.fileno())]
            self._running = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), control
        control.settimeout(_SECONDS_TO_START)
        send(control, (self._tokenizer_bytes, MOST_WORKER_BYTES))
        if error := receive(control):
            self._tokenizer_error = str(error)
            self._stop()
            raise GrammarError(self._tokenizer_error)
        control.settimeout(_SECONDS_TO_ANSWER)
        return control

    def _stop(self) -> None:
        if self._running:
            process, control = self._running
            process.kill()
            process.wait()
            control.close()
        self._running = None
        self._children.clear()


class Worker:
    """One grammar's process. It has a matcher for each sequence that it has been asked about."""

    def __init__(self, server: ForkServer, lark: str) -> None:
        self._server, self._unsent_lark = server, lark
        self._process, self._connection = server.fork()
        # How many of each sequence's tokens it has been given.
        self._given: dict[int, int] = {}
        self.grown_bytes = 0

    def run(self, sequence: int, tokens: Sequence[int], live: Collection[int], most_seconds: float) -> Reply:
        """If this raises `GrammarError` or `WorkerLostError`, the worker is gone."""
        ended = [other for other in self._given if other not in live]
        self._given = {other: count for other, count in self._given.items() if other in live}
        given = self._given.get(sequence, 0)
        job = Job(self._unsent_lark or None, sequence, list(tokens[given:]), ended, most_seconds)
        self._unsent_lark = ""
        self._connection.settimeout(_SECONDS_TO_ANSWER + _WORST_SLOWDOWN * most_seconds)
        try:
            send(self._connection, job)
            reply: Reply = receive(self._connection)
        except OSError as error:
            raise _cause_of_death(self.close(), most_seconds, error) from None
        self._given[sequence], self.grown_bytes = given + reply.taken, reply.grown_bytes
        return reply

    def close(self) -> int | None:
        self._connection.close()
        return self._server.kill(self._process)


def _cause_of_death(exit_code: int | None, most_seconds: float, error: OSError) -> Exception:
    match -(exit_code or 0):
        case signal.SIGPROF:
            return GrammarError(f"it is too complex: one token needs over {most_seconds:g} s of processor time")
        case signal.SIGABRT:
            return GrammarError(f"it is too complex: it needs over {MOST_WORKER_BYTES // 10**6} MB of memory")
        case signal.SIGSEGV | signal.SIGBUS:
            return GrammarError("it is too large or too deeply nested to compile")
    return WorkerLostError(f"the grammar's process did not answer: {error}")
