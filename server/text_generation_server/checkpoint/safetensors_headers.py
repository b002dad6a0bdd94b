"""The headers of safetensors files, which say what each tensor is and where its bytes are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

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

# A file starts with the length of its header.
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024


def tensor_bytes(dtype: str, shape: Sequence[int]) -> int:
    # A header from the Hub may name an unknown dtype. `Tensors.check_dtype` refuses that, and can name the tensor.
    bits = DTYPE_BITS.get(dtype, 8)
    return math.prod(shape) * bits // 8


@dataclass(frozen=True)
class Header:
    """One tensor's entry in the header of a safetensors file."""

    file: Path
    # The dtype's name in safetensors, such as "BF16".
    dtype: str
    shape: tuple[int, ...]
    # Where its bytes start in the file. It is unknown, and zero, if the file has not been downloaded.
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


def read_headers(files: Iterable[Path]) -> dict[str, Header]:
    """Returns the header of every tensor in the files, by the tensor's name."""
    headers: dict[str, Header] = {}
    for file in files:
        handle = _open(file)
        # The library has checked that the tensors lie end to end, from the end of the header.
        with file.open("rb") as opened:
            offset = _LENGTH_BYTES + int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        for name in handle.offset_keys():
            if name in headers:
                raise StartupError(f"Tensor {name} is in both {headers[name].file} and {file}")
            lazy_tensor = handle.get_slice(name)
            headers[name] = Header(file, lazy_tensor.get_dtype(), tuple(lazy_tensor.get_shape()), offset)
            offset += headers[name].nbytes
    return headers


def _open(file: Path) -> "safe_open":
    # The import is late so that the GPU tests can build models on a machine that has only torch installed.
    from safetensors import SafetensorError, safe_open

    try:
        # For torch, the library would map the file writable, which the kernel refuses if it is larger than memory.
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        if file.stat().st_size < _MAX_LFS_POINTER_BYTES and file.read_bytes().startswith(_LFS_POINTER_START):
            raise StartupError(f"{file} is only a Git LFS pointer: fetch the weights with `git lfs pull`") from None
        raise StartupError(f"{file} is cut off or damaged ({error}): download or copy it again") from None
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}") from None
