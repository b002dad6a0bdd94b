"""DeepSeek-V4: compressed attention and a mixture of experts in every layer, joined by hyper-connections.

Layers and tensors have the names that DeepSeek publishes. `deepseek_v4_names.py` maps transformers' names to those.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.compressed_attention import CompressedAttention
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.hyper_connections import HyperConnection, HyperConnectionHead
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.mlp import ProjectionNames
from text_generation_server.layers.moe import MoE
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import RotaryEmbedding
from text_generation_server.models.configs.deepseek_v4 import DeepseekV4Config
from text_generation_server.models.deepseek_v4_names import published_name
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError

_PROJECTION_NAMES = ProjectionNames(gate="w1", up="w3", down="w2")


class DeepseekV4Layer:
    """A transformer block with a hyper-connection in place of each residual connection."""

    def __init__(self, builder: Builder, config: DeepseekV4Config, index: int, rotary_emb: RotaryEmbedding) -> None:
        self._backend = builder.backend
        prefix = f"layers.{index}"
        compression = config.compressions[index]
        self.hc_attn = HyperConnection(builder, f"{prefix}.hc_attn", config.hyper_connections)
        self.attn_norm = RMSNorm(builder, f"{prefix}.attn_norm", config.hidden_size, config.rms_norm_eps)
        self.attn = CompressedAttention(builder, f"{prefix}.attn", config.attention, compression, rotary_emb)
        self.hc_ffn = HyperConnection(builder, f"{prefix}.hc_ffn", config.hyper_connections)
        self.ffn_norm = RMSNorm(builder, f"{prefix}.ffn_norm", config.hidden_size, config.rms_norm_eps)

        moe_config = config.moe
        self.tid2eid: Tensor | None = None
        if index in config.hash_layers:
            # Hash routing does not rank experts, so it has no correction bias.
            moe_config = replace(moe_config, has_correction_bias=False)
            self.tid2eid = _load_hash_table(builder, f"{prefix}.ffn.gate.tid2eid", config)
        self.ffn = MoE(builder, f"{prefix}.ffn", moe_config, _PROJECTION_NAMES, correction_bias_name="bias")

    def announce_experts(self, token_ids: Tensor) -> None:
        """With hash routing, the tokens alone decide the experts, so they are known before any layer has run."""
        if self.tid2eid is not None:
            self.ffn.expect(partial(self._backend.gather_rows, token_ids, self.tid2eid))

    def forward(self, streams: Tensor, cache: LayerKVCache, batch: ForwardBatch, output_rows: Tensor | None) -> Tensor:
        """streams: [tokens, hc_mult, hidden_size]. If `output_rows` is given, only those rows go on after attention."""
        x, mixing = self.hc_attn.pre(streams)
        self.hc_attn.post(streams, self.attn(self.attn_norm(x), cache, batch), mixing)

        token_ids = batch.token_ids
        if output_rows is not None:
            streams, token_ids = streams[output_rows], token_ids[output_rows]

        x, mixing = self.hc_ffn.pre(streams)
        expert_ids = None if self.tid2eid is None else self._backend.gather_rows(token_ids, self.tid2eid)
        self.hc_ffn.post(streams, self.ffn(self.ffn_norm(x), expert_ids), mixing)
        return streams


class DeepseekV4(Model):
    """The DeepSeek-V4 model. Its multi-token prediction layers are not loaded."""

    def __init__(self, config: DeepseekV4Config, builder: Builder) -> None:
        builder.weights.tensors.set_name_mapping(published_name)
        builder.weights.tensors.skip(r"mtp\..*")
        self._backend = builder.backend
        self._hc_mult = config.hyper_connections.hc_mult
        rotary_emb = RotaryEmbedding(builder.backend, config.rope)
        compress_rotary_emb = RotaryEmbedding(builder.backend, config.compress_rope)

        super().__init__(config, builder, "embed", "head")
        self.layers = [
            DeepseekV4Layer(builder, config, index, compress_rotary_emb if compression else rotary_emb)
            for index, compression in enumerate(config.compressions)
        ]
        self.hc_head = HyperConnectionHead(builder, "hc_head", config.hyper_connections)
        self.norm = RMSNorm(builder, "norm", config.hidden_size, config.rms_norm_eps)

    @property
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        return [layer.attn.kv_cache_specs for layer in self.layers]

    def forward(self, batch: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        for layer in self.layers:
            layer.announce_experts(batch.token_ids)
        # Every residual stream starts as a copy of the embedding.
        streams = self._backend.concat([self.vocabulary.embed(batch.token_ids)[:, None]] * self._hc_mult)
        streams = streams.view(-1, self._hc_mult, self.hidden_size)
        for layer, cache in zip(self.layers, caches, strict=True):
            # Once the last layer's attention has cached every token, only the output rows are still needed.
            output_rows = batch.output_rows if layer is self.layers[-1] else None
            streams = layer.forward(streams, cache, batch, output_rows)
        return self.norm(self.hc_head(streams))


def _load_hash_table(builder: Builder, name: str, config: DeepseekV4Config) -> Tensor:
    """Loads the table from a token id to the ids of its experts, as int64 [vocab_size, num_experts_per_tok]."""
    num_experts = config.moe.n_routed_experts
    shape = config.vocab_size, config.moe.num_experts_per_tok
    table = builder.weights.get_table(name, shape, ["I64", "I32"]).long()
    if table.min() < 0 or table.max() >= num_experts:
        tensors = builder.weights.tensors
        raise StartupError(
            f"Tensor {tensors.label(name)} names an expert that is not among the {num_experts} of {tensors.config_name}"
        )
    return table.to(builder.backend.device)
