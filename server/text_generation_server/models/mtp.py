"""DeepSeek-V3's layer for multi-token prediction, which looks one token further ahead than the model does."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import LayerKVCache
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.models.decoder import Decoder, Stack
from text_generation_server.weights.loader import SHARD_ALIGNMENT


class MtpLayer:
    """The model's own answer hides any mistake here: it would only have fewer drafts accepted."""

    def __init__(self, model: Decoder, index: int) -> None:
        build, hidden, prefix = model.build, model.hidden_size, f"model.layers.{index}"
        self._backend, self._ranks, self._vocabulary = build.backend, build.ranks, model.vocabulary
        # It was trained with the model's embedding and head, of which these are copies.
        build.stored.tensors.skip(rf"{re.escape(prefix)}\.(embed_tokens|shared_head\.head)\..*")
        self.enorm = RMSNorm(build, f"{prefix}.enorm", hidden, model.eps)
        self.hnorm = RMSNorm(build, f"{prefix}.hnorm", hidden, model.eps)
        self._share = build.ranks.shard_range(2 * hidden, SHARD_ALIGNMENT)
        self.eh_proj = build.as_stored.row(f"{prefix}.eh_proj", (hidden, 2 * hidden), self._share)
        self.stack = Stack([model.load_layer(index)], RMSNorm(build, f"{prefix}.shared_head.norm", hidden, model.eps))
        self.kv_cache_specs = self.stack.kv_cache_specs

    def forward(self, step: ForwardBatch, caches: Sequence[LayerKVCache], states: Tensor) -> Tensor:
        # The report's formula has the state first, but the published weights have the embedding first.
        both = torch.cat([self.enorm(self._vocabulary.embed(step.token_ids)), self.hnorm(states)], dim=1)
        x = self._ranks.all_reduce(self._backend.linear(both[:, self._share.start : self._share.stop], self.eh_proj))
        return self.stack(x, step, caches)
