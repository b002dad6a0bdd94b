"""The settings of config.json that are particular to the GGUF architectures `llama`, `qwen2`, `qwen3` and `qwen3moe`.

Each function takes the settings that all architectures share, and returns the whole config.
"""

from typing import Any

from text_generation_server.checkpoint.gguf.config_keys import ArchitectureKeys
from text_generation_server.checkpoint.gguf.config_rope import with_frequency_divisors
from text_generation_server.checkpoint.gguf.model import GgufModel


def llama_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    """Serves `llama` and `qwen2`. Either may have any biases, so the tensors decide the model type."""
    config = common | _attention(gguf, keys, common) | _dense_mlp(gguf, keys)
    has_qkv_bias = any(f"blk.0.{name}.bias" in gguf.tensors for name in ("attn_q", "attn_qkv"))
    window = keys.integer("attention.sliding_window", 0, minimum=0, maximum=1 << 32)
    if window and not has_qkv_bias:
        config |= {"model_type": "mistral", "sliding_window": window}
    else:
        keys.require("attention.sliding_window", 0)
        config["model_type"] = "qwen2" if has_qkv_bias and not config["attention_bias"] else "llama"
    return with_frequency_divisors(gguf, config)


def qwen3_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0)
    return common | _attention(gguf, keys, common) | _dense_mlp(gguf, keys) | {"model_type": "qwen3"}


def qwen3_moe_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0)
    keys.require("expert_weights_scale", 0, 1)
    keys.require("expert_weights_norm", True)
    keys.require("expert_gating_func", 0, 1)
    keys.require("expert_group_count", 0, 1)
    experts = keys.settings("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    return common | _attention(gguf, keys, common) | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _attention(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    num_heads = common["num_attention_heads"]
    head_dim = keys.integer("attention.key_length", common["hidden_size"] // num_heads)
    for name in ("attention.value_length", "rope.dimension_count"):
        if keys.integer(name, head_dim) != head_dim:
            raise keys.refusal(name, f"must equal the head size ({head_dim})")
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    return {
        "head_dim": head_dim,
        "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads),
        "attention_bias": "blk.0.attn_output.bias" in gguf.tensors,
    }


def _dense_mlp(gguf: GgufModel, keys: ArchitectureKeys) -> dict[str, Any]:
    if keys.integer("expert_count", 0, minimum=0) > 0:
        raise keys.refusal("expert_count", "is not supported: this is a mixture of experts such as Mixtral")
    return keys.settings("intermediate_size") | {"mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors}
