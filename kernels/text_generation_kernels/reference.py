"""The ops in plain torch: the oracle for the other back ends, and the fallback on any device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.backend import Backend, Choice, Expert, Pairing, Routing, Span
from text_generation_kernels.layouts import Layout

# Bounds the attention scores held at once, whatever the context's length.
_MOST_SCORES = 1 << 25


class _Matrix(NamedTuple):
    weight: Layout
    bias: Tensor | None


class _Experts(NamedTuple):
    routed: Sequence[Expert]
    shared: Expert | None


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, activation_dtype=dtype)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(weight.to(self.device), None if bias is None else bias.to(self.device))

    def pack_experts(self, routed: Sequence[Expert], shared: Expert | None) -> _Experts:
        return _Experts(routed, shared)

    def pack_routing(self, routing: Routing) -> Routing:
        return routing if routing.bias is None else replace(routing, bias=routing.bias.to(self.device))

    def pack_spans(self, spans: Sequence[Span]) -> Sequence[Span]:
        return spans

    def embed(self, ids: Tensor, matrix: _Matrix) -> Tensor:
        return matrix.weight.dequantize()[ids].to(self.dtype)

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
        return functional.linear(x, matrix.weight.dequantize().to(x.dtype), bias)

    def linear_by_head(self, x: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        return torch.stack([self.linear(x[:, head], matrix) for head, matrix in enumerate(matrices)], dim=1)

    def route(self, logits: Tensor, routing: Routing) -> Choice:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        ranks = (scores if routing.bias is None else scores + routing.bias).unflatten(1, (routing.groups, -1))
        group_ranks = ranks.topk(routing.group_score_terms).values.sum(-1)
        dropped = torch.ones_like(group_ranks, dtype=torch.bool)
        dropped.scatter_(1, group_ranks.topk(routing.kept_groups).indices, False)
        ids = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Choice(ids, weights * routing.scale)

    def experts(self, x: Tensor, experts: _Experts, choice: Choice | None) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        if choice is not None:
            for index in choice.ids[choice.ids >= 0].unique().tolist():
                tokens, places = torch.where(choice.ids == index)
                weights = choice.weights[tokens, places, None]
                out.index_add_(0, tokens, self._expert(x[tokens], experts.routed[index]) * weights)
        if experts.shared is not None:
            out += self._expert(x, experts.shared)
        return out.to(x.dtype)

    def _expert(self, x: Tensor, expert: Expert) -> Tensor:
        return self.linear(functional.silu(self.linear(x, expert.gate)) * self.linear(x, expert.up), expert.down)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        wide = (x if residual is None else residual.add_(x)).float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing) -> None:
        a, b = (x[..., 0::2], x[..., 1::2]) if pairing == "adjacent" else x.chunk(2, dim=-1)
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
        spans: Sequence[Span],
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        outputs = []
        for span, own in zip(spans, queries.split([span.length for span in spans]), strict=True):
            positions = torch.arange(span.end, device=self.device)
            blocks = torch.tensor(span.blocks, device=self.device)[positions // keys.shape[2]]
            k, v = (cache[blocks, :, positions % keys.shape[2]].float() for cache in (keys, values))
            step = max(1, _MOST_SCORES // (span.end * queries.shape[1]))
            for q, q_positions in zip(own.split(step), positions[span.start :].split(step), strict=True):
                # t: query, s: key, h: key head, g: query head within its group.
                scores = torch.einsum("thgd,shd->hgts", q.float().unflatten(1, (k.shape[1], -1)), k) * scale
                age = q_positions[:, None] - positions
                weights = scores.masked_fill((age < 0) | (age >= (window or span.end)), -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgts,shd->thgd", weights, v).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)
