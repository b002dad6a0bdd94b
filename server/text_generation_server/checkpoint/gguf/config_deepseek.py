"""The settings of config.json that are particular to the GGUF architectures `deepseek2`, `deepseek32` and `deepseek4`.

Each public function takes the settings that all architectures share, and returns the whole config.
"""

from typing import Any

from text_generation_server.checkpoint.gguf.config_keys import ArchitectureKeys
from text_generation_server.checkpoint.gguf.config_rope import frequency_base
from text_generation_server.checkpoint.gguf.model import GgufModel

# The values of `expert_gating_func`. With 0, as without the key, the function is not stated.
_SCORING_FUNCS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
# Files from before late 2025 do not state the groups of experts. These are the number of groups and the number that a
# token uses, by the number of experts and the scoring function: V2 and V2.5, then V3 and R1. No other model of that
# time has groups, or has so many experts with that function.
_UNSTATED_GROUPS = {(160, "softmax"): (8, 3), (256, "sigmoid"): (8, 4)}
_GLM_FLASH_LAYERS = (47, 48)
_GLM_FLASH_VOCAB_SIZE = 154_880
_INDEXER = ("index_n_heads", "index_head_dim", "index_topk")


def deepseek2_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0)
    config = common | _latent_attention(gguf, keys, common) | _mlps(gguf, keys, common)
    # Only V2's code has softmax without a bias. It does not scale weights that it normalises, though llama.cpp does.
    is_v3 = config.get("scoring_func") == "sigmoid" or config.get("topk_method") == "noaux_tc"
    return config | {"model_type": "deepseek_v3" if is_v3 else "deepseek_v2"}


def deepseek32_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    return deepseek2_config(gguf, keys, common) | keys.settings(*_INDEXER) | {"model_type": "deepseek_v32"}


def deepseek4_config(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    keys.require("expert_weights_norm", True)
    keys.require("expert_group_count", 0, 1)
    swiglu_limit = keys.number("swiglu_clamp_exp", allow_zero=True)
    if keys.number("swiglu_clamp_shexp", swiglu_limit, allow_zero=True) != swiglu_limit:
        raise keys.refusal("swiglu_clamp_shexp", "must equal swiglu_clamp_exp")
    compress_ratios = keys.integers("attention.compress_ratios", None, minimum=0)
    return {
        **common,
        **keys.settings("head_dim", "qk_rope_head_dim", "q_lora_rank", "sliding_window", "o_groups", "o_lora_rank"),
        **keys.settings("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
        **keys.settings("hc_mult", "hc_sinkhorn_iters", *_INDEXER),
        **keys.settings("n_shared_experts", "num_hash_layers", minimum=0),
        "model_type": "deepseek_v4",
        # GGUF merges two projections of V4's MTP layer, which is never served, so its tensors are left out.
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": keys.integer("attention.head_count_kv", 1),
        "compress_ratios": compress_ratios[: common["num_hidden_layers"]],
        "compress_rope_theta": frequency_base(keys, "attention.compress_rope_freq_base"),
        "hc_eps": keys.number("hyper_connection.epsilon", allow_zero=True),
        "scoring_func": _stated_scoring_func(keys) or "sqrtsoftplus",
        "norm_topk_prob": True,
        "routed_scaling_factor": _routed_scaling_factor(keys),
        "swiglu_limit": swiglu_limit,
    }


def _latent_attention(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    # In the new form, the keys without this suffix describe the absorbed form's one head.
    suffix = "_mla" if keys.values.get("attention.key_length_mla") else ""
    qk_head_dim = keys.integer(f"attention.key_length{suffix}")
    qk_rope_head_dim = keys.integer("rope.dimension_count")
    if qk_rope_head_dim % 2 or qk_rope_head_dim >= qk_head_dim:
        raise keys.refusal("rope.dimension_count", f"must be even, and below the head size ({qk_head_dim})")

    rope_scaling = common["rope_scaling"]
    log_multiplier = keys.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True)
    if rope_scaling and log_multiplier:
        # The key holds 0.1 × `mscale_all_dim`. `mscale` is not stored, and is the same in every published model.
        mscale = round(10 * log_multiplier, 8)
        rope_scaling = rope_scaling | {"mscale": mscale, "mscale_all_dim": mscale}
    return {
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": None if "blk.0.attn_q.weight" in gguf.tensors else keys.integer("attention.q_lora_rank"),
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": qk_head_dim - qk_rope_head_dim,
        "qk_rope_head_dim": qk_rope_head_dim,
        "v_head_dim": keys.integer(f"attention.value_length{suffix}"),
        "attention_bias": "blk.0.attn_output.bias" in gguf.tensors,
        "rope_scaling": rope_scaling,
    }


def _mlps(gguf: GgufModel, keys: ArchitectureKeys, common: dict[str, Any]) -> dict[str, Any]:
    num_experts = keys.integer("expert_count", 0, minimum=0)
    if num_experts == 0:
        num_blocks = common["num_hidden_layers"] + common["num_nextn_predict_layers"]
        return keys.settings("intermediate_size") | {"first_k_dense_replace": num_blocks}

    has_bias = any(name.endswith(".exp_probs_b.bias") for name in gguf.tensors)
    scoring_func = _stated_scoring_func(keys) or _unstated_scoring_func(common, has_bias)
    n_group, topk_group = _expert_groups(keys, num_experts, scoring_func)
    num_dense_layers = keys.integer("leading_dense_block_count", 0, minimum=0)
    return {
        **(keys.settings("intermediate_size") if num_dense_layers else {}),
        **keys.settings("moe_intermediate_size", "num_experts_per_tok"),
        "first_k_dense_replace": num_dense_layers,
        "n_routed_experts": num_experts,
        "n_shared_experts": keys.integer("expert_shared_count", 0, minimum=0),
        "scoring_func": scoring_func,
        # DeepSeek's code ranks a group by its two best experts if they have a bias, and otherwise by its best one.
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy" if n_group > 1 else "greedy",
        "n_group": n_group,
        "topk_group": topk_group,
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "routed_scaling_factor": _routed_scaling_factor(keys),
    }


def _stated_scoring_func(keys: ArchitectureKeys) -> str | None:
    keys.require("expert_gating_func", 0, *_SCORING_FUNCS)
    return _SCORING_FUNCS.get(keys.integer("expert_gating_func", 0, minimum=0))


def _unstated_scoring_func(common: dict[str, Any], has_bias: bool) -> str:
    """The converter states the function only if config.json does. A model that has a routing bias uses sigmoid."""
    is_glm_flash = common["num_hidden_layers"] in _GLM_FLASH_LAYERS and common["vocab_size"] == _GLM_FLASH_VOCAB_SIZE
    return "sigmoid" if has_bias or is_glm_flash else "softmax"


def _expert_groups(keys: ArchitectureKeys, num_experts: int, scoring_func: str) -> tuple[int, int]:
    """Returns `n_group` and `topk_group`."""
    n_group = keys.integer("expert_group_count", 0, minimum=0)
    if n_group == 0:
        return _UNSTATED_GROUPS.get((num_experts, scoring_func), (1, 1))
    return n_group, keys.integer("expert_group_used_count") if n_group > 1 else 1


def _routed_scaling_factor(keys: ArchitectureKeys) -> float:
    # A scale of 0 means that there is none.
    return keys.number("expert_weights_scale", 1, allow_zero=True) or 1.0
