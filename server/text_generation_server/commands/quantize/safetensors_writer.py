"""Writing safetensors files a piece at a time.

The library's writer needs a whole file's tensors in memory, and one embedding alone can take 2 GB.
"""

import json
import math
import re
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    # As safetensors spells it.
    dtype: str
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        number = re.search(r"\d+", self.dtype)
        return int(number[0]) if number else 8

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


def total_bytes(specs: Iterable[Spec]) -> int:
    return sum(spec.nbytes for spec in specs)


class TensorFile:
    """The header is written first. Each tensor then fills from its first row on, in any order among the tensors.

    Threads may fill different tensors at once.
    """

    def __init__(self, file: BinaryIO, specs: Mapping[str, Spec]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._unfilled: dict[str, range] = {}
        end = 0
        # The format allows no padding, so wider types go first to keep every tensor aligned.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].bits):
            start, end = end, end + spec.nbytes
            header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [start, end]}
            self._unfilled[name] = range(start, end)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._file, self._lock = file, threading.Lock()
        self._origin = file.write(struct.pack("<Q", len(text)) + text)

    def append(self, name: str, piece: Tensor) -> None:
        space = self._unfilled[name]
        assert piece.nbytes <= len(space), f"{name} is larger than its header says"
        content = piece.flatten().view(torch.uint8).numpy()
        with self._lock:
            self._file.seek(self._origin + space.start)
            self._file.write(content.data)
        self._unfilled[name] = space[piece.nbytes :]

    @property
    def is_full(self) -> bool:
        return not any(self._unfilled.values())


def file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_index(folder: Path, files: Sequence[Mapping[str, Spec]]) -> None:
    index = {
        "metadata": {"total_size": sum(total_bytes(specs.values()) for specs in files)},
        "weight_map": {name: file for file, specs in zip(file_names(len(files)), files, strict=True) for name in specs},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
