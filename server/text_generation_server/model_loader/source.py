"""Opening a checkpoint as far as its config and its tensors' headers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.files import local_checkpoint
from text_generation_server.checkpoint.gguf.model import GgufModel, is_gguf, read_gguf
from text_generation_server.checkpoint.safetensors_headers import Header, read_headers
from text_generation_server.model_loader.configs import gguf_configs, read_configs
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.fused_experts import split_experts
from text_generation_server.weights.gguf.container import GgufFiles
from text_generation_server.weights.gguf.loader import GgufLoader
from text_generation_server.weights.loader import WeightsLoader
from text_generation_server.weights.tensors import Container, SafetensorsFiles, Tensors


@dataclass(frozen=True)
class ModelSource:
    """An opened checkpoint: everything that can be known about it without reading any weights."""

    config: Config
    model_config: ModelConfig
    headers: Mapping[str, Header]
    loader: WeightsLoader
    # Makes the container for one reader of the tensors.
    container: Callable[[], Container] = SafetensorsFiles

    @classmethod
    def open(cls, path: Path, headers: Mapping[str, Header] | None = None) -> Self:
        """Opens a folder or a GGUF file. If a folder's weights are not downloaded, the caller gives their `headers`."""
        if is_gguf(path):
            return cls.from_gguf(read_gguf(path))
        config, model_config, quantization = read_configs(path)
        loader = StoredFormatLoader(quantization)
        if headers is None:
            headers = read_headers(path / file for file in local_checkpoint(str(path), path).weights)
        return cls(config, model_config, split_experts(headers), loader)

    @classmethod
    def from_gguf(cls, gguf: GgufModel) -> Self:
        """Opens a GGUF model, whose files need not have been downloaded."""
        config, model_config, _ = gguf_configs(gguf)
        files = GgufFiles(gguf, config.values)
        return cls(config, model_config, files.headers, GgufLoader(), lambda: files)

    def open_tensors(self) -> Tensors:
        """The files that are at hand are opened at once, so that any change to them from now on is noticed."""
        tensors = Tensors(self.headers, self.container())
        # A conversion is planned before its source has been downloaded.
        tensors.files.open(filter(Path.exists, {header.file for header in self.headers.values()}))
        return tensors
