"""The interface between an architecture and the shard that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.vocabulary import Vocabulary
from text_generation_server.models.configs.base import ModelConfig


class DraftModel(Protocol):
    """A draft model for speculative decoding, which predicts one token further ahead than its target model.

    It shares the target's vocabulary, and has a KV cache of its own.
    """

    kv_cache_specs: list[list[KVCacheSpec]]

    def forward(self, batch: ForwardBatch, caches: Sequence[LayerKVCache], target_hidden_states: Tensor) -> Tensor:
        """Works as `Model.forward` does. Each of the batch's tokens follows the hidden state in the same row."""


class Model(ABC):
    """A causal language model. A subclass's constructor takes its typed config and a `Builder`, and loads the model."""

    draft_model: DraftModel | None = None

    def __init__(self, config: ModelConfig, builder: Builder, embedding_prefix: str, head_prefix: str) -> None:
        self.hidden_size = config.hidden_size
        self.max_positions = config.max_positions
        # The largest matrices are loaded before the layers, while there is the most memory to quantise them in.
        shape = config.vocab_size, config.hidden_size
        self.vocabulary = Vocabulary(builder, embedding_prefix, head_prefix, shape, config.tie_word_embeddings)

    @property
    @abstractmethod
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        """The paged tensors that each layer needs. The draft model lists its own."""

    @abstractmethod
    def forward(self, batch: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        """Writes the batch to the KV cache, and returns the final hidden states, [output rows, hidden_size]."""
