"""The RoPE settings of config.json, from a GGUF file's `rope.*` keys and its `rope_freqs` tensor."""

import math
from typing import Any

import numpy as np

from text_generation_server.checkpoint.config import MAX_POSITIONS
from text_generation_server.checkpoint.gguf.config_keys import ArchitectureKeys
from text_generation_server.checkpoint.gguf.model import GgufModel, GgufTensor
from text_generation_server.system.errors import StartupError

ROPE_FREQS = "rope_freqs.weight"
_NUMPY_FLOATS = {"F32": "<f4", "F16": "<f2"}


def rope_settings(keys: ArchitectureKeys) -> dict[str, Any]:
    """Returns `max_position_embeddings`, `rope_theta` and `rope_scaling`."""
    context_length = keys.integer("context_length", minimum=2, maximum=MAX_POSITIONS)
    return {
        "max_position_embeddings": context_length,
        "rope_theta": frequency_base(keys, "rope.freq_base", 10_000),
        "rope_scaling": _scaling(keys, context_length),
    }


def frequency_base(keys: ArchitectureKeys, name: str, default: float | None = None) -> float:
    base = keys.number(name, default)
    if base <= 1:
        raise keys.refusal(name, "must be above 1")
    return base


def _scaling(keys: ArchitectureKeys, context_length: int) -> dict[str, Any] | None:
    # The oldest files have only `rope.scale_linear`. A factor of 0 means that there is none.
    scaling_type = keys.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    factor = keys.number(factor_key, 1, allow_zero=True)
    if scaling_type == "none" or factor == 0:
        return None
    if scaling_type == "linear":
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}

    keys.require("rope.scaling.yarn_ext_factor", 1)
    original_length = keys.integer("rope.scaling.original_context_length", context_length, 2, MAX_POSITIONS)
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
    }
    if not keys.flag("rope.scaling.yarn_truncate", True):
        yarn["truncate"] = False
    if "rope.scaling.yarn_attn_factor" in keys:
        attention_factor = keys.number("rope.scaling.yarn_attn_factor")
        # The converter also stores `attn_factor` here, which transformers and llama.cpp both ignore. In
        # DeepSeek-R1-0528-Qwen3, where it occurs, it is the reciprocal of YaRN's own factor.
        if not math.isclose(attention_factor * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-5):
            yarn["attention_factor"] = attention_factor
    return yarn


def with_frequency_divisors(gguf: GgufModel, config: dict[str, Any]) -> dict[str, Any]:
    """Adds `rope_freqs`, which is all that remains of Llama 3's scaling: a divisor for each frequency.

    LongRoPE with the same divisors at every length says exactly that. They are left out until their file has been
    downloaded, because they change no shape or limit.
    """
    tensor = gguf.tensors.get(ROPE_FREQS)
    if tensor is None:
        return config
    scaling = config["rope_scaling"] or {"rope_type": "linear", "factor": 1}
    if scaling["rope_type"] != "linear":
        raise StartupError(f"{tensor.file}: tensor {ROPE_FREQS} is not supported together with YaRN")
    num_pairs = config["head_dim"] // 2
    if tensor.type not in _NUMPY_FLOATS or tensor.shape != (num_pairs,):
        raise StartupError(f"{tensor.file}: tensor {ROPE_FREQS} must hold {num_pairs} values in F32 or F16")
    if not tensor.file.exists():
        return config

    divisors = [divisor * scaling["factor"] for divisor in _read_divisors(tensor)]
    long_rope = {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    return config | {"rope_scaling": long_rope}


def _read_divisors(tensor: GgufTensor) -> list[float]:
    (count,) = tensor.shape
    try:
        divisors: list[float] = np.fromfile(tensor.file, _NUMPY_FLOATS[tensor.type], count, "", tensor.offset).tolist()
    except OSError as error:
        raise StartupError(f"{tensor.file} cannot be read: {error.strerror}") from None
    if len(divisors) < count or not all(0 < divisor < math.inf for divisor in divisors):
        raise StartupError(f"{tensor.file}: tensor {ROPE_FREQS} must hold finite numbers above 0")
    return divisors
