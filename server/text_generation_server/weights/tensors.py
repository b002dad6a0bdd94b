"""A checkpoint's tensors by name, whichever files they are in."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from text_generation_kernels.layouts import as_slice
from text_generation_server.errors import StartupError

FLOATS = ("BF16", "F16", "F32")

# Pages read through a mapping count as this process's memory until it is closed, so it is reopened this often.
_MAPPED_BYTES = 128 << 20


@dataclass(frozen=True)
class Header:
    file: Path
    # As safetensors spells it.
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """Also keeps account: a tensor that nothing read or skipped would mean a silently different model."""

    def __init__(self, files: Iterable[Path], on_progress: Callable[[float], None] = lambda _: None) -> None:
        self.headers: dict[str, Header] = {}
        for file in files:
            stored = _open(file)
            for name in stored.offset_keys():
                if name in self.headers:
                    raise StartupError(f"Tensor {name} is in both {self.headers[name].file} and {file}")
                piece = stored.get_slice(name)
                self.headers[name] = Header(file, piece.get_dtype(), tuple(piece.get_shape()))
        self._unused = {name: torch.Size(header.shape).numel() for name, header in self.headers.items()}
        self._total_values, self._used_values = sum(self._unused.values()), 0
        self._on_progress = on_progress
        self._mapping: tuple[Path, safe_open] | None = None
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def header(self, name: str) -> Header:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor {name}")
        return self.headers[name]

    def read(self, name: str, shape: Sequence[int], *ranges: range, dtypes: Collection[str] = FLOATS) -> Tensor:
        """The part of a tensor at `ranges` of its leading axes, in the type that it is stored in."""
        header = self.header(name)
        if header.dtype not in dtypes:
            raise StartupError(f"Tensor {name} is {header.dtype}, but should be {' or '.join(dtypes)}")
        if header.shape != tuple(shape):
            raise StartupError(f"Tensor {name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        if self._mapping is None or self._mapping[0] != header.file:
            self._mapping, self._mapped_bytes = (header.file, _open(header.file)), 0
        mapped: Tensor = self._mapping[1].get_tensor(name)
        self._mapped_bytes += mapped.nbytes
        if self._mapped_bytes > _MAPPED_BYTES:
            self._mapping = None
        self._use(name)
        return mapped[tuple(map(as_slice, ranges))].clone(memory_format=torch.contiguous_format)

    def skip(self, pattern: str) -> None:
        """Marks the tensors whose whole name matches as knowingly left out."""
        for name in [name for name in self._unused if re.fullmatch(pattern, name)]:
            self._use(name)

    def finish(self) -> None:
        self._mapping = None
        if unused := sorted(self._unused):
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(f"The model that config.json describes has no use for tensor {unused[0]}{others}")

    def _use(self, name: str) -> None:
        self._used_values += self._unused.pop(name, 0)
        self._on_progress(self._used_values / max(self._total_values, 1))


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise StartupError(f"{file} is cut off or damaged ({error}): download or copy it again") from None
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}") from None
