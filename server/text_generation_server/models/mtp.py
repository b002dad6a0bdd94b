"""DeepSeek-V3's multi-token prediction (MTP) layer, which is the draft model for speculative decoding."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_kernels.layouts import as_slice
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLPConfig, MoEConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import LayerKVCache
from text_generation_server.layers.linear import RowParallelLinear
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.models.decoder import Decoder, DecoderStack
from text_generation_server.weights.loader import SHARD_ALIGNMENT


class MtpLayer:
    """An MTP layer, which predicts token t + 2 from the target model's hidden state at t and from token t + 1.

    A bug here does not change the generated text, because the target verifies every draft token. It only lowers the
    acceptance rate, so this layer must be tested on its own output.
    """

    def __init__(self, builder: Builder, target: Decoder, index: int, mlp_config: MLPConfig | MoEConfig) -> None:
        prefix = f"model.layers.{index}"
        hidden_size = target.config.hidden_size
        eps = target.config.rms_norm_eps

        # The layer was trained with the target's embedding and head. Its own tensors for them are only copies.
        self._vocabulary = target.vocabulary
        builder.weights.tensors.skip(rf"{re.escape(prefix)}\.(embed_tokens|shared_head\.head)\..*")

        self.enorm = RMSNorm(builder, f"{prefix}.enorm", hidden_size, eps)
        self.hnorm = RMSNorm(builder, f"{prefix}.hnorm", hidden_size, eps)
        shard = builder.ranks.shard_range(2 * hidden_size, SHARD_ALIGNMENT)
        self.eh_proj = RowParallelLinear(builder.as_stored, f"{prefix}.eh_proj", (hidden_size, 2 * hidden_size), shard)
        layer = target.load_layer(builder, index, mlp_config)
        self.stack = DecoderStack([layer], target.load_norm(builder, f"{prefix}.shared_head.norm"))
        self.kv_cache_specs = self.stack.kv_cache_specs

    def forward(self, batch: ForwardBatch, caches: Sequence[LayerKVCache], target_hidden_states: Tensor) -> Tensor:
        # The formula in DeepSeek's report puts the hidden state first, but the published weights expect it second.
        joined = torch.cat(
            [self.enorm(self._vocabulary.embed(batch.token_ids)), self.hnorm(target_hidden_states)], dim=1
        )  # [tokens, 2 × hidden_size]
        x = self.eh_proj(joined[:, as_slice(self.eh_proj.shard)])
        return self.stack.forward(x, batch, caches)
