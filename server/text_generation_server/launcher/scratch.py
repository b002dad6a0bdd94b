"""The one folder that a server writes to, so that it can run as any user on a read-only root."""

import os
import pwd
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from text_generation_server.launcher.shard_sockets import MAX_PATH_BYTES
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
