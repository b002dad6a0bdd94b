"""The Unix sockets between the router and the shards."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from text_generation_server.system.errors import StartupError

# The size of `sun_path` on macOS, less the terminator. Linux allows four more.
MAX_PATH_BYTES = 103


@contextmanager
def reserve_sockets(prefix: Path, ranks: range) -> Iterator[list[Path]]:
    """A path for each rank that no other server uses. Nothing is left there afterwards."""
    with ExitStack() as cleanup:
        try:
            paths = [Path(f"{prefix.absolute()}-{rank}") for rank in ranks]
            if len(os.fsencode(paths[-1])) > MAX_PATH_BYTES:
                raise StartupError(f"{paths[-1]} is too long for a socket: give a shorter --shard-uds-path")
            cleanup.enter_context(_lock(Path(f"{prefix}.lock")))
            for path in paths:
                _remove_stale(path)
                cleanup.callback(path.unlink, missing_ok=True)
        except OSError as error:
            raise StartupError(f"Cannot create the shards' sockets: {error}. Choose another --shard-uds-path") from None
        yield paths


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path)) == 0


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Keeps other launchers away while the model loads, when there is no socket yet to warn them."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(path.with_suffix("")) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _remove_stale(path: Path) -> None:
    if path.exists() and not path.is_socket():
        raise StartupError(f"{path} exists and is not a socket: choose another --shard-uds-path")
    if is_listening(path):
        raise _in_use(path)
    path.unlink(missing_ok=True)


def _in_use(path: Path) -> StartupError:
    return StartupError(f"{path} is in use by another server: choose another --shard-uds-path")
