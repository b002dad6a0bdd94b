"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3.

A token caches one row for all heads: its latent c, followed by its RoPE key k_rope. For head h,

    key_h   = [W_UK_h c ; k_rope]
    value_h = W_UV_h c

The *expanded* form computes those keys and values, and attends as usual. The *absorbed* form applies W_UK_h to the
query and W_UV_h to the output instead, and attends over the cached rows themselves. Each chunk uses the cheaper form
(see `mla_plan.py`), which is the expanded one for a new prompt and the absorbed one for decoding.

In DeepSeek-V3.2, a lightning indexer selects the top-k rows that the absorbed form reads.
"""

import torch
from torch import Tensor

from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLAConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.indexer import TokenIndexer
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from text_generation_server.layers.mla_plan import AbsorbedChunks, ExpandedChunks, plan_mla
from text_generation_server.layers.mla_up_projection import load_up_projection
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import RotaryEmbedding
from text_generation_server.layers.sharding import head_columns, shard_heads

# DeepSeek's code fixes this for the norms of the latents, whatever `rms_norm_eps` says.
_LATENT_NORM_EPS = 1e-6


class MLAAttention:
    """One layer's MLA. A rank computes some of the heads, and every rank caches the whole latent."""

    def __init__(self, builder: Builder, prefix: str, config: MLAConfig, rotary_emb: RotaryEmbedding) -> None:
        self._backend = builder.backend
        self._config = config
        self._rotary_emb = rotary_emb
        heads = shard_heads(builder.ranks, config.num_heads, config.num_heads).heads
        self._num_local_heads = len(heads)

        self._load_q_projections(builder, prefix, heads)
        self._load_kv_projections(builder, prefix, heads)
        self.o_proj = RowParallelLinear(
            builder,
            f"{prefix}.o_proj",
            (config.hidden_size, config.num_heads * config.v_head_dim),
            head_columns(heads, config.v_head_dim),
            config.attention_bias,
        )

        self.kv_cache_specs = [KVCacheSpec(1, config.kv_lora_rank + config.qk_rope_head_dim)]
        self.indexer: TokenIndexer | None = None
        if config.indexer:
            self.indexer = TokenIndexer(builder, f"{prefix}.indexer", config, rotary_emb)
            self.kv_cache_specs += self.indexer.kv_cache_specs

    def _load_q_projections(self, builder: Builder, prefix: str, heads: range) -> None:
        config = self._config
        q_size = config.num_heads * config.qk_head_dim
        q_shard = head_columns(heads, config.qk_head_dim)
        self.q_a_proj: ReplicatedLinear | None = None
        self.q_a_layernorm: RMSNorm | None = None
        if config.q_lora_rank is None:
            self.q_proj = ColumnParallelLinear(builder, f"{prefix}.q_proj", (q_size, config.hidden_size), q_shard)
        else:
            q_a_shape = config.q_lora_rank, config.hidden_size
            self.q_a_proj = ReplicatedLinear(builder, f"{prefix}.q_a_proj", q_a_shape, config.attention_bias)
            self.q_a_layernorm = RMSNorm(builder, f"{prefix}.q_a_layernorm", config.q_lora_rank, _LATENT_NORM_EPS)
            self.q_proj = ColumnParallelLinear(builder, f"{prefix}.q_b_proj", (q_size, config.q_lora_rank), q_shard)

    def _load_kv_projections(self, builder: Builder, prefix: str, heads: range) -> None:
        config = self._config
        kv_a_shape = config.kv_lora_rank + config.qk_rope_head_dim, config.hidden_size
        self.kv_a_proj_with_mqa = ReplicatedLinear(
            builder, f"{prefix}.kv_a_proj_with_mqa", kv_a_shape, config.attention_bias
        )
        self.kv_a_layernorm = RMSNorm(builder, f"{prefix}.kv_a_layernorm", config.kv_lora_rank, _LATENT_NORM_EPS)
        self.up_projection = load_up_projection(builder, prefix, config, heads)

    def __call__(self, x: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor:
        config = self._config
        num_tokens = x.shape[0]
        kv_cache, *indexer_cache = cache

        q_latent = self.q_a_layernorm(self.q_a_proj(x)) if self.q_a_proj and self.q_a_layernorm else x
        q = self.q_proj(q_latent).view(num_tokens, self._num_local_heads, -1)  # [tokens, heads, qk_head_dim]
        latent, k_rope = self.kv_a_proj_with_mqa(x).split_with_sizes([config.kv_lora_rank, config.qk_rope_head_dim], 1)
        # To the fused op, k_rope is the key and the latent is the value, and they fill the two parts of a cached row.
        self._rotary_emb.apply_and_cache(
            q=q[..., config.qk_nope_head_dim :],
            k=k_rope[:, None],
            v=self.kv_a_layernorm(latent)[:, None],
            key_cache=kv_cache[..., config.kv_lora_rank :],
            value_cache=kv_cache[..., : config.kv_lora_rank],
            batch=batch,
        )

        absorbed, expanded = batch.shared(plan_mla, config)
        topk_indices = None
        if self.indexer:
            self.indexer.cache_keys(x, indexer_cache, batch)
            if absorbed:
                topk_indices = self.indexer.topk(x, q_latent, indexer_cache, batch)

        if absorbed and expanded:
            output = q.new_empty(num_tokens, self._num_local_heads, config.v_head_dim)
            output[absorbed.rows] = self._attend_absorbed(q[absorbed.rows], kv_cache, absorbed, topk_indices, batch)
            output[expanded.rows] = self._attend_expanded(q[expanded.rows], kv_cache, expanded)
        elif absorbed:
            output = self._attend_absorbed(q, kv_cache, absorbed, topk_indices, batch)
        else:
            assert expanded
            output = self._attend_expanded(q, kv_cache, expanded)
        return self.o_proj(output.flatten(1))

    def _attend_absorbed(
        self, q: Tensor, kv_cache: Tensor, chunks: AbsorbedChunks, topk_indices: Tensor | None, batch: ForwardBatch
    ) -> Tensor:
        """Multi-query attention over the cached rows. `q` is for `chunks`, and `topk_indices` for the whole batch."""
        ops = self._backend
        config = self._config
        q_nope, q_rope = q.split_with_sizes([config.qk_nope_head_dim, config.qk_rope_head_dim], 2)
        # [tokens, heads, kv_lora_rank + qk_rope_head_dim]
        q = ops.concat([ops.linear_by_head(q_nope, self.up_projection.w_uk_t), q_rope])

        if topk_indices is None:
            latents = kv_cache[..., : config.kv_lora_rank]
            output = ops.attention(q, kv_cache, latents, chunks.metadata, config.softmax_scale)
        else:
            block_tables = batch.full_blocks().block_tables
            if chunks.rows is not None:
                block_tables = block_tables.of(chunks.rows)
                topk_indices = topk_indices[chunks.rows]
            selected = PagedCache(kv_cache, block_tables, topk_indices=topk_indices)
            output = ops.sparse_attention(q, [selected], config.kv_lora_rank, config.softmax_scale)
        # [tokens, heads, kv_lora_rank] → [tokens, heads, v_head_dim]
        return ops.linear_by_head(output, self.up_projection.w_uv)

    def _attend_expanded(self, q: Tensor, kv_cache: Tensor, chunks: ExpandedChunks) -> Tensor:
        """Multi-head attention over keys and values that are computed from the cached rows."""
        config = self._config
        num_heads = self._num_local_heads
        context = kv_cache.flatten(0, 2).index_select(0, chunks.context_slots).to(q.dtype)
        latent, k_rope = context.split_with_sizes([config.kv_lora_rank, config.qk_rope_head_dim], 1)

        # The axis of size 1 gives k and v the shape of a paged cache: [blocks, heads, block size, head size].
        k_nope, v = (x[:, :, None] for x in self.up_projection.expand(latent))
        k = torch.cat([k_nope, k_rope[:, None, None].expand(-1, num_heads, 1, -1)], dim=3)
        return self._backend.attention(q, k, v, chunks.metadata, config.softmax_scale)
