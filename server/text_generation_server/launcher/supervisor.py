"""Process supervision: the launcher's children run as a group, and the first that ends stops them all."""

import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Self

from loguru import logger

from text_generation_server.shard.settings import FLUSH_SIGNAL
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import relay_output
from text_generation_server.system.signals import stop_signals

# A process gets this long to exit if it has no requests to finish, or has only to send their clients an error.
EXIT_TIMEOUT_SECONDS = 3
# After a clean stop, the shards get this long to finish writing the prefix cache to disk.
_FLUSH_TIMEOUT_SECONDS = 60
# For this long a flush goes unannounced, and ignores Ctrl-C, which a wrapper script may deliver a second time.
_QUICK_FLUSH_SECONDS = 1
# The first exit that the supervisor sees may be the effect of another, or of a signal that is also on its way to the
# launcher. It waits this long for the cause to show.
_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 0.05
# The watchdog ignores stop signals, waits for its stdin to close, and then kills its whole process group.
_WATCHDOG_COMMAND = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")


class ChildError(StartupError):
    """The error for a child process, or another host, that ended without being asked to."""


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    flushes: bool = False

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None


class Supervisor:
    """The supervisor of the child processes. It kills them all when its `with` block ends or the launcher is killed.

    Inside the block, a stop signal raises KeyboardInterrupt only from `raise_if_stopping`, which the `wait` methods
    call. So it can never fall between starting a child and recording it.
    """

    def __init__(self, base_env: Mapping[str, str], *, json_output: bool) -> None:
        self._base_env = base_env
        self._json_output = json_output
        # Signal handlers and other threads put an item here to end the main thread's sleep.
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._received_signals: set[int] = set()
        self._num_interrupts = 0
        self._reported_failures: list[str] = []
        self._children: list[_Child] = []
        self._relay_threads: list[Thread] = []

    def __enter__(self) -> Self:
        # The handlers are never restored: the launcher exits after the block, and a repeated signal must not disturb
        # its cleaning up.
        for signal_number in stop_signals():
            signal.signal(signal_number, self._on_stop_signal)
        signal.signal(signal.SIGCHLD, lambda *_: self._wake_ups.put(None))

        # A killed launcher cannot clean up, but its end of this pipe closes, and the watchdog then kills the process
        # group that all children share. That group also keeps the terminal's Ctrl-C from reaching them out of order.
        watchdog = subprocess.Popen(_WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0)
        self._watchdog = _Child("The watchdog", watchdog)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is KeyboardInterrupt:
                self._flush([child for child in self._children if child.flushes])
            # A shard holds nothing else worth saving, and an orderly exit would wait for a step or a collective to end.
            self._kill(self._children)
        finally:
            # This closes the watchdog's pipe, which ends any processes that the children started themselves.
            self._watchdog.process.communicate()
            for thread in self._relay_threads:
                thread.join(EXIT_TIMEOUT_SECONDS)

    def start(
        self, name: str, command: Sequence[str], env: Mapping[str, str], *, relayed: bool = True, flushes: bool = False
    ) -> None:
        """Starts a child, with `env` added to the base environment.

        A `relayed` child prints into a pipe that the launcher always reads, so not even its native libraries can
        block on a full stdout. A child that `flushes` gets time to write its prefix cache before a clean stop.
        """
        logger.debug("Starting {}: {}", name, command)
        process = subprocess.Popen(
            command,
            env={**self._base_env, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if relayed else None,
            stderr=subprocess.STDOUT if relayed else None,
            process_group=self._watchdog.process.pid,
        )
        self._children.append(_Child(name, process, flushes))
        if process.stdout:
            thread = Thread(target=relay_output, args=(name, process.stdout, self._json_output), daemon=True)
            self._relay_threads.append(thread)
            thread.start()

    @contextmanager
    def run_router(self, command: Sequence[str], env: Mapping[str, str], drain_seconds: float) -> Iterator[None]:
        """Runs the router during the block. After SIGTERM, it gets `drain_seconds` to finish its requests."""
        # The router never blocks on its log, so it is relayed only to have stray text wrapped as JSON.
        self.start("The router", command, env, relayed=self._json_output)
        *shards, router = self._children
        try:
            yield
        except ChildError:
            # The router cannot know of every failure. On losing its shards, it sends each client an error and exits.
            self._kill(shards)
            self._terminate(router, EXIT_TIMEOUT_SECONDS)
            raise
        except KeyboardInterrupt:
            if not self.is_draining:
                self._kill([router])
                raise
            logger.info("Stopping once running requests have finished; Ctrl-C stops at once")
            self._terminate(router, drain_seconds + EXIT_TIMEOUT_SECONDS)
            if router.process.returncode > 0:
                raise self._child_error() from None
            raise

    def request_stop(self, signal_number: int) -> None:
        """Acts as if the launcher had received the signal. Any thread may call it."""
        self._received_signals.add(signal_number)
        self._wake_ups.put(None)

    def report_failure(self, reason: str) -> None:
        """Acts as if a child had died, for that reason. Any thread may call it."""
        self._reported_failures.append(reason)
        self._wake_ups.put(None)

    @property
    def is_draining(self) -> bool:
        """True after SIGTERM, unless another signal has asked to stop at once."""
        return self._received_signals == {signal.SIGTERM}

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        self.raise_if_stopping()
        while not is_ready():
            self._sleep(_POLL_SECONDS)
            self.raise_if_stopping()

    def wait_forever(self) -> None:
        while True:
            self.raise_if_stopping()
            # Signals end the sleep, SIGCHLD among them. The timeout is for one that lands on a library's thread.
            self._sleep(1)

    def wait_for_drain(self, timeout: float) -> None:
        """After SIGTERM, keeps the children running until a request to stop at once, a failure or the timeout."""
        deadline = time.monotonic() + timeout
        while self.is_draining and time.monotonic() < deadline:
            if self._failures():
                time.sleep(_SETTLE_SECONDS)
                if self.is_draining:
                    raise self._child_error()
            self._sleep(_POLL_SECONDS)

    def raise_if_stopping(self) -> None:
        """Raises KeyboardInterrupt if a stop was requested, and otherwise ChildError if anything has failed."""
        has_failed = bool(self._failures())
        if has_failed:
            time.sleep(_SETTLE_SECONDS)
        if self._received_signals:
            raise KeyboardInterrupt
        if has_failed:
            raise self._child_error()

    def _on_stop_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT:
            self._num_interrupts += 1
        self.request_stop(signal_number)

    def _flush(self, children: Sequence[_Child]) -> None:
        """Asks the children to flush and exit. Waits until they have, or until the timeout or a further Ctrl-C."""

        def have_exited(timeout: float, gives_up: Callable[[], bool] = lambda: False) -> bool:
            deadline = time.monotonic() + timeout
            while any(child.is_running for child in children):
                if gives_up() or time.monotonic() >= deadline:
                    return False
                self._sleep(_POLL_SECONDS)
            return True

        for child in children:
            child.process.send_signal(FLUSH_SIGNAL)
        if have_exited(_QUICK_FLUSH_SECONDS):
            return
        num_interrupts = self._num_interrupts
        logger.info("Stopping once the prefix cache is written to disk; Ctrl-C stops at once")
        if not have_exited(_FLUSH_TIMEOUT_SECONDS, gives_up=lambda: self._num_interrupts > num_interrupts):
            logger.warning("The last blocks of the prefix cache may not have been written")

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake_ups.get(timeout=seconds)

    def _failures(self) -> list[str]:
        """Returns a sentence for each reported failure, and for each child that has exited."""
        exited = [child for child in (*self._children, self._watchdog) if not child.is_running]
        return self._reported_failures + [describe_exit(child.name, child.process.returncode) for child in exited]

    def _child_error(self) -> ChildError:
        return ChildError(" ".join(self._failures()))

    def _terminate(self, child: _Child, timeout: float) -> None:
        """Sends SIGTERM, and kills the child if it is still running after `timeout` seconds or a Ctrl-C."""
        deadline = time.monotonic() + timeout
        child.process.terminate()
        while child.is_running and time.monotonic() < deadline and signal.SIGINT not in self._received_signals:
            self._sleep(_POLL_SECONDS)
        if child.is_running:
            logger.warning("{} has not stopped: killing it", child.name)
        self._kill([child])

    def _kill(self, children: Sequence[_Child]) -> None:
        # All are signalled before any is awaited, or the last would report the loss of the first.
        for child in children:
            child.process.kill()
        for child in children:
            child.process.wait()


def describe_exit(name: str, status: int) -> str:
    """Says how a process ended. As in `subprocess`, a negative `status` is the signal that ended it."""
    if status == 0:
        return f"{name} exited with status 0."
    if status > 0:
        return f"{name} exited with status {status}. Its reason is above."
    signal_number = -status
    if signal_number == signal.SIGKILL:
        return (
            f"{name} was killed by SIGKILL, which usually means that the machine or container ran out of memory."
            " --quantize fp8 and a lower --max-batch-total-tokens need less."
        )
    return f"{name} was ended by signal {signal_number} ({signal.strsignal(signal_number)})."
