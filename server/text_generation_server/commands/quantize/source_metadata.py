"""Where the output's config and companion files come from: the source's folder, or its GGUF header."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from text_generation_server.checkpoint.config import read_config
from text_generation_server.checkpoint.files import COMPANION_GLOBS, Checkpoint
from text_generation_server.checkpoint.gguf.config import architecture, model_config
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files
from text_generation_server.commands.quantize.deepseek_v4_names import transformers_name
from text_generation_server.model_loader.configs import gguf_configs, read_configs


class SourceMetadata(Protocol):
    """All that a source says beside its weights. Making one refuses a source whose settings cannot be served."""

    @property
    def companions_folder(self) -> Path | None:
        """The folder from which companion files are copied, if any are."""

    def config(self) -> dict[str, Any]:
        """Returns the contents of config.json. Call it after the download, since a tensor may hold some of them."""

    def write_companions(self, out: Path) -> None: ...

    def module_names(self, layers: list[str]) -> list[str]:
        """Returns the names under which a config must list these layers, for other engines to find them."""


def read_source_metadata(checkpoint: Checkpoint) -> SourceMetadata:
    return _GgufMetadata(checkpoint.gguf) if checkpoint.gguf else _FolderMetadata(checkpoint.folder)


@dataclass(frozen=True)
class _FolderMetadata:
    companions_folder: Path

    def __post_init__(self) -> None:
        read_configs(self.companions_folder)

    def config(self) -> dict[str, Any]:
        return read_config(self.companions_folder)

    def write_companions(self, out: Path) -> None:
        folder = self.companions_folder
        files = {file for glob in COMPANION_GLOBS for file in folder.glob(glob) if file.is_file()}
        for file in files:
            copy = out / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

    def module_names(self, layers: list[str]) -> list[str]:
        return layers


class _GgufMetadata:
    # The files beside a GGUF file may belong to anything, as in a folder of downloads.
    companions_folder = None

    def __init__(self, gguf: GgufModel) -> None:
        gguf_configs(gguf)
        self._gguf = gguf
        self._companions = tokenizer_files(gguf)

    def config(self) -> dict[str, Any]:
        return model_config(self._gguf)

    def write_companions(self, out: Path) -> None:
        for name, text in self._companions.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_text(text, encoding="utf-8")

    def module_names(self, layers: list[str]) -> list[str]:
        if architecture(self._gguf) != "deepseek4":
            return layers
        # transformers renames V4's tensors as it loads them, but not the config's list of layers.
        return list(dict.fromkeys([*layers, *map(transformers_name, layers)]))
