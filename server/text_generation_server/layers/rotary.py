"""Rotary position embedding, with the scalings that stretch a model's context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, RopeStyle, Rotation
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import LayerKVCache


class Scaled(NamedTuple):
    frequencies: Tensor
    # Multiplies cos and sin.
    amplitude: float = 1.0


class Rotary:
    def __init__(self, backend: Backend, config: Config, width: int, style: RopeStyle) -> None:
        if width % 2:
            raise config.refusal("head_dim", f"must be even for rotary embedding, not {width}")
        self.max_positions = config.integer("max_position_embeddings", 2048)
        self.rope = rope = _parameters(config, self.max_positions)
        kind = rope.choice("rope_type" if "rope_type" in rope else "type", _SCALINGS, "default")
        if rope.number("partial_rotary_factor", 1) != 1:
            raise rope.refusal("partial_rotary_factor", "is not supported")
        for name in ("rope_theta", "original_max_position_embeddings"):
            if rope.number(name) <= 1:
                raise rope.refusal(name, "must be above 1")
        if kind == "longrope":
            self.max_positions = min(self.max_positions, rope.integer("original_max_position_embeddings"))
        frequencies = 1 / rope.number("rope_theta") ** (torch.arange(0, width, 2).float() / width)
        frequencies, self._amplitude = _SCALINGS[kind](frequencies, rope)
        self._frequencies = frequencies.to(backend.device)
        self._reversed = -self._frequencies
        self._backend, self._pairing = backend, style

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, caches: LayerKVCache, step: ForwardBatch) -> None:
        """Turns `queries` in place, and caches the turned `keys` and the `values`. Each is [tokens, heads, width]."""
        self._backend.apply_rope_and_cache(queries, keys, values, self.rotation(step), step.slot_mapping, caches)

    def rotation(self, step: ForwardBatch, back: int = 0) -> Rotation:
        """By each token's position, less `back`."""
        return step.shared(self._rotation, back, False)

    def inverse(self, step: ForwardBatch) -> Rotation:
        return step.shared(self._rotation, 0, True)

    def _rotation(self, step: ForwardBatch, back: int, inverse: bool) -> Rotation:
        frequencies = self._reversed if inverse else self._frequencies
        return Rotation(*self._backend.rope_cos_sin(step.positions, frequencies, self._amplitude, back), self._pairing)


def _parameters(config: Config, max_positions: int) -> Config:
    """transformers 5 keeps in `rope_parameters` what was spread over `rope_scaling` and the top level."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    rope = rope.with_defaults(
        {
            "rope_theta": config.section("rope_parameters").number("rope_theta", config.number("rope_theta", 10_000)),
            "partial_rotary_factor": config.number("partial_rotary_factor", 1),
            "original_max_position_embeddings": config.integer("original_max_position_embeddings", max_positions),
        }
    )
    return rope.with_defaults({"factor": max_positions / rope.integer("original_max_position_embeddings")})


def yarn_mscale(rope: Config, name: str, default: float) -> float:
    """Yarn's correction to attention's temperature, weighted by the setting `name`."""
    return 1 + 0.1 * rope.number(name, default, allow_zero=True) * math.log(max(rope.number("factor"), 1))


def _unscaled(frequencies: Tensor, rope: Config) -> Scaled:
    return Scaled(frequencies)


def _linear(frequencies: Tensor, rope: Config) -> Scaled:
    return Scaled(frequencies / rope.number("factor"))


def _slowed(frequencies: Tensor, ramp: Tensor, rope: Config) -> Tensor:
    """Keeps a frequency where `ramp` is at most 0, divides it by the factor from 1 on, and blends in between."""
    return torch.lerp(frequencies, frequencies / rope.number("factor"), ramp.clamp(0, 1))


def _yarn(frequencies: Tensor, rope: Config) -> Scaled:
    pairs, trained = len(frequencies), rope.integer("original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times)) / math.log(rope.number("rope_theta"))

    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = (torch.arange(pairs) - low) / (high - low or 0.001)
    amplitude = yarn_mscale(rope, "mscale", 1) / yarn_mscale(rope, "mscale_all_dim", 0)
    return Scaled(_slowed(frequencies, ramp, rope), rope.number("attention_factor", amplitude))


def _llama3(frequencies: Tensor, rope: Config) -> Scaled:
    turns = frequencies * rope.integer("original_max_position_embeddings") / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return Scaled(_slowed(frequencies, (high - turns) / (high - low or 1e-9), rope))


def _longrope(frequencies: Tensor, rope: Config) -> Scaled:
    stretch = math.log(max(rope.number("factor"), 1)) / math.log(rope.integer("original_max_position_embeddings"))
    divisors = torch.tensor(rope.numbers("short_factor", len(frequencies)))
    return Scaled(frequencies / divisors, rope.number("attention_factor", math.sqrt(1 + stretch)))


# Past some length, `dynamic` and `longrope` change the angles of tokens that are already cached, so that a result
# would depend on chunking. They are served up to that length: `max_position_embeddings` and its `original_`.
_SCALINGS: dict[str, Callable[[Tensor, Config], Scaled]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
