"""Hyper-connections: several residual streams, which each token weighs anew around each sublayer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_kernels.backend import HyperConnectionGates
from text_generation_kernels.layouts import Dense
from text_generation_server.layers.builder import Builder


@dataclass(frozen=True)
class StreamsShape:
    count: int
    hidden: int
    norm_eps: float
    eps: float
    iterations: int


class HyperConnection:
    def __init__(self, build: Builder, prefix: str, shape: StreamsShape, reads_only: bool = False) -> None:
        self._backend = ops = build.backend
        # The logits for pre, post and M each have one scale.
        sizes = [shape.count] if reads_only else [shape.count, shape.count, shape.count**2]
        self.fn = ops.pack_split_k(
            Dense(build.stored.get_table(f"{prefix}_fn", (sum(sizes), shape.count * shape.hidden)))
        )
        scale = build.stored.get_vector(f"{prefix}_scale", len(sizes)).repeat_interleave(torch.tensor(sizes))
        base = build.stored.get_vector(f"{prefix}_base", sum(sizes))
        self.gates = HyperConnectionGates(
            scale.to(ops.device), base.to(ops.device), shape.norm_eps, shape.eps, shape.iterations
        )

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, streams, hidden], a sublayer's input, and the mixing with which to write its output back."""
        ops = self._backend
        return ops.hc_pre(streams, ops.linear(streams.flatten(1).float(), self.fn), self.gates)
