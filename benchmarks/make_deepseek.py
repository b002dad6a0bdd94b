#!/usr/bin/env python3
"""Write a random-weight bf16 checkpoint with DeepSeek-V2-Lite's exact shapes, for timing.

    make_deepseek.py OUT [--layers 4]      # 27 layers is the full 31 GB model

This needs torch, safetensors and huggingface_hub. The tokenizer is SmolLM2's, padded to the model's
vocabulary. The text it generates is noise: use it for speed and memory, never for quality.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

V2_LITE: dict[str, Any] = {
    "model_type": "deepseek_v2",
    "torch_dtype": "bfloat16",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-06,
    "rope_theta": 10000,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 40,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
        "type": "yarn",
    },
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Both are (name, value) pairs. They are lazy, so that only one file's weights are in memory at a time.
Shapes = Iterator[tuple[str, tuple[int, ...]]]
Tensors = Iterator[tuple[str, torch.Tensor]]


def mlp_shapes(prefix: str, hidden_size: int, intermediate_size: int) -> Shapes:
    yield f"{prefix}.gate_proj", (intermediate_size, hidden_size)
    yield f"{prefix}.up_proj", (intermediate_size, hidden_size)
    yield f"{prefix}.down_proj", (hidden_size, intermediate_size)


def mla_shapes(config: dict[str, Any], prefix: str) -> Shapes:
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    kv_lora_rank = config["kv_lora_rank"]
    yield f"{prefix}.q_proj", (num_heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]), hidden_size)
    yield f"{prefix}.kv_a_proj_with_mqa", (kv_lora_rank + config["qk_rope_head_dim"], hidden_size)
    yield f"{prefix}.kv_a_layernorm", (kv_lora_rank,)
    yield f"{prefix}.kv_b_proj", (num_heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), kv_lora_rank)
    yield f"{prefix}.o_proj", (hidden_size, num_heads * config["v_head_dim"])


def layer_shapes(config: dict[str, Any], index: int) -> Shapes:
    prefix = f"model.layers.{index}"
    hidden_size = config["hidden_size"]
    yield f"{prefix}.input_layernorm", (hidden_size,)
    yield f"{prefix}.post_attention_layernorm", (hidden_size,)
    yield from mla_shapes(config, f"{prefix}.self_attn")
    if index < config["first_k_dense_replace"]:
        yield from mlp_shapes(f"{prefix}.mlp", hidden_size, config["intermediate_size"])
        return
    intermediate_size = config["moe_intermediate_size"]
    yield f"{prefix}.mlp.gate", (config["n_routed_experts"], hidden_size)
    yield from mlp_shapes(f"{prefix}.mlp.shared_experts", hidden_size, intermediate_size * config["n_shared_experts"])
    for expert in range(config["n_routed_experts"]):
        yield from mlp_shapes(f"{prefix}.mlp.experts.{expert}", hidden_size, intermediate_size)


def embedding_and_head_shapes(config: dict[str, Any]) -> Shapes:
    yield "model.embed_tokens", (config["vocab_size"], config["hidden_size"])
    yield "model.norm", (config["hidden_size"],)
    yield "lm_head", (config["vocab_size"], config["hidden_size"])


def random_weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Large embeddings keep each token's state distinct, so routing spreads over all experts.
    std = 3.0 if name.endswith("embed_tokens") else shape[1] ** -0.5
    return torch.empty(shape).normal_(std=std).bfloat16()


def random_weights(shapes: Shapes) -> Tensors:
    return ((f"{name}.weight", random_weight(name, shape)) for name, shape in shapes)


def write_weights(out: Path, files: list[Tensors]) -> None:
    """Writes a safetensors file for each entry of `files`, and their index."""
    weight_map: dict[str, str] = {}
    for number, lazy_tensors in enumerate(files, 1):
        tensors = dict(lazy_tensors)
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(tensors, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        print(file, flush=True)
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_tokenizer(out: Path, vocab_size: int) -> None:
    """Writes SmolLM2's tokenizer, with its vocabulary cut or padded to `vocab_size`."""
    settings = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_text())
    (out / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    vocab = {token: i for token, i in tokenizer["model"]["vocab"].items() if i < vocab_size}
    vocab.update({f"Ġpad{i}x": i for i in range(len(vocab), vocab_size)})
    merges = [merge for merge in tokenizer["model"]["merges"] if merge.replace(" ", "") in vocab]
    tokenizer["model"] |= {"vocab": vocab, "merges": merges}
    (out / "tokenizer.json").write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()

    config = V2_LITE | {"num_hidden_layers": args.layers, "bos_token_id": 1, "eos_token_id": 2}
    args.out.mkdir(parents=True, exist_ok=True)
    write_tokenizer(args.out, config["vocab_size"])
    torch.manual_seed(0)
    files = [embedding_and_head_shapes(config)] + [layer_shapes(config, i) for i in range(args.layers)]
    write_weights(args.out, [random_weights(shapes) for shapes in files])
    (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
