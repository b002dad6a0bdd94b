"""The SwiGLU MLP, down(silu(gate x) ⊙ up x), which is both a dense layer's feed-forward block and one MoE expert."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.moe import ExpertReader
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLPConfig
from text_generation_server.layers.linear import read_column_shard, read_row_shard
from text_generation_server.weights.loader import SHARD_ALIGNMENT


class ProjectionNames(NamedTuple):
    """The checkpoint's names for the three projections of an MLP."""

    gate: str
    up: str
    down: str


HF_PROJECTION_NAMES = ProjectionNames("gate_proj", "up_proj", "down_proj")


class MLP:
    """A dense SwiGLU MLP, sharded along its intermediate size.

    It runs as the back end's fused MoE op with only a shared expert, so the whole block is one call.
    """

    def __init__(self, builder: Builder, prefix: str, config: MLPConfig) -> None:
        self.prefix = prefix
        # `builder.moe_ops` is only for MoE layers. A dense MLP stays on the same back end as attention.
        self._ops = builder.backend.moe
        self._ranks = builder.ranks
        expert = self._ops.load_expert(expert_reader(builder, prefix, config, HF_PROJECTION_NAMES))
        self._packed = self._ops.pack_experts([], expert)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(self._ops.experts(x, self._packed, None))


def expert_reader(
    builder: Builder, prefix: str, config: MLPConfig, names: ProjectionNames, sharded: bool = True
) -> ExpertReader:
    """Returns the reader of this rank's shard of an MLP, or of the whole MLP if `sharded` is false."""
    size = config.intermediate_size
    shard = builder.ranks.shard_range(size, SHARD_ALIGNMENT) if sharded else range(size)
    up_shape = size, config.hidden_size
    down_shape = config.hidden_size, size
    bias = config.mlp_bias
    return ExpertReader(
        gate=partial(read_column_shard, builder, f"{prefix}.{names.gate}", up_shape, shard, bias),
        up=partial(read_column_shard, builder, f"{prefix}.{names.up}", up_shape, shard, bias),
        down=partial(read_row_shard, builder, f"{prefix}.{names.down}", down_shape, shard, bias),
    )
