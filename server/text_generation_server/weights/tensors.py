"""Reads a checkpoint's tensors by name from its files, which are safetensors unless a `Container` says otherwise."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from text_generation_kernels.layouts import as_slice
from text_generation_server.checkpoint.safetensors_headers import Header
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.files import WeightsFiles

_TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Container(Protocol):
    """A kind of weights file, such as safetensors or GGUF. Tensors go by their names in Hugging Face checkpoints."""

    # What messages call the place where the model's sizes are declared.
    config_name: str

    def label(self, name: str) -> str:
        """Returns what messages call a tensor, whether or not it exists."""

    def read(self, files: WeightsFiles, name: str, header: Header, ranges: Sequence[range]) -> Tensor:
        """Does the work of `Tensors.read`."""

    def offset(self, header: Header) -> int:
        """Returns where a tensor's bytes start in its file."""


class SafetensorsFiles:
    """The `Container` for safetensors files."""

    config_name = "config.json"

    def label(self, name: str) -> str:
        return name

    def read(self, files: WeightsFiles, name: str, header: Header, ranges: Sequence[range]) -> Tensor:
        if header.dtype not in _TORCH_DTYPES:
            raise StartupError(f"Tensor {name} is {header.dtype}, which is not supported")
        dtype = _TORCH_DTYPES[header.dtype]
        if not ranges or not header.nbytes:
            values = files.read(header.file, header.offset, header.nbytes, dtype).view(header.shape)
            return values[tuple(map(as_slice, ranges))]
        num_rows, *row_shape = header.shape
        row_bytes = header.nbytes // num_rows
        rows = range(num_rows)[as_slice(ranges[0])]
        values = files.read(header.file, header.offset + rows.start * row_bytes, len(rows) * row_bytes, dtype)
        return values.view(len(rows), *row_shape)[:, *map(as_slice, ranges[1:])].contiguous()

    def offset(self, header: Header) -> int:
        return header.offset


class Tensors:
    """A reader of a checkpoint's tensors by name, whichever files they are in. Several threads may read.

    It tracks which tensors are still unused, because one that is neither read nor skipped means that the model differs
    from the checkpoint's.
    """

    def __init__(self, headers: Mapping[str, Header], container: Container | None = None) -> None:
        self.headers = headers
        # The size in bytes of each tensor that has been neither read nor skipped.
        self.unused = {name: header.nbytes for name, header in headers.items()}
        self.skipped: set[str] = set()
        self.files = WeightsFiles()
        # It is called with the name of each tensor that is used, and not with those that are skipped.
        self.on_first_use: Callable[[str], None] = lambda _: None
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
        values = self._container.read(self.files, name, self.header(name), ranges)
        self.use(name)
        return values

    def read_rows(self, name: str, row_ids: Sequence[int]) -> Tensor:
        """Returns some rows of a matrix that may be far too large to read whole. Each distinct row is read once.

        They are in the stored dtype, or are a row's bytes if it is in one of GGUF's quantised types.
        """
        header = self.header(name)
        num_rows, _ = header.shape
        distinct, order = torch.tensor(row_ids, dtype=torch.int64).unique(return_inverse=True)
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < num_rows:
            raise IndexError(f"Tensor {self.label(name)} has only the rows 0 to {num_rows - 1}")
        row_bytes = header.nbytes // num_rows
        offsets = self._container.offset(header) + distinct * row_bytes
        rows = self.files.read_scattered(header.file, offsets.tolist(), row_bytes)
        return rows[order].view(_TORCH_DTYPES.get(header.dtype, torch.uint8))

    def read_ahead(self, name: str, start: int, size: int) -> None:
        """Has the kernel start to read `size` of a tensor's bytes, from its byte `start` on."""
        header = self.header(name)
        self.files.read_ahead(header.file, self._container.offset(header) + start, size)

    def use(self, name: str) -> None:
        """Marks a tensor as used."""
        if self.unused.pop(name, None) is not None:
            self.on_first_use(name)

    def leave_on_disk(self, name: str) -> None:
        """Marks a tensor as one that the model has a use for, but that loading does not read."""
        self.unused.pop(name, None)

    def skip(self, pattern: str) -> None:
        """Marks the unused tensors whose whole name matches a regular expression as left out on purpose."""
        for name in list(self.unused):
            if re.fullmatch(pattern, self._stored_to_model_name.get(name, name)):
                self.skipped.add(name)
                del self.unused[name]
