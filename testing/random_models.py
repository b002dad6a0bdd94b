"""Models with random weights that are made in memory, at any size, and need no package but torch."""

from dataclasses import dataclass, field

import torch

from text_generation_kernels.layouts import Dense, GroupedInteger
from text_generation_server.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.models.registry import model_class
from text_generation_server.quantize import blocks
from text_generation_server.ranks import Ranks
from text_generation_server.weights.loader import Format, Weights, WeightsLoader
from text_generation_server.weights.tensors import Tensors

_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V2_LITE = _LATENT | {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "max_position_embeddings": 163840,
    "num_attention_heads": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
}
V3 = V2_LITE | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
MISTRAL_7B = {
    "model_type": "mistral",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "max_position_embeddings": 32768,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
# Enough for each kind of layer that a model has.
TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1}

QUANTIZERS = blocks.AT_LOAD | {"mxfp4": blocks.MXFP4}


def random_model(config, backend, quantize=None, ranks=None):
    """The same weights for every back end on one device. `quantize` is as `--quantize`, and may also be mxfp4."""
    tensors, ranks, device = _Vectors({}), ranks or Ranks(), backend.device
    stored = Weights(tensors, ranks, _Matrices(device))
    linear = stored.with_loader(_Matrices(device, QUANTIZERS.get(quantize)))
    head = stored.with_loader(_Matrices(device, quantize and blocks.INT8_GROUPS))
    torch.manual_seed(0)
    return model_class(config)(Config(config), Builder(backend, linear, stored, head))


def random_matrix(shape, device, quantizer=None):
    weight = Dense((torch.randn(shape, device=device) / shape[1] ** 0.5).bfloat16())
    if not quantizer:
        return weight
    layout = quantizer.quantize(weight.values)
    if device.type != "meta":
        return layout.to(device)
    # Packing reads a grid's indices, and takes the width of integer codes from their values.
    lowest = quantizer.encode(torch.tensor([-128.0])).expand(shape)
    return _Valueless(lowest, layout.scales) if isinstance(layout, GroupedInteger) else layout


class _Valueless(GroupedInteger):
    def dequantize(self):
        return torch.empty(self.shape, device="meta")


class _Vectors(Tensors):
    def check(self, name, dtypes, *shapes):
        pass

    def read(self, name, indices):
        return 0.2 * torch.randn(len(indices)) + name.endswith("weight")


@dataclass(frozen=True)
class _Matrices(WeightsLoader):
    device: torch.device
    quantizer: blocks.BlockQuantizer | None = None
    _valueless: dict = field(default_factory=dict, compare=False)

    def describe(self, tensors, prefix, shape):
        return Format("random", (), ())

    def read(self, tensors, prefix, shape, rows, columns):
        shape = len(rows), len(columns)
        matrix = self._valueless.get(shape) or random_matrix(shape, self.device, self.quantizer)
        if self.device.type == "meta":
            self._valueless[shape] = matrix
        return matrix
