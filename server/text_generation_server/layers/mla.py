"""DeepSeek's multi-head latent attention.

A token caches one row for all heads: its normed latent c, then its rotated key kR. Head h's key is [UK_h c ; kR] and
its value UV_h c. The *expanded* form computes those, and attends as usual. The *absorbed* form moves UK_h onto the
query and UV_h onto the output, and attends over the cached rows themselves. A chunk takes whichever is cheaper.

With an indexer, as in V3.2, a token also caches a small key, and the absorbed form reads only the rows that score best.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Chunk, Rotation
from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.paging import PagedCache
from text_generation_server.layers.attention import scaled, share_heads
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.indexer import Indexer, IndexShape
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary

# The inner norms have this whatever `rms_norm_eps` says.
_INNER_EPS = 1e-6


class _Form(NamedTuple):
    """The chunks of a step that take one form."""

    # None if they are the whole step.
    rows: Tensor | None
    spans: AttentionMetadata
    # For the expanded form: where the chunks' whole contexts are cached.
    slots: Tensor | None


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    # Zero if queries come straight from the input.
    query_rank: int
    latent: int
    nope: int
    rope: int
    value: int
    index: IndexShape | None

    def is_cheaper_expanded(self, span: Chunk) -> bool:
        pairs = span.length * span.start + span.length * (span.length + 1) // 2
        saved = (2 * self.latent - self.nope - self.value) * pairs
        return span.length > 1 and saved >= self.latent * (self.nope + self.value) * span.start

    def plan(self, step: ForwardBatch) -> tuple[_Form | None, _Form | None]:
        """The absorbed chunks and the expanded ones."""
        # Longer contexts are absorbed, which takes no memory.
        room = step.backend.max_expanded_kv_elements // (self.heads * (2 * self.nope + self.rope + self.value))
        absorbed: list[tuple[int, Chunk]] = []
        expanded: list[tuple[int, Chunk]] = []
        row = 0
        for span in step.spans:
            sees_all = self.index is None or span.end <= self.index.count
            expand = sees_all and span.end <= room and self.is_cheaper_expanded(span)
            (expanded if expand else absorbed).append((row, span))
            room -= span.end if expand else 0
            row += span.length
        return _form(step, absorbed, expand=False), _form(step, expanded, expand=True)


def _form(step: ForwardBatch, chunks: Sequence[tuple[int, Chunk]], expand: bool) -> _Form | None:
    if not chunks:
        return None
    rows = None
    if len(chunks) < len(step.spans):
        rows = step.tensor([row for first, span in chunks for row in range(first, first + span.length)])
    spans, first = [], 0
    for _, span in chunks:
        # Expanded contexts lie end to end, in blocks of one token.
        spans.append(span._replace(block_table=range(first, first + span.end)) if expand else span)
        first += span.end
    slots = step.tensor(step.slots_of([(span, 0) for _, span in chunks])) if expand else None
    return _Form(rows, step.backend.build_attention_metadata(spans), slots)


class _TokenIndexer:
    """V3.2's has a key for each token. It turns the first values of a head, and pairs them in halves."""

    def __init__(self, build: Builder, prefix: str, rotary: Rotary, shape: LatentShape, index: IndexShape) -> None:
        self._backend, self._rotary, self._turned = build.backend, rotary, slice(shape.rope)
        self._choose = Indexer(build, prefix, shape.hidden, shape.query_rank, index, self._turned)
        self.wk = build.replicated(f"{prefix}.wk", (index.width, shape.hidden))
        self.k_gain, self.k_bias = (
            build.stored.get_vector(f"{prefix}.k_norm.{name}", index.width).to(build.backend.device)
            for name in ("weight", "bias")
        )

    def cache_keys(self, x: Tensor, cache: Tensor, step: ForwardBatch) -> None:
        ops = self._backend
        keys = ops.layer_norm(ops.linear(x, self.wk), self.k_gain, self.k_bias, _INNER_EPS)[:, None]
        ops.apply_rope(keys[..., self._turned], *self._rotation(step))
        ops.write_cache(keys, step.slot_mapping, cache)

    def choose(self, x: Tensor, query_latent: Tensor, cache: Tensor, step: ForwardBatch) -> Tensor:
        return self._choose(
            x, query_latent, self._rotation(step), PagedCache(cache, step.table(recent=False).block_tables)
        )

    def _rotation(self, step: ForwardBatch) -> Rotation:
        return self._rotary.rotation(step)._replace(style="halves")


class MLAAttention:
    def __init__(
        self, build: Builder, prefix: str, rotary: Rotary, shape: LatentShape, scale: float, bias: bool
    ) -> None:
        self._backend, self._ranks = build.backend, build.ranks
        self._rotary, self._shape, self._scale = rotary, shape, scale
        hidden, heads, latent = shape.hidden, shape.heads, shape.latent
        own, _ = share_heads(build.ranks, heads, heads)
        self._heads = len(own)

        key, both = shape.nope + shape.rope, shape.nope + shape.value
        self.q_a = None
        if rank := shape.query_rank:
            q_a_proj = build.replicated(f"{prefix}.q_a_proj", (rank, hidden), bias)
            self.q_a = q_a_proj, RMSNorm(build, f"{prefix}.q_a_layernorm", rank, _INNER_EPS)
        q_name = "q_b_proj" if rank else "q_proj"
        self.q_proj = build.column(f"{prefix}.{q_name}", (heads * key, rank or hidden), scaled(own, key))
        self.kv_a_proj = build.replicated(f"{prefix}.kv_a_proj_with_mqa", (latent + shape.rope, hidden), bias)
        self.kv_a_layernorm = RMSNorm(build, f"{prefix}.kv_a_layernorm", latent, _INNER_EPS)
        kv_b = build.weights.get_weights_col(f"{prefix}.kv_b_proj", (heads * both, latent), scaled(own, both))
        self.kv_b_proj = build.backend.pack_matrix(kv_b)
        uk, uv = self._by_head(kv_b).split_with_sizes([shape.nope, shape.value], 1)
        self.uk = build.backend.pack_heads([Dense(head.T) for head in uk])
        self.uv = build.backend.pack_heads([Dense(head) for head in uv])
        self.o_proj = build.row(f"{prefix}.o_proj", (hidden, heads * shape.value), scaled(own, shape.value), bias)
        self.kv_cache_specs = [KVCacheSpec(1, latent + shape.rope)]
        self.indexer = None
        if shape.index:
            self.indexer = _TokenIndexer(build, f"{prefix}.indexer", rotary, shape, shape.index)
            self.kv_cache_specs.append(KVCacheSpec(1, shape.index.width))

    def _by_head(self, kv_b: Layout) -> Tensor:
        # UK is applied transposed, across its groups of scales, so this one small matrix is also kept dequantised.
        weight = kv_b.dequantize()
        weight = weight if isinstance(kv_b, Dense) else weight.to(self._backend.dtype)
        return weight.view(self._heads, -1, self._shape.latent)

    def __call__(self, x: Tensor, cache: LayerKVCache, step: ForwardBatch) -> Tensor:
        ops, shape, rows = self._backend, self._shape, cache[0]
        query_latent = x if self.q_a is None else self.q_a[1](ops.linear(x, self.q_a[0]))
        q = ops.linear(query_latent, self.q_proj).view(x.shape[0], self._heads, -1)
        latents, k_rope = ops.linear(x, self.kv_a_proj).split_with_sizes([shape.latent, shape.rope], 1)
        places = rows[..., shape.latent :], rows[..., : shape.latent]
        self._rotary(q[:, :, shape.nope :], k_rope[:, None], self.kv_a_layernorm(latents)[:, None], places, step)

        absorbed, expanded = step.shared(shape.plan)
        chosen = None
        if self.indexer:
            self.indexer.cache_keys(x, cache[1], step)
            chosen = self.indexer.choose(x, query_latent, cache[1], step) if absorbed else None
        if absorbed and expanded:
            heads = q.new_empty(x.shape[0], self._heads, shape.value)
            heads[absorbed.rows] = self._absorbed(q[absorbed.rows], rows, absorbed, chosen, step)
            heads[expanded.rows] = self._expanded(q[expanded.rows], rows, expanded)
        elif absorbed:
            heads = self._absorbed(q, rows, absorbed, chosen, step)
        else:
            assert expanded
            heads = self._expanded(q, rows, expanded)
        return self._ranks.all_reduce(ops.linear(heads.flatten(1), self.o_proj))

    def _absorbed(self, q: Tensor, cache: Tensor, form: _Form, chosen: Tensor | None, step: ForwardBatch) -> Tensor:
        ops, shape = self._backend, self._shape
        q_nope, q_rope = q.split_with_sizes([shape.nope, shape.rope], 2)
        q = ops.concat([ops.linear_by_head(q_nope, self.uk), q_rope])  # [tokens, heads, latent + rope]
        if chosen is None:
            latents = ops.attention(q, cache, cache[..., : shape.latent], form.spans, self._scale)
        else:
            places = step.table(recent=False).block_tables
            if form.rows is not None:
                places, chosen = places.of(form.rows), chosen[form.rows]
            latents = ops.sparse_attention(
                q, [PagedCache(cache, places, topk_indices=chosen)], shape.latent, self._scale
            )
        return ops.linear_by_head(latents, self.uv)

    def _expanded(self, q: Tensor, cache: Tensor, form: _Form) -> Tensor:
        ops, shape = self._backend, self._shape
        assert form.slots is not None
        context = cache.flatten(0, 2).index_select(0, form.slots).to(q.dtype)
        latents, k_rope = context.split_with_sizes([shape.latent, shape.rope], 1)
        kv = ops.linear(latents, self.kv_b_proj).view(len(context), self._heads, 1, -1)
        k_nope, values = kv.split_with_sizes([shape.nope, shape.value], 3)
        keys = torch.cat([k_nope, k_rope[:, None, None].expand(-1, self._heads, 1, -1)], dim=3)
        return ops.attention(q, keys, values, form.spans, self._scale)
