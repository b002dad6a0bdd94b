"""The hyperparameters of each kind of layer, under the names that Hugging Face configs give them.

`models/configs/` fills these in from config.json. This module imports no torch, so that the launcher can check a
config before it downloads the weights.
"""

import math
from dataclasses import dataclass
from typing import Literal

# The op interface has the same two types, but importing it would import torch.
RopeStyle = Literal["interleaved", "halves"]
ScoringFunc = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class LinearScaling:
    """Linear RoPE scaling (position interpolation), which divides every frequency by `factor`."""

    factor: float


@dataclass(frozen=True)
class YarnScaling:
    """YaRN scaling, which divides the low frequencies by `factor` and keeps the high ones.

    A frequency is kept if it makes over `beta_fast` rotations in the original context, and is divided in full if it
    makes under `beta_slow`.
    """

    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    # Rounds the two ends of the blended range outwards, to whole frequencies.
    truncate: bool


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling, which is like YaRN's but blends by the number of rotations in the original context."""

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE scaling within the original context, which has a divisor for each frequency."""

    short_factor: tuple[float, ...]


RopeScaling = LinearScaling | YarnScaling | Llama3Scaling | LongRopeScaling


@dataclass(frozen=True)
class RopeConfig:
    """The parameters of rotary position embedding (RoPE)."""

    rotary_dim: int
    style: RopeStyle
    rope_theta: float
    # The longest sequence that can be served.
    max_positions: int
    scaling: RopeScaling | None
    # Multiplies cos and sin.
    attention_factor: float


@dataclass(frozen=True)
class AttentionConfig:
    """The parameters of grouped-query attention."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    # The epsilon of the RMS norm on each head's query and key, or None if the model has no such norm.
    qk_norm_eps: float | None


@dataclass(frozen=True)
class IndexerConfig:
    """The parameters of a lightning indexer."""

    index_n_heads: int
    index_head_dim: int
    index_topk: int


@dataclass(frozen=True)
class MLAConfig:
    """The parameters of multi-head latent attention (MLA)."""

    hidden_size: int
    num_heads: int
    # None if queries are projected straight from the hidden state, as in DeepSeek-V2-Lite.
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    attention_bias: bool
    softmax_scale: float
    # Only DeepSeek-V3.2 has an indexer.
    indexer: IndexerConfig | None

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


@dataclass(frozen=True)
class CompressedAttentionConfig:
    """The parameters of DeepSeek-V4's attention that all of its layers share."""

    hidden_size: int
    num_heads: int
    q_lora_rank: int
    head_dim: int
    # RoPE applies to this many values at the end of a head.
    qk_rope_head_dim: int
    sliding_window: int
    o_groups: int
    o_lora_rank: int
    rms_norm_eps: float


@dataclass(frozen=True)
class CompressionConfig:
    """How one DeepSeek-V4 layer compresses its KV cache: each `compress_ratio` tokens become one entry."""

    compress_ratio: int
    # With an indexer, a token attends only to its top-k entries. Without one, it attends to all.
    indexer: IndexerConfig | None

    @property
    def groups_per_entry(self) -> int:
        """In a layer with an indexer, entries overlap: each also pools the group of tokens before its own."""
        return 1 if self.indexer is None else 2


@dataclass(frozen=True)
class HyperConnectionConfig:
    """The parameters of hyper-connections, which keep `hc_mult` residual streams."""

    hidden_size: int
    hc_mult: int
    hc_eps: float
    hc_sinkhorn_iters: int
    rms_norm_eps: float


@dataclass(frozen=True)
class MLPConfig:
    """The parameters of a dense SwiGLU MLP."""

    hidden_size: int
    intermediate_size: int
    mlp_bias: bool = False


@dataclass(frozen=True)
class MoEConfig:
    """The parameters of a mixture-of-experts (MoE) layer. The op interface's `Routing` defines the routing rule."""

    hidden_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool
    scoring_func: ScoringFunc = "softmax"
    routed_scaling_factor: float = 1.0
    # The checkpoint has a bias for each expert, which is added to its score when experts are ranked.
    has_correction_bias: bool = False
    n_group: int = 1
    topk_group: int = 1
    # A group is ranked by the sum of this many of its best experts.
    group_score_terms: int = 1
    swiglu_limit: float = math.inf

    @property
    def routed_share(self) -> float:
        return self.num_experts_per_tok / self.n_routed_experts
