"""A checkpoint's tensors by name, whichever files they are in."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.layouts import as_slice
from text_generation_server.system.errors import StartupError

if TYPE_CHECKING:
    from safetensors import safe_open

# From config.json's names to the headers'.
SAFETENSORS_FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
FLOATS = tuple(SAFETENSORS_FLOATS.values())

# Pages read through a mapping count as this process's memory until it is closed, so it is reopened this often.
_MAPPED_BYTES = 128 << 20


class Part(NamedTuple):
    """The rows from `first_row` on of one matrix in a stored tensor of three axes."""

    name: str
    matrix: int
    first_row: int


@dataclass(frozen=True)
class Header:
    file: Path
    # As safetensors spells it.
    dtype: str
    shape: tuple[int, ...]
    # If the file has it only inside another tensor.
    part: Part | None = None

    @property
    def nbytes(self) -> int:
        """A dtype's first number is its bits."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def read_headers(files: Iterable[Path]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for file in files:
        stored = _open(file)
        for name in stored.offset_keys():
            if name in headers:
                raise StartupError(f"Tensor {name} is in both {headers[name].file} and {file}")
            piece = stored.get_slice(name)
            headers[name] = Header(file, piece.get_dtype(), tuple(piece.get_shape()))
    return headers


class Tensors:
    """Also keeps account: a tensor that nothing read or skipped would mean a silently different model."""

    def __init__(self, headers: Mapping[str, Header], on_progress: Callable[[float], None] = lambda _: None) -> None:
        self.headers = headers
        self.unused = {name: header.nbytes for name, header in headers.items()}
        self.skipped = set[str]()
        self._total_bytes, self._used_bytes = sum(self.unused.values()), 0
        self._on_progress = on_progress
        self._mapping: tuple[Path, safe_open] | None = None
        self._mapped_bytes = 0
        self._stored_names: dict[str, str] = {}
        self._model_names: dict[str, str] = {}

    def respell(self, model_name: Callable[[str], str]) -> None:
        """Lets a model ask for tensors and layers by its own names, through `stored_name`, `has_layer` and `skip`."""
        names = {*self.headers, *(name.rpartition(".")[0] for name in self.headers)}
        self._model_names = {name: model_name(name) for name in sorted(names)}
        self._stored_names = {own: name for name, own in self._model_names.items()}

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def has_layer(self, prefix: str) -> bool:
        return any(name.startswith(f"{self.stored_name(prefix)}.") for name in self.headers)

    def header(self, name: str) -> Header:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor {name}")
        return self.headers[name]

    def present(self, prefix: str, suffixes: Iterable[str]) -> tuple[str, ...]:
        """The full names of those of a layer's `suffixes` that are stored."""
        return tuple(name for suffix in suffixes if (name := f"{prefix}.{suffix}") in self)

    def check_dtype(self, name: str, dtypes: Collection[str]) -> Header:
        header = self.header(name)
        if header.dtype not in dtypes:
            raise StartupError(f"Tensor {name} is {header.dtype}, but should be {' or '.join(dtypes)}")
        return header

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> Header:
        """The tensor must have one of `dtypes` and one of `shapes`."""
        header = self.check_dtype(name, dtypes)
        if header.shape not in map(tuple, shapes):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise StartupError(f"Tensor {name} has shape {list(header.shape)}, but config.json implies {wanted}")
        return header

    def read(self, name: str, *ranges: range) -> Tensor:
        """The part of a tensor at `ranges` of its leading axes, in the type that it is stored in."""
        header = self.header(name)
        if self._mapping is None or self._mapping[0] != header.file:
            self._mapping, self._mapped_bytes = (header.file, _open(header.file)), 0
        mapped: Tensor = self._mapping[1].get_tensor(header.part.name if header.part else name)
        if header.part:
            mapped = mapped[header.part.matrix].narrow(0, header.part.first_row, header.shape[0])
        self._mapped_bytes += mapped.nbytes
        if self._mapped_bytes > _MAPPED_BYTES:
            self._mapping = None
        self.use(name)
        return mapped[tuple(map(as_slice, ranges))].clone(memory_format=torch.contiguous_format)

    def use(self, name: str) -> None:
        self._used_bytes += self.unused.pop(name, 0)
        self._on_progress(self._used_bytes / max(self._total_bytes, 1))

    def skip(self, pattern: str) -> None:
        """Marks the tensors whose whole name matches as knowingly left out."""
        for name in [name for name in self.unused if re.fullmatch(pattern, self._model_names.get(name, name))]:
            self.skipped.add(name)
            self.use(name)

    def close(self) -> None:
        self._mapping = None


def _open(file: Path) -> "safe_open":
    # Late, so that the GPU check can build models with only torch installed.
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
            raise StartupError(f"{file} is only a Git LFS pointer: fetch the weights with `git lfs pull`") from None
        raise StartupError(f"{file} is cut off or damaged ({error}): download or copy it again") from None
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}") from None
