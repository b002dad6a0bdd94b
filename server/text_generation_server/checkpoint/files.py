"""The files that make up a checkpoint. The Hub download, the weights override and `quantize` all use these lists."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from text_generation_server.checkpoint.config import CONFIG_FILE, read_config, read_json
from text_generation_server.checkpoint.gguf.model import GgufModel, read_gguf
from text_generation_server.checkpoint.gguf.selection import list_models
from text_generation_server.system.errors import StartupError

SINGLE_WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATES_FOLDER = "additional_chat_templates"
_ADAPTER_CONFIG_FILE = "adapter_config.json"

# The largest metadata files are the index and the tokenizer, of which the largest published have about 35 MB.
MAX_METADATA_BYTES = 200_000_000

# The router reads these, as well as config.json. A test compares the list with the router's source.
_ROUTER_FILES = (
    "generation_config.json",
    TOKENIZER_FILE,
    "tiktoken.model",
    TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES_FOLDER}/tool_use.jinja",
)
# Some quantisers keep their settings in a side file. Old ones state no `quant_method`, so the file's name implies it.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# Serving reads these files and the weights, and no others. Most of them are optional.
METADATA_FILES = (CONFIG_FILE, *_ROUTER_FILES, INDEX_FILE, *QUANTIZATION_FILES)

# Companion files are those that `quantize` copies unchanged: the router's, and those that other engines need. This is
# an allow list, because a deny list would have to name every tool's own notes.
COMPANION_GLOBS = (
    *_ROUTER_FILES,
    "tokenizer*",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    f"{TEMPLATES_FOLDER}/*",
    "LICENSE*",
    "NOTICE*",
    # Benthic never runs a model's code, but other engines follow the configs' `auto_map` to it.
    "*.py",
)
# Only a checkpoint has files with these names, whereas the globs above also match someone's train.py.
_STANDARD_NAME_PATTERNS = (
    *map(re.escape, METADATA_FILES),
    r"model(-\d+-of-\d+)?\.safetensors",
    r"added_tokens\.json",
    r"vocab\.(json|txt)",
    r"merges\.txt",
    r"(tokenizer|tiktoken|spiece)\.model(\.v\d+)?",
    r"\w+\.tiktoken",
    rf"{TEMPLATES_FOLDER}/[^/]+\.jinja",
    r"(LICENSE|NOTICE)([-_][A-Z]+)?(\.md|\.txt)?",
)

# The router has a built-in chat encoder for these models, so they need no chat template.
_BUILT_IN_CHAT_MODEL_TYPES = ("deepseek_v32", "deepseek_v4")


def is_companion(name: str) -> bool:
    """Tells whether `name`, a path relative to a checkpoint's folder, matches one of `COMPANION_GLOBS`."""
    # fnmatch lets `*` match a slash, so the depths are compared too.
    return any(name.count("/") == glob.count("/") and fnmatchcase(name, glob) for glob in COMPANION_GLOBS)


def has_standard_name(name: str) -> bool:
    """Tells whether `name`, a path relative to a folder, can only be a checkpoint's file."""
    return any(re.fullmatch(pattern, name) for pattern in _STANDARD_NAME_PATTERNS)


@dataclass(frozen=True)
class Checkpoint:
    """A model on disk. Its metadata files or GGUF headers have been read, but its weights may still await download."""

    # The Hub id, or the path as the user wrote it.
    name: str
    folder: Path
    # The size in bytes of each weights file, by its path from `folder`.
    weights: Mapping[str, int]
    # The Hub commit, or None for a local folder.
    commit: str | None = None
    # The headers of a GGUF model, which take the place of the metadata files.
    gguf: GgufModel | None = None
    # The folder of the tokenizer.json that was made for a model which has none. For a GGUF model it has the other
    # metadata files too.
    converted_folder: Path | None = None

    @classmethod
    def of_gguf(cls, name: str, folder: Path, gguf: GgufModel, sizes: Mapping[str, int], commit: str | None) -> Self:
        if not gguf.tensors:
            raise StartupError(f"{gguf.files[0]} has no tensors: it holds only metadata, such as a vocabulary")
        files = (file.relative_to(folder).as_posix() for file in gguf.files)
        return cls(name, folder, {file: sizes[file] for file in files}, commit, gguf)

    @property
    def path(self) -> Path:
        """The path from which the model is loaded: its folder, or its first GGUF file."""
        return self.gguf.files[0] if self.gguf else self.folder

    @property
    def metadata_folder(self) -> Path:
        """The folder from which the router reads the config and the chat templates."""
        return self.converted_folder if self.gguf and self.converted_folder else self.folder

    def can_chat(self) -> bool:
        """Tells whether the router will have a chat template or a built-in chat encoder for this model."""
        folder = self.metadata_folder
        if read_config(folder).get("model_type") in _BUILT_IN_CHAT_MODEL_TYPES:
            return True
        if any(folder.glob("chat_template.*")):
            return True
        tokenizer_config = folder / TOKENIZER_CONFIG_FILE
        return tokenizer_config.exists() and bool(read_json(tokenizer_config).get("chat_template"))


def local_checkpoint(name: str, folder: Path, commit: str | None = None) -> Checkpoint:
    """Returns the checkpoint in `folder`, which must have its config and all of its weights files."""
    try:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    except OSError as error:
        raise StartupError(f"{folder} cannot be read: {error.strerror}") from None
    check_is_model(str(folder), sizes)
    weights = {file: sizes[file] for file in select_weights_files(name, folder, sizes)}
    return Checkpoint(name, folder, weights, commit)


def gguf_checkpoint(name: str, folder: Path, file: str, commit: str | None = None) -> Checkpoint:
    """Returns the checkpoint that `file`, a GGUF file's path from `folder`, holds or is a part of."""
    gguf = read_gguf(folder / file)
    # A link may lead to a split that is elsewhere.
    if not gguf.files[0].is_relative_to(folder):
        folder = gguf.files[0].parent
    sizes = {part.relative_to(folder).as_posix(): part.stat().st_size for part in gguf.files}
    return Checkpoint.of_gguf(name, folder, gguf, sizes, commit)


def list_files(folder: Path, max_depth: int) -> list[str]:
    """Returns the relative paths of the files in `folder`, and in its readable subfolders down to `max_depth`."""
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        relative = Path(parent).relative_to(folder)
        subfolders[:] = [name for name in subfolders if len(relative.parts) < max_depth and not name.startswith(".")]
        files += [(relative / name).as_posix() for name in names]
    return files


def holds_only_gguf(files: Collection[str]) -> bool:
    """Tells whether a listing has GGUF models and no safetensors model, which would be served in their place.

    A config.json does not make one: many GGUF repositories keep a copy of it.
    """
    has_safetensors = CONFIG_FILE in files and bool(_safetensors_files(files))
    return not has_safetensors and bool(list_models(files))


def check_is_model(name: str, files: Collection[str]) -> None:
    """Refuses a listing of files that has a LoRA adapter or lacks config.json."""
    # transformers applies an adapter that lies beside the weights, so the base model's answers would be wrong ones.
    if _ADAPTER_CONFIG_FILE in files:
        raise StartupError(
            f"{name} has {_ADAPTER_CONFIG_FILE}, and LoRA adapters are not supported: merge the adapter into its model "
            "(PEFT's merge_and_unload), or remove that file to use the base model alone"
        )
    if CONFIG_FILE not in files:
        raise StartupError(f"{name} has no {CONFIG_FILE}, and no GGUF file")


def select_weights_files(name: str, folder: Path, files: Collection[str]) -> list[str]:
    """Selects one set of weights from `files`, which may also hold copies of them in other layouts.

    Only the index, if there is one, has to be in `folder` already.
    """
    candidates = _safetensors_files(files)
    if not candidates:
        raise StartupError(f"{name} has no .safetensors or .gguf weights, and no other format is read")

    indexed = _indexed_files(folder / INDEX_FILE) if INDEX_FILE in files else set()
    # An index that names none of the files is ignored, because some converters copy the index of their input.
    if indexed & candidates:
        if missing := sorted(indexed - candidates):
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise StartupError(f"{name} is missing {missing[0]}{others}, which {INDEX_FILE} lists")
        return sorted(indexed)
    if SINGLE_WEIGHTS_FILE in candidates:
        return [SINGLE_WEIGHTS_FILE]
    # Mistral publishes a second copy of the weights, in its own layout, as consolidated.safetensors.
    preferred = {file for file in candidates if not file.startswith("consolidated")}
    return sorted(preferred or candidates)


def _safetensors_files(files: Collection[str]) -> set[str]:
    # Hidden files are left out, because macOS copies a file's attributes to other file systems as "._<name>".
    visible = (file for file in files if "/" not in file and not file.startswith("."))
    return {file for file in visible if file.endswith(".safetensors")}


def _indexed_files(index: Path) -> set[str]:
    weight_map = read_json(index, MAX_METADATA_BYTES).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    return {str(file) for file in weight_map.values()}
