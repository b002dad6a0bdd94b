"""Grouped-query attention (GQA) over a paged KV cache. Multi-head and multi-query attention are special cases."""

from torch import Tensor

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import AttentionConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.linear import LinearPart, MergedColumnParallelLinear, RowParallelLinear
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import RotaryEmbedding
from text_generation_server.layers.sharding import head_columns, shard_heads


class Attention:
    """Grouped-query self-attention with RoPE, and optionally a sliding window and QK norm."""

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        config: AttentionConfig,
        rotary_emb: RotaryEmbedding,
        sliding_window: int | None,
    ) -> None:
        self._backend = builder.backend
        self._rotary_emb = rotary_emb
        self._sliding_window = sliding_window
        self._head_dim = config.head_dim
        self._softmax_scale = config.head_dim**-0.5

        heads, kv_heads = shard_heads(builder.ranks, config.num_heads, config.num_kv_heads)
        self._qkv_num_heads = [len(heads), len(kv_heads), len(kv_heads)]
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        q_shard = head_columns(heads, config.head_dim)
        kv_shard = head_columns(kv_heads, config.head_dim)

        self.qkv_proj = MergedColumnParallelLinear(
            builder,
            f"{prefix}.qkv_proj",
            [
                LinearPart(f"{prefix}.q_proj", (q_size, config.hidden_size), q_shard),
                LinearPart(f"{prefix}.k_proj", (kv_size, config.hidden_size), kv_shard),
                LinearPart(f"{prefix}.v_proj", (kv_size, config.hidden_size), kv_shard),
            ],
            config.qkv_bias,
        )
        self.o_proj = RowParallelLinear(
            builder, f"{prefix}.o_proj", (config.hidden_size, q_size), q_shard, config.output_bias
        )
        self.q_norm: RMSNorm | None = None
        self.k_norm: RMSNorm | None = None
        if config.qk_norm_eps is not None:
            self.q_norm = RMSNorm(builder, f"{prefix}.q_norm", config.head_dim, config.qk_norm_eps)
            self.k_norm = RMSNorm(builder, f"{prefix}.k_norm", config.head_dim, config.qk_norm_eps)

        # Keys and values are cached in separate tensors of the same shape.
        self.kv_cache_specs = [KVCacheSpec(len(kv_heads), config.head_dim)] * 2

    def __call__(self, x: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor:
        key_cache, value_cache = cache
        qkv = self.qkv_proj(x).view(x.shape[0], -1, self._head_dim)
        q, k, v = qkv.split_with_sizes(self._qkv_num_heads, 1)  # [tokens, heads or KV heads, head_dim]
        if self.q_norm and self.k_norm:
            q[:] = self.q_norm(q.flatten(0, 1)).view_as(q)
            k[:] = self.k_norm(k.flatten(0, 1)).view_as(k)
        self._rotary_emb.apply_and_cache(q, k, v, key_cache, value_cache, batch)

        metadata = batch.shared(ForwardBatch.build_attention_metadata)
        output = self._backend.attention(q, key_cache, value_cache, metadata, self._softmax_scale, self._sliding_window)
        return self.o_proj(output.flatten(1))
