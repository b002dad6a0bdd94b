"""Hyper-connections, which replace DeepSeek-V4's residual connection with `hc_mult` residual streams.

Around each sublayer F, every token computes its own weights pre, post and M from its streams. Then

    x        = Σ_j pre_j × stream_j
    stream_k = post_k × F(x) + Σ_j M_jk × stream_j

The op interface's `HyperConnectionGates` has the formulas for the weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_kernels.backend import HyperConnectionGates
from text_generation_kernels.layouts import Dense
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import HyperConnectionConfig


class _StreamMixer:
    """The projection from a token's residual streams to the logits of their weights."""

    def __init__(self, builder: Builder, prefix: str, config: HyperConnectionConfig, gate_sizes: Sequence[int]) -> None:
        self._backend = builder.backend
        weights = builder.weights
        device = builder.backend.device
        num_logits = sum(gate_sizes)

        projection = weights.get_table(f"{prefix}_fn", (num_logits, config.hc_mult * config.hidden_size))
        self._projection = self._backend.pack_split_k(Dense(projection))
        # The checkpoint has one scale for each of pre, post and M, and the op takes one for each logit.
        scale = weights.get_vector(f"{prefix}_scale", len(gate_sizes)).repeat_interleave(torch.tensor(gate_sizes))
        base = builder.load_vector(f"{prefix}_base", num_logits)
        self._gates = HyperConnectionGates(
            scale.to(device), base, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters
        )

    def pre(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, hc_mult, hidden_size], returns x, [tokens, hidden_size], and the weights that `post` takes."""
        logits = self._backend.linear(streams.flatten(1).float(), self._projection)
        return self._backend.hc_pre(streams, logits, self._gates)


class HyperConnection(_StreamMixer):
    """The hyper-connection around one sublayer: `pre` gives its input, and `post` takes its output."""

    def __init__(self, builder: Builder, prefix: str, config: HyperConnectionConfig) -> None:
        super().__init__(builder, prefix, config, gate_sizes=[config.hc_mult, config.hc_mult, config.hc_mult**2])

    def post(self, streams: Tensor, output: Tensor, mixing: Tensor) -> None:
        """Mixes the residual streams and adds the sublayer's `output` to them, in place."""
        self._backend.hc_post(streams, output, mixing)


class HyperConnectionHead(_StreamMixer):
    """The hyper-connection after the last layer, which only collapses the residual streams into one."""

    def __init__(self, builder: Builder, prefix: str, config: HyperConnectionConfig) -> None:
        super().__init__(builder, prefix, config, gate_sizes=[config.hc_mult])

    def __call__(self, streams: Tensor) -> Tensor:
        x, _ = self.pre(streams)
        return x
