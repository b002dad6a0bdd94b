"""Reads the keys of a GGUF file's architecture, and says which setting of config.json each stands for."""

import re
from typing import Any, Self

import numpy as np

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.system.errors import StartupError

# The key that each setting of config.json comes from, without its architecture prefix.
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_nope_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "qk_rope_head_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "first_k_dense_replace": "leading_dense_block_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_routed_experts": "expert_count",
    "num_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "scoring_func": "expert_gating_func",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "num_hash_layers": "hash_layer_count",
}


class ArchitectureKeys(Config):
    """The keys that start with the architecture's name, which is left out. A key may have an item for each layer."""

    @classmethod
    def of(cls, gguf: GgufModel, architecture: str) -> Self:
        prefix = f"{architecture}."
        values = {key.removeprefix(prefix): value for key, value in gguf.metadata.items() if key.startswith(prefix)}
        return cls(values, str(gguf.files[0]), prefix)

    def integer(self, name: str, default: int | None = None, minimum: int = 1, maximum: int | None = None) -> int:
        return Config.integer(self._for_all_layers(name), name, default, minimum, maximum)

    def number(self, name: str, default: float | None = None, allow_zero: bool = False) -> float:
        """Returns the shortest decimal that gives the stored float32, such as 1e-6 for 9.99999997e-7."""
        return float(str(np.float32(Config.number(self._for_all_layers(name), name, default, allow_zero))))

    def settings(self, *names: str, minimum: int = 1) -> dict[str, int]:
        """Returns integer settings of config.json that are stored as they are."""
        return {name: self.integer(GGUF_KEYS[name], minimum=minimum) for name in names}

    def require(self, name: str, *supported: Any) -> None:
        """Refuses a key that is present with any but the `supported` values."""
        if name in self and self.values[name] not in supported:
            raise self.refusal(name, "is not supported")

    def _for_all_layers(self, name: str) -> Config:
        value = self.values.get(name)
        if not isinstance(value, list):
            return self
        if not value or any(item != value[0] for item in value):
            raise self.refusal(name, "must be the same for every layer")
        return Config({name: value[0]}, self._file_name, self._key_prefix)


class DerivedConfig(Config):
    """The config.json that a GGUF file implies. Its errors name the file's keys, which are all that the user has."""

    def refusal(self, name: str, reason: str) -> StartupError:
        architecture, _, _ = self._key_prefix.partition(".")
        key = GGUF_KEYS.get(name, name)
        reason = re.sub(r"\w+", lambda word: GGUF_KEYS.get(word[0], word[0]), reason)
        return Config({key: self.values.get(name)}, self._file_name, f"{architecture}.").refusal(key, reason)
