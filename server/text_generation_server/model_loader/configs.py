"""Reading and checking a checkpoint's configs. It imports no torch, so the same check also runs before a download."""

from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config, read_config
from text_generation_server.checkpoint.quant_config import QuantizationConfig, read_quantization_config
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.models.registry import parse_model_config


class CheckpointConfigs(NamedTuple):
    """A checkpoint's config.json as it is written, and the model and the quantisation that it describes."""

    raw: Config
    model: ModelConfig
    quantization: QuantizationConfig | None


def read_configs(folder: Path) -> CheckpointConfigs:
    """Raises a `StartupError` for an architecture, a setting or a quantisation method that cannot be served."""
    raw = Config(read_config(folder))
    return CheckpointConfigs(raw, parse_model_config(raw), read_quantization_config(raw, folder))
