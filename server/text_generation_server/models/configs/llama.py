"""The typed config of Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import dataclass

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.configs import AttentionConfig, MoEConfig
from text_generation_server.models.configs.base import (
    DecoderConfig,
    ModelConfig,
    parse_common,
    parse_mlps,
    parse_num_experts_per_tok,
)
from text_generation_server.models.configs.rope import parse_rope

# No sequence is longer, and the kernels count positions in 32 bits.
_MAX_SLIDING_WINDOW = 1 << 30


@dataclass(frozen=True)
class LlamaConfig(DecoderConfig):
    """The hyperparameters of a Llama-like model."""

    attention: AttentionConfig
    # One for each layer: None for full attention.
    sliding_windows: tuple[int | None, ...]


def parse_llama_config(config: Config) -> LlamaConfig:
    common = parse_common(config)
    attention = _parse_attention(config, common)
    layers = range(common.num_hidden_layers)
    moe_layers = _moe_layers(config, layers) if common.model_type == "qwen3_moe" else []
    return LlamaConfig(
        **vars(common),
        attention=attention,
        rope=parse_rope(config, attention.head_dim, "halves"),
        sliding_windows=_parse_sliding_windows(config, common),
        mlps=parse_mlps(config, layers, moe_layers, _parse_moe),
    )


def _parse_attention(config: Config, common: ModelConfig) -> AttentionConfig:
    num_kv_heads = config.integer("num_key_value_heads", common.num_heads)
    if common.num_heads % num_kv_heads:
        raise config.refusal("num_key_value_heads", f"must divide num_attention_heads ({common.num_heads})")
    default_head_dim = 128 if common.model_type == "qwen3" else common.hidden_size // common.num_heads
    attention_bias = config.flag("attention_bias")
    is_qwen2 = common.model_type == "qwen2"
    return AttentionConfig(
        hidden_size=common.hidden_size,
        num_heads=common.num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=config.integer("head_dim", default_head_dim),
        qkv_bias=attention_bias or is_qwen2,
        output_bias=attention_bias and not is_qwen2,
        qk_norm_eps=common.rms_norm_eps if common.model_type in ("qwen3", "qwen3_moe") else None,
    )


def _parse_sliding_windows(config: Config, common: ModelConfig) -> tuple[int | None, ...]:
    layers = range(common.num_hidden_layers)
    sliding_layers = _sliding_window_layers(config, common)
    window = min(config.integer("sliding_window"), _MAX_SLIDING_WINDOW) if sliding_layers else None
    return tuple(window if index in sliding_layers else None for index in layers)


def _sliding_window_layers(config: Config, common: ModelConfig) -> set[int]:
    num_layers = common.num_hidden_layers
    if "sliding_window" not in config:
        return set()
    if common.model_type != "mistral" and not config.flag("use_sliding_window"):
        return set()
    if "layer_types" in config:
        layer_types = config.choices("layer_types", num_layers, ["full_attention", "sliding_attention"])
        return {index for index, layer_type in enumerate(layer_types) if layer_type == "sliding_attention"}
    if common.model_type in ("mistral", "qwen3_moe"):
        return set(range(num_layers))
    return set(range(config.integer("max_window_layers", 28, minimum=0), num_layers))


def _moe_layers(config: Config, layers: range) -> list[int]:
    mlp_only_layers = set(config.integers("mlp_only_layers", None, [], minimum=0))
    candidates = [index for index in layers if index not in mlp_only_layers]
    if not candidates:
        return []
    decoder_sparse_step = config.integer("decoder_sparse_step", 1)
    return [index for index in candidates if (index + 1) % decoder_sparse_step == 0]


def _parse_moe(config: Config) -> MoEConfig:
    # transformers 5 saves `num_experts` as `num_local_experts`.
    num_experts = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
    return MoEConfig(
        hidden_size=config.integer("hidden_size"),
        n_routed_experts=num_experts,
        n_shared_experts=0,
        num_experts_per_tok=parse_num_experts_per_tok(config, num_experts),
        norm_topk_prob=config.flag("norm_topk_prob"),
        moe_intermediate_size=config.integer("moe_intermediate_size"),
    )
