"""The mixture-of-experts (MoE) layer: a router, routed experts and shared experts.

Under tensor parallelism, every rank holds a shard of every expert. Under expert parallelism, a rank holds a range of
the routed experts whole instead. Either way, every rank sees all the tokens, and an all-reduce sums their outputs.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from text_generation_kernels.moe import Routing, TopK
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLPConfig, MoEConfig
from text_generation_server.layers.linear import ReplicatedLinear
from text_generation_server.layers.mlp import HF_PROJECTION_NAMES, ProjectionNames, expert_reader

# The ops skip an expert with this id.
_ON_OTHER_RANK = -1


class MoE:
    """An MoE layer. The router's GEMM runs on the back end, and the rest on the builder's `MoEOps`."""

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        config: MoEConfig,
        projection_names: ProjectionNames = HF_PROJECTION_NAMES,
        correction_bias_name: str = "e_score_correction_bias",
    ) -> None:
        self.prefix = prefix
        self._ops = ops = builder.moe_ops
        self._ranks = builder.ranks
        num_experts = config.n_routed_experts

        correction_bias = None
        if config.has_correction_bias:
            correction_bias = builder.weights.get_vector(f"{prefix}.gate.{correction_bias_name}", num_experts)
        self.gate = ReplicatedLinear(builder.as_stored, f"{prefix}.gate", (num_experts, config.hidden_size))
        self._routing = ops.pack_routing(_routing(config, correction_bias))

        local_experts = range(num_experts)
        self._expert_map: Tensor | None = None
        expert_parallel = builder.ranks.expert_parallel and builder.ranks.world_size > 1
        if expert_parallel:
            local_experts = builder.ranks.shard_range(num_experts)
            _skip_remote_experts(builder, prefix, num_experts, local_experts)
            self._expert_map = _expert_map(num_experts, local_experts, builder.backend.device)

        expert = MLPConfig(config.hidden_size, config.moe_intermediate_size)
        routed = [
            expert_reader(builder, f"{prefix}.experts.{index}", expert, projection_names, sharded=not expert_parallel)
            for index in local_experts
        ]
        shared = None
        if config.n_shared_experts > 0:
            # A checkpoint stores all the shared experts as one wider MLP.
            merged = MLPConfig(config.hidden_size, config.moe_intermediate_size * config.n_shared_experts)
            shared = ops.load_expert(expert_reader(builder, f"{prefix}.shared_experts", merged, projection_names))
        self._experts = ops.load_experts(routed, shared, config.swiglu_limit, lambda x: self._route(x).ids)

    def __call__(self, x: Tensor, expert_ids: Tensor | None = None) -> Tensor:
        """With hash routing, `expert_ids` [tokens, top_k] fixes each token's experts, and the router weights them."""
        return self._ranks.all_reduce(self._ops.experts(x, self._experts, self._route(x, expert_ids)))

    def expect(self, get_expert_ids: Callable[[], Tensor]) -> None:
        """Announces this step's `expert_ids` early, so that experts which are on disk can be read ahead."""
        self._ops.expect(self._experts, lambda: self._local_ids(get_expert_ids()))

    def _route(self, x: Tensor, expert_ids: Tensor | None = None) -> TopK:
        # The router runs in float32, because a rounded score can select a different expert.
        router_logits = self.gate(x.float())  # [tokens, n_routed_experts]
        topk = self._ops.route(router_logits, self._routing, expert_ids)
        return TopK(self._local_ids(topk.ids), topk.weights)

    def _local_ids(self, ids: Tensor) -> Tensor:
        return ids if self._expert_map is None else self._expert_map[ids].to(ids.dtype)


def _routing(config: MoEConfig, correction_bias: Tensor | None) -> Routing:
    return Routing(
        top_k=config.num_experts_per_tok,
        scoring=config.scoring_func,
        bias=correction_bias,
        groups=config.n_group,
        kept_groups=config.topk_group,
        group_score_terms=config.group_score_terms,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )


def _expert_map(num_experts: int, local_experts: range, device: torch.device) -> Tensor:
    """Returns the table from an expert's global id to its id on this rank."""
    local_ids = [
        index - local_experts.start if index in local_experts else _ON_OTHER_RANK for index in range(num_experts)
    ]
    return torch.tensor(local_ids, device=device)


def _skip_remote_experts(builder: Builder, prefix: str, num_experts: int, local_experts: range) -> None:
    remote_ids = "|".join(str(index) for index in range(num_experts) if index not in local_experts)
    builder.weights.tensors.skip(rf"{re.escape(prefix)}\.experts\.({remote_ids})\..*")
