"""The shard's side of the grammar processes. Every wait has a deadline, since any of them may be frozen."""

import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress

import psutil

from text_generation_server.shard.structured_output.sandbox.messages import (
    GrammarError,
    MaskJob,
    MaskReply,
    receive,
    send,
)

# The most that one worker may allocate.
MAX_WORKER_BYTES = 256_000_000

_WORKER_MODULE = f"{__package__}.child"
_START_TIMEOUT_SECONDS = 30
# A fork gets this long. A job gets this plus its CPU time × the worst slowdown of a busy machine.
_REPLY_TIMEOUT_SECONDS = 5
_WORST_SLOWDOWN = 8


class WorkerLostError(Exception):
    """A grammar worker froze or was killed, which says nothing about its grammar."""


class ForkServer:
    """The process that forks grammar workers. It starts when the first is needed, and again if it is lost."""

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
        """Kills the worker and returns its exit code, if known. One that had already died keeps its earlier code."""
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
        control.settimeout(_START_TIMEOUT_SECONDS)
        send(control, (self._tokenizer_bytes, MAX_WORKER_BYTES))
        if error := receive(control):
            self._tokenizer_error = str(error)
            self._stop()
            raise GrammarError(self._tokenizer_error)
        control.settimeout(_REPLY_TIMEOUT_SECONDS)
        return control

    def _stop(self) -> None:
        if self._running:
            process, control = self._running
            process.kill()
            process.wait()
            control.close()
        self._running = None
        self._children.clear()


class GrammarWorker:
    """One grammar's process. It has a matcher for each sequence that it has been asked about."""

    def __init__(self, server: ForkServer, lark: str) -> None:
        self._server = server
        self._unsent_lark = lark
        self._process, self._connection = server.fork()
        self._num_tokens_sent: dict[int, int] = {}
        self.allocated_bytes = 0

    def run(self, sequence: int, tokens: Sequence[int], live: Collection[int], max_seconds: float) -> MaskReply:
        """Runs one job. If this raises `GrammarError` or `WorkerLostError`, the worker is gone."""
        ended = [other for other in self._num_tokens_sent if other not in live]
        self._num_tokens_sent = {other: count for other, count in self._num_tokens_sent.items() if other in live}
        num_sent = self._num_tokens_sent.get(sequence, 0)
        job = MaskJob(self._unsent_lark or None, sequence, list(tokens[num_sent:]), ended, max_seconds)
        self._unsent_lark = ""
        self._connection.settimeout(_REPLY_TIMEOUT_SECONDS + _WORST_SLOWDOWN * max_seconds)
        try:
            send(self._connection, job)
            reply: MaskReply = receive(self._connection)
        except OSError as error:
            raise _error_for_exit(self.close(), max_seconds, error) from None
        self._num_tokens_sent[sequence] = num_sent + reply.num_consumed
        self.allocated_bytes = reply.allocated_bytes
        return reply

    def close(self) -> int | None:
        self._connection.close()
        return self._server.kill(self._process)


def _error_for_exit(exit_code: int | None, max_seconds: float, error: OSError) -> Exception:
    """Explains a worker's death. A negative exit code is the signal that ended it."""
    match -(exit_code or 0):
        case signal.SIGPROF:
            return GrammarError(f"it is too complex: one token needs over {max_seconds:g} s of processor time")
        case signal.SIGABRT:
            return GrammarError(f"it is too complex: it needs over {MAX_WORKER_BYTES // 10**6} MB of memory")
        case signal.SIGSEGV | signal.SIGBUS:
            return GrammarError("it is too large or too deeply nested to compile")
    return WorkerLostError(f"the grammar's process did not answer: {error}")
