"""Reading and checking a checkpoint's configs. It imports no torch, so the same check also runs before a download."""

from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config, read_config
from text_generation_server.checkpoint.gguf.config import derived_config
from text_generation_server.checkpoint.gguf.model import GgufModel, is_gguf, read_gguf
from text_generation_server.checkpoint.quant_config import QuantizationConfig, read_quantization_config
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.models.registry import parse_model_config


class CheckpointConfigs(NamedTuple):
    """A checkpoint's config.json as it is written, and the model and the quantisation that it describes."""

    raw: Config
    model: ModelConfig
    quantization: QuantizationConfig | None


def read_configs(path: Path) -> CheckpointConfigs:
    """Reads the configs of a folder or of a GGUF file.

    It raises a `StartupError` for an architecture, a setting or a quantisation method that cannot be served.
    """
    if is_gguf(path):
        return gguf_configs(read_gguf(path))
    raw = Config(read_config(path))
    return CheckpointConfigs(raw, parse_model_config(raw), read_quantization_config(raw, path))


def gguf_configs(gguf: GgufModel) -> CheckpointConfigs:
    """Returns the configs that a GGUF header implies. None is for quantisation, since each tensor states its type."""
    raw = derived_config(gguf)
    return CheckpointConfigs(raw, parse_model_config(raw), None)
