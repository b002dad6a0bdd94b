"""Derives the config.json that a GGUF file's metadata and tensors imply."""

import re
from collections.abc import Callable
from typing import Any

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.config_deepseek import (
    deepseek2_config,
    deepseek4_config,
    deepseek32_config,
)
from text_generation_server.checkpoint.gguf.config_keys import ArchitectureKeys, DerivedConfig
from text_generation_server.checkpoint.gguf.config_llama import llama_config, qwen3_config, qwen3_moe_config
from text_generation_server.checkpoint.gguf.config_rope import rope_settings
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.system.errors import StartupError

_ARCHITECTURES: dict[str, Callable[[GgufModel, ArchitectureKeys, dict[str, Any]], dict[str, Any]]] = {
    "deepseek2": deepseek2_config,
    "deepseek32": deepseek32_config,
    "deepseek4": deepseek4_config,
    "llama": llama_config,
    "qwen2": llama_config,
    "qwen3": qwen3_config,
    "qwen3moe": qwen3_moe_config,
}
_MODEL_CLASSES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# These keys change a model's results in ways that no layer implements. Each lists the values that change nothing.
_UNSUPPORTED_KEYS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.sliding_window_pattern": (),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "logit_scale": (0, 1),
    "num_loops": (0, 1),
    "pooling_type": (-1, 0),
    "residual_scale": (0, 1),
    "rope.dimension_sections": ([0, 0, 0, 0],),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "router_logit_softcapping": (0,),
}
# The weights of such a file are rotated, and expect activations that are rotated too.
_HADAMARD_KEY = "prism.hadamard.version"
_EMBEDDING = "token_embd.weight"
# This matches the name of a layer's tensor. GGUF calls a layer a block.
BLOCK_TENSOR = re.compile(r"blk\.(?P<block>0|[1-9][0-9]{0,8})\.(?P<name>.+)")


def architecture(gguf: GgufModel) -> str:
    """Returns `general.architecture`, if it is supported."""
    return Config(gguf.metadata, str(gguf.files[0])).choice("general.architecture", _ARCHITECTURES)


def model_config(gguf: GgufModel) -> dict[str, Any]:
    """Returns the contents of config.json. A key that cannot be honoured is a `StartupError` that names it."""
    name = architecture(gguf)
    metadata = Config(gguf.metadata, str(gguf.files[0]))
    if metadata.values.get("general.type") == "adapter":
        raise metadata.refusal("general.type", "is not supported: merge the adapter into its base model")
    if _HADAMARD_KEY in metadata:
        raise metadata.refusal(_HADAMARD_KEY, "is not supported")
    keys = ArchitectureKeys.of(gguf, name)
    for key, neutral_values in _UNSUPPORTED_KEYS.items():
        keys.require(key, *neutral_values)

    config = _ARCHITECTURES[name](gguf, keys, _common_settings(gguf, keys))
    return {"architectures": [_MODEL_CLASSES[config["model_type"]]], **config}


def derived_config(gguf: GgufModel) -> Config:
    """Returns `model_config`, with accessors whose errors name the GGUF file and its keys."""
    return DerivedConfig(model_config(gguf), str(gguf.files[0]), f"{architecture(gguf)}.")


def _common_settings(gguf: GgufModel, keys: ArchitectureKeys) -> dict[str, Any]:
    embedding = gguf.tensors.get(_EMBEDDING)
    if embedding is None or len(embedding.shape) != 2:
        raise StartupError(f"{gguf.files[0]} is not a whole model: it has no matrix {_EMBEDDING}")
    vocab_size, _ = embedding.shape
    num_layers, num_mtp_layers = _count_layers(gguf, keys)
    token_ids = {name: gguf.metadata.get(f"tokenizer.ggml.{name}") for name in ("bos_token_id", "eos_token_id")}
    return {
        **keys.settings("hidden_size", "num_attention_heads"),
        **rope_settings(keys),
        **{name: token_id if isinstance(token_id, int) else None for name, token_id in token_ids.items()},
        "vocab_size": vocab_size,
        "num_hidden_layers": num_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "hidden_act": "silu",
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", allow_zero=True),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        # The file does not say what the model was trained in, and only bfloat16 has the range for any.
        "torch_dtype": "bfloat16",
    }


def _count_layers(gguf: GgufModel, keys: ArchitectureKeys) -> tuple[int, int]:
    """Returns the number of the model's own layers, and that of the MTP layers that the file holds after them.

    `block_count` should include the MTP layers, but a file may declare some that it does not hold, or does not count.
    """
    block_count = keys.integer("block_count")
    tensors = [match for name in gguf.tensors if (match := BLOCK_TENSOR.fullmatch(name))]
    if mtp_blocks := {int(tensor["block"]) for tensor in tensors if tensor["name"].startswith("nextn.")}:
        if all(int(tensor["block"]) in mtp_blocks for tensor in tensors):
            raise StartupError(f"{gguf.files[0]} holds only an MTP layer, for drafting: give the model's own file")
        return min(block_count, *mtp_blocks), len(mtp_blocks)
    first_declared = block_count - keys.integer("nextn_predict_layers", 0, minimum=0)
    are_counted = all(int(tensor["block"]) < first_declared for tensor in tensors)
    return first_declared if are_counted else block_count, 0
