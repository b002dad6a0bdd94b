"""Gated MLPs, alone or as a mixture of experts. Every rank has a share of each one's width."""

from torch import Tensor

from text_generation_kernels.backend import Expert, Routing
from text_generation_server.layers.builder import Builder
from text_generation_server.weights.loader import CUT


def load_expert(build: Builder, prefix: str, hidden: int, width: int, bias: bool = False) -> Expert:
    share = build.ranks.share(width, CUT)
    return Expert(
        gate=build.column(f"{prefix}.gate_proj", (width, hidden), share, bias),
        up=build.column(f"{prefix}.up_proj", (width, hidden), share, bias),
        down=build.row(f"{prefix}.down_proj", (hidden, width), share, bias),
    )


class MLP:
    def __init__(self, build: Builder, prefix: str, hidden: int, width: int, bias: bool) -> None:
        self._backend, self._ranks = build.backend, build.ranks
        self.expert = build.backend.pack_experts([], load_expert(build, prefix, hidden, width, bias))

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.sum(self._backend.experts(x, self.expert, None))


class MoE:
    def __init__(
        self, build: Builder, prefix: str, routing: Routing, *, hidden: int, width: int, routed: int, shared: int
    ) -> None:
        """`shared` experts are stored as one, that many times as wide."""
        self._backend, self._ranks = build.backend, build.ranks
        self.gate = build.backend.pack_matrix(build.stored.get_weights(f"{prefix}.gate", (routed, hidden)))
        self.routing = build.backend.pack_routing(routing)
        self.experts = build.backend.pack_experts(
            [load_expert(build, f"{prefix}.experts.{index}", hidden, width) for index in range(routed)],
            load_expert(build, f"{prefix}.shared_experts", hidden, width * shared) if shared else None,
        )

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._backend
        # In float32, since a rounded score can choose another expert.
        choice = ops.route(ops.linear(x.float(), self.gate), self.routing)
        return self._ranks.sum(ops.experts(x, self.experts, choice))
