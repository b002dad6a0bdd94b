"""Child processes that live and die as one."""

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

from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import relay
from text_generation_server.system.signals import stop_signals

# For a process that has no requests to finish, or has only to tell their clients.
EXIT_SECONDS = 3
_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 0.05


class ChildError(StartupError):
    """A part of the server ended without being asked to."""


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]


class Supervisor:
    """Starts children, and ends them all when its block is left or the launcher is killed.

    Inside the block, a signal to stop raises KeyboardInterrupt only from the `wait` methods, so that it can
    never fall between starting a child and recording it.
    """

    def __init__(self, environment: Mapping[str, str], *, json_output: bool) -> None:
        """Every child starts from `environment`."""
        self._environment, self._json_output = environment, json_output
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._stop_requests: set[int] = set()
        self._failures: list[str] = []
        self._children: list[_Child] = []
        self._relays: list[Thread] = []

    def __enter__(self) -> Self:
        # Never restored: the launcher exits after the block, and a repeated signal must not disturb its cleaning up.
        for number in stop_signals():
            signal.signal(number, lambda number, _: self.request_stop(number))
        signal.signal(signal.SIGCHLD, lambda *_: self._wake_ups.put(None))

        # A killed launcher cannot clean up, but its end of this pipe closes, and the watchdog then kills the process
        # group that all children share. That group also keeps the terminal's Ctrl-C from reaching them out of order.
        watchdog = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
        self._watchdog = _Child("The watchdog", subprocess.Popen(watchdog, stdin=subprocess.PIPE, process_group=0))
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # A shard holds nothing worth saving, and an orderly exit would wait for a step or a collective to end.
            self._stop(self._children, 0)
        finally:
            # Closes the pipe, which ends whatever the children started themselves.
            self._watchdog.process.communicate()
            for thread in self._relays:
                thread.join(EXIT_SECONDS)

    def start(self, name: str, command: Sequence[str], env: Mapping[str, str], *, relayed: bool = True) -> None:
        """A `relayed` child prints into a pipe that is always read, so not even its native libraries can block."""
        logger.debug("Starting {}: {}", name, command)
        process = subprocess.Popen(
            command,
            env={**self._environment, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if relayed else None,
            stderr=subprocess.STDOUT if relayed else None,
            process_group=self._watchdog.process.pid,
        )
        self._children.append(_Child(name, process))
        if process.stdout:
            self._relays.append(Thread(target=relay, args=(name, process.stdout, self._json_output), daemon=True))
            self._relays[-1].start()

    @contextmanager
    def in_front(self, name: str, command: Sequence[str], env: Mapping[str, str], drain: float) -> Iterator[None]:
        """Runs the child that has clients. After SIGTERM it has `drain` seconds to finish with them."""
        # It logs each request and never blocks on that, so it is relayed only to have stray text wrapped as JSON.
        self.start(name, command, env, relayed=self._json_output)
        *behind, front = self._children
        try:
            yield
        except ChildError:
            # It cannot know of every failure. On losing the others, it gives each client an error and exits.
            self._stop(behind, 0)
            self._stop([front], EXIT_SECONDS)
            raise
        except KeyboardInterrupt:
            if not self.is_draining:
                self._stop([front], 0)
                raise
            logger.info("Stopping once running requests have finished; Ctrl-C stops at once")
            self._stop([front], drain + EXIT_SECONDS)
            if front.process.returncode > 0:
                raise ChildError(" ".join(self._exits())) from None
            raise

    def request_stop(self, number: int) -> None:
        """Acts as on that signal. Any thread may call it."""
        self._stop_requests.add(number)
        self._wake_ups.put(None)

    def report_failure(self, reason: str) -> None:
        """Acts as on a child's death. Any thread may call it."""
        self._failures.append(reason)
        self._wake_ups.put(None)

    @property
    def is_draining(self) -> bool:
        return self._stop_requests == {signal.SIGTERM}

    def wait_until(self, ready: Callable[[], bool]) -> None:
        self._check()
        while not ready():
            self._sleep(_POLL_SECONDS)
            self._check()

    def wait_forever(self) -> None:
        while True:
            self._check()
            # Signals end the sleep, SIGCHLD among them. The timeout is for one that lands on a library's thread.
            self._sleep(1)

    def wait_out_drain(self, seconds: float) -> None:
        """After SIGTERM, keeps the children running until a request to stop at once, a failure or the deadline."""
        deadline = time.monotonic() + seconds
        while self.is_draining and time.monotonic() < deadline:
            if self._exits():
                time.sleep(_SETTLE_SECONDS)
                if self.is_draining:
                    raise ChildError(" ".join(self._exits()))
            self._sleep(_POLL_SECONDS)

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake_ups.get(timeout=seconds)

    def _check(self) -> None:
        if failed := bool(self._exits()):
            # The first death that we see may be the effect of another, or of a signal that is also on its way to us.
            time.sleep(_SETTLE_SECONDS)
        if self._stop_requests:
            raise KeyboardInterrupt
        if failed:
            raise ChildError(" ".join(self._exits()))

    def _exits(self) -> list[str]:
        statuses = {child.name: child.process.poll() for child in (*self._children, self._watchdog)}
        return self._failures + [describe_exit(name, status) for name, status in statuses.items() if status is not None]

    def _stop(self, children: Sequence[_Child], grace: float) -> None:
        """Asks the children to exit, and kills those that have not after `grace` seconds or a Ctrl-C."""
        deadline = time.monotonic() + grace
        if grace:
            for child in children:
                child.process.terminate()
        while any(child.process.poll() is None for child in children):
            if time.monotonic() >= deadline or signal.SIGINT in self._stop_requests:
                break
            self._sleep(_POLL_SECONDS)
        for child in children:
            if grace and child.process.poll() is None:
                logger.warning("{} has not stopped: killing it", child.name)
        # All are signalled before any is awaited, or the last would report the loss of the first.
        for child in children:
            child.process.kill()
        for child in children:
            child.process.wait()


def describe_exit(name: str, status: int) -> str:
    if status >= 0:
        return f"{name} exited with status {status}." + (" Its reason is above." if status else "")
    if status == -signal.SIGKILL:
        return (
            f"{name} was killed by SIGKILL, which usually means that the machine or container ran out of memory."
            " --quantize fp8 and a lower --max-batch-total-tokens need less."
        )
    return f"{name} was ended by signal {-status} ({signal.strsignal(-status)})."
