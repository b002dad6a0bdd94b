"""Models with random weights that are made in memory, at any size, and need no package but torch."""

from dataclasses import dataclass, field, replace

import torch

from text_generation_kernels.layouts import Dense, GroupedInteger
from text_generation_server.checkpoint.config import Config
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.models.registry import model_class
from text_generation_server.weights.loader import Format, Weights, WeightsLoader
from text_generation_server.weights.quantize import blocks
from text_generation_server.weights.quantize.rounding import power_of_two_below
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
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
V32 = V3 | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 2048}
V4_FLASH = _INDEXER | {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1 << 20,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "compress_rope_theta": 160000,
    "index_topk": 512,
    "hc_mult": 4,
    "num_hash_layers": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10,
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
# So that a few layers of V3 or V4 fit on any GPU.
FEWER_EXPERTS = {"n_routed_experts": 32}

QUANTIZERS = blocks.AT_LOAD | {"mxfp4": blocks.MXFP4}
_FP8_E8M0 = replace(blocks.FP8_BLOCKS, choose_scales=power_of_two_below(448), scale_dtype=torch.float8_e8m0fnu)


def shortened(config):
    """With only enough layers for each kind that it has."""
    if "compress_ratios" not in config:
        return config | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    ratios = sorted(set(config["compress_ratios"]))
    return config | {"num_hidden_layers": len(ratios), "compress_ratios": ratios, "num_hash_layers": 1}


def random_model(config, backend, quantize=None, ranks=None):
    """The same weights for every back end on one device.

    `quantize` is as `--quantize`, or mxfp4, or v4 for the encodings that DeepSeek-V4 is published in.
    """
    tensors, ranks, device = _SmallTensors(config.get("n_routed_experts")), ranks or Ranks(), backend.device
    head = stored = Weights(tensors, ranks, _Matrices(device))
    if quantize == "v4":
        linear = stored.with_loader(_Matrices(device, _FP8_E8M0, for_experts=blocks.MXFP4))
    else:
        linear = stored.with_loader(_Matrices(device, QUANTIZERS.get(quantize)))
        head = stored.with_loader(_Matrices(device, quantize and blocks.INT8_GROUPS))
    torch.manual_seed(0)
    return model_class(config["model_type"])(Config(config), Builder(backend, linear, stored, head, speculative=True))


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


class _SmallTensors(Tensors):
    """Vectors and tables."""

    def __init__(self, experts):
        super().__init__({})
        self._experts = experts

    def has_layer(self, prefix):
        return True

    def check(self, name, dtypes, *shapes):
        pass

    def read(self, name, *ranges):
        shape = [len(indices) for indices in ranges]
        if name.endswith("tid2eid"):
            return torch.randint(self._experts, shape)
        if name.endswith("_fn"):
            return torch.randn(shape) / shape[1] ** 0.5
        return 0.2 * torch.randn(shape) + name.endswith(("weight", "_scale"))


@dataclass(frozen=True)
class _Matrices(WeightsLoader):
    device: torch.device
    quantizer: blocks.BlockQuantizer | None = None
    # If the routed experts differ.
    for_experts: blocks.BlockQuantizer | None = None
    _valueless: dict = field(default_factory=dict, compare=False)

    def describe(self, tensors, prefix, shape):
        return Format("random", (), ())

    def read(self, tensors, prefix, shape, rows, columns):
        shape = len(rows), len(columns)
        quantizer = self.for_experts if self.for_experts and ".experts." in prefix else self.quantizer
        matrix = self._valueless.get((shape, quantizer)) or random_matrix(shape, self.device, quantizer)
        if self.device.type == "meta":
            self._valueless[shape, quantizer] = matrix
        return matrix
