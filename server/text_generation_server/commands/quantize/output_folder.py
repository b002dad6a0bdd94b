"""The output folder of `quantize`, which is written atomically: it appears whole or not at all."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from loguru import logger
from rich.filesize import decimal

from text_generation_server.commands.quantize.deletable_files import (
    IsDeletable,
    checkpoint_file_filter,
    delete_files,
    foreign_files,
    is_checkpoint,
    is_staged_file,
)
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import free_disk_bytes

_MAX_FOREIGN_FILES_NAMED = 3


class OutputFolder:
    """The folder OUT, and the two hidden folders beside it through which it is replaced.

    Files are written to the staging folder, `.OUT.partial`. Once they are all on disk, an existing OUT is renamed to
    the backup folder, `.OUT.replaced`. Then the staging folder is renamed to OUT, and the backup is deleted.

    In every method, `source` is the folder from which the run copies companion files, if it copies any.
    """

    def __init__(self, out: str, overwrite: bool) -> None:
        if not out:
            raise StartupError("OUT is empty: give the folder to write")
        # Links are followed, so that the staging folder is on the same disk. Unlike Path's methods, these never raise.
        self.path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111
        if os.path.ismount(self.path):
            raise StartupError(f"{self.path} is a mount point, which cannot be renamed: give a folder inside it")
        self._overwrite = overwrite
        self._staging = self.path.with_name(f".{self.path.name}.partial")
        self._backup = self.path.with_name(f".{self.path.name}.replaced")
        self._all_folders = (self.path, self._staging, self._backup)

    def check_apart_from(self, source_paths: Iterable[Path]) -> None:
        """Refuses if any of the source's paths is inside a folder that the run would replace."""
        for source_path in source_paths:
            real_path = source_path.resolve()
            if any(real_path.is_relative_to(folder) for folder in self._all_folders):
                raise StartupError(f"Writing {self.path} would overwrite the source, {real_path}: give another folder")

    def check_replaceable(self, source: Path | None = None) -> None:
        """Refuses unless every file that the run would delete is part of a checkpoint."""
        for folder in self._all_folders:
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                raise StartupError(f"{folder} exists, and is not a folder")
        if self.path.exists() and any(self.path.iterdir()):
            if not self._overwrite:
                raise StartupError(f"{self.path} already exists: give another folder, or --overwrite to replace it")
            self._refuse_foreign_files(self.path, checkpoint_file_filter(self.path, source))
            if not is_checkpoint(self.path):
                # A tokenizer, some weights or a config by itself may be someone's only copy, so nothing is deletable.
                self._refuse_foreign_files(self.path, lambda _: False)
        self._refuse_foreign_files(self._staging, is_staged_file)
        self._refuse_foreign_files(self._backup, checkpoint_file_filter(self._backup, source))

    @contextmanager
    def staging(self, needed_bytes: int, source: Path | None = None) -> Iterator[Path]:
        """Yields the empty staging folder, which becomes OUT when the block ends. If the block raises, OUT is kept."""
        self.check_replaceable(source)
        with self._lock_staging():
            try:
                self._clean_up_killed_run(source)
                # The clean-up may have brought an earlier OUT back.
                self.check_replaceable(source)
                self._check_disk_space(needed_bytes)
                yield self._staging
                self._publish(source)
            except BaseException:
                self._restore_backup()
                _remove_folder(self._staging, is_staged_file)
                raise

    def _refuse_foreign_files(self, folder: Path, is_deletable: IsDeletable) -> None:
        if not folder.exists():
            return
        if names := list(islice(foreign_files(folder, is_deletable), _MAX_FOREIGN_FILES_NAMED)):
            raise StartupError(
                f"Writing {self.path} would delete what is not part of a checkpoint, such as {', '.join(names)} "
                f"in {folder}: move that away, or give another folder"
            )

    def _check_disk_space(self, needed_bytes: int) -> None:
        free_bytes = free_disk_bytes(self._staging)
        if free_bytes < needed_bytes:
            raise StartupError(
                f"{self.path} needs {decimal(needed_bytes)} of disk space, with {decimal(int(free_bytes))} free"
            )

    @contextmanager
    def _lock_staging(self) -> Iterator[None]:
        self._staging.mkdir(parents=True, exist_ok=True)
        with _open_descriptor(self._staging) as descriptor:
            try:
                # The lock dies with its process, which tells a live run's staging folder from a killed one's.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another run is writing {self.path}") from None
            except OSError:
                # NFS and some FUSE mounts cannot lock a folder. That is no reason to refuse them.
                pass
            yield

    def _clean_up_killed_run(self, source: Path | None) -> None:
        self._restore_backup()
        self._remove_backup(source)
        delete_files(self._staging, is_staged_file)

    def _publish(self, source: Path | None) -> None:
        # Without fsync, a power cut could keep the new name and lose the contents.
        for path in (*self._staging.rglob("*"), self._staging):
            with _open_descriptor(path) as descriptor:
                os.fsync(descriptor)
        # The run may have taken hours, in which files can have been added.
        self.check_replaceable(source)
        if self._overwrite and self.path.exists():
            self.path.rename(self._backup)
        # The rename replaces an empty folder, and fails on one that has filled meanwhile.
        self._staging.rename(self.path)
        self._remove_backup(source)

    def _restore_backup(self) -> None:
        """Undoes a replacement that stopped between its two renames."""
        if self._backup.exists() and not self.path.exists():
            self._backup.rename(self.path)

    def _remove_backup(self, source: Path | None) -> None:
        _remove_folder(self._backup, checkpoint_file_filter(self._backup, source))


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    """Opens a file or a folder. The built-in `open` refuses folders."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_folder(folder: Path, is_deletable: IsDeletable) -> None:
    """Removes a folder file by file, so that a foreign file which has arrived since the last check survives."""
    with suppress(OSError):
        delete_files(folder, is_deletable)
        folder.rmdir()
    if folder.exists():
        logger.warning("{} is kept, as not all of its files could be removed or are a checkpoint's", folder)
