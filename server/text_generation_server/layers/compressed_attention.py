"""DeepSeek-V4's compressed attention: multi-query attention over a sliding window and a compressed KV cache.

One vector for each position is both the key and the value of all heads. A token attends to the last `sliding_window`
positions and, in most layers, to *entries*, each of which pools a group of earlier tokens (see `compressor.py`). Both
kinds share one softmax, which has an attention sink for each head. Only the entries are cached for a whole sequence.
"""

import torch
from torch import Tensor

from text_generation_kernels.backend import PackedHeads
from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.compressor import Compressor
from text_generation_server.layers.configs import CompressedAttentionConfig, CompressionConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.indexer import CompressedIndexer
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.linear import (
    ColumnParallelLinear,
    LinearPart,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import RotaryEmbedding
from text_generation_server.layers.sharding import TooManyRanksError, head_columns, split_heads


class CompressedAttention:
    """One layer's compressed attention. Without `compression`, it has only the sliding window.

    The output projection has low rank, and works on `o_groups` groups of heads. A rank holds whole groups.
    """

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        config: CompressedAttentionConfig,
        compression: CompressionConfig | None,
        rotary_emb: RotaryEmbedding,
    ) -> None:
        self._backend = builder.backend
        self._config = config
        self._rotary_emb = rotary_emb
        self._rope_dims = slice(-config.qk_rope_head_dim, None)
        self._softmax_scale = config.head_dim**-0.5
        hidden_size = config.hidden_size
        head_dim = config.head_dim

        if builder.ranks.world_size > config.o_groups:
            raise TooManyRanksError(config.o_groups, "o_groups")
        groups = builder.ranks.shard_range(config.o_groups)
        heads_per_group = config.num_heads // config.o_groups
        heads = range(groups.start * heads_per_group, groups.stop * heads_per_group)
        self._num_local_groups = len(groups)

        self.wq_a_wkv = MergedColumnParallelLinear(
            builder,
            f"{prefix}.wq_a_wkv",
            [
                LinearPart.replicated(f"{prefix}.wq_a", (config.q_lora_rank, hidden_size)),
                LinearPart.replicated(f"{prefix}.wkv", (head_dim, hidden_size)),
            ],
        )
        self.q_norm = RMSNorm(builder, f"{prefix}.q_norm", config.q_lora_rank, config.rms_norm_eps)
        self.kv_norm = RMSNorm(builder, f"{prefix}.kv_norm", head_dim, config.rms_norm_eps)
        self.wq_b = ColumnParallelLinear(
            builder, f"{prefix}.wq_b", (config.num_heads * head_dim, config.q_lora_rank), head_columns(heads, head_dim)
        )
        # Each head's query gets a second RMS norm, which has no learned weight.
        self._unit_weight = torch.ones(head_dim, device=builder.backend.device)
        self.attn_sink = builder.load_vector(f"{prefix}.attn_sink", config.num_heads, heads)

        self.wo_a = _load_wo_a(builder, f"{prefix}.wo_a", config, groups)
        wo_b_shape = hidden_size, config.o_groups * config.o_lora_rank
        self.wo_b = RowParallelLinear(builder, f"{prefix}.wo_b", wo_b_shape, head_columns(groups, config.o_lora_rank))

        self.kv_cache_specs = [KVCacheSpec(1, head_dim, sliding_window=config.sliding_window)]
        self.compressor: Compressor | None = None
        self.indexer: CompressedIndexer | None = None
        if compression:
            self.compressor = Compressor(builder, f"{prefix}.compressor", config, compression, rotary_emb, head_dim)
            self.kv_cache_specs += self.compressor.kv_cache_specs
            if compression.indexer:
                self.indexer = CompressedIndexer(builder, f"{prefix}.indexer", config, compression, rotary_emb)
                self.kv_cache_specs += self.indexer.kv_cache_specs

    def __call__(self, x: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor:
        ops = self._backend
        config = self._config
        num_tokens = x.shape[0]
        window_cache, *compressed_caches = cache
        window_blocks = batch.sliding_window_blocks()
        rotation = self._rotary_emb.rotation(batch)

        q_latent, kv = self.wq_a_wkv(x).split_with_sizes(self.wq_a_wkv.output_sizes, 1)
        q_latent = self.q_norm(q_latent)  # [tokens, q_lora_rank]
        kv = self.kv_norm(kv)[:, None]  # [tokens, 1, head_dim]
        q = ops.rms_norm(self.wq_b(q_latent).view(-1, config.head_dim), self._unit_weight, config.rms_norm_eps)
        q = q.view(num_tokens, -1, config.head_dim)  # [tokens, heads, head_dim]
        ops.apply_rope(q[..., self._rope_dims], *rotation)
        ops.apply_rope(kv[..., self._rope_dims], *rotation)
        ops.write_cache(kv, window_blocks.slot_mapping, window_cache)

        sources = [PagedCache(window_cache, window_blocks.block_tables, window=config.sliding_window)]
        if self.compressor:
            state_cache, entry_cache, *indexer_cache = compressed_caches
            entries = self.compressor(x, state_cache, entry_cache, batch)
            if self.indexer:
                entries = entries._replace(topk_indices=self.indexer(x, q_latent, indexer_cache, batch))
            sources.append(entries)
        output = ops.sparse_attention(q, sources, config.head_dim, self._softmax_scale, self.attn_sink)

        # The values are the keys, so they carry RoPE too. Undoing the query's rotation leaves only relative positions.
        ops.apply_rope(output[..., self._rope_dims], *self._rotary_emb.inverse_rotation(batch))
        output = output.view(num_tokens, self._num_local_groups, -1)
        output = ops.linear_by_head(output, self.wo_a)  # [tokens, groups, o_lora_rank]
        return self.wo_b(output.flatten(1))


def _load_wo_a(builder: Builder, prefix: str, config: CompressedAttentionConfig, groups: range) -> PackedHeads:
    """Packs a matrix for each of this rank's `groups`. The checkpoint stacks the groups' matrices into one tensor."""
    o_lora_rank = config.o_lora_rank
    group_size = config.num_heads // config.o_groups * config.head_dim
    shape = config.o_groups * o_lora_rank, group_size
    stacked = builder.loader.get_weights_col(builder.weights, prefix, shape, head_columns(groups, o_lora_rank))
    return builder.backend.pack_heads(split_heads(stacked, len(groups)))
