"""The private folder inside --prefix-cache-dir. Nothing outside it is ever read, changed or deleted."""

import errno
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from text_generation_server.system.errors import StartupError

TEMPORARY_SUFFIX = ".tmp"
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


def open_private_folder(directory: Path) -> Path:
    """Returns this user's folder in `directory`, creating both if need be. It refuses one that cannot be written."""
    # The directory itself may be a volume's root, or shared with other users, so its mode is left alone.
    folder = directory / f"benthic-{os.geteuid()}"
    try:
        make_private_folder(folder)
        if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            raise StartupError(f"--prefix-cache-dir has {folder}, which is a link or another user's: remove it")
        folder.chmod(0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        # A full disk costs only misses, and may have room again later.
        if error.errno in DISK_FULL_ERRORS:
            return folder
        reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise StartupError(f"--prefix-cache-dir {directory} cannot be written: {reason}") from None
    return folder


def make_private_folder(folder: Path) -> None:
    """Creates a folder and its missing parents with mode 0700, whatever the umask."""
    for missing in reversed([path for path in (folder, *folder.parents) if not path.is_dir()]):
        # Another rank may create it first.
        missing.mkdir(0o700, exist_ok=True)
        missing.chmod(0o700)


def write_private_file(path: Path, *parts: bytes | memoryview, mtime_ns: int | None = None) -> None:
    """Writes a file with mode 0600. It appears whole or not at all, unless the machine loses power."""
    if not path.parent.is_dir():
        make_private_folder(path.parent)
    descriptor, temporary = tempfile.mkstemp(TEMPORARY_SUFFIX, f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o600)
            file.writelines(parts)
        if mtime_ns is not None:
            os.utime(temporary, ns=(mtime_ns, mtime_ns))
        Path(temporary).replace(path)
    except BaseException:
        with suppress(OSError):
            Path(temporary).unlink()
        raise
