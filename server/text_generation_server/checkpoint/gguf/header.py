"""Parses the header of one GGUF file, within limits on time and memory.

The `gguf` package's reader takes many seconds over a large vocabulary, trusts the counts in a header, and needs the
whole file on disk. This parser asks for ranges of bytes, so it also reads a file that is still on the Hub.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from text_generation_server.system.errors import StartupError

MAGIC = b"GGUF"
# Version 3 only added big-endian files to version 2. Version 1 had 32-bit counts.
_VERSIONS = (2, 3)

# The largest published headers have about 16 MB, with 1.3 million array items, 100 keys and 2,000 tensors.
MAX_HEADER_BYTES = 200_000_000
MAX_ARRAY_ITEMS = 5_000_000
MAX_KEYS = 65_536
MAX_TENSORS = 65_536
_MAX_NAME_BYTES = 1024
_MAX_ARRAY_DEPTH = 4
_MAX_RANK = 4

# Each later read doubles the bytes at hand, so that a header on the Hub takes few requests.
_FIRST_READ_BYTES = 1 << 18
# A value is a string, an array, or a scalar with one of these formats of `struct`. The keys are the ids of the types.
_SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_STRING_LENGTH = struct.Struct("<Q")

# These are the first bytes, in lower case, of files that people mistake for a GGUF file.
_MISTAKEN_FILES = {
    (b"version https://git-lfs",): "is a Git LFS pointer and not the model: run `git lfs pull`, or download the file",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page and not the model: download the file from its direct link",
    (b"lmgg", b"fmgg", b"tjgg"): "is in the GGML format that came before GGUF: use a GGUF file of the model",
}

# Given an offset and a count, this returns those bytes of a file.
ReadRange = Callable[[int, int], bytes]


class TensorInfo(NamedTuple):
    """A tensor's entry in a header, as it is written."""

    name: str
    # The innermost size is first, which is the reverse of torch's order.
    sizes: tuple[int, ...]
    type_id: int
    # This counts from the start of the tensors' data.
    offset: int


@dataclass(frozen=True)
class GgufHeader:
    """The header of one file. Its syntax has been checked, and its meaning has not."""

    # What error messages call the file.
    name: str
    file_bytes: int
    header_bytes: int
    metadata: Mapping[str, Any]
    tensors: Sequence[TensorInfo]


def parse_header(name: str, file_bytes: int, read_range: ReadRange) -> GgufHeader:
    """Parses the header of a file of `file_bytes`. In a string, bytes that are not UTF-8 become U+FFFD."""
    return _Parser(name, file_bytes, read_range).header()


class _Parser:
    """A position in a file, whose bytes are read as far as they are needed."""

    def __init__(self, name: str, file_bytes: int, read_range: ReadRange) -> None:
        self._name = name
        self._file_bytes = file_bytes
        self._read_range = read_range
        self._data = b""
        self._position = 0
        self._num_array_items = 0

    def header(self) -> GgufHeader:
        self._check_magic()
        self._check_version()
        num_tensors = self._count("Q", "the number of tensors", MAX_TENSORS)
        num_keys = self._count("Q", "the number of keys", MAX_KEYS)
        metadata = {}
        for _ in range(num_keys):
            key = self._identifier("a key")
            if key in metadata:
                raise self._damaged(f"it has the key {key} twice")
            [metadata[key]] = self._values(key, self._scalar("I"), count=1)
        tensors = [self._tensor() for _ in range(num_tensors)]
        return GgufHeader(self._name, self._file_bytes, self._position, metadata, tensors)

    def _check_magic(self) -> None:
        if self._file_bytes == 0:
            raise StartupError(f"{self._name} is empty: download it again")
        self._read_to(1)
        if not MAGIC.startswith(self._data[: len(MAGIC)]):
            start = self._data.lstrip().lower()
            causes = (cause for prefixes, cause in _MISTAKEN_FILES.items() if start.startswith(prefixes))
            cause = next(causes, f"is not a GGUF file: it starts with {self._data[:16]!r}")
            raise StartupError(f"{self._name} {cause}")
        self._take(len(MAGIC))

    def _check_version(self) -> None:
        field = self._take(4)
        if int.from_bytes(field, "big") in _VERSIONS:
            raise StartupError(f"{self._name} is big-endian, which is not supported: use a little-endian file")
        version = int.from_bytes(field, "little")
        if version not in _VERSIONS:
            supported = ", ".join(map(str, _VERSIONS))
            raise StartupError(
                f"{self._name} has GGUF version {version}, which is not supported. Supported: {supported}"
            )

    def _tensor(self) -> TensorInfo:
        name = self._identifier("a tensor's name")
        rank = self._count("I", f"the rank of {name}", _MAX_RANK)
        return TensorInfo(name, self._scalars("Q", rank), type_id=self._scalar("I"), offset=self._scalar("Q"))

    def _identifier(self, what: str) -> str:
        """Reads a key or a tensor's name. Error messages quote these, so they must be short and printable."""
        text = self._take(self._count("Q", f"the length of {what}", _MAX_NAME_BYTES)).decode(errors="replace")
        if not text or not text.isprintable():
            raise self._damaged(f"{what} is {text[:40]!r}")
        return text

    def _values(self, key: str, value_type: int, count: int, depth: int = 0) -> list[Any]:
        if value_type in _SCALAR_FORMATS:
            return list(self._scalars(_SCALAR_FORMATS[value_type], count))
        if value_type == _STRING_TYPE:
            return self._strings(key, count)
        if value_type == _ARRAY_TYPE:
            return [self._array(key, depth + 1) for _ in range(count)]
        raise self._damaged(f"{key} has the unknown value type {value_type}")

    def _array(self, key: str, depth: int) -> list[Any]:
        if depth > _MAX_ARRAY_DEPTH:
            raise self._damaged(f"{key} nests arrays more than {_MAX_ARRAY_DEPTH} deep")
        item_type, count = self._scalar("I"), self._scalar("Q")
        self._num_array_items += count
        if self._num_array_items > MAX_ARRAY_ITEMS:
            raise self._damaged(f"{key} has {count:,} items, and the limit for all arrays is {MAX_ARRAY_ITEMS:,}")
        return self._values(key, item_type, count, depth)

    def _strings(self, key: str, count: int) -> list[str]:
        # Nearly all of the time goes here, on the vocabulary, so the loop calls no method while it has bytes at hand.
        strings = []
        data, end = self._data, self._position
        for _ in range(count):
            start = end + _STRING_LENGTH.size
            if start > len(data):
                data = self._read_to(start)
            (length,) = _STRING_LENGTH.unpack_from(data, end)
            end = start + length
            if end > len(data):
                self._check_limit(f"the length of a string in {key}", length, MAX_HEADER_BYTES)
                data = self._read_to(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _count(self, format_character: str, what: str, limit: int) -> int:
        count = self._scalar(format_character)
        self._check_limit(what, count, limit)
        return count

    def _check_limit(self, what: str, count: int, limit: int) -> None:
        if count > limit:
            raise self._damaged(f"{what} is {count:,}, and the limit is {limit:,}")

    def _scalar(self, format_character: str) -> int:
        return int(self._scalars(format_character, 1)[0])

    def _scalars(self, format_character: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{format_character}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        return self._read_to(self._position)[start : self._position]

    def _read_to(self, end: int) -> bytes:
        """Returns the start of the file, with at least `end` bytes."""
        num_read = len(self._data)
        if end <= num_read:
            return self._data
        if end > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is over {MAX_HEADER_BYTES // 10**6} MB, which is the limit")
        if end <= self._file_bytes:
            target = min(max(end, 2 * num_read, _FIRST_READ_BYTES), self._file_bytes, MAX_HEADER_BYTES)
            self._data += self._read_range(num_read, target - num_read)
        if end > len(self._data):
            raise StartupError(
                f"{self._name} is cut off in its header, at {self._file_bytes:,} bytes: download it again"
            )
        return self._data

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self._name} is damaged: {cause}")
