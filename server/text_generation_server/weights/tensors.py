"""Reads a checkpoint's tensors by name from its files, which are safetensors unless a `Container` says otherwise."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from text_generation_kernels.layouts import as_slice
from text_generation_server.system.errors import StartupError

if TYPE_CHECKING:
    from safetensors import safe_open

# The bits of one element, for each dtype that safetensors defines.
DTYPE_BITS = {
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
    "BOOL": 8,
    "U8": 8,
    "I8": 8,
    "F8_E4M3": 8,
    "F8_E4M3FNUZ": 8,
    "F8_E5M2": 8,
    "F8_E5M2FNUZ": 8,
    "F8_E8M0": 8,
    "U16": 16,
    "I16": 16,
    "F16": 16,
    "BF16": 16,
    "U32": 32,
    "I32": 32,
    "F32": 32,
    "U64": 64,
    "I64": 64,
    "F64": 64,
    "C64": 64,
}
# The dtypes of unquantised weights. The keys are config.json's names, and the values are safetensors'.
SAFETENSORS_FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
FLOATS = tuple(SAFETENSORS_FLOATS.values())

# Pages that were read through a memory map count as this process's memory until the map is closed. So a file is
# closed, and opened again, after this many bytes.
_MAX_MAPPED_BYTES = 128 << 20
_LFS_POINTER_START = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024


def tensor_bytes(dtype: str, shape: Sequence[int]) -> int:
    # A header from the Hub may name an unknown dtype. `Tensors.check_dtype` refuses that, and can name the tensor.
    bits = DTYPE_BITS.get(dtype, 8)
    return math.prod(shape) * bits // 8


class FusedSlice(NamedTuple):
    """The place of a matrix inside a stored 3-D tensor, such as one expert's projection among fused experts.

    The matrix is `tensors[name][matrix, first_row : first_row + num_rows]`.
    """

    name: str
    matrix: int
    first_row: int


@dataclass(frozen=True)
class Header:
    """One tensor's entry in the header of a safetensors file."""

    file: Path
    # The dtype's name in safetensors, such as "BF16".
    dtype: str
    shape: tuple[int, ...]
    # This is set if the file holds the tensor only as a part of another one.
    part: FusedSlice | None = None

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


def read_headers(files: Iterable[Path]) -> dict[str, Header]:
    """Returns the header of every tensor in the files, by the tensor's name."""
    headers: dict[str, Header] = {}
    for file in files:
        handle = _open(file)
        for name in handle.offset_keys():
            if name in headers:
                raise StartupError(f"Tensor {name} is in both {headers[name].file} and {file}")
            lazy_tensor = handle.get_slice(name)
            headers[name] = Header(file, lazy_tensor.get_dtype(), tuple(lazy_tensor.get_shape()))
    return headers


class _MappedFile:
    """An open safetensors file, with a count of the bytes that its memory map may have brought in."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mapped_bytes = 0
        self._handle = _open(path)

    def view(self, name: str, header: Header) -> Tensor:
        """Returns a tensor that is backed by the memory map."""
        tensor: Tensor
        if header.part is None:
            tensor = self._handle.get_tensor(name)
        else:
            matrix = self._handle.get_tensor(header.part.name)[header.part.matrix]
            tensor = matrix.narrow(0, header.part.first_row, header.shape[0])
        self.mapped_bytes += tensor.nbytes
        return tensor


class Container(Protocol):
    """A kind of weights file, such as safetensors or GGUF. Tensors go by their names in Hugging Face checkpoints."""

    # What messages call the place where the model's sizes are declared.
    config_name: str

    def label(self, name: str) -> str:
        """Returns what messages call a tensor, whether or not it exists."""

    def read(self, name: str, header: Header, ranges: Sequence[range]) -> Tensor:
        """Does the work of `Tensors.read`."""

    def close(self) -> None:
        """Releases what `read` holds open. A later `read` opens its file again."""


class SafetensorsFiles:
    """The `Container` for safetensors files, which it reads through a memory map."""

    config_name = "config.json"

    def __init__(self) -> None:
        self._open_file: _MappedFile | None = None

    def label(self, name: str) -> str:
        return name

    def read(self, name: str, header: Header, ranges: Sequence[range]) -> Tensor:
        if self._open_file is None or self._open_file.path != header.file:
            self._open_file = _MappedFile(header.file)
        view = self._open_file.view(name, header)
        if self._open_file.mapped_bytes > _MAX_MAPPED_BYTES:
            self.close()
        slices = tuple(as_slice(indices) for indices in ranges)
        return view[slices].clone(memory_format=torch.contiguous_format)

    def close(self) -> None:
        self._open_file = None


class Tensors:
    """A reader of a checkpoint's tensors by name, whichever files they are in. It is not thread-safe.

    It tracks which tensors are still unused, because one that is neither read nor skipped means that the model differs
    from the checkpoint's.
    """

    def __init__(
        self,
        headers: Mapping[str, Header],
        on_progress: Callable[[float], None] = lambda _: None,
        container: Container | None = None,
    ) -> None:
        """`on_progress` is called with the fraction of the checkpoint's bytes that has been used."""
        self.headers = headers
        # The size in bytes of each tensor that has been neither read nor skipped.
        self.unused = {name: header.nbytes for name, header in headers.items()}
        self.skipped: set[str] = set()
        self._total_bytes = sum(self.unused.values())
        self._used_bytes = 0
        self._on_progress = on_progress
        self._container = container or SafetensorsFiles()
        self.config_name = self._container.config_name
        self._stored_to_model_name: dict[str, str] = {}
        self._model_to_stored_name: dict[str, str] = {}

    def set_name_mapping(self, to_model_name: Callable[[str], str]) -> None:
        """Lets a model use its own names for tensors and layers in `stored_name`, `has_layer` and `skip`."""
        layer_names = {name.rpartition(".")[0] for name in self.headers}
        stored_names = sorted({*self.headers, *layer_names})
        self._stored_to_model_name = {stored: to_model_name(stored) for stored in stored_names}
        self._model_to_stored_name = {model: stored for stored, model in self._stored_to_model_name.items()}

    def stored_name(self, name: str) -> str:
        """Returns the checkpoint's name for a tensor or layer that the model calls `name`."""
        return self._model_to_stored_name.get(name, name)

    def label(self, name: str) -> str:
        """Returns what messages call a tensor. A GGUF file has names of its own, and they are what its user knows."""
        return self._container.label(name)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def has_layer(self, prefix: str) -> bool:
        stored_prefix = f"{self.stored_name(prefix)}."
        return any(name.startswith(stored_prefix) for name in self.headers)

    def header(self, name: str) -> Header:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor {self.label(name)}")
        return self.headers[name]

    def present(self, prefix: str, suffixes: Iterable[str]) -> tuple[str, ...]:
        """Returns the names `<prefix>.<suffix>` that the checkpoint has."""
        names = (f"{prefix}.{suffix}" for suffix in suffixes)
        return tuple(name for name in names if name in self)

    def check_dtype(self, name: str, dtypes: Collection[str]) -> Header:
        """Returns the header of a tensor, which must have one of `dtypes`."""
        header = self.header(name)
        if header.dtype not in dtypes:
            raise StartupError(f"Tensor {self.label(name)} is {header.dtype}, but should be {' or '.join(dtypes)}")
        return header

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> Header:
        """Returns the header of a tensor, which must have one of `dtypes` and one of `shapes`."""
        header = self.check_dtype(name, dtypes)
        if not any(header.shape == tuple(shape) for shape in shapes):
            expected = " or ".join(str(list(shape)) for shape in shapes)
            raise StartupError(
                f"Tensor {self.label(name)} has shape {list(header.shape)}, but {self.config_name} implies {expected}"
            )
        return header

    def read(self, name: str, *ranges: range) -> Tensor:
        """Returns a copy of a tensor, in its stored dtype, with its leading axes sliced to `ranges`."""
        values = self._container.read(name, self.header(name), ranges)
        self.use(name)
        return values

    def use(self, name: str) -> None:
        """Marks a tensor as used, and reports the progress."""
        self._used_bytes += self.unused.pop(name, 0)
        self._on_progress(self._used_bytes / max(self._total_bytes, 1))

    def skip(self, pattern: str) -> None:
        """Marks the unused tensors whose whole name matches a regular expression as left out on purpose."""
        for name in list(self.unused):
            if re.fullmatch(pattern, self._stored_to_model_name.get(name, name)):
                self.skipped.add(name)
                self.use(name)

    def close(self) -> None:
        """Releases the memory map. A later `read` opens its file again."""
        self._container.close()


def _open(file: Path) -> "safe_open":
    # The import is late so that the GPU tests can build models on a machine that has only torch installed.
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        if file.stat().st_size < _MAX_LFS_POINTER_BYTES and file.read_bytes().startswith(_LFS_POINTER_START):
            raise StartupError(f"{file} is only a Git LFS pointer: fetch the weights with `git lfs pull`") from None
        raise StartupError(f"{file} is cut off or damaged ({error}): download or copy it again") from None
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}") from None
