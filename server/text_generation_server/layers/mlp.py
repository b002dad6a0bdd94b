"""Gated MLPs, alone or as a mixture of experts.

Every rank has a share of each one's width. Under expert parallelism, it has a run of the routed experts whole instead.
Either way every rank has all the tokens, and the ranks' outputs are summed.
"""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.moe import Expert, Routing, TopK
from text_generation_server.layers.builder import Builder
from text_generation_server.weights.loader import SHARD_ALIGNMENT


class ExpertShape(NamedTuple):
    hidden: int
    width: int
    # Of the gate, up and down projections.
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # On the size of the first two's outputs.
    limit: float = math.inf


def load_expert(build: Builder, prefix: str, shape: ExpertShape, bias: bool = False, whole: bool = False) -> Expert:
    hidden, width, (gate, up, down), _ = shape
    share = range(width) if whole else build.ranks.shard_range(width, SHARD_ALIGNMENT)
    return Expert(
        gate=build.column(f"{prefix}.{gate}", (width, hidden), share, bias),
        up=build.column(f"{prefix}.{up}", (width, hidden), share, bias),
        down=build.row(f"{prefix}.{down}", (hidden, width), share, bias),
    )


class MLP:
    def __init__(self, build: Builder, prefix: str, hidden: int, width: int, bias: bool) -> None:
        self._backend, self._ranks = build.backend, build.ranks
        self.expert = build.backend.moe.pack_experts([], load_expert(build, prefix, ExpertShape(hidden, width), bias))

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(self._backend.moe.experts(x, self.expert, None))


class MoE:
    def __init__(
        self, build: Builder, prefix: str, routing: Routing, shape: ExpertShape, routed: int, shared: int
    ) -> None:
        """`shared` experts are stored as one, that many times as wide."""
        self._backend, self._ranks = build.backend, build.ranks
        self.gate = build.as_stored.replicated(f"{prefix}.gate", (routed, shape.hidden))
        self.routing = build.backend.moe.pack_routing(routing)
        whole = build.ranks.expert_parallel and build.ranks.world_size > 1
        own = build.ranks.shard_range(routed) if whole else range(routed)
        self._places = _leave_to_others(build, prefix, routed, own) if whole else None
        wide = shape._replace(width=shape.width * shared)
        self.experts = build.backend.moe.pack_experts(
            [load_expert(build, f"{prefix}.experts.{index}", shape, whole=whole) for index in own],
            load_expert(build, f"{prefix}.shared_experts", wide) if shared else None,
            shape.limit,
        )

    def __call__(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Given each token's experts as `ids`, the router only weighs them."""
        ops = self._backend
        # In float32, since a rounded score can choose another expert.
        choice = ops.moe.route(ops.linear(x.float(), self.gate), self.routing, ids)
        if self._places is not None:
            choice = TopK(self._places[choice.ids].to(choice.ids.dtype), choice.weights)
        return self._ranks.all_reduce(ops.moe.experts(x, self.experts, choice))


def _leave_to_others(build: Builder, prefix: str, routed: int, own: range) -> Tensor:
    """Skips the other ranks' experts. Returns each expert's place among `own`, or -1, which the back ends pass over."""
    others = "|".join(str(index) for index in range(routed) if index not in own)
    build.weights.tensors.skip(rf"{re.escape(prefix)}\.experts\.({others})\..*")
    places = [own.index(index) if index in own else -1 for index in range(routed)]
    return torch.tensor(places, device=build.backend.device)
