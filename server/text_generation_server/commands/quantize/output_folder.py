"""The output folder, which appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from loguru import logger
from rich.filesize import decimal

from text_generation_server.commands.quantize import deletable_files
from text_generation_server.system.errors import StartupError

_STRANGERS_NAMED = 3


class Destination:
    """Files go to a hidden folder beside it, which takes its name once they are all on disk."""

    def __init__(self, out: str, overwrite: bool) -> None:
        if not out:
            raise StartupError("OUT is empty: give the folder to write")
        # Links are followed, so that the draft is on the same disk. Unlike Path's methods, these never raise.
        self.path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111
        self._overwrite = overwrite
        if os.path.ismount(self.path):
            raise StartupError(f"{self.path} is a mount point, which cannot be renamed: give a folder inside it")
        self._draft, self._replaced = (
            self.path.with_name(f".{self.path.name}.{end}") for end in ("partial", "replaced")
        )

    def check_vacant(self, source: Path | None = None) -> None:
        """Refuses unless all that a run from `source` would delete is a checkpoint's own."""
        for folder in (self.path, self._draft, self._replaced):
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                raise StartupError(f"{folder} exists, and is not a folder")
        if self.path.exists() and any(self.path.iterdir()):
            if not self._overwrite:
                raise StartupError(f"{self.path} already exists: give another folder, or --overwrite to replace it")
            self._refuse_strangers(self.path, deletable_files.of_checkpoint(self.path, source))
            if not deletable_files.is_checkpoint(self.path):
                # A tokenizer, some weights or a config by itself may be someone's only copy.
                self._refuse_strangers(self.path, lambda _: False)
        self._refuse_strangers(self._draft, deletable_files.of_draft)
        self._refuse_strangers(self._replaced, deletable_files.of_checkpoint(self._replaced, source))

    def _refuse_strangers(self, folder: Path, is_own: deletable_files.IsOwn) -> None:
        found = deletable_files.strangers(folder, is_own) if folder.exists() else ()
        if names := [str(path.relative_to(folder)) for path in islice(found, _STRANGERS_NAMED)]:
            raise StartupError(
                f"Writing {self.path} would delete what is not part of a checkpoint, such as {', '.join(names)} "
                f"in {folder}: move that away, or give another folder"
            )

    def check_apart_from(self, source: Iterable[Path]) -> None:
        for path in (path.resolve() for path in source):
            if any(path.is_relative_to(folder) for folder in (self.path, self._draft, self._replaced)):
                raise StartupError(f"Writing {self.path} would overwrite the source, {path}: give another folder")

    @contextmanager
    def draft(self, size: int, source: Path | None = None) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. If the block raises, nothing has changed."""
        self.check_vacant(source)
        with self._locked_draft():
            try:
                self._clear_killed_run(source)
                self.check_vacant(source)
                disk = shutil.disk_usage(self._draft)
                # Some network and object-store mounts report no size at all.
                if disk.total and disk.free < size:
                    raise StartupError(
                        f"{self.path} needs {decimal(size)} of disk space, with {decimal(disk.free)} free"
                    )
                yield self._draft
                self._publish(source)
            except BaseException:
                self._restore()
                _remove(self._draft, deletable_files.of_draft)
                raise

    @contextmanager
    def _locked_draft(self) -> Iterator[None]:
        self._draft.mkdir(parents=True, exist_ok=True)
        with _opened(self._draft) as descriptor:
            try:
                # The lock dies with its process, which tells a live run's draft from a killed one's.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another run is writing {self.path}") from None
            except OSError:
                # NFS and some FUSE mounts cannot lock a folder. That is no reason to refuse them.
                pass
            yield

    def _clear_killed_run(self, source: Path | None) -> None:
        self._restore()
        _remove(self._replaced, deletable_files.of_checkpoint(self._replaced, source))
        deletable_files.delete(self._draft, deletable_files.of_draft)

    def _publish(self, source: Path | None) -> None:
        # Otherwise a power cut could keep the new name and lose the contents.
        for path in (*self._draft.rglob("*"), self._draft):
            with _opened(path) as descriptor:
                os.fsync(descriptor)
        # The run may have taken hours, in which files can have been added.
        self.check_vacant(source)
        if self._overwrite and self.path.exists():
            self.path.rename(self._replaced)
        # This replaces an empty folder, and fails on one that has filled meanwhile.
        self._draft.rename(self.path)
        _remove(self._replaced, deletable_files.of_checkpoint(self._replaced, source))

    def _restore(self) -> None:
        """Undoes a replacement that stopped between its two renames."""
        if self._replaced.exists() and not self.path.exists():
            self._replaced.rename(self.path)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(folder: Path, is_own: deletable_files.IsOwn) -> None:
    """File by file, so that one which has arrived since the last check survives."""
    with suppress(OSError):
        deletable_files.delete(folder, is_own)
        folder.rmdir()
    if folder.exists():
        logger.warning("{} is kept, as not all of its files could be removed or are a checkpoint's", folder)
