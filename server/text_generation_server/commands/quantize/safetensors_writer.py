"""A streaming safetensors writer.

The library's writer needs a whole file's tensors in memory, and one embedding alone can take 2 GB.
"""

import json
import struct
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint.files import INDEX_FILE, SINGLE_WEIGHTS_FILE
from text_generation_server.checkpoint.safetensors_headers import DTYPE_BITS, tensor_bytes

# The header is padded with spaces to a multiple of this, so that the data is aligned for every dtype.
_HEADER_ALIGNMENT = 8


class TensorSpec(NamedTuple):
    """The dtype and shape of a tensor that is to be written."""

    # The dtype's name in safetensors, such as "BF16".
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


def total_bytes(specs: Iterable[TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs)


class SafetensorsWriter:
    """A writer of one safetensors file. It writes the header at once, and the tensors as their rows arrive.

    Each tensor is filled from its first row on. Different tensors may be filled in any order, and by different threads.
    """

    def __init__(self, file: BinaryIO, specs: Mapping[str, TensorSpec]) -> None:
        self._file = file
        self._lock = threading.Lock()
        # The byte offsets in the data section that each tensor has yet to fill.
        self._unwritten: dict[str, range] = {}

        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        # The format allows no padding between tensors, so wider dtypes go first to keep every tensor aligned.
        for name in sorted(specs, key=lambda name: DTYPE_BITS[specs[name].dtype], reverse=True):
            spec = specs[name]
            end = offset + spec.nbytes
            header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, end]}
            self._unwritten[name] = range(offset, end)
            offset = end

        header_json = json.dumps(header, separators=(",", ":")).encode()
        padding = -len(header_json) % _HEADER_ALIGNMENT
        header_json += b" " * padding
        self._data_start = file.write(struct.pack("<Q", len(header_json)) + header_json)

    def append(self, name: str, rows: Tensor) -> None:
        """Writes the next rows of a tensor. Only their bytes matter, and not their dtype or shape."""
        unwritten = self._unwritten[name]
        assert rows.nbytes <= len(unwritten), f"{name} is larger than its header says"
        data = rows.flatten().view(torch.uint8).numpy().data
        with self._lock:
            self._file.seek(self._data_start + unwritten.start)
            self._file.write(data)
        self._unwritten[name] = unwritten[rows.nbytes :]

    @property
    def is_complete(self) -> bool:
        return all(len(unwritten) == 0 for unwritten in self._unwritten.values())


def weights_file_names(num_files: int) -> list[str]:
    if num_files == 1:
        return [SINGLE_WEIGHTS_FILE]
    return [f"model-{number:05}-of-{num_files:05}.safetensors" for number in range(1, num_files + 1)]


def write_index(folder: Path, specs_by_file: Mapping[str, Mapping[str, TensorSpec]]) -> None:
    """Writes the index, which tells readers the file of each tensor."""
    index = {
        "metadata": {"total_size": sum(total_bytes(specs.values()) for specs in specs_by_file.values())},
        "weight_map": {name: file_name for file_name, specs in specs_by_file.items() for name in specs},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
