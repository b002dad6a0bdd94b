"""The typed config of DeepSeek-V4. Its keys are read as DeepSeek publishes them, or as transformers saves them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, get_args

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.configs import (
    CompressedAttentionConfig,
    CompressionConfig,
    HyperConnectionConfig,
    MoEConfig,
    RopeConfig,
    ScoringFunc,
)
from text_generation_server.models.configs.base import (
    ModelConfig,
    parse_common,
    parse_indexer,
    parse_num_experts_per_tok,
)
from text_generation_server.models.configs.rope import parse_rope, rope_section

# transformers' layer types, and the compression ratio that each has by default.
_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVILY_COMPRESSED = "heavily_compressed_attention"
_DEFAULT_COMPRESS_RATIOS = {_SLIDING: 0, _SPARSE: 4, _HEAVILY_COMPRESSED: 128}

# The KV cache reserves a whole window for every running sequence. The published models' window is 128.
_MAX_SLIDING_WINDOW = 1 << 16


@dataclass(frozen=True)
class DeepseekV4Config(ModelConfig):
    """The hyperparameters of DeepSeek-V4."""

    attention: CompressedAttentionConfig
    hyper_connections: HyperConnectionConfig
    moe: MoEConfig
    # Layers that only have a sliding window use `rope`, and layers that also compress use `compress_rope`.
    rope: RopeConfig
    compress_rope: RopeConfig
    # One for each layer: None if it only has a sliding window.
    compressions: tuple[CompressionConfig | None, ...]
    # The layers that look a token's experts up by its id (hash routing).
    hash_layers: frozenset[int]

    @property
    def routed_share(self) -> float:
        return self.moe.routed_share

    @property
    def max_positions(self) -> int:
        # With no scaling, `rope` limits nothing, because its layers see no further than their window.
        if self.rope.scaling is None:
            return self.compress_rope.max_positions
        return min(self.rope.max_positions, self.compress_rope.max_positions)


def parse_deepseek_v4_config(config: Config) -> DeepseekV4Config:
    common = parse_common(config)
    for name in ("attention_bias", "mlp_bias"):
        if config.flag(name):
            raise config.refusal(name, "is not supported")
    attention = _parse_attention(config, common)
    rope, compress_rope = _parse_ropes(config, attention.qk_rope_head_dim)
    return DeepseekV4Config(
        **vars(common),
        attention=attention,
        rope=rope,
        compress_rope=compress_rope,
        hyper_connections=HyperConnectionConfig(
            hidden_size=common.hidden_size,
            hc_mult=config.integer("hc_mult"),
            hc_eps=config.number("hc_eps", 1e-6, allow_zero=True),
            hc_sinkhorn_iters=config.integer("hc_sinkhorn_iters", 20),
            rms_norm_eps=common.rms_norm_eps,
        ),
        compressions=_parse_compressions(config, common.num_hidden_layers, attention.qk_rope_head_dim),
        hash_layers=_parse_hash_layers(config, common.num_hidden_layers),
        moe=_parse_moe(config, common.hidden_size),
    )


def _parse_attention(config: Config, common: ModelConfig) -> CompressedAttentionConfig:
    head_dim = config.integer("head_dim")
    # A factor above 1 is refused below. The cap only keeps that message the same for a huge one.
    partial_rotary_factor = min(config.number("partial_rotary_factor", 1 / 8), 2)
    attention = CompressedAttentionConfig(
        hidden_size=common.hidden_size,
        num_heads=common.num_heads,
        q_lora_rank=config.integer("q_lora_rank"),
        head_dim=head_dim,
        qk_rope_head_dim=config.integer("qk_rope_head_dim", int(head_dim * partial_rotary_factor)),
        sliding_window=config.integer("sliding_window", maximum=_MAX_SLIDING_WINDOW),
        o_groups=config.integer("o_groups"),
        o_lora_rank=config.integer("o_lora_rank"),
        rms_norm_eps=common.rms_norm_eps,
    )
    if config.integer("num_key_value_heads", 1) != 1:
        raise config.refusal("num_key_value_heads", "must be 1")
    if attention.num_heads % attention.o_groups:
        raise config.refusal("o_groups", f"must divide num_attention_heads ({attention.num_heads})")
    if attention.qk_rope_head_dim > head_dim or attention.qk_rope_head_dim % 2:
        raise config.refusal("qk_rope_head_dim", f"must be even, and at most head_dim ({head_dim})")
    return attention


def _parse_ropes(config: Config, rotary_dim: int) -> tuple[RopeConfig, RopeConfig]:
    """Returns `rope` and `compress_rope`."""
    section = rope_section(config)
    if "compress" in section:
        # transformers saves a section for each.
        main = section.section("main").values
        compress = section.section("compress").values
    else:
        main = {"rope_theta": section.number("rope_theta", config.number("rope_theta", 10_000))}
        compress = section.values | {"rope_theta": config.number("compress_rope_theta", 160_000)}
    max_positions = config.integer("max_position_embeddings")

    def parse(parameters: Mapping[str, Any]) -> RopeConfig:
        # V4's YaRN does not scale cos and sin, and `rotary_dim` already accounts for `partial_rotary_factor`.
        rope_scaling = {"attention_factor": 1, **parameters, "partial_rotary_factor": 1}
        rope_config = Config({"max_position_embeddings": max_positions, "rope_scaling": rope_scaling})
        return parse_rope(rope_config, rotary_dim, "interleaved")

    return parse(main), parse(compress)


def _parse_compressions(config: Config, num_layers: int, qk_rope_head_dim: int) -> tuple[CompressionConfig | None, ...]:
    if "layer_types" in config:
        rates = config.section("compress_rates").with_defaults(_DEFAULT_COMPRESS_RATIOS)
        layer_types = config.choices("layer_types", num_layers, _DEFAULT_COMPRESS_RATIOS)
        ratios = [0 if layer_type == _SLIDING else rates.integer(layer_type) for layer_type in layer_types]
        is_sparse = [layer_type == _SPARSE for layer_type in layer_types]
    else:
        # The list goes on with the ratios of the multi-token prediction layers.
        ratios = config.integers("compress_ratios", None, minimum=0)[:num_layers]
        if len(ratios) < num_layers:
            raise config.refusal("compress_ratios", f"must have an item for each of the {num_layers} layers")
        is_sparse = [ratio == _DEFAULT_COMPRESS_RATIOS[_SPARSE] for ratio in ratios]
    indexer = parse_indexer(config, qk_rope_head_dim) if any(is_sparse) else None
    return tuple(
        CompressionConfig(ratio, indexer if sparse else None) if ratio > 0 else None
        for ratio, sparse in zip(ratios, is_sparse, strict=True)
    )


def _parse_hash_layers(config: Config, num_layers: int) -> frozenset[int]:
    if "mlp_layer_types" in config:
        layer_types = config.choices("mlp_layer_types", num_layers, ["hash_moe", "moe"])
        return frozenset(index for index, layer_type in enumerate(layer_types) if layer_type == "hash_moe")
    return frozenset(range(min(config.integer("num_hash_layers", 3, minimum=0), num_layers)))


def _parse_moe(config: Config, hidden_size: int) -> MoEConfig:
    n_routed_experts = config.integer("n_routed_experts")
    return MoEConfig(
        hidden_size=hidden_size,
        n_routed_experts=n_routed_experts,
        num_experts_per_tok=parse_num_experts_per_tok(config, n_routed_experts),
        # transformers always normalises, whatever `norm_topk_prob` says.
        norm_topk_prob=True,
        scoring_func=cast(ScoringFunc, config.choice("scoring_func", get_args(ScoringFunc), "sqrtsoftplus")),
        routed_scaling_factor=config.number("routed_scaling_factor"),
        has_correction_bias=True,
        # A limit of 0 means that there is none.
        swiglu_limit=config.number("swiglu_limit", 10, allow_zero=True) or math.inf,
        moe_intermediate_size=config.integer("moe_intermediate_size"),
        n_shared_experts=config.integer("n_shared_experts", 1, minimum=0),
    )
