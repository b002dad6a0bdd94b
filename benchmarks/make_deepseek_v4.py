#!/usr/bin/env python3
"""Write a random-weight checkpoint with DeepSeek-V4-Flash's widths, in its published format, for timing.

    make_deepseek_v4.py OUT [--layers 4] [--experts 16]

Layers alternate between the two compression ratios, as 41 of the real model's 43 do, and the first routes by token id.
The vocabulary shrinks with the layers, so that the output head takes the same share of a step as in the real model.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from make_deepseek import Tensors, random_weight, write_tokenizer, write_weights

V4_FLASH: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "expert_dtype": "fp4",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_hidden_layers": 43,
    "vocab_size": 129280,
    "hidden_size": 4096,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-06,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_eps": 1e-06,
    "hc_sinkhorn_iters": 20,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}


def bf16(name: str, *shape: int) -> Tensors:
    yield f"{name}.weight", random_weight(name, shape)


def e8m0_scales(name: str, shape: tuple[int, int], typical: float) -> Tensors:
    yield f"{name}.scale", (torch.empty(shape).uniform_(0.5, 2) * typical).to(torch.float8_e8m0fnu)


def fp8(name: str, num_outputs: int, num_inputs: int) -> Tensors:
    """Yields an FP8 matrix, and a scale for each block of 128 × 128."""
    yield f"{name}.weight", (torch.randn(num_outputs, num_inputs) * 64).to(torch.float8_e4m3fn)
    yield from e8m0_scales(name, (num_outputs // 128, num_inputs // 128), num_inputs**-0.5 / 64)


def mxfp4(name: str, num_outputs: int, num_inputs: int) -> Tensors:
    """Yields an FP4 matrix with two codes in each byte, and a scale for every 32 inputs."""
    yield f"{name}.weight", torch.randint(-128, 128, (num_outputs, num_inputs // 2), dtype=torch.int8)
    yield from e8m0_scales(name, (num_outputs, num_inputs // 32), num_inputs**-0.5 / 3)


def hyper_connection(config: dict[str, Any], name: str, num_logits: int, num_scales: int) -> Tensors:
    yield f"{name}_fn", random_weight(name, (num_logits, config["hc_mult"] * config["hidden_size"])).float()
    yield f"{name}_base", torch.randn(num_logits)
    yield f"{name}_scale", torch.ones(num_scales)


def compressor(config: dict[str, Any], name: str, ratio: int, head_dim: int) -> Tensors:
    # At a compression ratio of 4 the windows overlap, so each token is projected for two of them.
    num_channels = 2 * head_dim if ratio == 4 else head_dim
    yield from bf16(f"{name}.wkv", num_channels, config["hidden_size"])
    yield from bf16(f"{name}.wgate", num_channels, config["hidden_size"])
    yield from bf16(f"{name}.norm", head_dim)
    yield f"{name}.ape", torch.randn(ratio, num_channels)


def attention(config: dict[str, Any], name: str, ratio: int) -> Tensors:
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    head_dim = config["head_dim"]
    q_lora_rank = config["q_lora_rank"]
    o_groups = config["o_groups"]
    yield from fp8(f"{name}.wq_a", q_lora_rank, hidden_size)
    yield from bf16(f"{name}.q_norm", q_lora_rank)
    yield from fp8(f"{name}.wq_b", num_heads * head_dim, q_lora_rank)
    yield from fp8(f"{name}.wkv", head_dim, hidden_size)
    yield from bf16(f"{name}.kv_norm", head_dim)
    yield from fp8(f"{name}.wo_a", o_groups * config["o_lora_rank"], num_heads * head_dim // o_groups)
    yield from fp8(f"{name}.wo_b", hidden_size, o_groups * config["o_lora_rank"])
    yield f"{name}.attn_sink", torch.randn(num_heads)
    yield from compressor(config, f"{name}.compressor", ratio, head_dim)
    if ratio == 4:
        yield from fp8(f"{name}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], q_lora_rank)
        yield from bf16(f"{name}.indexer.weights_proj", config["index_n_heads"], hidden_size)
        yield from compressor(config, f"{name}.indexer.compressor", ratio, config["index_head_dim"])


def expert(config: dict[str, Any], name: str, matrix: Callable[[str, int, int], Tensors]) -> Tensors:
    hidden_size = config["hidden_size"]
    intermediate_size = config["moe_intermediate_size"]
    yield from matrix(f"{name}.w1", intermediate_size, hidden_size)
    yield from matrix(f"{name}.w3", intermediate_size, hidden_size)
    yield from matrix(f"{name}.w2", hidden_size, intermediate_size)


def moe(config: dict[str, Any], name: str, routes_by_token_id: bool) -> Tensors:
    num_experts = config["n_routed_experts"]
    yield from bf16(f"{name}.gate", num_experts, config["hidden_size"])
    if routes_by_token_id:
        scores = torch.rand(config["vocab_size"], num_experts)
        yield f"{name}.gate.tid2eid", scores.topk(config["num_experts_per_tok"]).indices
    else:
        yield f"{name}.gate.bias", torch.zeros(num_experts)
    yield from expert(config, f"{name}.shared_experts", fp8)
    for index in range(num_experts):
        yield from expert(config, f"{name}.experts.{index}", mxfp4)


def layer(config: dict[str, Any], index: int) -> Tensors:
    prefix = f"layers.{index}"
    hc_mult = config["hc_mult"]
    for part in ("attn", "ffn"):
        yield from bf16(f"{prefix}.{part}_norm", config["hidden_size"])
        yield from hyper_connection(config, f"{prefix}.hc_{part}", num_logits=hc_mult * (hc_mult + 2), num_scales=3)
    yield from attention(config, f"{prefix}.attn", config["compress_ratios"][index])
    yield from moe(config, f"{prefix}.ffn", routes_by_token_id=index < config["num_hash_layers"])


def embedding_and_head(config: dict[str, Any]) -> Tensors:
    yield "embed.weight", random_weight("embed_tokens", (config["vocab_size"], config["hidden_size"]))
    yield from hyper_connection(config, "hc_head", num_logits=config["hc_mult"], num_scales=1)
    yield from bf16("norm", config["hidden_size"])
    yield from bf16("head", config["vocab_size"], config["hidden_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=16)
    args = parser.parse_args()
    if args.layers < 1 or args.experts < V4_FLASH["num_experts_per_tok"]:
        parser.error(f"it takes at least 1 layer and {V4_FLASH['num_experts_per_tok']} experts")

    config: dict[str, Any] = V4_FLASH | {
        "num_hidden_layers": args.layers,
        "num_hash_layers": 1,
        "compress_ratios": [128 if index % 2 else 4 for index in range(args.layers)],
        "n_routed_experts": args.experts,
        "vocab_size": V4_FLASH["vocab_size"] * args.layers // V4_FLASH["num_hidden_layers"],
    }
    args.out.mkdir(parents=True, exist_ok=True)
    write_tokenizer(args.out, config["vocab_size"])
    torch.manual_seed(0)
    write_weights(args.out, [embedding_and_head(config), *(layer(config, index) for index in range(args.layers))])
    (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
