"""Opening a checkpoint as far as its config and its tensors' headers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.files import local_checkpoint
from text_generation_server.model_loader.configs import read_configs
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.fused_experts import split_experts
from text_generation_server.weights.tensors import Header, read_headers


@dataclass(frozen=True)
class ModelSource:
    """An opened checkpoint: everything that can be known about it without reading any weights."""

    config: Config
    model_config: ModelConfig
    headers: Mapping[str, Header]
    loader: StoredFormatLoader

    @classmethod
    def open(cls, folder: Path, headers: Mapping[str, Header] | None = None) -> Self:
        """If the weights files have not been downloaded, the caller supplies their `headers`."""
        config, model_config, quantization = read_configs(folder)
        loader = StoredFormatLoader(quantization)
        if headers is None:
            headers = read_headers(folder / file for file in local_checkpoint(str(folder), folder).weights)
        return cls(config, model_config, split_experts(headers), loader)
