"""DeepSeek-V4's attention. One vector is both the key and the value of all heads.

A token attends, in one softmax with a sink for each head, to a window of tokens and to *entries*, each of which pools
a run of earlier tokens. Only entries are cached for good. The window and the projections of unfinished runs have a row
for each position in recent blocks, so a chunk can start anywhere and a rejected draft is simply overwritten.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import CompressorWeights
from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.attention import scaled
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.indexer import Indexer, IndexShape
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary
from text_generation_server.system.errors import StartupError


@dataclass(frozen=True)
class CompressedShape:
    hidden: int
    heads: int
    query_rank: int
    width: int
    # The last so many of a head's values are rotated.
    rope: int
    window: int
    groups: int
    group_rank: int
    eps: float


class Compression(NamedTuple):
    # The tokens for each entry.
    run: int
    # With an indexer, a token sees only the entries that it chooses, and each entry also pools the run before its own.
    indexing: IndexShape | None


class Compressor:
    def __init__(
        self, build: Builder, prefix: str, rotary: Rotary, shape: CompressedShape, compression: Compression, width: int
    ) -> None:
        run, runs = compression.run, 2 if compression.indexing else 1
        self._backend, self._rotary, self._run = build.backend, rotary, run
        channels, device = runs * width, build.backend.device
        parts = [(f"{prefix}.{name}", (channels, shape.hidden), range(channels)) for name in ("wkv", "wgate")]
        self.projection = build.as_stored.columns(parts)
        self.pooling = CompressorWeights(
            build.stored.get_table(f"{prefix}.ape", (run, channels)).float().to(device),
            build.stored.get_vector(f"{prefix}.norm.weight", width).to(device),
            shape.eps,
        )
        self.kv_cache_specs = [
            KVCacheSpec(1, 2 * channels, sliding_window=runs * run, may_be_fp8=False),
            KVCacheSpec(1, width, run),
        ]

    def __call__(self, x: Tensor, cache: LayerKVCache, step: ForwardBatch) -> PagedCache:
        """The entries, with those that the step's tokens finish."""
        ops, recent = self._backend, step.table(recent=True)
        projections, entries = (
            PagedCache(cache[0], recent.block_tables),
            PagedCache(cache[1], step.table(recent=False).block_tables, self._run),
        )
        ops.write_cache(ops.linear(x, self.projection)[:, None], recent.slot_mapping, projections.cache)
        ops.compress(projections, self.pooling, self._rotary.rotation(step, back=self._run - 1), entries)
        return entries


class CompressedAttention:
    def __init__(
        self, build: Builder, prefix: str, rotary: Rotary, shape: CompressedShape, compression: Compression | None
    ) -> None:
        self._backend, self._ranks, self._rotary, self._shape = build.backend, build.ranks, rotary, shape
        hidden, heads, rank, width = shape.hidden, shape.heads, shape.query_rank, shape.width
        if build.ranks.world_size > shape.groups:
            raise StartupError(f"--num-shard {build.ranks.world_size} is more than the model's {shape.groups} o_groups")
        groups = build.ranks.shard_range(shape.groups)
        own = scaled(groups, heads // shape.groups)
        self._groups, self._turned = len(groups), slice(-shape.rope, None)

        self.wq_a_and_wkv = build.columns(
            [(f"{prefix}.wq_a", (rank, hidden), range(rank)), (f"{prefix}.wkv", (width, hidden), range(width))]
        )
        self.q_norm = RMSNorm(build, f"{prefix}.q_norm", rank, shape.eps)
        self.kv_norm = RMSNorm(build, f"{prefix}.kv_norm", width, shape.eps)
        self.wq_b = build.column(f"{prefix}.wq_b", (heads * width, rank), scaled(own, width))
        self._no_gain = torch.ones(width, device=build.backend.device)
        self.sinks = build.stored.get_vector(f"{prefix}.attn_sink", heads, own).to(build.backend.device)

        # `wo_a` is really a matrix for each group, one below the other.
        outputs, inputs = shape.groups * shape.group_rank, heads // shape.groups * width
        wo_a = build.weights.get_weights_col(f"{prefix}.wo_a", (outputs, inputs), scaled(groups, shape.group_rank))
        rows = [scaled(range(group, group + 1), shape.group_rank) for group in range(len(groups))]
        self.wo_a = build.backend.pack_heads([wo_a.cut(own_rows, range(inputs)) for own_rows in rows])
        self.wo_b = build.row(f"{prefix}.wo_b", (hidden, outputs), scaled(groups, shape.group_rank))

        self.kv_cache_specs = [KVCacheSpec(1, width, sliding_window=shape.window)]
        self.compressor = self.indexer = None
        if compression:
            self.compressor = Compressor(build, f"{prefix}.compressor", rotary, shape, compression, width)
            self.kv_cache_specs += self.compressor.kv_cache_specs
        if compression and (index := compression.indexing):
            keys = Compressor(build, f"{prefix}.indexer.compressor", rotary, shape, compression, index.width)
            self.indexer = Indexer(build, f"{prefix}.indexer", hidden, rank, index, self._turned), keys
            self.kv_cache_specs += keys.kv_cache_specs

    def __call__(self, x: Tensor, cache: LayerKVCache, step: ForwardBatch) -> Tensor:
        ops, shape, tokens = self._backend, self._shape, x.shape[0]
        recent, rotation = step.table(recent=True), self._rotary.rotation(step)
        latent, kv = ops.linear(x, self.wq_a_and_wkv).split_with_sizes([shape.query_rank, shape.width], 1)
        latent, kv = self.q_norm(latent), self.kv_norm(kv)[:, None]
        q = ops.rms_norm(ops.linear(latent, self.wq_b).view(-1, shape.width), self._no_gain, shape.eps)
        q = q.view(tokens, -1, shape.width)
        ops.apply_rope(q[..., self._turned], *rotation)
        ops.apply_rope(kv[..., self._turned], *rotation)
        ops.write_cache(kv, recent.slot_mapping, cache[0])

        sources = [PagedCache(cache[0], recent.block_tables, window=shape.window)]
        if self.compressor:
            sources.append(self.compressor(x, cache[1:3], step))
        if self.indexer:
            choose, keys = self.indexer
            sources[1] = sources[1]._replace(topk_indices=choose(x, latent, rotation, keys(x, cache[3:], step)))
        heads = ops.sparse_attention(q, sources, shape.width, shape.width**-0.5, self.sinks)

        # The values were turned with the keys. Turning back leaves only their distance from the query.
        ops.apply_rope(heads[..., self._turned], *self._rotary.inverse(step))
        groups = ops.linear_by_head(heads.view(tokens, self._groups, -1), self.wo_a)
        return self._ranks.all_reduce(ops.linear(groups.flatten(1), self.wo_b))
