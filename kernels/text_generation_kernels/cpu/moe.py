"""The cpu back end's MoE ops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.cpu.packing import CpuMatrix, pack
from text_generation_kernels.layouts import Layout
from text_generation_kernels.moe import Expert, MoEOps, Routing, TopK


class CpuRouting(NamedTuple):
    """A packed routing rule. The kernel takes `top_k` from the shape of its output."""

    native: _native.Routing
    top_k: int


class CpuMoE(MoEOps):
    """The fused MoE on the native CPU kernels."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> CpuMatrix:
        return pack(self._engine, weight, bias)

    def pack_experts(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf
    ) -> _native.Experts:
        def projections(expert: Expert) -> list[_native.PackedMatrix]:
            return [projection.whole for projection in expert]

        shared_projections = None if shared is None else projections(shared)
        return _native.Experts([projections(expert) for expert in routed], shared_projections, swiglu_limit)

    def pack_routing(self, routing: Routing) -> CpuRouting:
        native = _native.Routing(
            scoring=routing.scoring,
            bias=None if routing.bias is None else routing.bias.tolist(),
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            group_score_terms=routing.group_score_terms,
            normalize=routing.normalize,
            scale=routing.scale,
        )
        return CpuRouting(native, routing.top_k)

    def route(self, logits: Tensor, routing: CpuRouting, ids: Tensor | None = None) -> TopK:
        shape = logits.shape[0], routing.top_k
        topk = TopK(torch.empty(shape, dtype=torch.int64), torch.empty(shape, dtype=torch.float32))
        self._engine.route(logits, routing.native, ids, topk)
        return topk

    def experts(self, x: Tensor, experts: _native.Experts, topk: TopK | None) -> Tensor:
        out = torch.empty(x.shape, dtype=torch.float32)
        self._engine.experts(x, experts, topk, out)
        return out
