"""The models, dtypes and weight formats that `compile.py` compiles for. A case launches its kernels on a given GPU."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from dry_worker import dry_worker
from gguf_blocks import random_blocks
from random_models import MISTRAL_7B, V2_LITE, V3, V4_FLASH, V32, shortened
from stored_formats import FORMATS
from text_generation_kernels.gpu.backend import TritonBackend
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.moe import Expert, TopK
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.quant_config import read_quantization_config
from text_generation_server.checkpoint.safetensors_headers import read_headers
from text_generation_server.shard.startup import warmup
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.gguf.blocks import describe_blocks
from text_generation_server.weights.tensors import Tensors

V2 = V2_LITE | {
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "topk_method": "group_limited_greedy",
    "n_group": 8,
    "topk_group": 3,
}
KIMI_K2 = V3 | {
    "model_type": "kimi_k2",
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
# The model that `make run` serves.
SMOLLM2 = MISTRAL_7B | {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
QWEN2_7B = MISTRAL_7B | {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
QWEN3_8B = MISTRAL_7B | {"model_type": "qwen3", "intermediate_size": 12288}
QWEN3_30B = MISTRAL_7B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": None,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
MTP = {"num_nextn_predict_layers": 1}
E4M3_CACHE = {"cache_dtype": torch.float8_e4m3fn}
E5M2_CACHE = {"cache_dtype": torch.float8_e5m2}
FLOAT16 = {"dtype": torch.float16}
FLOAT32 = {"dtype": torch.float32}

# Each case is a config and the options of `dry_model_runner`. `compile.py` takes the main ones by default.
MAIN_MODELS = {
    "v2-lite": (V2_LITE, {}),
    "v2-lite-fp8": (V2_LITE, {"quantize": "fp8"} | E4M3_CACHE),
    "v2-lite-int4": (V2_LITE, {"quantize": "int4"}),
    "v2-lite-mxfp4": (V2_LITE, {"quantize": "mxfp4"}),
    "v3": (V3, {"quantize": "fp8", "shards": 8}),
    "v3.2": (V32, {"quantize": "fp8", "shards": 8}),
    "v4": (V4_FLASH, {"quantize": "v4"}),
    "v4-sharded": (V4_FLASH, {"quantize": "v4", "shards": 4} | E4M3_CACHE),
    "mistral": (MISTRAL_7B, {}),
}
MODELS = MAIN_MODELS | {
    "v2-lite-float32": (V2_LITE, FLOAT32),
    "v3.2-float32": (V32, {"shards": 8} | FLOAT32),
    "v4-float32": (V4_FLASH, {"quantize": "v4"} | FLOAT32),
    "mistral-float32": (MISTRAL_7B, FLOAT32),
    "v2-lite-float16": (V2_LITE, {"quantize": "fp8"} | FLOAT16),
    "v3.2-float16": (V32, {"quantize": "fp8", "shards": 8} | FLOAT16),
    "v4-float16": (V4_FLASH, {"quantize": "v4"} | FLOAT16),
    "mistral-float16": (MISTRAL_7B, {"quantize": "int4"} | FLOAT16),
    "v2-lite-int8": (V2_LITE, {"quantize": "int8"} | E5M2_CACHE),
    "v2": (V2, {"shards": 4}),
    "v3-mtp": (V3 | MTP, {"quantize": "fp8"}),
    "v3.2-mtp": (V32 | MTP, {"quantize": "fp8", "shards": 8} | E4M3_CACHE),
    "v4-e5m2": (V4_FLASH, {"quantize": "v4"} | E5M2_CACHE),
    "kimi-k2": (KIMI_K2, {"quantize": "fp8", "shards": 8}),
    "llama": (SMOLLM2, {"quantize": "fp8"}),
    "qwen2": (QWEN2_7B, E5M2_CACHE),
    "qwen3": (QWEN3_8B, {"quantize": "fp8"} | E4M3_CACHE),
    "qwen3-moe": (QWEN3_30B, {}),
}
# Between them, these formats take every branch of the dequantisation.
BRANCHING_FORMATS = (
    "awq",
    "exl2",
    "fp8 channel vector",
    "gptq int4 act-order",
    "gptq without an index",
    "light e5m2 over an old config",
    "modelopt nvfp4",
)
# These GGUF types take the other branches: offsets and scales in nibbles, a table and scales in bytes, and a codebook.
GGUF_TYPES = "Q2_K", "IQ4_XS", "IQ2_XS"
STEP_TOKENS = 4096
SHAPE = 1024, 1024
# These reach every BLOCK_M, both in a plain GEMM and in a grouped GEMM of one expert.
ROWS = 1, 64, STEP_TOKENS


def run_model(config: dict[str, Any], options: dict[str, Any], gpu: Gpu) -> None:
    worker = dry_worker(shortened(config), gpu, **options)
    warmup.compile_kernels(worker, STEP_TOKENS, config["max_position_embeddings"])


def run_layout(make: Callable[[], Layout], gpu: Gpu, dtype: torch.dtype = torch.bfloat16) -> None:
    """Launches every kernel that reads a weight. The weight is real, because its values decide its packed format."""
    torch.manual_seed(0)
    ops = TritonBackend(torch.device("cpu"), dtype, None, gpu)
    weight = make()
    matrix = ops.pack_matrix(weight)
    projection = ops.moe.pack_projection(weight)
    experts = ops.moe.pack_experts([Expert(projection, projection, projection)], None)
    for rows in ROWS:
        x = torch.empty(rows, SHAPE[1], dtype=dtype)
        ops.linear(x, matrix)
        ops.moe.experts(x, experts, TopK(torch.zeros(rows, 1, dtype=torch.int64), torch.ones(rows, 1)))
    ops.embed(torch.zeros(1, dtype=torch.int64), matrix)


def load(name: str) -> Layout:
    """Returns a random matrix, as the server reads it from a checkpoint in that format."""
    written, _ = FORMATS[name].write(SHAPE, torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        save_file({f"layer.{suffix}": tensor.contiguous() for suffix, tensor in written.items()}, file)
        loader = StoredFormatLoader(read_quantization_config(Config(FORMATS[name].config), None))
        tensors = Tensors(read_headers([file]))
        loader.describe(tensors, "layer", SHAPE)
        return loader.read(tensors, "layer", SHAPE, *map(range, SHAPE))


def decode(type_name: str) -> Layout:
    return describe_blocks(type_name, torch.from_numpy(random_blocks(type_name, SHAPE)), "weight")


def dense(dtype: torch.dtype) -> Layout:
    return Dense(torch.zeros(SHAPE, dtype=dtype))


CASES: dict[str, Callable[[Gpu], None]] = {name: partial(run_model, *model) for name, model in MODELS.items()}
CASES |= {name: partial(run_layout, partial(load, name)) for name in FORMATS}
CASES |= {name: partial(run_layout, partial(decode, name)) for name in GGUF_TYPES}
# Weights stay as they are stored, whatever the dtype of the activations.
CASES |= {
    f"{stored} in {dtype}": partial(run_layout, partial(dense, getattr(torch, stored)), dtype=getattr(torch, dtype))
    for stored, dtype in permutations(("bfloat16", "float16", "float32"), 2)
}
# Only some formats are compiled for the other dtypes.
CASES |= {
    f"{name} in {dtype}": partial(run_layout, partial(load, name), dtype=getattr(torch, dtype))
    for name, dtype in product(BRANCHING_FORMATS, ("float16", "float32"))
}
