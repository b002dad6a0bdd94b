"""The digest of a checkpoint's contents, which keeps the prefix cache on disk from serving another model's blocks.

A sample of the weights would miss a small edit, so every byte is hashed. As in git's index, a file's digest is
remembered with its status, and the file is read again only once that has changed.
"""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import xxhash
from loguru import logger
from rich.filesize import decimal

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.files import INDEX_FILE, QUANTIZATION_FILES, Checkpoint
from text_generation_server.shard.kv_connector.folder import write_private_file
from text_generation_server.system.errors import CheckpointChangedError, StartupError
from text_generation_server.system.logs import LoggedProgress

_READ_BYTES = 1 << 20
# File times may be this coarse, so a file that changed more recently could change again with the same status.
SETTLED_NANOSECONDS = 2 * 10**9


class _Status(NamedTuple):
    """What changes when a file does. A program can restore the modification time, but not the status change time."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class CheckpointDigest:
    """A digest of the weights and the configs, with the status that each of their files had."""

    value: str
    statuses: Mapping[Path, _Status]

    @classmethod
    def compute(cls, checkpoint: Checkpoint, private_folder: Path) -> Self:
        configs = () if checkpoint.gguf else (CONFIG_FILE, INDEX_FILE, *QUANTIZATION_FILES)
        names = [*sorted(checkpoint.weights), *(name for name in configs if (checkpoint.folder / name).exists())]
        paths = [checkpoint.folder / name for name in names]
        try:
            statuses = {path: _Status.of(path) for path in paths}
            digests = _file_digests(statuses, private_folder / "digests")
        except OSError as error:
            raise StartupError(f"{error.filename or checkpoint.folder} cannot be read: {error.strerror}") from None
        listing = [(name, digests[path]) for name, path in zip(names, paths, strict=True)]
        return cls(hashlib.sha256(repr(listing).encode()).hexdigest(), statuses)

    def check_unchanged(self) -> None:
        """Call this once the shards have loaded, to be sure that they read what was hashed."""
        for path, status in self.statuses.items():
            with suppress(OSError):
                if _Status.of(path) == status:
                    continue
            raise CheckpointChangedError(f"{path} changed while the model was loading: start the server again")


def _file_digests(statuses: Mapping[Path, _Status], records: Path) -> dict[Path, str]:
    settled_before = time.time_ns() - SETTLED_NANOSECONDS
    digests = {path: _recall(records, path, status) for path, status in statuses.items()}
    unknown = [path for path, digest in digests.items() if not digest]
    num_bytes = sum(statuses[path].size for path in unknown)
    if unknown:
        logger.info(
            "Hashing {} of the model's files for --prefix-cache-dir. Later starts skip this", decimal(num_bytes)
        )
    with LoggedProgress(desc="Hashing", total=num_bytes, unit="B", unit_scale=True) as progress:
        for path in unknown:
            digests[path] = _hash_file(path, progress.update)
            if statuses[path].ctime_ns < settled_before:
                # On a full disk, the file is just hashed again at the next start.
                with suppress(OSError):
                    write_private_file(_record_path(records, path), _record(statuses[path], digests[path]).encode())
    return digests


def _hash_file(path: Path, on_read: Callable[[int], object]) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
            on_read(len(piece))
    return digest.hexdigest()


def _recall(records: Path, path: Path, status: _Status) -> str:
    """Returns a file's remembered digest, or an empty string if its record is missing, damaged or out of date."""
    try:
        record = _record_path(records, path).read_text("ascii")
    except (OSError, UnicodeError):
        return ""
    digest, _, _ = record.partition(" ")
    return digest if record == _record(status, digest) else ""


def _record(status: _Status, digest: str) -> str:
    """The second word is a checksum of the first, and shows the status for which that holds."""
    return f"{digest} {xxhash.xxh3_128_hexdigest(repr((*status, digest)).encode())}"


def _record_path(records: Path, path: Path) -> Path:
    return records / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
