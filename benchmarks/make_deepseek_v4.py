#!/usr/bin/env python3
"""Write a random-weight checkpoint with DeepSeek-V4-Flash's widths, in its published format, for timing.

    make_deepseek_v4.py OUT [--layers 4] [--experts 16]

Layers alternate between the two compression ratios, as 41 of the real model's 43 do, and the first routes by token id.
The vocabulary shrinks with the layers, so that the output head keeps its real share of a step.
"""

import argparse
import json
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


def scales(name: str, shape: tuple[int, int], near: float) -> Tensors:
    yield f"{name}.scale", (torch.empty(shape).uniform_(0.5, 2) * near).to(torch.float8_e8m0fnu)


def fp8(name: str, outputs: int, inputs: int) -> Tensors:
    yield f"{name}.weight", (torch.randn(outputs, inputs) * 64).to(torch.float8_e4m3fn)
    yield from scales(name, (outputs // 128, inputs // 128), inputs**-0.5 / 64)


def mxfp4(name: str, outputs: int, inputs: int) -> Tensors:
    yield f"{name}.weight", torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
    yield from scales(name, (outputs, inputs // 32), inputs**-0.5 / 3)


def connection(c: dict[str, Any], name: str, logits: int, parts: int) -> Tensors:
    yield f"{name}_fn", random_weight(name, (logits, c["hc_mult"] * c["hidden_size"])).float()
    yield f"{name}_base", torch.randn(logits)
    yield f"{name}_scale", torch.ones(parts)


def compressor(c: dict[str, Any], name: str, ratio: int, width: int) -> Tensors:
    channels = 2 * width if ratio == 4 else width
    yield from bf16(f"{name}.wkv", channels, c["hidden_size"])
    yield from bf16(f"{name}.wgate", channels, c["hidden_size"])
    yield from bf16(f"{name}.norm", width)
    yield f"{name}.ape", torch.randn(ratio, channels)


def attention(c: dict[str, Any], name: str, ratio: int) -> Tensors:
    hidden, heads, width, rank = c["hidden_size"], c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
    yield from fp8(f"{name}.wq_a", rank, hidden)
    yield from bf16(f"{name}.q_norm", rank)
    yield from fp8(f"{name}.wq_b", heads * width, rank)
    yield from fp8(f"{name}.wkv", width, hidden)
    yield from bf16(f"{name}.kv_norm", width)
    yield from fp8(f"{name}.wo_a", c["o_groups"] * c["o_lora_rank"], heads * width // c["o_groups"])
    yield from fp8(f"{name}.wo_b", hidden, c["o_groups"] * c["o_lora_rank"])
    yield f"{name}.attn_sink", torch.randn(heads)
    yield from compressor(c, f"{name}.compressor", ratio, width)
    if ratio == 4:
        yield from fp8(f"{name}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
        yield from bf16(f"{name}.indexer.weights_proj", c["index_n_heads"], hidden)
        yield from compressor(c, f"{name}.indexer.compressor", ratio, c["index_head_dim"])


def mixture(c: dict[str, Any], name: str, is_hashed: bool) -> Tensors:
    hidden, width, count = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
    yield from bf16(f"{name}.gate", count, hidden)
    if is_hashed:
        yield f"{name}.gate.tid2eid", torch.rand(c["vocab_size"], count).topk(c["num_experts_per_tok"]).indices
    else:
        yield f"{name}.gate.bias", torch.zeros(count)
    for expert, matrix in [("shared_experts", fp8), *((f"experts.{index}", mxfp4) for index in range(count))]:
        yield from matrix(f"{name}.{expert}.w1", width, hidden)
        yield from matrix(f"{name}.{expert}.w3", width, hidden)
        yield from matrix(f"{name}.{expert}.w2", hidden, width)


def layer(c: dict[str, Any], index: int) -> Tensors:
    for part in ("attn", "ffn"):
        yield from bf16(f"layers.{index}.{part}_norm", c["hidden_size"])
        yield from connection(c, f"layers.{index}.hc_{part}", c["hc_mult"] * (c["hc_mult"] + 2), 3)
    yield from attention(c, f"layers.{index}.attn", c["compress_ratios"][index])
    yield from mixture(c, f"layers.{index}.ffn", index < c["num_hash_layers"])


def outer(c: dict[str, Any]) -> Tensors:
    yield "embed.weight", random_weight("embed_tokens", (c["vocab_size"], c["hidden_size"]))
    yield from connection(c, "hc_head", c["hc_mult"], 1)
    yield from bf16("norm", c["hidden_size"])
    yield from bf16("head", c["vocab_size"], c["hidden_size"])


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
    write_weights(args.out, [outer(config), *(layer(config, index) for index in range(args.layers))])
    (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
