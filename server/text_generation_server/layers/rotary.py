"""Rotary position embedding (RoPE), with the frequency scalings that extend a model's context."""

import math
from typing import assert_never

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, Rotation
from text_generation_server.layers.configs import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    YarnScaling,
)
from text_generation_server.layers.forward_batch import ForwardBatch


class RotaryEmbedding:
    """RoPE, which rotates pair i of a head's values by the angle position × inv_freq[i].

    Layers share one instance, so cos and sin are computed once for each forward pass.
    """

    def __init__(self, backend: Backend, config: RopeConfig) -> None:
        self._backend = backend
        self._config = config
        self._inv_freq = _inverse_frequencies(config).to(backend.device)
        self._negated_inv_freq = -self._inv_freq

    def apply_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, value_cache: Tensor, batch: ForwardBatch
    ) -> None:
        """Applies RoPE to `q` in place, and writes the rotated `k` and the plain `v` to the KV cache.

        Each of `q`, `k` and `v` is [tokens, heads, its head size]. `k` may be overwritten.
        """
        self._backend.apply_rope_and_cache(q, k, v, self.rotation(batch), batch.slot_mapping, (key_cache, value_cache))

    def rotation(self, batch: ForwardBatch, shift: int = 0) -> Rotation:
        """Returns cos and sin for each token's position − `shift`."""
        return batch.shared(self._rotation, shift)

    def inverse_rotation(self, batch: ForwardBatch) -> Rotation:
        """Returns cos and sin for the negative of each token's position."""
        return batch.shared(self._inverse_rotation)

    def _rotation(self, batch: ForwardBatch, shift: int) -> Rotation:
        cos, sin = self._backend.rope_cos_sin(batch.positions, self._inv_freq, self._config.attention_factor, shift)
        return Rotation(cos, sin, self._config.style)

    def _inverse_rotation(self, batch: ForwardBatch) -> Rotation:
        cos, sin = self._backend.rope_cos_sin(batch.positions, self._negated_inv_freq, self._config.attention_factor)
        return Rotation(cos, sin, self._config.style)


def _inverse_frequencies(config: RopeConfig) -> Tensor:
    """Returns inv_freq[i] = rope_theta^(−2i / rotary_dim), with the config's scaling applied."""
    exponents = torch.arange(0, config.rotary_dim, 2).float() / config.rotary_dim
    inv_freq: Tensor = 1 / config.rope_theta**exponents
    match config.scaling:
        case None:
            return inv_freq
        case LinearScaling(factor):
            return inv_freq / factor
        case YarnScaling() as yarn:
            return _interpolate(inv_freq, yarn.factor, _yarn_ramp(yarn, config.rope_theta, len(inv_freq)))
        case Llama3Scaling() as llama3:
            return _interpolate(inv_freq, llama3.factor, _llama3_ramp(llama3, inv_freq))
        case LongRopeScaling(short_factor):
            return inv_freq / torch.tensor(short_factor)
        case unknown:
            assert_never(unknown)


def _interpolate(inv_freq: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """Keeps a frequency where `ramp` ≤ 0, divides it by `factor` where `ramp` ≥ 1, and blends linearly in between."""
    return torch.lerp(inv_freq, inv_freq / factor, ramp.clamp(0, 1))


def _yarn_ramp(yarn: YarnScaling, rope_theta: float, num_pairs: int) -> Tensor:
    def correction_dim(num_rotations: float) -> float:
        """Returns the index of the pair that makes `num_rotations` full rotations in the original context."""
        positions_per_radian = yarn.original_max_position_embeddings / (2 * math.pi * num_rotations)
        return num_pairs * math.log(positions_per_radian) / math.log(rope_theta)

    low = correction_dim(yarn.beta_fast)
    high = correction_dim(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    ramp_width = high - low if high != low else 0.001
    return (torch.arange(num_pairs) - low) / ramp_width


def _llama3_ramp(llama3: Llama3Scaling, inv_freq: Tensor) -> Tensor:
    num_rotations = inv_freq * llama3.original_max_position_embeddings / (2 * math.pi)
    low = llama3.low_freq_factor
    high = llama3.high_freq_factor
    ramp_width = high - low if high != low else 1e-9
    return (high - num_rotations) / ramp_width
