"""Linear layers, replicated or sharded for tensor parallelism.

A `shape` is the [outputs, inputs] of the whole matrix. A `shard` is the range of outputs (column-parallel) or of inputs
(row-parallel) that this rank holds. The caller chooses it, because attention must be cut between heads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.layers.builder import Builder


class Linear:
    """A linear layer, y = x Wᵀ + b, whose weight is packed for the back end. `prefix` is its name in the checkpoint."""

    def __init__(self, builder: Builder, prefix: str, weight: Layout, bias: Tensor | None = None) -> None:
        self.prefix = prefix
        self._backend = builder.backend
        self._packed = builder.backend.pack_matrix(weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.linear(x, self._packed)


class ReplicatedLinear(Linear):
    """A linear layer that every rank holds whole."""

    def __init__(self, builder: Builder, prefix: str, shape: Shape, bias: bool = False) -> None:
        bias_vector = _read_bias(builder, prefix, shape) if bias else None
        super().__init__(builder, prefix, builder.loader.get_weights(builder.weights, prefix, shape), bias_vector)


class ColumnParallelLinear(Linear):
    """A linear layer of which each rank computes some of the outputs. They are not gathered."""

    def __init__(self, builder: Builder, prefix: str, shape: Shape, shard: range, bias: bool = False) -> None:
        super().__init__(builder, prefix, *read_column_shard(builder, prefix, shape, shard, bias))
        self.shard = shard


class RowParallelLinear(Linear):
    """A linear layer of which each rank takes some of the inputs. An all-reduce sums the partial products."""

    def __init__(self, builder: Builder, prefix: str, shape: Shape, shard: range, bias: bool = False) -> None:
        super().__init__(builder, prefix, *read_row_shard(builder, prefix, shape, shard, bias))
        self.shard = shard
        self._ranks = builder.ranks

    def __call__(self, x: Tensor) -> Tensor:
        """`x` holds only this rank's shard of the inputs."""
        return self._ranks.all_reduce(self._backend.linear(x, self._packed))


class LinearPart(NamedTuple):
    """One of the checkpoint's layers in a `MergedColumnParallelLinear`."""

    prefix: str
    shape: Shape
    shard: range

    @classmethod
    def replicated(cls, prefix: str, shape: Shape) -> Self:
        num_outputs, _ = shape
        return cls(prefix, shape, range(num_outputs))


class MergedColumnParallelLinear(Linear):
    """Several column-parallel layers with the same input, computed as one GEMM whose outputs lie side by side.

    The checkpoint has only the names of the `parts`. `prefix` names the merged layer, such as `self_attn.qkv_proj`.
    """

    def __init__(self, builder: Builder, prefix: str, parts: Sequence[LinearPart], bias: bool = False) -> None:
        bias_vector = None
        if bias:
            bias_vector = torch.cat([_read_bias(builder, part.prefix, part.shape, part.shard) for part in parts])
        prefixes, shapes, shards = zip(*parts, strict=True)
        weight = builder.loader.get_multi_weights_col(builder.weights, prefixes, shapes, shards)
        super().__init__(builder, prefix, weight, bias_vector)
        self.parts = tuple(parts)
        self.output_sizes = [len(part.shard) for part in parts]


def read_column_shard(
    builder: Builder, prefix: str, shape: Shape, shard: range, bias: bool
) -> tuple[Layout, Tensor | None]:
    """Returns this rank's weight and bias of a column-parallel layer."""
    bias_vector = _read_bias(builder, prefix, shape, shard) if bias else None
    return builder.loader.get_weights_col(builder.weights, prefix, shape, shard), bias_vector


def read_row_shard(
    builder: Builder, prefix: str, shape: Shape, shard: range, bias: bool
) -> tuple[Layout, Tensor | None]:
    """Returns this rank's weight and bias of a row-parallel layer."""
    # Every rank reads the bias, so that it counts as used. Only rank 0 adds it, because the products are summed.
    bias_vector = _read_bias(builder, prefix, shape) if bias else None
    weight = builder.loader.get_weights_row(builder.weights, prefix, shape, shard)
    return weight, bias_vector if builder.ranks.rank == 0 else None


def _read_bias(builder: Builder, prefix: str, shape: Shape, shard: range | None = None) -> Tensor:
    num_outputs, _ = shape
    return builder.weights.get_vector(f"{prefix}.bias", num_outputs, shard)
