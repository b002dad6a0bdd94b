"""The pre-norm decoder that the architectures fill in with their attention and their MLP."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary
from text_generation_server.models.model import DraftModel, Model
from text_generation_server.weights.gptq import skip_zero_biases


class SelfAttention(Protocol):
    kv_cache_specs: list[KVCacheSpec]

    def __call__(self, x: Tensor, cache: LayerKVCache, step: ForwardBatch) -> Tensor: ...


FeedForward = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    input_layernorm: RMSNorm
    self_attn: SelfAttention
    post_attention_layernorm: RMSNorm
    mlp: FeedForward


class Stack:
    """Layers, and the norm that follows them."""

    def __init__(self, layers: Sequence[Layer], norm: RMSNorm) -> None:
        self.layers, self.norm = layers, norm
        self.kv_cache_specs = [layer.self_attn.kv_cache_specs for layer in layers]

    def __call__(self, x: Tensor, step: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        residual = x
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.self_attn(layer.input_layernorm(x, None if x is residual else residual), cache, step)
            if layer is self.layers[-1] and step.output_rows is not None:
                # All is cached now, so the other rows have no further use.
                x, residual = x[step.output_rows], residual[step.output_rows]
            x = layer.mlp(layer.post_attention_layernorm(x, residual))
        return self.norm(x, residual)


class Decoder(Model):
    def __init__(self, config: Config, build: Builder, rotary: Rotary) -> None:
        # Old exports saved what the config already determines.
        build.stored.tensors.skip(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
        super().__init__(config, build, rotary.max_positions, "model.embed_tokens", "lm_head")
        self.rotary = rotary
        layers = [self.load_layer(index) for index in range(config.integer("num_hidden_layers"))]
        self.stack = Stack(layers, RMSNorm(build, "model.norm", self.hidden_size, self.eps))
        self.draft_model = self.load_draft_model()
        skip_zero_biases(build.stored.tensors)

    def load_layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}"
        return Layer(
            RMSNorm(self.build, f"{prefix}.input_layernorm", self.hidden_size, self.eps),
            self.load_attention(f"{prefix}.self_attn", index),
            RMSNorm(self.build, f"{prefix}.post_attention_layernorm", self.hidden_size, self.eps),
            self.load_mlp(f"{prefix}.mlp", index),
        )

    @abstractmethod
    def load_attention(self, prefix: str, index: int) -> SelfAttention: ...

    @abstractmethod
    def load_mlp(self, prefix: str, index: int) -> FeedForward: ...

    def load_draft_model(self) -> DraftModel | None:
        return None

    @property
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        return self.stack.kv_cache_specs

    def forward(self, step: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        return self.stack(self.vocabulary.embed(step.token_ids), step, caches)
