"""Parsing the parameters of rotary position embedding (RoPE), and of the scalings that extend a model's context."""

import math

from text_generation_server.checkpoint.config import MAX_POSITIONS, Config
from text_generation_server.layers.configs import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    RopeScaling,
    RopeStyle,
    YarnScaling,
)

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def parse_rope(config: Config, rotary_dim: int, style: RopeStyle) -> RopeConfig:
    if rotary_dim % 2:
        raise config.refusal("head_dim", f"must be even for rotary embedding, not {rotary_dim}")
    rope = rope_parameters(config)
    rope_type = rope.choice("rope_type" if "rope_type" in rope else "type", _ROPE_TYPES, "default")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.refusal("partial_rotary_factor", "is not supported")
    for name in ("rope_theta", "original_max_position_embeddings"):
        if rope.number(name) <= 1:
            raise rope.refusal(name, "must be above 1")

    return RopeConfig(
        rotary_dim=rotary_dim,
        style=style,
        rope_theta=rope.number("rope_theta"),
        max_positions=_max_positions(config, rope, rope_type),
        scaling=_parse_scaling(rope, rope_type, rotary_dim),
        attention_factor=_parse_attention_factor(rope, rope_type),
    )


def rope_section(config: Config) -> Config:
    """Returns `rope_scaling`, or `rope_parameters`, which takes its place in transformers 5."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def rope_parameters(config: Config) -> Config:
    """Returns the RoPE section, completed with the keys that older configs keep at the top level."""
    max_positions = _max_position_embeddings(config)
    rope = rope_section(config).with_defaults(
        {
            "rope_theta": config.section("rope_parameters").number("rope_theta", config.number("rope_theta", 10_000)),
            "partial_rotary_factor": config.number("partial_rotary_factor", 1),
            "original_max_position_embeddings": config.integer("original_max_position_embeddings", max_positions),
        }
    )
    return rope.with_defaults({"factor": max_positions / rope.integer("original_max_position_embeddings")})


def yarn_mscale(rope: Config, key: str, default: float) -> float:
    """Returns YaRN's correction to the attention temperature: 1 + 0.1 × m × ln(factor), where `key` holds m."""
    return 1 + 0.1 * rope.number(key, default, allow_zero=True) * _log_factor(rope)


def _max_position_embeddings(config: Config) -> int:
    return config.integer("max_position_embeddings", 2048)


def _max_positions(config: Config, rope: Config, rope_type: str) -> int:
    """Returns the length of the longest sequence that can be served."""
    declared = _max_position_embeddings(config)
    original = rope.integer("original_max_position_embeddings")
    # Past some length, `dynamic` and `longrope` change the angles of tokens that are already cached, so a result would
    # depend on how the prompt was chunked. Each is served only up to that length, where `dynamic` scales nothing.
    if rope_type == "longrope":
        return min(declared, original)
    # Qwen's model cards say to add YaRN and leave `max_position_embeddings` as it is. With `linear`, that setting may
    # already include the factor, as DeepSeek-Coder's does, so only a stated original length is multiplied.
    if rope_type == "yarn" or (rope_type == "linear" and "original_max_position_embeddings" in rope_section(config)):
        return max(declared, min(int(original * rope.number("factor")), MAX_POSITIONS))
    return declared


def _log_factor(rope: Config) -> float:
    return math.log(max(rope.number("factor"), 1))


def _parse_scaling(rope: Config, rope_type: str, rotary_dim: int) -> RopeScaling | None:
    match rope_type:
        case "linear":
            return LinearScaling(rope.number("factor"))
        case "yarn":
            return YarnScaling(
                factor=rope.number("factor"),
                original_max_position_embeddings=rope.integer("original_max_position_embeddings"),
                beta_fast=rope.number("beta_fast", 32),
                beta_slow=rope.number("beta_slow", 1),
                truncate=rope.flag("truncate", True),
            )
        case "llama3":
            return Llama3Scaling(
                factor=rope.number("factor"),
                original_max_position_embeddings=rope.integer("original_max_position_embeddings"),
                low_freq_factor=rope.number("low_freq_factor"),
                high_freq_factor=rope.number("high_freq_factor"),
            )
        case "longrope":
            return LongRopeScaling(tuple(rope.numbers("short_factor", rotary_dim // 2)))
        case _:
            return None


def _parse_attention_factor(rope: Config, rope_type: str) -> float:
    match rope_type:
        case "yarn":
            default = yarn_mscale(rope, "mscale", 1) / yarn_mscale(rope, "mscale_all_dim", 0)
        case "longrope":
            default = math.sqrt(1 + _log_factor(rope) / math.log(rope.integer("original_max_position_embeddings")))
        case _:
            return 1.0
    return rope.number("attention_factor", default)
