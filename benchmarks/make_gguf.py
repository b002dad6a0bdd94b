#!/usr/bin/env python3
"""Write the llama.cpp twin of an unquantised Llama or DeepSeek-V2-Lite checkpoint, for race.py.

    make_gguf.py MODEL_DIR OUT.gguf [--type Q8_0|Q4_0]

Needs torch, safetensors and gguf. The twin has no tokenizer: it is driven by token ids.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open

Tensors = Iterator[tuple[str, torch.Tensor]]
MLP = ("gate", "up", "down")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.files = {
            name: file for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys()
        }

    def __getitem__(self, module: str) -> torch.Tensor:
        tensor: torch.Tensor = safe_open(self.files[f"{module}.weight"], "pt").get_tensor(f"{module}.weight")
        return tensor


def interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates adjacent pairs; the checkpoint pairs each head's two halves."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def llama_layer(w: Checkpoint, index: int) -> Tensors:
    c, p = w.config, f"model.layers.{index}"
    yield "attn_q", interleave_rotary(w[f"{p}.self_attn.q_proj"], c["num_attention_heads"])
    yield "attn_k", interleave_rotary(w[f"{p}.self_attn.k_proj"], c["num_key_value_heads"])
    yield "attn_v", w[f"{p}.self_attn.v_proj"]
    yield from ((f"ffn_{m}", w[f"{p}.mlp.{m}_proj"]) for m in MLP)


def deepseek_layer(w: Checkpoint, index: int) -> Tensors:
    c, p = w.config, f"model.layers.{index}"
    yield "attn_q", w[f"{p}.self_attn.q_proj"]
    yield "attn_kv_a_mqa", w[f"{p}.self_attn.kv_a_proj_with_mqa"]
    yield "attn_kv_a_norm", w[f"{p}.self_attn.kv_a_layernorm"]
    kv_b = w[f"{p}.self_attn.kv_b_proj"].view(c["num_attention_heads"], -1, c["kv_lora_rank"])
    yield "attn_k_b", kv_b[:, : c["qk_nope_head_dim"]].transpose(1, 2)
    yield "attn_v_b", kv_b[:, c["qk_nope_head_dim"] :]
    if index < c["first_k_dense_replace"]:
        yield from ((f"ffn_{m}", w[f"{p}.mlp.{m}_proj"]) for m in MLP)
        return
    yield "ffn_gate_inp", w[f"{p}.mlp.gate"]
    for m in MLP:
        yield f"ffn_{m}_shexp", w[f"{p}.mlp.shared_experts.{m}_proj"]
        yield f"ffn_{m}_exps", torch.stack([w[f"{p}.mlp.experts.{e}.{m}_proj"] for e in range(c["n_routed_experts"])])


def all_tensors(w: Checkpoint) -> Tensors:
    layer = llama_layer if w.config["model_type"] == "llama" else deepseek_layer
    yield "token_embd", w["model.embed_tokens"]
    yield "output_norm", w["model.norm"]
    if "lm_head.weight" in w.files:
        yield "output", w["lm_head"]
    for i in range(w.config["num_hidden_layers"]):
        yield f"blk.{i}.attn_norm", w[f"model.layers.{i}.input_layernorm"]
        yield f"blk.{i}.ffn_norm", w[f"model.layers.{i}.post_attention_layernorm"]
        yield f"blk.{i}.attn_output", w[f"model.layers.{i}.self_attn.o_proj"]
        yield from ((f"blk.{i}.{name}", tensor) for name, tensor in layer(w, i))


def describe(out: gguf.GGUFWriter, c: dict[str, Any]) -> None:
    out.add_tokenizer_model("none")
    out.add_vocab_size(c["vocab_size"])
    out.add_block_count(c["num_hidden_layers"])
    out.add_context_length(c["max_position_embeddings"])
    out.add_embedding_length(c["hidden_size"])
    out.add_feed_forward_length(c["intermediate_size"])
    out.add_head_count(c["num_attention_heads"])
    out.add_layer_norm_rms_eps(c["rms_norm_eps"])
    out.add_rope_freq_base(float(c["rope_theta"]))
    if c["model_type"] == "llama":
        out.add_head_count_kv(c["num_key_value_heads"])
        out.add_rope_dimension_count(c["hidden_size"] // c["num_attention_heads"])
        return
    out.add_head_count_kv(1)
    out.add_q_lora_rank(0)
    out.add_kv_lora_rank(c["kv_lora_rank"])
    out.add_key_length(c["kv_lora_rank"] + c["qk_rope_head_dim"])
    out.add_value_length(c["kv_lora_rank"])
    out.add_key_length_mla(c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
    out.add_value_length_mla(c["v_head_dim"])
    out.add_rope_dimension_count(c["qk_rope_head_dim"])
    out.add_leading_dense_block_count(c["first_k_dense_replace"])
    out.add_expert_count(c["n_routed_experts"])
    out.add_expert_used_count(c["num_experts_per_tok"])
    out.add_expert_shared_count(c["n_shared_experts"])
    out.add_expert_feed_forward_length(c["moe_intermediate_size"])
    out.add_expert_weights_scale(c["routed_scaling_factor"])
    out.add_expert_weights_norm(c["norm_topk_prob"])
    yarn = c["rope_scaling"]
    out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    out.add_rope_scaling_factor(float(yarn["factor"]))
    out.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
    out.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="Q8_0", choices=["Q8_0", "Q4_0"])
    args = parser.parse_args()

    weights, kind = Checkpoint(args.model), gguf.GGMLQuantizationType[args.type]
    arch = "llama" if weights.config["model_type"] == "llama" else "deepseek2"
    out = gguf.GGUFWriter(args.out, arch, use_temp_file=True)
    describe(out, weights.config)
    for name, tensor in all_tensors(weights):
        values = tensor.float().contiguous().numpy()
        if values.ndim == 1 or name.endswith("ffn_gate_inp"):
            out.add_tensor(f"{name}.weight", values)
            continue
        # The output head stays at 8 bits: llama.cpp's own 4-bit recipes keep it above 4.
        tensor_kind = gguf.GGMLQuantizationType.Q8_0 if name in ("output", "token_embd") else kind
        out.add_tensor(f"{name}.weight", gguf.quantize(values, tensor_kind), raw_dtype=tensor_kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
