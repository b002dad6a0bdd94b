#!/usr/bin/env python3
"""Convert an unquantised Llama or DeepSeek-V2-Lite checkpoint to GGUF, for race.py.

    make_gguf.py MODEL_DIR OUT.gguf [--type Q8_0|Q4_0|Q4_K_M|Q2_K|IQ2_XXS]

The last three are llama.cpp's own recipes, and need llama-cpp-python. They start from Q8_0 and from an importance
matrix of ones, so use the file for timing and never for quality. The tokenizer is taken to be SmolLM2's.
"""

import argparse
import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open

Tensors = Iterator[tuple[str, torch.Tensor]]
MLP_PROJECTIONS = ("gate", "up", "down")
# The `gguf` package can quantise to these types.
PLAIN_TYPES = ("Q8_0", "Q4_0")
# These mix several types, by llama.cpp's rules.
RECIPES = ("Q4_K_M", "Q2_K", "IQ2_XXS")


class Checkpoint:
    """A safetensors checkpoint, which reads a module's weight when it is indexed by the module's name."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.files = {
            name: file for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys()
        }

    def __getitem__(self, module: str) -> torch.Tensor:
        tensor: torch.Tensor = safe_open(self.files[f"{module}.weight"], "pt").get_tensor(f"{module}.weight")
        return tensor


def interleave_rope(weight: torch.Tensor, num_heads: int) -> torch.Tensor:
    """Reorders each head's rows from the checkpoint's RoPE layout, halves, to llama.cpp's, interleaved."""
    return weight.view(num_heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def dense_mlp(weights: Checkpoint, prefix: str) -> Tensors:
    for projection in MLP_PROJECTIONS:
        yield f"ffn_{projection}", weights[f"{prefix}.mlp.{projection}_proj"]


def llama_layer(weights: Checkpoint, index: int) -> Tensors:
    config = weights.config
    prefix = f"model.layers.{index}"
    yield "attn_q", interleave_rope(weights[f"{prefix}.self_attn.q_proj"], config["num_attention_heads"])
    yield "attn_k", interleave_rope(weights[f"{prefix}.self_attn.k_proj"], config["num_key_value_heads"])
    yield "attn_v", weights[f"{prefix}.self_attn.v_proj"]
    yield from dense_mlp(weights, prefix)


def deepseek_layer(weights: Checkpoint, index: int) -> Tensors:
    config = weights.config
    prefix = f"model.layers.{index}"
    yield "attn_q", weights[f"{prefix}.self_attn.q_proj"]
    yield "attn_kv_a_mqa", weights[f"{prefix}.self_attn.kv_a_proj_with_mqa"]
    yield "attn_kv_a_norm", weights[f"{prefix}.self_attn.kv_a_layernorm"]
    # llama.cpp runs MLA in its absorbed form, for which it takes the key and value parts of kv_b_proj apart.
    kv_b = weights[f"{prefix}.self_attn.kv_b_proj"].view(config["num_attention_heads"], -1, config["kv_lora_rank"])
    yield "attn_k_b", kv_b[:, : config["qk_nope_head_dim"]].transpose(1, 2)
    yield "attn_v_b", kv_b[:, config["qk_nope_head_dim"] :]
    if index < config["first_k_dense_replace"]:
        yield from dense_mlp(weights, prefix)
        return
    yield "ffn_gate_inp", weights[f"{prefix}.mlp.gate"]
    for projection in MLP_PROJECTIONS:
        yield f"ffn_{projection}_shexp", weights[f"{prefix}.mlp.shared_experts.{projection}_proj"]
        names = [f"{prefix}.mlp.experts.{expert}.{projection}_proj" for expert in range(config["n_routed_experts"])]
        yield f"ffn_{projection}_exps", torch.stack([weights[name] for name in names])


def all_tensors(weights: Checkpoint) -> Tensors:
    """Yields every weight of the checkpoint under its GGUF name."""
    layer = llama_layer if weights.config["model_type"] == "llama" else deepseek_layer
    yield "token_embd", weights["model.embed_tokens"]
    yield "output_norm", weights["model.norm"]
    if "lm_head.weight" in weights.files:
        yield "output", weights["lm_head"]
    for index in range(weights.config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        yield f"blk.{index}.attn_norm", weights[f"{prefix}.input_layernorm"]
        yield f"blk.{index}.ffn_norm", weights[f"{prefix}.post_attention_layernorm"]
        yield f"blk.{index}.attn_output", weights[f"{prefix}.self_attn.o_proj"]
        for name, tensor in layer(weights, index):
            yield f"blk.{index}.{name}", tensor


def write_metadata(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_vocab_size(config["vocab_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(float(config["rope_theta"]))
    if config["model_type"] == "llama":
        out.add_head_count_kv(config["num_key_value_heads"])
        out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
        return
    out.add_head_count_kv(1)
    out.add_q_lora_rank(0)
    out.add_kv_lora_rank(config["kv_lora_rank"])
    out.add_key_length(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    out.add_value_length(config["kv_lora_rank"])
    out.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    out.add_value_length_mla(config["v_head_dim"])
    out.add_rope_dimension_count(config["qk_rope_head_dim"])
    out.add_leading_dense_block_count(config["first_k_dense_replace"])
    out.add_expert_count(config["n_routed_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_expert_shared_count(config["n_shared_experts"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])
    out.add_expert_weights_scale(config["routed_scaling_factor"])
    out.add_expert_weights_norm(config["norm_topk_prob"])
    yarn = config["rope_scaling"]
    out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    out.add_rope_scaling_factor(float(yarn["factor"]))
    out.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
    out.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])


def write_tokenizer(out: gguf.GGUFWriter, model: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)


def convert(model: Path, file: Path, quant_type: gguf.GGMLQuantizationType) -> None:
    weights = Checkpoint(model)
    arch = "llama" if weights.config["model_type"] == "llama" else "deepseek2"
    out = gguf.GGUFWriter(file, arch, use_temp_file=True)
    write_metadata(out, weights.config)
    write_tokenizer(out, model, weights.config)
    for name, tensor in all_tensors(weights):
        values = tensor.float().contiguous().numpy()
        if values.ndim == 1 or name.endswith("ffn_gate_inp"):
            out.add_tensor(f"{name}.weight", values)
            continue
        # The output head stays at 8 bits: llama.cpp's own 4-bit recipes keep it above 4.
        tensor_type = gguf.GGMLQuantizationType.Q8_0 if name in ("output", "token_embd") else quant_type
        out.add_tensor(f"{name}.weight", gguf.quantize(values, tensor_type), raw_dtype=tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def requantize(source: Path, file: Path, recipe: str) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    params.allow_requantize = True
    if recipe.startswith("IQ"):
        # An importance matrix has a value for each input of each expert, and its list ends with a null entry.
        tensors = gguf.GGUFReader(source).tensors
        sizes = {tensor.name: tensor.n_elements // int(tensor.shape[1]) for tensor in tensors if len(tensor.shape) > 1}
        ones = np.ones(max(sizes.values()), np.float32).ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        entries = [(name.encode(), ones, size) for name, size in sizes.items()]
        params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), params):
        raise SystemExit(f"llama.cpp could not make {recipe}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="Q8_0", choices=[*PLAIN_TYPES, *RECIPES])
    args = parser.parse_args()

    if args.type in PLAIN_TYPES:
        convert(args.model, args.out, gguf.GGMLQuantizationType[args.type])
        return
    with TemporaryDirectory(dir=args.out.parent) as folder:
        source = Path(folder) / "Q8_0.gguf"
        convert(args.model, source, gguf.GGMLQuantizationType.Q8_0)
        requantize(source, args.out, args.type)


if __name__ == "__main__":
    main()
