"""The cpu back end's MoE ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.cpu import recording
from text_generation_kernels.cpu.packing import CpuMatrix, pack
from text_generation_kernels.layouts import Layout
from text_generation_kernels.moe import (
    Expert,
    ExpertReader,
    IncrementalMoEOps,
    RouterGuess,
    Routing,
    TopK,
    num_loader_threads,
)


class CpuRouting(NamedTuple):
    """A packed routing rule. The kernel takes `top_k` from the shape of its output."""

    native: _native.Routing
    top_k: int


class CpuMoE(IncrementalMoEOps):
    """The fused MoE on the native CPU kernels."""

    def __init__(self, engine: _native.Engine, num_threads: int) -> None:
        self._engine = engine
        self._num_threads = num_threads

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> CpuMatrix:
        return pack(self._engine, weight, bias)

    def pack_experts(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf
    ) -> _native.Experts:
        return _native.Experts(list(map(_projections, routed)), _projections(shared), swiglu_limit)

    def load_experts(
        self,
        routed: Sequence[ExpertReader],
        shared: Expert | None,
        swiglu_limit: float,
        guess: RouterGuess | None = None,
    ) -> _native.Experts:
        """Gives each thread whole experts, so that some threads pack while others wait for the disk."""
        threads = ThreadPoolExecutor(num_loader_threads(self._num_threads), "loader", self.init_loader_thread)
        try:
            return self.pack_experts(list(threads.map(self.load_expert, routed)), shared, swiglu_limit)
        finally:
            threads.shutdown(cancel_futures=True)

    def projection_bytes(self, projection: CpuMatrix) -> int:
        return projection.whole.nbytes

    def arena_bytes(self) -> int:
        return _native.arena_bytes()

    def init_loader_thread(self) -> None:
        _native.work_alone()
        torch.set_num_threads(1)

    def run_uncaptured(self, op: Callable[[], None]) -> None:
        recording.run_uncaptured(op)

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

    def add_experts(
        self,
        x: Tensor,
        routed: Mapping[int, Expert],
        shared: Expert | None,
        swiglu_limit: float,
        topk: TopK,
        out: Tensor,
    ) -> None:
        by_id: list[list[_native.PackedMatrix] | None] = [None] * (max(routed, default=-1) + 1)
        for index, expert in routed.items():
            by_id[index] = _projections(expert)
        self._engine.add_experts(x, _native.Experts(by_id, _projections(shared), swiglu_limit), topk, out)


def _projections(expert: Expert | None) -> list[_native.PackedMatrix] | None:
    return None if expert is None else [projection.whole for projection in expert]
