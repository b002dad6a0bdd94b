"""The typed config of DeepSeek-V2, V3, R1, V3.2 and Kimi-K2."""

from dataclasses import dataclass, field
from typing import cast

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.configs import MLAConfig, MLPConfig, MoEConfig, RopeStyle, ScoringFunc
from text_generation_server.models.configs.base import (
    DecoderConfig,
    ModelConfig,
    parse_common,
    parse_indexer,
    parse_mlps,
    parse_num_experts_per_tok,
)
from text_generation_server.models.configs.rope import parse_rope, rope_parameters, yarn_mscale

# transformers leaves these keys out of config.json, because its code for each model type fixes them.
_V2_DEFAULTS = {
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1,
}
_V3_DEFAULTS = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

# For each `topk_method`, the number of a group's best experts whose scores rank the group, or 0 if experts are not
# grouped. The first release of DeepSeek-V2 spelt "greedy" as "gready".
_GROUP_SCORE_TERMS = {"greedy": 0, "gready": 0, "group_limited_greedy": 1, "noaux_tc": 2}


@dataclass(frozen=True)
class DeepseekV2Config(DecoderConfig):
    """The hyperparameters of a DeepSeek model with multi-head latent attention (MLA)."""

    attention: MLAConfig
    # The number of multi-token prediction (MTP) layers that follow the model's own.
    num_nextn_predict_layers: int
    _config: Config = field(repr=False, compare=False)

    def parse_mtp_mlp(self) -> MLPConfig | MoEConfig:
        """Returns the MLP of the first MTP layer.

        It may depend on keys that no other layer reads, so it is parsed only if that layer is loaded.
        """
        layers = range(self.num_hidden_layers, self.num_hidden_layers + 1)
        (mlp,) = parse_mlps(self._config, layers, _moe_layers(self._config, layers), _parse_moe)
        return mlp


def parse_deepseek_v2_config(config: Config) -> DeepseekV2Config:
    common = parse_common(config)
    config = config.with_defaults(_V2_DEFAULTS if common.model_type == "deepseek_v2" else _V3_DEFAULTS)
    rope_style: RopeStyle = "interleaved" if config.flag("rope_interleave", True) else "halves"
    layers = range(common.num_hidden_layers)
    return DeepseekV2Config(
        **vars(common),
        rope=parse_rope(config, config.integer("qk_rope_head_dim"), rope_style),
        attention=_parse_attention(config, common),
        mlps=parse_mlps(config, layers, _moe_layers(config, layers), _parse_moe),
        num_nextn_predict_layers=config.integer("num_nextn_predict_layers", 0, minimum=0),
        _config=config,
    )


def _parse_attention(config: Config, common: ModelConfig) -> MLAConfig:
    qk_nope_head_dim = config.integer("qk_nope_head_dim")
    qk_rope_head_dim = config.integer("qk_rope_head_dim")
    if common.model_type == "deepseek_v32":
        # The indexer's queries are projected from the query latent, so there must be one.
        q_lora_rank = config.integer("q_lora_rank")
        indexer = parse_indexer(config, qk_rope_head_dim)
    else:
        q_lora_rank = config.integer("q_lora_rank", 0, minimum=0)
        indexer = None
    mscale = yarn_mscale(rope_parameters(config), "mscale_all_dim", 0)
    return MLAConfig(
        hidden_size=common.hidden_size,
        num_heads=common.num_heads,
        q_lora_rank=q_lora_rank or None,
        kv_lora_rank=config.integer("kv_lora_rank"),
        qk_nope_head_dim=qk_nope_head_dim,
        qk_rope_head_dim=qk_rope_head_dim,
        v_head_dim=config.integer("v_head_dim"),
        attention_bias=config.flag("attention_bias"),
        softmax_scale=mscale**2 / (qk_nope_head_dim + qk_rope_head_dim) ** 0.5,
        indexer=indexer,
    )


def _moe_layers(config: Config, layers: range) -> list[int]:
    """Returns those of `layers` that have a mixture of experts in place of a dense MLP."""
    if config.integer("n_routed_experts", 0, minimum=0) == 0:
        return []
    num_layers = config.integer("num_hidden_layers")
    # `mlp_layer_types` does not cover the MTP layers.
    if "mlp_layer_types" in config and layers.stop <= num_layers:
        layer_types = config.choices("mlp_layer_types", num_layers, ["dense", "sparse"])
        return [index for index in layers if layer_types[index] == "sparse"]
    first_k_dense_replace = config.integer("first_k_dense_replace", 0, minimum=0)
    candidates = [index for index in layers if index >= first_k_dense_replace]
    if not candidates:
        return []
    moe_layer_freq = config.integer("moe_layer_freq", 1)
    return [index for index in candidates if index % moe_layer_freq == 0]


def _parse_moe(config: Config) -> MoEConfig:
    n_routed_experts = config.integer("n_routed_experts")
    topk_method = config.choice("topk_method", _GROUP_SCORE_TERMS)
    is_grouped = _GROUP_SCORE_TERMS[topk_method] > 0
    n_group = config.integer("n_group", 1) if is_grouped else 1
    topk_group = config.integer("topk_group", 1) if is_grouped else 1
    if n_routed_experts % n_group or topk_group > n_group:
        reason = f"must divide n_routed_experts ({n_routed_experts}), and be at least topk_group"
        raise config.refusal("n_group", reason)
    experts_per_group = n_routed_experts // n_group
    num_experts_per_tok = parse_num_experts_per_tok(config, topk_group * experts_per_group)

    norm_topk_prob = config.flag("norm_topk_prob") and num_experts_per_tok > 1
    # V2 either normalises the top-k weights or scales them. Its successors do both.
    is_scaled = not norm_topk_prob or config.values["model_type"] != "deepseek_v2"
    return MoEConfig(
        hidden_size=config.integer("hidden_size"),
        moe_intermediate_size=config.integer("moe_intermediate_size"),
        n_routed_experts=n_routed_experts,
        n_shared_experts=config.integer("n_shared_experts", 0, minimum=0),
        num_experts_per_tok=num_experts_per_tok,
        norm_topk_prob=norm_topk_prob,
        scoring_func=cast(ScoringFunc, config.choice("scoring_func", ["softmax", "sigmoid"])),
        routed_scaling_factor=config.number("routed_scaling_factor") if is_scaled else 1.0,
        has_correction_bias=topk_method == "noaux_tc",
        n_group=n_group,
        topk_group=topk_group,
        group_score_terms=min(_GROUP_SCORE_TERMS[topk_method], experts_per_group) if is_grouped else 1,
    )
