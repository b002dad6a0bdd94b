"""The test harness that runs the real launcher on loopback, and leaves no process or file behind."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx
import psutil

LAUNCHER = Path(sysconfig.get_path("scripts")) / "text-generation-launcher"
# Only a hang should reach this, however slow or busy the machine is.
TIMEOUT = 300
# Each test process has a range of ports to itself, below the kernel's ephemeral ports. So nothing takes a port between
# its choice and the server's binding it.
_PORTS_PER_PROCESS = 200
_NUM_PORT_RANGES = 97
_FIRST_PORT = 10_000 + (os.getpid() % _NUM_PORT_RANGES) * _PORTS_PER_PROCESS
_OWN_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_PER_PROCESS))


@contextlib.contextmanager
def serve(model, *flags, env=None, **options):
    """Starts a launcher, and yields its `Server` once that is ready for requests."""
    with launch(model, *flags, env=env, **options) as server:
        server.wait_until_ready()
        yield server


@contextlib.contextmanager
def launch(model, *flags, env=None, port=None, launcher=LAUNCHER, cwd=None, output=None):
    """Starts a launcher, and yields its `Server` at once. A value of None in `env` unsets that variable."""
    # pytest's tmp_path is too deep, since a socket's path may have only about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="benthic-") as scratch:
        port = port or free_port()
        # These are given as variables, so that a test's own flags win.
        settings = {"HOSTNAME": "127.0.0.1", "PORT": port, "MASTER_PORT": free_port(), "TMPDIR": scratch}
        environment = os.environ | settings | (env or {})
        server = Server(
            [launcher, "--model-id", model, *flags],
            {name: str(value) for name, value in environment.items() if value is not None},
            port,
            Path(scratch),
            cwd,
            output,
        )
        try:
            yield server
        finally:
            server.stop()
            # pytest shows what a test printed only if it fails.
            print(server.log)


def refusal(model, *flags, **options):
    """Runs a launcher that must fail with a message and leave nothing behind. Returns its log."""
    with launch(model, *flags, **options) as server:
        assert server.wait() != 0
        server.assert_left_nothing()
        return server.log


@contextlib.contextmanager
def stream(server, tokens, headers=None):
    """Starts a streamed completion of `tokens` tokens, and yields an iterator over the events after the first."""
    request = {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    request["stream_options"] = {"include_usage": True}
    options = {"headers": headers, "timeout": 120, "trust_env": False}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=request, **options) as response:
        assert response.status_code == 200
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        next(events)
        yield events


def scrape(server):
    """Returns the value of each series at /metrics, by its name and labels."""
    lines = httpx.get(f"{server.url}/metrics", timeout=TIMEOUT, trust_env=False).raise_for_status().text.splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {series: float(value) for series, value in samples}


def free_port():
    for port in itertools.islice(_OWN_PORTS, _PORTS_PER_PROCESS):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("All of this process's ports are in use")


def wait_for(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(0.05)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """A server process under test, usually the launcher, with its descendants and its log."""

    def __init__(self, command, environment, port, scratch, cwd, output=None):
        """Starts the process. If `output` is given, the process writes to that file descriptor and not to the log."""
        self.address = "127.0.0.1"
        self.port = port
        self.scratch = scratch
        self._log_file = scratch / "log"
        self._final_log = None
        self._children = set()
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=output or log,
                process_group=0,
            )

    @property
    def url(self):
        return f"http://{self.address}:{self.port}"

    @property
    def log(self):
        """All that the launcher, the router and the shards printed, once they have exited."""
        # Background threads write the log, so a line can come after the reply or the open port that it tells of.
        assert self.process.poll() is not None, "A running server's log lags: use wait_for_log or drain"
        return self._log_file.read_text(errors="replace") if self._final_log is None else self._final_log

    def children(self):
        """Returns the descendants that are running. Each one seen is remembered, so that orphans are found too."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._children.update(psutil.Process(self.process.pid).children(recursive=True))
        return [child for child in self._children if is_running(child)]

    def child(self, pattern):
        """Waits for a descendant whose command line matches the regular expression, and returns it."""

        def matches():
            with contextlib.suppress(psutil.Error):
                return [process for process in self.children() if re.search(pattern, " ".join(process.cmdline()))]

        self.wait_until(matches, f"{pattern} started")
        return matches()[0]

    def shard(self, rank=0):
        return self.child(rf"--uds-path=\S+-{rank} ")

    def router(self):
        return self.child("--shard-address")

    def wait_until(self, condition, what):
        """Waits for the condition, and fails if the process exits first."""

        def holds():
            exited = self.process.poll() is not None
            if condition():
                return True
            assert not exited, f"The launcher exited with {self.process.returncode} before {what}:\n{self.log}"
            return False

        wait_for(holds, what)
        # This records the descendants, in case the test kills their parent next.
        self.children()

    def wait_until_ready(self):
        def port_is_open():
            with socket.socket() as probe:
                return probe.connect_ex((self.address, self.port)) == 0

        self.wait_until(port_is_open, "the port opened")

    def wait_for_log(self, text):
        """Waits for a whole log line that contains the text, and returns the first."""

        def matches():
            *lines, _unfinished = self._log_file.read_text(errors="replace").split("\n")
            return [line for line in lines if text in line]

        self.wait_until(matches, f"{text!r} was logged")
        return matches()[0]

    def drain(self):
        """Stops the server with SIGTERM, which also makes it write out the whole log."""
        self.process.terminate()
        assert self.wait() == 0

    def wait(self):
        """Waits for the process to exit, and returns its status."""

        def exited():
            self.children()
            return self.process.poll() is not None

        wait_for(exited, "the launcher to exit")
        return self.process.returncode

    def assert_left_nothing(self):
        assert not self.children()
        assert not [path for path in self.scratch.rglob("*") if path.is_socket()]
        assert "Traceback" not in self.log

    def stop(self):
        """Stops the process as Ctrl-C does, kills whatever remains, and keeps the log."""
        self.children()
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.process.wait()
        for child in self.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._final_log = self.log
