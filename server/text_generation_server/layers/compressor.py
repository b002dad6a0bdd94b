"""DeepSeek-V4's KV compressor, which pools each group of `compress_ratio` tokens into one cache entry."""

from torch import Tensor

from text_generation_kernels.backend import CompressorWeights
from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import CompressedAttentionConfig, CompressionConfig
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec
from text_generation_server.layers.linear import LinearPart, MergedColumnParallelLinear
from text_generation_server.layers.rotary import RotaryEmbedding


class Compressor:
    """A KV compressor. Over a group's tokens, entry = RoPE(RMSNorm(Σ softmax(wgate x + ape) ⊙ wkv x)).

    It has two caches. The entry cache holds the entries, in full-attention blocks. The state cache holds `wkv x` and
    `wgate x` for each recent position, in sliding-window blocks. Because the state is paged by position, a chunk can
    start in the middle of a group, and a rejected draft token is simply overwritten.
    """

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        config: CompressedAttentionConfig,
        compression: CompressionConfig,
        rotary_emb: RotaryEmbedding,
        head_dim: int,
    ) -> None:
        self._backend = builder.backend
        self._rotary_emb = rotary_emb
        self._compress_ratio = compress_ratio = compression.compress_ratio

        # Where entries overlap, a token is pooled into two of them, and has separate channels for each.
        num_channels = compression.groups_per_entry * head_dim
        shape = num_channels, config.hidden_size
        self.wkv_wgate = MergedColumnParallelLinear(
            builder.as_stored,
            f"{prefix}.wkv_wgate",
            [LinearPart.replicated(f"{prefix}.wkv", shape), LinearPart.replicated(f"{prefix}.wgate", shape)],
        )
        position_bias = builder.weights.get_table(f"{prefix}.ape", (compress_ratio, num_channels))
        self._weights = CompressorWeights(
            position_bias.float().to(builder.backend.device),
            builder.load_vector(f"{prefix}.norm.weight", head_dim),
            config.rms_norm_eps,
        )

        tokens_per_entry = compression.groups_per_entry * compress_ratio
        state_spec = KVCacheSpec(1, 2 * num_channels, sliding_window=tokens_per_entry, may_be_fp8=False)
        entry_spec = KVCacheSpec(1, head_dim, compress_ratio)
        self.kv_cache_specs = [state_spec, entry_spec]

    def __call__(self, x: Tensor, state_cache: Tensor, entry_cache: Tensor, batch: ForwardBatch) -> PagedCache:
        """Writes an entry for each group that the batch completes, and returns the cache of all the entries."""
        window_blocks = batch.sliding_window_blocks()
        state = PagedCache(state_cache, window_blocks.block_tables)
        entries = PagedCache(entry_cache, batch.full_blocks().block_tables, self._compress_ratio)

        self._backend.write_cache(self.wkv_wgate(x)[:, None], window_blocks.slot_mapping, state_cache)
        # A group's last token writes its entry, but the entry has the position of the group's first token.
        rotation = self._rotary_emb.rotation(batch, shift=self._compress_ratio - 1)
        self._backend.compress(state, self._weights, rotation, entries)
        return entries
