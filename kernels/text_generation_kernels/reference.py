"""The reference back end: the ops in plain torch. It is the oracle for the other back ends, and runs on any device."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.layouts import Grid, Layout
from text_generation_kernels.moe import Expert, IncrementalMoEOps, Routing, TopK
from text_generation_kernels.paging import PagedCache

# Attention holds at most this many scores at once, however long the context is.
_MAX_SCORES = 1 << 25

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class _Matrix(NamedTuple):
    weight: Layout
    bias: Tensor | None


class _Experts(NamedTuple):
    routed: Sequence[Expert]
    shared: Expert | None
    swiglu_limit: float


class ReferenceBackend(Backend):
    """Holds a byte for each code, and dequantises a matrix each time that it is used."""

    name = "reference"
    holds_byte_for_each_code = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, activation_dtype=dtype)
        self.moe = ReferenceMoE(self)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(weight.to(self.device), None if bias is None else bias.to(self.device))

    def build_attention_metadata(self, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        return chunks

    def embed(self, ids: Tensor, matrix: _Matrix) -> Tensor:
        return matrix.weight.dequantize()[ids].to(self.dtype)

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
        return functional.linear(x, matrix.weight.dequantize().to(x.dtype), bias)

    def linear_by_head(self, x: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        return torch.stack([self.linear(x[:, head], matrix) for head, matrix in enumerate(matrices)], dim=1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        x32 = (x if residual is None else residual.add_(x)).float()
        return (x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        x32 = streams.float()
        count = streams.shape[1]
        g = logits * torch.rsqrt(x32.square().mean((1, 2))[:, None] + gates.norm_eps) * gates.scale + gates.base
        pre = g[:, :count].sigmoid() + gates.eps
        x = torch.einsum("tj,tjd->td", pre, x32).to(streams.dtype)
        if g.shape[1] == count:
            return x, g[:, count:]
        post = 2 * g[:, count : 2 * count].sigmoid()
        matrix = g[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + gates.eps
        # Sinkhorn's iteration. The softmax has already normalised the rows for the first round.
        for iteration in range(gates.iterations):
            if iteration > 0:
                matrix = matrix / (matrix.sum(2, keepdim=True) + gates.eps)
            matrix = matrix / (matrix.sum(1, keepdim=True) + gates.eps)
        return x, torch.cat([post, matrix.flatten(1)], dim=1)

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        count = streams.shape[1]
        post, matrix = mixing[:, :count], mixing[:, count:].unflatten(1, (count, count))
        streams[:] = post[:, :, None] * y[:, None] + torch.einsum("tjk,tjd->tkd", matrix, streams.float())

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        a, b = (x[..., 0::2], x[..., 1::2]) if style == "interleaved" else x.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def write_cache(self, x: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
        block_size = cache.shape[2]
        cache[slot_mapping // block_size, :, slot_mapping % block_size] = x.to(cache.dtype)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: Sequence[Chunk],
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        outputs = []
        for chunk, chunk_queries in zip(metadata, queries.split([chunk.length for chunk in metadata]), strict=True):
            positions = torch.arange(chunk.end, device=self.device)
            blocks = torch.tensor(chunk.block_table, device=self.device)[positions // keys.shape[2]]
            k, v = (cache[blocks, :, positions % keys.shape[2]].float() for cache in (keys, values))
            tile = max(1, _MAX_SCORES // (chunk.end * queries.shape[1]))
            for q, q_positions in zip(chunk_queries.split(tile), positions[chunk.start :].split(tile), strict=True):
                # t: query, s: key, h: key head, g: query head within its group.
                scores = torch.einsum("thgd,shd->hgts", q.float().unflatten(1, (k.shape[1], -1)), k) * scale
                distance = q_positions[:, None] - positions
                hidden = (distance < 0) | (distance >= (window or chunk.end))
                weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgts,shd->thgd", weights, v).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)

    def compress(
        self, projections: PagedCache, compressor: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        ratio = entries.compress_ratio
        head_dim = len(compressor.weight)
        for token, seq_len in enumerate(entries.block_tables.seq_lens.tolist()):
            if seq_len == 0 or seq_len % ratio:
                continue
            # An entry pools two groups if they overlap, but the first group has none before it.
            num_groups = min(compressor.bias.shape[1] // head_dim, seq_len // ratio)
            positions = torch.arange(seq_len - num_groups * ratio, seq_len, device=self.device)
            values, gates = _read_rows(projections, token, positions).view(num_groups, ratio, 2, -1).unbind(2)
            gates = gates + compressor.bias
            # The previous group gives the first half of its channels, and the token's own group gives the second.
            values, gates = (torch.cat([*x[:-1, :, :head_dim], x[-1, :, -head_dim:]]) for x in (values, gates))
            pooled = (values * gates.softmax(0)).sum(0)
            entry = self.rms_norm(pooled[None, None], compressor.weight, compressor.eps)
            cos, sin = rotation.cos[token, None], rotation.sin[token, None]
            self.apply_rope(entry[..., -2 * cos.shape[1] :], cos, sin, rotation.style)
            entries.cache[_locate(entries, token, positions[-1:] // ratio)] = entry[0].to(entries.cache.dtype)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, top_k: int) -> Tensor:
        topk_indices = torch.full((len(queries), top_k), -1, dtype=torch.int32, device=self.device)
        for token, (q, w) in enumerate(zip(queries.float(), weights.float(), strict=True)):
            scores = (_read_rows(keys, token, _visible_rows(keys, token)) @ q.T).relu() @ w
            best = scores.argsort(descending=True, stable=True)[:top_k]
            topk_indices[token, : len(best)] = best.sort().values
        return topk_indices

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        v_head_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs = []
        for token, q in enumerate(queries.float()):
            keys = torch.cat([_read_rows(source, token, _visible_rows(source, token)) for source in sources])
            scores = q @ keys.T * scale
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
            outputs.append(scores.softmax(1)[:, : len(keys)] @ keys[:, :v_head_dim])
        return torch.stack(outputs).to(queries.dtype)


class ReferenceMoE(IncrementalMoEOps):
    """The reference back end's fused MoE."""

    def __init__(self, backend: ReferenceBackend) -> None:
        self._backend = backend

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return self._backend.pack_matrix(weight, bias)

    def pack_experts(self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf) -> _Experts:
        return _Experts(routed, shared, swiglu_limit)

    def pack_routing(self, routing: Routing) -> Routing:
        return routing if routing.bias is None else replace(routing, bias=routing.bias.to(self._backend.device))

    def route(self, logits: Tensor, routing: Routing, ids: Tensor | None = None) -> TopK:
        scores = _SCORINGS[routing.scoring](logits)
        ids = _best_experts(scores, routing) if ids is None else ids
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return TopK(ids, weights * routing.scale)

    def experts(self, x: Tensor, experts: _Experts, topk: TopK | None) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        if topk is not None:
            routed = {index: experts.routed[index] for index in topk.ids[topk.ids >= 0].unique().tolist()}
            self.add_experts(x, routed, experts.shared, experts.swiglu_limit, topk, out)
        elif experts.shared is not None:
            out += self._expert(x, experts.shared, experts.swiglu_limit)
        return out.to(x.dtype)

    def add_experts(
        self,
        x: Tensor,
        routed: Mapping[int, Expert],
        shared: Expert | None,
        swiglu_limit: float,
        topk: TopK,
        out: Tensor,
    ) -> None:
        for index in sorted(routed):
            tokens, choices = torch.where(topk.ids == index)
            weights = topk.weights[tokens, choices, None]
            out.index_add_(0, tokens, self._expert(x[tokens], routed[index], swiglu_limit) * weights)
        if shared is not None:
            out += self._expert(x, shared, swiglu_limit)

    def projection_bytes(self, projection: _Matrix) -> int:
        parts = [part.values if isinstance(part, Grid) else part for part in vars(projection.weight).values()]
        return sum(part.nbytes for part in parts if isinstance(part, Tensor))

    def _expert(self, x: Tensor, expert: Expert, swiglu_limit: float) -> Tensor:
        gate, up = (
            self._backend.linear(x, expert.gate).clamp(max=swiglu_limit),
            self._backend.linear(x, expert.up).clamp(-swiglu_limit, swiglu_limit),
        )
        return self._backend.linear(functional.silu(gate) * up, expert.down)


def _best_experts(scores: Tensor, routing: Routing) -> Tensor:
    """DeepSeek's grouped top-k: keeps the best groups of experts, and returns the best experts within those."""
    biased = scores if routing.bias is None else scores + routing.bias
    grouped: Tensor = biased.unflatten(1, (routing.groups, -1))
    group_scores = grouped.topk(routing.group_score_terms).values.sum(-1)
    is_dropped = torch.ones_like(group_scores, dtype=torch.bool)
    is_dropped.scatter_(1, group_scores.topk(routing.kept_groups).indices, False)
    return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices


def _visible_rows(paged: PagedCache, token: int) -> Tensor:
    """Returns the ids of the rows that a token sees."""
    if paged.topk_indices is not None:
        return paged.topk_indices[token][paged.topk_indices[token] >= 0].long()
    count = int(paged.block_tables.seq_lens[token]) // paged.compress_ratio
    return torch.arange(max(count - (paged.window or count), 0), count, device=paged.cache.device)


def _locate(paged: PagedCache, token: int, row_ids: Tensor) -> tuple[Tensor, int, Tensor]:
    """Returns the index into the cache of some rows of a token's sequence: their blocks, head 0 and their offsets."""
    tables = paged.block_tables
    positions = (row_ids + 1) * paged.compress_ratio - 1
    blocks = tables.block_ids[tables.table_starts[token] + positions // tables.block_size]
    return blocks, 0, positions % tables.block_size // paged.compress_ratio


def _read_rows(paged: PagedCache, token: int, row_ids: Tensor) -> Tensor:
    return paged.cache[_locate(paged, token, row_ids)].float()
