"""The ops in plain torch: the oracle for the other back ends, and the fallback on any device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.layouts import Layout
from text_generation_kernels.moe import Expert, MoEOps, Routing, TopK
from text_generation_kernels.paging import PagedCache

# Bounds the attention scores held at once, whatever the context's length.
_MOST_SCORES = 1 << 25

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
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, activation_dtype=dtype)
        self.moe = ReferenceMoE(self)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(weight.to(self.device), None if bias is None else bias.to(self.device))

    def build_attention_metadata(self, spans: Sequence[Chunk]) -> Sequence[Chunk]:
        return spans

    def embed(self, ids: Tensor, matrix: _Matrix) -> Tensor:
        return matrix.weight.dequantize()[ids].to(self.dtype)

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
        return functional.linear(x, matrix.weight.dequantize().to(x.dtype), bias)

    def linear_by_head(self, x: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        return torch.stack([self.linear(x[:, head], matrix) for head, matrix in enumerate(matrices)], dim=1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        wide = (x if residual is None else residual.add_(x)).float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        wide, count = streams.float(), streams.shape[1]
        g = logits * torch.rsqrt(wide.square().mean((1, 2))[:, None] + gates.norm_eps) * gates.scale + gates.base
        x = torch.einsum("tj,tjd->td", g[:, :count].sigmoid() + gates.eps, wide).to(streams.dtype)
        if g.shape[1] == count:
            return x, g[:, count:]
        matrix = g[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + gates.eps
        for axis in [1] + [2, 1] * (gates.iterations - 1):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + gates.eps)
        return x, torch.cat([2 * g[:, count : 2 * count].sigmoid(), matrix.flatten(1)], dim=1)

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        count = streams.shape[1]
        post, matrix = mixing[:, :count], mixing[:, count:].unflatten(1, (count, count))
        streams[:] = post[:, :, None] * y[:, None] + torch.einsum("tjk,tjd->tkd", matrix, streams.float())

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        a, b = (x[..., 0::2], x[..., 1::2]) if style == "interleaved" else x.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def write_cache(self, x: Tensor, slots: Tensor, cache: Tensor) -> None:
        block_size = cache.shape[2]
        cache[slots // block_size, :, slots % block_size] = x.to(cache.dtype)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Sequence[Chunk],
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        outputs = []
        for span, own in zip(spans, queries.split([span.length for span in spans]), strict=True):
            positions = torch.arange(span.end, device=self.device)
            blocks = torch.tensor(span.block_table, device=self.device)[positions // keys.shape[2]]
            k, v = (cache[blocks, :, positions % keys.shape[2]].float() for cache in (keys, values))
            step = max(1, _MOST_SCORES // (span.end * queries.shape[1]))
            for q, q_positions in zip(own.split(step), positions[span.start :].split(step), strict=True):
                # t: query, s: key, h: key head, g: query head within its group.
                scores = torch.einsum("thgd,shd->hgts", q.float().unflatten(1, (k.shape[1], -1)), k) * scale
                age = q_positions[:, None] - positions
                weights = scores.masked_fill((age < 0) | (age >= (window or span.end)), -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgts,shd->thgd", weights, v).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)

    def compress(
        self, projections: PagedCache, pooling: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        run, width = entries.compress_ratio, len(pooling.weight)
        for token, end in enumerate(entries.block_tables.seq_lens.tolist()):
            if end == 0 or end % run:
                continue
            runs = min(pooling.bias.shape[1] // width, end // run)
            positions = torch.arange(end - runs * run, end, device=self.device)
            values, gates = _read(projections, token, positions).view(runs, run, 2, -1).unbind(2)
            gates = gates + pooling.bias
            values, gates = (torch.cat([*x[:-1, :, :width], x[-1, :, -width:]]) for x in (values, gates))
            entry = self.rms_norm((values * gates.softmax(0)).sum(0)[None, None], pooling.weight, pooling.eps)
            cos, sin = rotation.cos[token, None], rotation.sin[token, None]
            self.apply_rope(entry[..., -2 * cos.shape[1] :], cos, sin, rotation.style)
            entries.cache[_locate(entries, token, positions[-1:] // run)] = entry[0].to(entries.cache.dtype)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, count: int) -> Tensor:
        chosen = torch.full((len(queries), count), -1, dtype=torch.int32, device=self.device)
        for token, (q, w) in enumerate(zip(queries.float(), weights.float(), strict=True)):
            scores = (_read(keys, token, _seen(keys, token)) @ q.T).relu() @ w
            best = scores.argsort(descending=True, stable=True)[:count]
            chosen[token, : len(best)] = best.sort().values
        return chosen

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        value_width: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs = []
        for token, q in enumerate(queries.float()):
            keys = torch.cat([_read(source, token, _seen(source, token)) for source in sources])
            scores = q @ keys.T * scale
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
            outputs.append(scores.softmax(1)[:, : len(keys)] @ keys[:, :value_width])
        return torch.stack(outputs).to(queries.dtype)


class ReferenceMoE(MoEOps):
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
            for index in topk.ids[topk.ids >= 0].unique().tolist():
                tokens, places = torch.where(topk.ids == index)
                weights = topk.weights[tokens, places, None]
                out.index_add_(
                    0, tokens, self._expert(x[tokens], experts.routed[index], experts.swiglu_limit) * weights
                )
        if experts.shared is not None:
            out += self._expert(x, experts.shared, experts.swiglu_limit)
        return out.to(x.dtype)

    def _expert(self, x: Tensor, expert: Expert, swiglu_limit: float) -> Tensor:
        gate, up = (
            self._backend.linear(x, expert.gate).clamp(max=swiglu_limit),
            self._backend.linear(x, expert.up).clamp(-swiglu_limit, swiglu_limit),
        )
        return self._backend.linear(functional.silu(gate) * up, expert.down)


def _best_experts(scores: Tensor, routing: Routing) -> Tensor:
    ranks: Tensor = (scores if routing.bias is None else scores + routing.bias).unflatten(1, (routing.groups, -1))
    group_ranks = ranks.topk(routing.group_score_terms).values.sum(-1)
    dropped = torch.ones_like(group_ranks, dtype=torch.bool)
    dropped.scatter_(1, group_ranks.topk(routing.kept_groups).indices, False)
    return ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices


def _seen(rows: PagedCache, token: int) -> Tensor:
    """The numbers of the rows that a token sees."""
    if rows.topk_indices is not None:
        return rows.topk_indices[token][rows.topk_indices[token] >= 0].long()
    count = int(rows.block_tables.seq_lens[token]) // rows.compress_ratio
    return torch.arange(max(count - (rows.window or count), 0), count, device=rows.cache.device)


def _locate(rows: PagedCache, token: int, numbers: Tensor) -> tuple[Tensor, int, Tensor]:
    places, positions = rows.block_tables, (numbers + 1) * rows.compress_ratio - 1
    blocks = places.block_ids[places.table_starts[token] + positions // places.block_size]
    return blocks, 0, positions % places.block_size // rows.compress_ratio


def _read(rows: PagedCache, token: int, numbers: Tensor) -> Tensor:
    return rows.cache[_locate(rows, token, numbers)].float()
