"""The files that a running server writes: a scratch folder and the shards' Unix sockets.

The server needs no other writable place, so it can run as any user on a read-only root.
"""

import fcntl
import os
import pwd
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from text_generation_server.system.errors import StartupError

# This is the size of `sun_path` on macOS, less the terminator. Linux allows four more bytes.
_MAX_SOCKET_PATH_BYTES = 103
# The scratch folder's name and a socket's name add this much to the path of the folder's parent.
_SOCKET_SUFFIX_BYTES = len("/benthic-12345678/shard-100")


@contextmanager
def scratch_folder(*fallback_parents: Path) -> Iterator[Path]:
    """Creates a private temporary folder whose path is short enough for the sockets in it, and removes it after."""
    # A container with a read-only root may have only the last of these.
    for parent in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", *fallback_parents, "/dev/shm"):
        if not parent or len(os.fsencode(parent)) + _SOCKET_SUFFIX_BYTES > _MAX_SOCKET_PATH_BYTES:
            continue
        try:
            folder = tempfile.TemporaryDirectory(prefix="benthic-", dir=parent, ignore_cleanup_errors=True)
        except OSError:
            continue
        with folder:
            yield Path(folder.name).absolute()
        return
    raise StartupError("There is no folder to write to: mount one at /tmp, or name one in TMPDIR")


def fallback_env(scratch: Path) -> dict[str, str]:
    """Returns values for HOME, TMPDIR and USER, each only if this user lacks it. Libraries take all three as given."""
    env = {}
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        env["HOME"] = str(scratch)
    if not os.access(os.environ.get("TMPDIR") or "/tmp", os.W_OK):
        env["TMPDIR"] = str(scratch)
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        env["USER"] = os.environ.get("USER") or f"uid-{os.getuid()}"
    return env


@contextmanager
def reserve_sockets(prefix: Path, ranks: range) -> Iterator[list[Path]]:
    """Reserves the socket path PREFIX-RANK for each rank against other servers, and removes the sockets after."""
    with ExitStack() as cleanup:
        try:
            paths = [Path(f"{prefix.absolute()}-{rank}") for rank in ranks]
            if len(os.fsencode(paths[-1])) > _MAX_SOCKET_PATH_BYTES:
                raise StartupError(f"{paths[-1]} is too long for a socket: give a shorter --shard-uds-path")
            cleanup.enter_context(_lock_prefix(prefix))
            for path in paths:
                _remove_stale_socket(path)
                cleanup.callback(path.unlink, missing_ok=True)
        except OSError as error:
            raise StartupError(f"Cannot create the shards' sockets: {error}. Choose another --shard-uds-path") from None
        yield paths


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path)) == 0


@contextmanager
def _lock_prefix(prefix: Path) -> Iterator[None]:
    """Keeps other launchers away while the model loads, when there is no socket yet to warn them."""
    lock_path = Path(f"{prefix}.lock")
    with lock_path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use_error(prefix) from None
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


def _remove_stale_socket(path: Path) -> None:
    if path.exists() and not path.is_socket():
        raise StartupError(f"{path} exists and is not a socket: choose another --shard-uds-path")
    if is_listening(path):
        raise _in_use_error(path)
    path.unlink(missing_ok=True)


def _in_use_error(path: Path) -> StartupError:
    return StartupError(f"{path} is in use by another server: choose another --shard-uds-path")
