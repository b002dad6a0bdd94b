"""The lightning indexer of DeepSeek-V3.2 and V4, which selects the top-k cached rows that a token attends to.

It scores a row as Σ_h w_h × ReLU(q_h · k), with one small key k for each row, which it caches. Every rank runs the
whole indexer, so all heads see the same rows and no collective is needed.
"""

from torch import Tensor

from text_generation_kernels.backend import Rotation
from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.compressor import Compressor
from text_generation_server.layers.configs import CompressedAttentionConfig, CompressionConfig, IndexerConfig, MLAConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.linear import ReplicatedLinear
from text_generation_server.layers.norm import LayerNorm
from text_generation_server.layers.rotary import RotaryEmbedding

# DeepSeek's code fixes this, whatever `rms_norm_eps` says.
_K_NORM_EPS = 1e-6


class _LightningIndexer:
    """The query side of an indexer. A subclass makes and caches the keys."""

    def __init__(
        self, builder: Builder, prefix: str, config: IndexerConfig, hidden_size: int, q_lora_rank: int, rope_dims: slice
    ) -> None:
        self._backend = builder.backend
        self._config = config
        self._rope_dims = rope_dims
        num_heads = config.index_n_heads
        self.wq_b = ReplicatedLinear(builder, f"{prefix}.wq_b", (num_heads * config.index_head_dim, q_lora_rank))
        self.weights_proj = ReplicatedLinear(builder.as_stored, f"{prefix}.weights_proj", (num_heads, hidden_size))

    def _topk(self, x: Tensor, q_latent: Tensor, rotation: Rotation, keys: PagedCache) -> Tensor:
        # DeepSeek's code also scales the scores, and multiplies queries and keys by a Hadamard matrix. Neither changes
        # the order of the scores, so both are left out.
        q = self.wq_b(q_latent).view(x.shape[0], self._config.index_n_heads, -1)  # [tokens, heads, index_head_dim]
        self._backend.apply_rope(q[..., self._rope_dims], *rotation)
        head_weights = self.weights_proj(x)  # [tokens, heads]
        return self._backend.indexer_topk(q, head_weights, keys, self._config.index_topk)


class TokenIndexer(_LightningIndexer):
    """DeepSeek-V3.2's lightning indexer, which has a key for each token.

    Unlike the model's attention, it applies RoPE to the first values of a head, and always pairs them in halves.
    """

    def __init__(self, builder: Builder, prefix: str, config: MLAConfig, rotary_emb: RotaryEmbedding) -> None:
        assert config.indexer is not None
        assert config.q_lora_rank is not None
        rope_dims = slice(config.qk_rope_head_dim)
        super().__init__(builder, prefix, config.indexer, config.hidden_size, config.q_lora_rank, rope_dims)
        self._rotary_emb = rotary_emb
        head_dim = config.indexer.index_head_dim
        self.wk = ReplicatedLinear(builder, f"{prefix}.wk", (head_dim, config.hidden_size))
        self.k_norm = LayerNorm(builder, f"{prefix}.k_norm", head_dim, _K_NORM_EPS)
        self.kv_cache_specs = [KVCacheSpec(1, head_dim)]

    def cache_keys(self, x: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> None:
        (key_cache,) = cache
        k = self.k_norm(self.wk(x))[:, None]  # [tokens, 1, index_head_dim]
        self._backend.apply_rope(k[..., self._rope_dims], *self._rotation(batch))
        self._backend.write_cache(k, batch.slot_mapping, key_cache)

    def topk(self, x: Tensor, q_latent: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor:
        """Returns the positions that each token attends to, as [tokens, index_topk]. Call `cache_keys` first."""
        (key_cache,) = cache
        return self._topk(x, q_latent, self._rotation(batch), PagedCache(key_cache, batch.full_blocks().block_tables))

    def _rotation(self, batch: ForwardBatch) -> Rotation:
        return self._rotary_emb.rotation(batch)._replace(style="halves")


class CompressedIndexer(_LightningIndexer):
    """DeepSeek-V4's lightning indexer, which has a key for each compressed entry, made by a compressor of its own."""

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        config: CompressedAttentionConfig,
        compression: CompressionConfig,
        rotary_emb: RotaryEmbedding,
    ) -> None:
        assert compression.indexer is not None
        head_dim = compression.indexer.index_head_dim
        self.compressor = Compressor(builder, f"{prefix}.compressor", config, compression, rotary_emb, head_dim)
        rope_dims = slice(-config.qk_rope_head_dim, None)
        super().__init__(builder, prefix, compression.indexer, config.hidden_size, config.q_lora_rank, rope_dims)
        self._rotary_emb = rotary_emb
        self.kv_cache_specs = self.compressor.kv_cache_specs

    def __call__(self, x: Tensor, q_latent: Tensor, cache: LayerKVCache, batch: ForwardBatch) -> Tensor:
        """Caches the batch's keys, and returns the entries that each token attends to, as [tokens, index_topk]."""
        state_cache, key_cache = cache
        keys = self.compressor(x, state_cache, key_cache, batch)
        return self._topk(x, q_latent, self._rotary_emb.rotation(batch), keys)
