"""Reads tensors from GGUF files, under their published names and in their published order of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Grid, Layout, ScaledFloat, as_slice
from text_generation_server.checkpoint.gguf.config import architecture
from text_generation_server.checkpoint.gguf.model import GgufModel, GgufTensor
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.checkpoint.safetensors_headers import Header
from text_generation_server.weights.files import WeightsFiles
from text_generation_server.weights.gguf.blocks import describe_blocks
from text_generation_server.weights.gguf.headers import GgufSlice, published_headers
from text_generation_server.weights.gguf.names import DECODER_NAMES, DEEPSEEK_V4_NAMES
from text_generation_server.weights.packing import round_down, round_up
from text_generation_server.weights.scales import check_finite

_TORCH_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}


class GgufFiles:
    """The `Container` for a GGUF model.

    A matrix in a quantised type is read as bytes, for `decode`. Its range of columns must be whole blocks.
    """

    config_name = "the GGUF metadata"

    def __init__(self, gguf: GgufModel, config: Mapping[str, Any]) -> None:
        self._first_file = gguf.files[0]
        self._names = DEEPSEEK_V4_NAMES if architecture(gguf) == "deepseek4" else DECODER_NAMES
        self.headers = published_headers(gguf, config, self._names)

    def label(self, name: str) -> str:
        if header := self.headers.get(name):
            return f"{header.stored_name} in {header.file}"
        return f"{self._names.stored(name)} in {self._first_file}"

    def read(self, files: WeightsFiles, name: str, header: Header, ranges: Sequence[range]) -> Tensor:
        assert isinstance(header, GgufSlice)
        rows, *columns = [*ranges, *map(range, header.shape[len(ranges) :])]
        # Whole heads are read, so that their rows can be put in order.
        head_dim = header.interleaved_head_dim or 1
        first, last = round_down(rows.start, head_dim), round_up(rows.stop, head_dim)
        stored_rows = range(header.first_row + first, header.first_row + last)
        if columns:
            values = self._read_matrix(files, name, header, stored_rows, *columns)
        else:
            values = self._values(name, header.stored, _read_rows(files, header.stored, range(1)))
            values = values[0, as_slice(stored_rows)]

        if header.interleaved_head_dim:
            # Stored row 2i of a head is the published row i, and row 2i + 1 is row i + head_dim / 2.
            values = values.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return values[rows.start - first : rows.stop - first].contiguous()

    def offset(self, header: Header) -> int:
        assert isinstance(header, GgufSlice)
        first_row = header.first_row if len(header.shape) > 1 else 0
        return header.stored.offset + first_row * _row_bytes(header.stored)

    def _read_matrix(self, files: WeightsFiles, name: str, header: GgufSlice, rows: range, columns: range) -> Tensor:
        data = _read_rows(files, header.stored, rows)
        if header.dtype in _TORCH_DTYPES:
            return self._values(name, header.stored, data)[:, as_slice(columns)]
        block = BLOCK_SIZES[header.dtype]
        return data[:, columns.start // block.weights * block.bytes : columns.stop // block.weights * block.bytes]

    def _values(self, name: str, tensor: GgufTensor, data: Tensor) -> Tensor:
        if tensor.type in _TORCH_DTYPES:
            return data
        return check_finite(self.label(name), decode(tensor.type, data, self.label(name)).dequantize())


def decode(type_name: str, rows: Tensor, label: str) -> Layout:
    """Returns the layout of a matrix in any type, given the rows as `GgufFiles` reads them."""
    if type_name in _TORCH_DTYPES:
        return Dense(rows)
    if type_name == "F8_E4M3":
        num_rows, num_columns = rows.shape
        return ScaledFloat(rows, Grid.of_blocks(torch.ones(1, 1), (num_rows, num_columns), (num_rows, num_columns)))
    return describe_blocks(type_name, rows, label)


def _read_rows(files: WeightsFiles, tensor: GgufTensor, rows: range) -> Tensor:
    """Returns [rows, a row's bytes] in uint8, or a row's values if the type is a torch dtype."""
    row_bytes = _row_bytes(tensor)
    dtype = _TORCH_DTYPES.get(tensor.type, torch.uint8)
    data = files.read(tensor.file, tensor.offset + rows.start * row_bytes, len(rows) * row_bytes, dtype)
    return data.view(len(rows), -1)


def _row_bytes(tensor: GgufTensor) -> int:
    """Here a vector is one row."""
    block = BLOCK_SIZES[tensor.type]
    return (tensor.shape[-1] if tensor.shape else 1) // block.weights * block.bytes
