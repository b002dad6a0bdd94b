"""Which class serves which `model_type`. Imports no torch, so that the launcher can ask too."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from text_generation_server.system.errors import StartupError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config
    from text_generation_server.layers.builder import Builder
    from text_generation_server.models.model import Model

_DEEPSEEK_V2 = "deepseek_v2:DeepseekV2"
_ARCHITECTURES = {
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V2,
    "deepseek_v32": _DEEPSEEK_V2,
    "deepseek_v4": "deepseek_v4:DeepseekV4",
    "kimi_k2": _DEEPSEEK_V2,
    "llama": "llama:Llama",
    "mistral": "llama:Llama",
    "qwen2": "llama:Llama",
    "qwen3": "llama:Llama",
    "qwen3_moe": "llama:Llama",
}


def architecture_of(config: Mapping[str, Any]) -> str:
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in _ARCHITECTURES:
        return _ARCHITECTURES[model_type]
    found = "config.json has no model_type" if model_type is None else f"model_type {model_type!r} is not supported"
    raise StartupError(f"Unknown architecture: {found}. Supported: {', '.join(_ARCHITECTURES)}")


def model_class(config: Mapping[str, Any]) -> "Callable[[Config, Builder], Model]":
    found: Callable[[Config, Builder], Model] = pkgutil.resolve_name(f"{__package__}.{architecture_of(config)}")
    return found
