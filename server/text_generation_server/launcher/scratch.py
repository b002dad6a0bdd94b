"""The one folder that a server writes to, so that it can run as any user on a read-only root."""

import fcntl
import os
import pwd
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from text_generation_server.system.errors import StartupError


@contextmanager
def scratch_folder(*other_places: Path) -> Iterator[Path]:
    """Private, shallow enough for sockets, and removed afterwards."""
    # A container with a read-only root may have only the last of these.
    for place in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", *other_places, "/dev/shm"):
        if place and len(os.fsencode(place)) + len("/benthic-12345678/shard-100") <= MAX_PATH_BYTES:
            try:
                folder = tempfile.TemporaryDirectory(prefix="benthic-", dir=place, ignore_cleanup_errors=True)
            except OSError:
                continue
            with folder:
                yield Path(folder.name).absolute()
            return
    raise StartupError("There is no folder to write to: mount one at /tmp, or name one in TMPDIR")


def stand_ins(scratch: Path) -> dict[str, str]:
    """Variables for what libraries take for granted: a home and a temporary folder to write to, and a user name."""
    usual = {"HOME": os.environ.get("HOME", ""), "TMPDIR": os.environ.get("TMPDIR") or "/tmp"}
    variables = {name: str(scratch) for name, folder in usual.items() if not os.access(folder, os.W_OK)}
    with suppress(KeyError):
        pwd.getpwuid(os.getuid())
        return variables
    return variables | {"USER": os.environ.get("USER") or f"uid-{os.getuid()}"}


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
