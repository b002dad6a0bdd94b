"""What a shard needs of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.vocabulary import Vocabulary


def norm_eps(config: Config) -> float:
    return config.number("rms_norm_eps", 1e-6, allow_zero=True)


class DraftModel(Protocol):
    """Looks one token further ahead than its model, whose vocabulary it shares."""

    kv_cache_specs: list[list[KVCacheSpec]]

    def forward(self, step: ForwardBatch, caches: Sequence[LayerKVCache], states: Tensor) -> Tensor:
        """As the model's, given a last hidden state for each position. The step has the tokens that follow those."""


class Model(ABC):
    draft_model: DraftModel | None = None

    def __init__(self, config: Config, build: Builder, max_positions: int, embedding: str, head: str) -> None:
        """Loads the vocabulary's two matrices first, so that they are quantised while there is the most room."""
        self.config, self.build, self.max_positions = config, build, max_positions
        self.hidden_size = config.integer("hidden_size")
        self.eps = norm_eps(config)
        config.choice("hidden_act", ["silu", "swish"], "silu")
        size, tied = config.integer("vocab_size"), config.flag("tie_word_embeddings")
        self.vocabulary = Vocabulary(build, embedding, head, size, self.hidden_size, tied)

    @property
    @abstractmethod
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        """The paged tensors that each layer needs, but for the predictor's."""

    @abstractmethod
    def forward(self, step: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        """Caches the step's tokens, and returns the last hidden states of its output rows."""
