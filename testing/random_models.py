"""The published models' configs, and models with random weights that are built in memory with only torch."""

from dataclasses import dataclass, field, replace

import torch

from text_generation_kernels.layouts import Dense, GroupedInteger
from text_generation_server.checkpoint.config import Config
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.build import build_model
from text_generation_server.models.registry import parse_model_config
from text_generation_server.weights.loader import LayerFormat, Weights, WeightsLoader
from text_generation_server.weights.quantize import blocks
from text_generation_server.weights.quantize.rounding import power_of_two_scale
from text_generation_server.weights.tensors import Tensors

_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V2_LITE = _MLA | {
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
# With this override, a few layers of V3 or V4 fit on any GPU.
FEWER_EXPERTS = {"n_routed_experts": 32}

QUANTIZERS = blocks.LOAD_TIME_QUANTIZERS | {"mxfp4": blocks.MXFP4}
_FP8_E8M0 = replace(blocks.FP8_BLOCKS, choose_scales=power_of_two_scale(448), scale_dtype=torch.float8_e8m0fnu)


def shortened(config):
    """Returns the config with just enough layers to have one of each kind."""
    if "compress_ratios" not in config:
        return config | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    ratios = sorted(set(config["compress_ratios"]))
    return config | {"num_hidden_layers": len(ratios), "compress_ratios": ratios, "num_hash_layers": 1}


def random_model(config, backend, quantize=None, ranks=None):
    """Builds a model with seeded weights, which are the same for every back end on one device.

    `quantize` is a value of `--quantize`, or "mxfp4", or "v4" for the formats that DeepSeek-V4 is published in.
    """
    device = backend.device
    loader = head_loader = stored_loader = _RandomLoader(device)
    if quantize == "v4":
        loader = _RandomLoader(device, _FP8_E8M0, expert_quantizer=blocks.MXFP4)
    elif quantize:
        loader = _RandomLoader(device, QUANTIZERS.get(quantize))
        head_loader = _RandomLoader(device, blocks.INT8_GROUPS)
    builder = Builder(
        backend=backend,
        moe_ops=backend.moe,
        weights=Weights(_RandomTensors(config.get("n_routed_experts")), ranks or Ranks()),
        loader=loader,
        stored_loader=stored_loader,
        head_loader=head_loader,
        speculative=True,
    )
    torch.manual_seed(0)
    return build_model(parse_model_config(Config(config)), builder)


def random_matrix(shape, device, quantizer=None):
    """Returns a layout whose products have about the same magnitude as their inputs."""
    _, num_inputs = shape
    weight = Dense((torch.randn(shape, device=device) / num_inputs**0.5).bfloat16())
    if not quantizer:
        return weight
    layout = quantizer.quantize(weight.values)
    if device.type != "meta":
        return layout.to(device)
    # Packing reads a grid's indices, so those stay on the CPU. It also finds the bit width of integer codes from their
    # values, so those need a real value, but only one.
    if isinstance(layout, GroupedInteger):
        lowest_code = quantizer.encode(torch.tensor([-128.0]))
        return _MetaGroupedInteger(lowest_code.expand(shape), layout.scales)
    return layout


class _MetaGroupedInteger(GroupedInteger):
    """An integer layout whose scales are on the meta device and whose codes are not."""

    def dequantize(self):
        return torch.empty(self.shape, device="meta")


class _RandomTensors(Tensors):
    """A checkpoint that has a random vector or table under every name."""

    def __init__(self, num_experts):
        super().__init__({})
        self._num_experts = num_experts

    def has_layer(self, prefix):
        return True

    def check(self, name, dtypes, *shapes):
        pass

    def read(self, name, *ranges):
        shape = [len(indices) for indices in ranges]
        if name.endswith("tid2eid"):
            return torch.randint(self._num_experts, shape)
        if name.endswith("_fn"):
            return torch.randn(shape) / shape[1] ** 0.5
        mean = 1 if name.endswith(("weight", "_scale")) else 0
        return 0.2 * torch.randn(shape) + mean


@dataclass(frozen=True)
class _RandomLoader(WeightsLoader):
    """A loader that makes a random matrix for every layer."""

    device: torch.device
    quantizer: blocks.BlockQuantizer | None = None
    # If set, the routed experts use this in place of `quantizer`.
    expert_quantizer: blocks.BlockQuantizer | None = None
    # Matrices on the meta device have no values, so one is reused for each shape and quantiser.
    _meta_matrices: dict = field(default_factory=dict, compare=False)

    def describe(self, tensors, prefix, shape):
        return LayerFormat("random", (), ())

    def read(self, tensors, prefix, shape, rows, columns):
        shard_shape = len(rows), len(columns)
        quantizer = self.expert_quantizer if self.expert_quantizer and ".experts." in prefix else self.quantizer
        if self.device.type != "meta":
            return random_matrix(shard_shape, self.device, quantizer)
        key = shard_shape, quantizer
        if key not in self._meta_matrices:
            self._meta_matrices[key] = random_matrix(shard_shape, self.device, quantizer)
        return self._meta_matrices[key]
