"""The base classes of the typed configs, and the parts of config.json that several architectures share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.configs import IndexerConfig, MLPConfig, MoEConfig, RopeConfig


@dataclass(frozen=True)
class ModelConfig:
    """The hyperparameters that every architecture has."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_heads: int
    rms_norm_eps: float
    tie_word_embeddings: bool

    @property
    def max_positions(self) -> int:
        """The length of the longest sequence that can be served, which follows from the architecture's RoPE."""
        raise NotImplementedError

    @property
    def routed_share(self) -> float:
        """The share of a layer's routed experts that one token uses, or zero if the model has none."""
        return 0


@dataclass(frozen=True)
class DecoderConfig(ModelConfig):
    """The hyperparameters of a pre-norm decoder, apart from those of its attention."""

    rope: RopeConfig
    # One for each layer.
    mlps: tuple[MLPConfig | MoEConfig, ...]

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def routed_share(self) -> float:
        return max((mlp.routed_share for mlp in self.mlps if isinstance(mlp, MoEConfig)), default=0)


def parse_common(config: Config) -> ModelConfig:
    # Every MLP is SwiGLU, so the activation is checked and not kept.
    config.choice("hidden_act", ["silu", "swish"], "silu")
    return ModelConfig(
        model_type=config.values["model_type"],
        hidden_size=config.integer("hidden_size"),
        num_heads=config.integer("num_attention_heads"),
        vocab_size=config.integer("vocab_size"),
        num_hidden_layers=config.integer("num_hidden_layers"),
        rms_norm_eps=config.number("rms_norm_eps", 1e-6, allow_zero=True),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
    )


def parse_mlps(
    config: Config, layers: range, moe_layers: Collection[int], parse_moe: Callable[[Config], MoEConfig]
) -> tuple[MLPConfig | MoEConfig, ...]:
    """Returns the MLP of each of `layers`. The keys of a kind of MLP are read only if some layer is of that kind."""
    mlps: dict[int, MLPConfig | MoEConfig] = {}
    if dense_layers := [index for index in layers if index not in moe_layers]:
        dense = MLPConfig(config.integer("hidden_size"), config.integer("intermediate_size"), config.flag("mlp_bias"))
        mlps |= dict.fromkeys(dense_layers, dense)
    if moe_layers:
        mlps |= dict.fromkeys(moe_layers, parse_moe(config))
    return tuple(mlps[index] for index in layers)


def parse_num_experts_per_tok(config: Config, num_candidates: int) -> int:
    """`num_candidates` is the number of experts that the router can choose a token's top-k from."""
    num_experts_per_tok = config.integer("num_experts_per_tok")
    if num_experts_per_tok > num_candidates:
        raise config.refusal("num_experts_per_tok", f"is more than the {num_candidates} to choose from")
    return num_experts_per_tok


def parse_indexer(config: Config, qk_rope_head_dim: int) -> IndexerConfig:
    indexer = IndexerConfig(
        index_n_heads=config.integer("index_n_heads"),
        index_head_dim=config.integer("index_head_dim"),
        index_topk=config.integer("index_topk"),
    )
    if indexer.index_head_dim < qk_rope_head_dim:
        raise config.refusal("index_head_dim", f"must be at least qk_rope_head_dim ({qk_rope_head_dim})")
    return indexer
