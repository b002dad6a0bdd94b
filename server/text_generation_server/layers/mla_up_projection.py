"""MLA's up-projections W_UK and W_UV, which turn a cached latent into each head's key and value.

`mla.py` describes the two forms of attention that use them. The absorbed form applies W_UK transposed, and scales run
along a matrix's inputs. So only one form can use a quantised W_UK as stored, and the other has a dequantised copy.
"""

from typing import Protocol

import torch
from torch import Tensor

from text_generation_kernels.backend import PackedHeads
from text_generation_kernels.layouts import Dense, Layout
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.configs import MLAConfig
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.sharding import head_columns, split_heads


class UpProjection(Protocol):
    """W_UK and W_UV of this rank's heads, packed for both forms of attention."""

    # These are for the absorbed form: [kv_lora_rank, qk_nope_head_dim] and [v_head_dim, kv_lora_rank] for each head.
    w_uk_t: PackedHeads
    w_uv: PackedHeads

    def expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, kv_lora_rank] → [tokens, heads, qk_nope_head_dim] and [tokens, heads, v_head_dim]."""


def load_up_projection(builder: Builder, prefix: str, config: MLAConfig, heads: range) -> UpProjection:
    is_split = f"{prefix}.k_b_proj.weight" in builder.weights.tensors
    return (SplitUpProjection if is_split else JointUpProjection)(builder, prefix, config, heads)


class JointUpProjection:
    """The up-projections as DeepSeek stores them, for the expanded form: `kv_b_proj` has each head's W_UK and W_UV."""

    def __init__(self, builder: Builder, prefix: str, config: MLAConfig, heads: range) -> None:
        self._sizes = [config.qk_nope_head_dim, config.v_head_dim]
        self._num_heads = len(heads)
        kv_b = _read_heads(builder, f"{prefix}.kv_b_proj", config, heads, sum(self._sizes), config.kv_lora_rank)
        self.kv_b_proj = Linear(builder, f"{prefix}.kv_b_proj", kv_b)

        dense = _dequantize(kv_b, builder.backend.dtype).view(len(heads), -1, config.kv_lora_rank)
        w_uk, w_uv = dense.split_with_sizes(self._sizes, 1)
        self.w_uk_t = builder.backend.pack_heads([Dense(head.T) for head in w_uk])
        self.w_uv = builder.backend.pack_heads([Dense(head) for head in w_uv])

    def expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        k_nope, v = self.kv_b_proj(latent).view(len(latent), self._num_heads, -1).split_with_sizes(self._sizes, 2)
        return k_nope, v


class SplitUpProjection:
    """The up-projections as newer GGUF files store them, for the absorbed form.

    `k_b_proj` has each head's W_UK transposed, and `v_b_proj` has each head's W_UV.
    """

    def __init__(self, builder: Builder, prefix: str, config: MLAConfig, heads: range) -> None:
        self._num_heads = len(heads)
        k_b = _read_heads(builder, f"{prefix}.k_b_proj", config, heads, config.kv_lora_rank, config.qk_nope_head_dim)
        v_b = _read_heads(builder, f"{prefix}.v_b_proj", config, heads, config.v_head_dim, config.kv_lora_rank)
        self.w_uk_t = builder.backend.pack_heads(split_heads(k_b, len(heads)))
        self.w_uv = builder.backend.pack_heads(split_heads(v_b, len(heads)))

        w_uk = _dequantize(k_b, builder.backend.dtype).view(len(heads), config.kv_lora_rank, -1).mT
        self.k_b_proj = Linear(builder, f"{prefix}.k_b_proj", Dense(w_uk.flatten(0, 1)))
        self.v_b_proj = Linear(builder, f"{prefix}.v_b_proj", v_b)

    def expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shape = len(latent), self._num_heads, -1
        return self.k_b_proj(latent).view(shape), self.v_b_proj(latent).view(shape)


def _read_heads(
    builder: Builder, prefix: str, config: MLAConfig, heads: range, outputs_per_head: int, num_inputs: int
) -> Layout:
    shape = config.num_heads * outputs_per_head, num_inputs
    return builder.loader.get_weights_col(builder.weights, prefix, shape, head_columns(heads, outputs_per_head))


def _dequantize(weight: Layout, dtype: torch.dtype) -> Tensor:
    """Returns quantised weights in `dtype`, and unquantised ones as they are."""
    return weight.values if isinstance(weight, Dense) else weight.dequantize().to(dtype)
