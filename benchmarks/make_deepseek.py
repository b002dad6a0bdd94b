#!/usr/bin/env python3
"""Write a random-weight bf16 checkpoint with DeepSeek-V2-Lite's exact shapes, for timing.

    make_deepseek.py OUT [--layers 4]      # 27 layers is the full 31 GB model

Needs torch, safetensors and huggingface_hub. The tokenizer is SmolLM2's, padded to the model's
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
Shapes = Iterator[tuple[str, tuple[int, ...]]]
Tensors = Iterator[tuple[str, torch.Tensor]]


def mlp_shapes(prefix: str, hidden: int, width: int) -> Shapes:
    yield f"{prefix}.gate_proj", (width, hidden)
    yield f"{prefix}.up_proj", (width, hidden)
    yield f"{prefix}.down_proj", (hidden, width)


def layer_shapes(c: dict[str, Any], index: int) -> Shapes:
    p, hidden, heads = f"model.layers.{index}", c["hidden_size"], c["num_attention_heads"]
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    latent, width = c["kv_lora_rank"], c["moe_intermediate_size"]
    yield f"{p}.input_layernorm", (hidden,)
    yield f"{p}.post_attention_layernorm", (hidden,)
    yield f"{p}.self_attn.q_proj", (heads * (nope + rope), hidden)
    yield f"{p}.self_attn.kv_a_proj_with_mqa", (latent + rope, hidden)
    yield f"{p}.self_attn.kv_a_layernorm", (latent,)
    yield f"{p}.self_attn.kv_b_proj", (heads * (nope + value), latent)
    yield f"{p}.self_attn.o_proj", (hidden, heads * value)
    if index < c["first_k_dense_replace"]:
        yield from mlp_shapes(f"{p}.mlp", hidden, c["intermediate_size"])
        return
    yield f"{p}.mlp.gate", (c["n_routed_experts"], hidden)
    yield from mlp_shapes(f"{p}.mlp.shared_experts", hidden, width * c["n_shared_experts"])
    for expert in range(c["n_routed_experts"]):
        yield from mlp_shapes(f"{p}.mlp.experts.{expert}", hidden, width)


def outer_shapes(c: dict[str, Any]) -> Shapes:
    yield "model.embed_tokens", (c["vocab_size"], c["hidden_size"])
    yield "model.norm", (c["hidden_size"],)
    yield "lm_head", (c["vocab_size"], c["hidden_size"])


def random_weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Large embeddings keep each token's state distinct, so routing spreads over all experts.
    std = 3.0 if name.endswith("embed_tokens") else shape[1] ** -0.5
    return torch.empty(shape).normal_(std=std).bfloat16()


def random_weights(shapes: Shapes) -> Tensors:
    return ((f"{name}.weight", random_weight(name, shape)) for name, shape in shapes)


def write_weights(out: Path, files: list[Tensors]) -> None:
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(map(dict, files), 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(tensors, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        print(file, flush=True)
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_tokenizer(out: Path, vocab_size: int) -> None:
    """SmolLM2's, cut or padded to the size."""
    settings = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_text())
    # It would cap requests at SmolLM2's length.
    del settings["model_max_length"]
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
    files = [outer_shapes(config)] + [layer_shapes(config, i) for i in range(args.layers)]
    write_weights(args.out, [random_weights(shapes) for shapes in files])
    (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
