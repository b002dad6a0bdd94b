"""A GGUF model as its headers describe it: its metadata, and where each tensor lies in its one or more files."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.header import MAGIC, GgufHeader, TensorInfo, parse_header
from text_generation_server.checkpoint.gguf.names import SplitName, check_is_not_piece, has_gguf_name
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES, TYPE_NAMES, UNQUANTIZED_TYPES
from text_generation_server.system.errors import StartupError

_DEFAULT_ALIGNMENT = 32
_MAX_TENSOR_SIZE = 1 << 32
_MAX_PARTS = 65_535
# ik_llama.cpp numbers its own types from here.
_FIRST_FORK_TYPE_ID = 97
# Other things than models are kept in GGUF files. The keys are values of `general.type` or `general.architecture`.
_NOT_MODELS = {
    "adapter": "is a LoRA adapter, which is not supported: merge it into its model with llama-export-lora",
    "imatrix": "is an importance matrix and not a model: give the model's own file",
    "mmproj": "is a multimodal projector (mmproj) and not a language model: give the model's own file",
    "clip": "is a multimodal projector (mmproj) and not a language model: give the model's own file",
}


@dataclass(frozen=True)
class GgufTensor:
    """The type of one tensor, and the place of its bytes."""

    file: Path
    # A key of `BLOCK_SIZES`.
    type: str
    # The sizes are in torch's order, so the last one is whole blocks.
    shape: tuple[int, ...]
    # This counts from the start of the file.
    offset: int
    nbytes: int


@dataclass(frozen=True)
class GgufModel:
    """The checked headers of a model's files."""

    # The parts of a split are in order.
    files: tuple[Path, ...]
    # The values are numbers, booleans, strings and lists of those.
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, GgufTensor] = field(repr=False)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type not in UNQUANTIZED_TYPES for tensor in self.tensors.values())

    @property
    def stored_dtype(self) -> str:
        """The dtype of an unquantised model's weights. The largest tensor tells, since the norms are always F32."""
        largest = max(self.tensors.values(), key=lambda tensor: math.prod(tensor.shape))
        return {"F32": "float32", "F16": "float16"}.get(largest.type, "bfloat16")


def is_gguf(path: Path) -> bool:
    """Tells whether `path` is meant as a GGUF file: by its name, or else by its first bytes, as for Ollama's blobs."""
    # Unlike Path's methods, os.path's do not raise for an over-long name or a private folder.
    if has_gguf_name(path.name):
        return not os.path.isdir(path)  # noqa: PTH112
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_local_header(path: Path) -> GgufHeader:
    try:
        # Opening a pipe would wait for a writer.
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return parse_header(str(path), size, lambda offset, count: os.pread(file.fileno(), count, offset))
    except FileNotFoundError:
        # A snapshot of the Hub's cache that is mounted or copied without its blobs has only such links.
        cause = f"is a link to {path.readlink()}, which is missing" if path.is_symlink() else "is missing"
        raise missing_file_error(path.name, f"{path} {cause}") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None


def missing_file_error(file_name: str, message: str) -> StartupError:
    """Adds to `message` why a part of a split is needed, since the user may have named another part."""
    split = SplitName.parse(file_name)
    reason = f": it is part {split.number} of {split.num_parts}, and a split needs all its parts" if split else ""
    return StartupError(message + reason)


def read_gguf(path: Path, read_header: Callable[[Path], GgufHeader] = read_local_header) -> GgufModel:
    """Reads and checks the headers of the model that `path` holds, or is any part of.

    `read_header` may read a file from elsewhere, such as the Hub, before it is at its path.
    """
    check_is_not_piece(str(path))
    given = read_header(path)
    files = _find_parts(path, given)
    given_index = _split_position(given)[0]
    headers = [given if index == given_index else read_header(file) for index, file in enumerate(files)]
    _check_is_model(headers[0])

    tensors: dict[str, GgufTensor] = {}
    for index, (file, header) in enumerate(zip(files, headers, strict=True)):
        _check_part(header, index, len(files), first=headers[0])
        for name, tensor in _locate_tensors(file, header):
            if name in tensors:
                raise StartupError(f"{header.name} repeats the tensor {name}, which {tensors[name].file.name} has")
            tensors[name] = tensor
    if len(files) > 1 and (declared := headers[0].metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StartupError(
            f"{headers[0].name} declares {declared!r:.40} tensors, and its {len(files)} parts hold {len(tensors)}: "
            "they are not all of one model"
        )
    return GgufModel(tuple(files), headers[0].metadata, tensors)


def _split_position(header: GgufHeader) -> tuple[int, int]:
    """Returns the index of a file among its model's parts, and the number of parts."""
    keys = Config(header.metadata, header.name)
    # A file that was merged from a split has a count of 0.
    num_parts = keys.integer("split.count", default=1, minimum=0, maximum=_MAX_PARTS)
    if num_parts <= 1:
        return 0, 1
    return keys.integer("split.no", minimum=0, maximum=num_parts - 1), num_parts


def _find_parts(path: Path, header: GgufHeader) -> list[Path]:
    """Returns the paths of all the parts of a file's model, which only the file's name can tell."""
    index, num_parts = _split_position(header)
    if num_parts == 1:
        return [path]
    # Links are followed only as far as a part's name, because in the Hub's cache they end at a nameless blob.
    while (name := SplitName.parse(path.name)) is None and path.is_symlink():
        path = path.parent / path.readlink()
    if name is None or (name.number, name.num_parts) != (index + 1, num_parts):
        raise StartupError(
            f"{header.name} is part {index + 1} of {num_parts} of a model, and the others are found by its name: "
            f"it must end in -{index + 1:05}-of-{num_parts:05}.gguf"
        )
    return [path.with_name(part) for part in name.parts()]


def _check_is_model(header: GgufHeader) -> None:
    for key in ("general.type", "general.architecture"):
        value = header.metadata.get(key)
        if isinstance(value, str) and value in _NOT_MODELS:
            raise StartupError(f"{header.name} {_NOT_MODELS[value]}")


def _check_part(header: GgufHeader, index: int, num_parts: int, first: GgufHeader) -> None:
    """Refuses a file that has the name of a part, and is another part or belongs to another model."""
    position = _split_position(header)
    if position != (index, num_parts):
        raise StartupError(
            f"{header.name} is named as part {index + 1} of {num_parts}, and holds part {position[0] + 1} of "
            f"{position[1]}: download it again"
        )
    for key in ("split.tensors.count", "general.architecture", "general.name", "general.file_type"):
        if index and key in header.metadata and key in first.metadata and header.metadata[key] != first.metadata[key]:
            raise StartupError(f"{header.name} and {first.name} are parts of different models: their {key} differs")


def _locate_tensors(file: Path, header: GgufHeader) -> list[tuple[str, GgufTensor]]:
    """Returns a file's tensors, once it is sure that each has bytes of its own within the file."""
    keys = Config(header.metadata, header.name)
    alignment = keys.integer("general.alignment", default=_DEFAULT_ALIGNMENT, maximum=1 << 31)
    if alignment.bit_count() != 1:
        raise keys.refusal("general.alignment", "must be a power of two")
    data_start = header.header_bytes + -header.header_bytes % alignment

    tensors = []
    for info in header.tensors:
        type_name = _supported_type(header, info)
        nbytes = _count_bytes(header, info, type_name)
        if info.offset % alignment:
            raise StartupError(f"{header.name} is damaged: {info.name} is not aligned to {alignment} bytes")
        tensors.append((info.name, GgufTensor(file, type_name, info.sizes[::-1], data_start + info.offset, nbytes)))

    extents = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors)
    for (_, end, name), (next_start, _, next_name) in pairwise(extents):
        if end > next_start:
            raise StartupError(f"{header.name} is damaged: {name} and {next_name} overlap")
    if extents and (end := extents[-1][1]) > header.file_bytes:
        raise StartupError(
            f"{header.name} is cut off: it has {header.file_bytes:,} bytes, and its tensors need {end:,}. "
            "Download it again"
        )
    return tensors


def _supported_type(header: GgufHeader, info: TensorInfo) -> str:
    type_name = TYPE_NAMES.get(info.type_id)
    if type_name is not None and type_name in BLOCK_SIZES:
        return type_name
    if type_name is not None:
        description = f"the type {type_name} ({info.type_id}), which is not supported"
    else:
        origin = ", perhaps one of ik_llama.cpp's" if info.type_id >= _FIRST_FORK_TYPE_ID else ""
        description = f"the unknown type {info.type_id}{origin}"
    raise StartupError(f"{header.name}: {info.name} has {description}. Supported: {', '.join(BLOCK_SIZES)}")


def _count_bytes(header: GgufHeader, info: TensorInfo, type_name: str) -> int:
    if (size := max(info.sizes, default=1)) > _MAX_TENSOR_SIZE:
        raise StartupError(
            f"{header.name} is damaged: {info.name} has a size of {size:,}, and the limit is {_MAX_TENSOR_SIZE:,}"
        )
    block = BLOCK_SIZES[type_name]
    row_weights = info.sizes[0] if info.sizes else 1
    if row_weights % block.weights:
        raise StartupError(
            f"{header.name} is damaged: {info.name} has rows of {row_weights} weights, and a block of {type_name} "
            f"has {block.weights}"
        )
    return math.prod(info.sizes) // block.weights * block.bytes
