"""The pre-norm transformer decoder, which an architecture completes by choosing its attention."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLPConfig, MoEConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.mlp import MLP
from text_generation_server.layers.moe import MoE
from text_generation_server.layers.norm import FusedAddRMSNorm
from text_generation_server.layers.rotary import RotaryEmbedding
from text_generation_server.models.configs.base import DecoderConfig
from text_generation_server.models.model import Model


class SelfAttention(Protocol):
    """An attention layer, which declares its KV cache and maps [tokens, hidden_size] to the same shape."""

    kv_cache_specs: list[KVCacheSpec]

    def __call__(self, x: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    """A transformer block: attention and then an MLP, each with a norm before it and a residual connection."""

    input_layernorm: FusedAddRMSNorm
    self_attn: SelfAttention
    post_attention_layernorm: FusedAddRMSNorm
    mlp: MLP | MoE

    def forward(
        self, x: Tensor, residual: Tensor | None, cache: LayerKVCache, batch: ForwardBatch, output_rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """x, residual: [tokens, hidden_size]. If `output_rows` is given, only those rows go on after attention."""
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, cache, batch)
        if output_rows is not None:
            x, residual = x[output_rows], residual[output_rows]
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class DecoderStack:
    """A sequence of decoder layers, and the final norm."""

    def __init__(self, layers: Sequence[DecoderLayer], norm: FusedAddRMSNorm) -> None:
        self.layers = layers
        self.norm = norm
        self.kv_cache_specs = [layer.self_attn.kv_cache_specs for layer in layers]

    def forward(self, x: Tensor, batch: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        residual = None
        for layer, cache in zip(self.layers, caches, strict=True):
            # Once the last layer's attention has cached every token, only the output rows are still needed.
            output_rows = batch.output_rows if layer is self.layers[-1] else None
            x, residual = layer.forward(x, residual, cache, batch, output_rows)
        x, _ = self.norm(x, residual)
        return x


class Decoder(Model):
    """A decoder-only model whose tensors have Llama's names in Hugging Face checkpoints."""

    def __init__(self, config: DecoderConfig, builder: Builder) -> None:
        # Old exports saved RoPE's tables, which the config determines.
        builder.weights.tensors.skip(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
        self.config = config
        self.rotary_emb = RotaryEmbedding(builder.backend, config.rope)
        super().__init__(config, builder, "model.embed_tokens", "lm_head")
        layers = [self.load_layer(builder, index, mlp_config) for index, mlp_config in enumerate(config.mlps)]
        self.stack = DecoderStack(layers, self.load_norm(builder, "model.norm"))

    @abstractmethod
    def load_attention(self, builder: Builder, prefix: str, layer_index: int) -> SelfAttention: ...

    def load_layer(self, builder: Builder, index: int, mlp_config: MLPConfig | MoEConfig) -> DecoderLayer:
        prefix = f"model.layers.{index}"
        return DecoderLayer(
            input_layernorm=self.load_norm(builder, f"{prefix}.input_layernorm"),
            self_attn=self.load_attention(builder, f"{prefix}.self_attn", index),
            post_attention_layernorm=self.load_norm(builder, f"{prefix}.post_attention_layernorm"),
            mlp=_load_mlp(builder, f"{prefix}.mlp", mlp_config),
        )

    def load_norm(self, builder: Builder, prefix: str) -> FusedAddRMSNorm:
        return FusedAddRMSNorm(builder, prefix, self.config.hidden_size, self.config.rms_norm_eps)

    @property
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        return self.stack.kv_cache_specs

    def forward(self, batch: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        return self.stack.forward(self.vocabulary.embed(batch.token_ids), batch, caches)


def _load_mlp(builder: Builder, prefix: str, config: MLPConfig | MoEConfig) -> MLP | MoE:
    if isinstance(config, MoEConfig):
        return MoE(builder, prefix, config)
    return MLP(builder, prefix, config)
