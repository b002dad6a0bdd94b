"""The pre-norm decoder that the architectures fill in with their attention and their MLP."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from text_generation_server.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary
from text_generation_server.layers.step import CacheShape, LayerCache, Step
from text_generation_server.models.model import Model
from text_generation_server.weights.gptq import skip_zero_biases


class SelfAttention(Protocol):
    cache_shapes: list[CacheShape]

    def __call__(self, x: Tensor, cache: LayerCache, step: Step) -> Tensor: ...


FeedForward = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    input_layernorm: RMSNorm
    self_attn: SelfAttention
    post_attention_layernorm: RMSNorm
    mlp: FeedForward


class Decoder(Model):
    def __init__(self, config: Config, build: Builder, rotary: Rotary) -> None:
        # Old exports saved what the config already determines.
        build.stored.tensors.skip(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
        super().__init__(config, build, rotary.max_positions, "model.embed_tokens", "lm_head")
        self.rotary, hidden, eps = rotary, self.hidden, self.eps
        self.layers = [
            Layer(
                RMSNorm(build, f"model.layers.{index}.input_layernorm", hidden, eps),
                self.load_attention(f"model.layers.{index}.self_attn", index),
                RMSNorm(build, f"model.layers.{index}.post_attention_layernorm", hidden, eps),
                self.load_mlp(f"model.layers.{index}.mlp", index),
            )
            for index in range(config.integer("num_hidden_layers"))
        ]
        self.norm = RMSNorm(build, "model.norm", hidden, eps)
        skip_zero_biases(build.stored.tensors)

    @abstractmethod
    def load_attention(self, prefix: str, index: int) -> SelfAttention: ...

    @abstractmethod
    def load_mlp(self, prefix: str, index: int) -> FeedForward: ...

    @property
    def cache_shapes(self) -> list[list[CacheShape]]:
        return [layer.self_attn.cache_shapes for layer in self.layers]

    def forward(self, step: Step, caches: Sequence[LayerCache]) -> Tensor:
        x = residual = self.vocabulary.embed(step.token_ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.self_attn(layer.input_layernorm(x, None if x is residual else residual), cache, step)
            if layer is self.layers[-1] and step.output_rows is not None:
                # All is cached now, so the other rows have no further use.
                x, residual = x[step.output_rows], residual[step.output_rows]
            x = layer.mlp(layer.post_attention_layernorm(x, residual))
        return self.norm(x, residual)
