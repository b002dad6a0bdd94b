"""The model registry, which maps config.json's `model_type` to an architecture.

It imports no torch, so that the launcher can check a config before it downloads the weights.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from text_generation_server.checkpoint.config import Config
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.models.configs.deepseek_v2 import parse_deepseek_v2_config
from text_generation_server.models.configs.deepseek_v4 import parse_deepseek_v4_config
from text_generation_server.models.configs.llama import parse_llama_config
from text_generation_server.system.errors import StartupError


class _Architecture(NamedTuple):
    # The `Model` subclass is given by name, because importing it would import torch.
    module: str
    class_name: str
    parse_config: Callable[[Config], ModelConfig]


_DEEPSEEK_V2 = _Architecture("deepseek_v2", "DeepseekV2", parse_deepseek_v2_config)
_DEEPSEEK_V4 = _Architecture("deepseek_v4", "DeepseekV4", parse_deepseek_v4_config)
_LLAMA = _Architecture("llama", "Llama", parse_llama_config)

_ARCHITECTURES = {
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V2,
    "deepseek_v32": _DEEPSEEK_V2,
    "deepseek_v4": _DEEPSEEK_V4,
    "kimi_k2": _DEEPSEEK_V2,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA,
}


def parse_model_config(config: Config) -> ModelConfig:
    """Returns the architecture's typed config, or raises a `StartupError` that names the key at fault."""
    return _look_up(config.values.get("model_type")).parse_config(config)


def architecture_of(config: Mapping[str, Any]) -> str:
    """Returns the name of the module in `models/` that serves a config. It checks only `model_type`."""
    return _look_up(config.get("model_type")).module


def model_class(model_type: str) -> type[Any]:
    """Imports the `Model` subclass, whose constructor takes the typed config and a `Builder`."""
    architecture = _look_up(model_type)
    found: type[Any] = pkgutil.resolve_name(f"{__package__}.{architecture.module}:{architecture.class_name}")
    return found


def _look_up(model_type: object) -> _Architecture:
    if isinstance(model_type, str) and model_type in _ARCHITECTURES:
        return _ARCHITECTURES[model_type]
    problem = "config.json has no model_type" if model_type is None else f"model_type {model_type!r} is not supported"
    raise StartupError(f"Unknown architecture: {problem}. Supported: {', '.join(_ARCHITECTURES)}")
