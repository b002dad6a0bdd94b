"""The files of the prefix cache: one for each block and rank, named by its key, with a checksum at its end.

A file's modification time is that of its last use. So there is no index on disk that could be damaged, and servers
that share the folder need no lock.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from text_generation_server.shard.kv_connector.folder import TEMPORARY_SUFFIX, write_private_file
from text_generation_server.weights.packing import round_up

_CHECKSUM_BYTES = 16
# A file takes whole blocks of the file system, which usually have this size.
_ALLOCATION_BYTES = 4096
_NAMESPACE = re.compile(r"(?P<model>[0-9a-f]{32})-(?P<rank>\d+)-(?P<layout>[0-9a-f]{8})", re.ASCII)
_BLOCK_FILE = re.compile(rf"(?P<key>[0-9a-f]{{64}})(?P<temporary>\.\w+{re.escape(TEMPORARY_SUFFIX)})?")


class DamagedBlockError(Exception):
    """A block's file has the wrong size or checksum."""


class Namespace(NamedTuple):
    """The subfolder of one rank of one model. `model` and `layout` are digests, of 32 and 8 hexadecimal digits."""

    model: str
    rank: str
    layout: str


class BlockFile(NamedTuple):
    """The name of one block's file."""

    namespace: Namespace
    key: bytes


class FileStatus(NamedTuple):
    """A file's time of last use, in nanoseconds since the epoch, and the bytes that it takes."""

    last_used: int
    size: int


def size_on_disk(block_bytes: int) -> int:
    return round_up(block_bytes + _CHECKSUM_BYTES, _ALLOCATION_BYTES)


class BlockFiles:
    """The I/O on the block files in a private folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def namespaces(self) -> list[Namespace]:
        matches = []
        # The folder is missing if the disk was too full to create it.
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            matches = [_NAMESPACE.fullmatch(entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]
        return [Namespace(*match.groups()) for match in matches if match]

    def scan(self, namespace: Namespace) -> Iterator[tuple[BlockFile, FileStatus]]:
        """Yields a namespace's block files. It deletes what a killed writer left, and an empty subfolder."""
        subfolder = self._subfolder(namespace)
        # Another server may delete any of these at any time, and writes its subfolder again if it is missing.
        with suppress(OSError), os.scandir(subfolder) as entries:
            for entry in entries:
                match = _BLOCK_FILE.fullmatch(entry.name)
                with suppress(OSError):
                    if match and match["temporary"]:
                        Path(entry).unlink()
                    elif match and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        file = BlockFile(namespace, bytes.fromhex(match["key"]))
                        yield file, FileStatus(status.st_mtime_ns, round_up(status.st_size, _ALLOCATION_BYTES))
        with suppress(OSError):
            subfolder.rmdir()

    def write(self, file: BlockFile, data: Tensor, last_used: int) -> None:
        # Nothing is synced to the disk, since the checksum makes a file that a power cut has damaged a miss.
        contents = data.numpy().data
        write_private_file(self._path(file), contents, _checksum(file, contents), mtime_ns=last_used)

    def read(self, file: BlockFile, num_bytes: int) -> Tensor:
        data = torch.empty(num_bytes, dtype=torch.uint8)
        contents = data.numpy().data
        with self._path(file).open("rb") as stream:
            stream.readinto(contents)
            # The extra byte shows a file that is too long.
            checksum = stream.read(_CHECKSUM_BYTES + 1)
        if checksum != _checksum(file, contents):
            raise DamagedBlockError("its checksum is wrong")
        return data

    def touch(self, file: BlockFile, last_used: int) -> None:
        os.utime(self._path(file), ns=(last_used, last_used))

    def delete(self, file: BlockFile) -> None:
        with suppress(OSError):
            self._path(file).unlink()

    def _subfolder(self, namespace: Namespace) -> Path:
        return self._folder / "-".join(namespace)

    def _path(self, file: BlockFile) -> Path:
        return self._subfolder(file.namespace) / file.key.hex()


def _checksum(file: BlockFile, contents: memoryview) -> bytes:
    """Covers the name too, so that an intact file in another's place is also a miss."""
    checksum = xxhash.xxh3_128("-".join(file.namespace).encode() + file.key)
    checksum.update(contents)
    return checksum.digest()
