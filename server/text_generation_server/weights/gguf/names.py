"""The names that a GGUF file gives its tensors, and those that the same tensors have in published checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from text_generation_server.checkpoint.gguf.config import BLOCK_TENSOR

# The name of a routed expert's tensor has this in place of the expert's index.
EXPERT = "{expert}"


@dataclass(frozen=True)
class TensorNames:
    """One architecture's names, from GGUF's to the published ones.

    An entry is a layer's name, after which a tensor keeps its suffix, or else a whole tensor's name.
    """

    top_level: Mapping[str, str]
    # What the names in a block start with, before its index.
    layers: str
    in_block: Mapping[str, str]

    def published(self, name: str) -> str | None:
        """Returns None for a tensor that the architecture does not have."""
        if match := BLOCK_TENSOR.fullmatch(name):
            found = _rename(match["name"], self.in_block)
            return found and f"{self.layers}.{match['block']}.{found}"
        return _rename(name, self.top_level)

    def stored(self, name: str) -> str:
        """Undoes `published`, for a message. All the experts of a projection have one name."""
        name = re.sub(r"(?<=\.experts\.)\d+", EXPERT, name)
        if match := re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.+)", name):
            return f"blk.{match[1]}.{_rename(match[2], _inverse(self.in_block)) or match[2]}"
        return _rename(name, _inverse(self.top_level)) or name


def _rename(name: str, names: Mapping[str, str]) -> str | None:
    layer, _, suffix = name.rpartition(".")
    return names.get(name) or (f"{names[layer]}.{suffix}" if layer in names else None)


def _inverse(names: Mapping[str, str]) -> dict[str, str]:
    return {published: stored for stored, published in names.items()}


def _mlp(gguf_suffix: str, prefix: str, gate: str, up: str, down: str) -> dict[str, str]:
    names = {"ffn_gate": gate, "ffn_up": up, "ffn_down": down}
    return {f"{stored}{gguf_suffix}": f"{prefix}.{published}" for stored, published in names.items()}


def _compressor(owner: str, prefix: str) -> dict[str, str]:
    names = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}
    return {f"{owner}_compressor_{stored}": f"{prefix}.compressor.{published}" for stored, published in names.items()}


def _hyper_connection(stored: str, published: str) -> dict[str, str]:
    return {f"{stored}_{part}.weight": f"{published}_{part}" for part in ("fn", "base", "scale")}


_HF_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_V4_PROJECTIONS = "w1", "w3", "w2"

DECODER_NAMES = TensorNames(
    top_level={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layers="model.layers",
    in_block={
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        # No published checkpoint has these two. `layers/mla_up_projection.py` describes them.
        "attn_k_b": "self_attn.k_b_proj",
        "attn_v_b": "self_attn.v_b_proj",
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
        "ffn_gate_inp": "mlp.gate",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **_mlp("", "mlp", *_HF_PROJECTIONS),
        **_mlp("_shexp", "mlp.shared_experts", *_HF_PROJECTIONS),
        **_mlp("_exps", f"mlp.experts.{EXPERT}", *_HF_PROJECTIONS),
        "nextn.eh_proj": "eh_proj",
        "nextn.enorm": "enorm",
        "nextn.hnorm": "hnorm",
        "nextn.embed_tokens": "embed_tokens",
        "nextn.shared_head_norm": "shared_head.norm",
        "nextn.shared_head_head": "shared_head.head",
    },
)
DEEPSEEK_V4_NAMES = TensorNames(
    top_level={
        "token_embd": "embed",
        "output_norm": "norm",
        "output": "head",
        **_hyper_connection("output_hc", "hc_head"),
    },
    layers="layers",
    in_block={
        "attn_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "attn_q_a": "attn.wq_a",
        "attn_q_a_norm": "attn.q_norm",
        "attn_q_b": "attn.wq_b",
        "attn_kv": "attn.wkv",
        "attn_kv_a_norm": "attn.kv_norm",
        "attn_output_a": "attn.wo_a",
        "attn_output_b": "attn.wo_b",
        "attn_sinks.weight": "attn.attn_sink",
        "indexer.attn_q_b": "attn.indexer.wq_b",
        "indexer.proj": "attn.indexer.weights_proj",
        **_compressor("attn", "attn"),
        **_compressor("indexer", "attn.indexer"),
        **_hyper_connection("hc_attn", "hc_attn"),
        **_hyper_connection("hc_ffn", "hc_ffn"),
        "ffn_gate_inp": "ffn.gate",
        "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
        "exp_probs_b.bias": "ffn.gate.bias",
        **_mlp("_shexp", "ffn.shared_experts", *_V4_PROJECTIONS),
        **_mlp("_exps", f"ffn.experts.{EXPERT}", *_V4_PROJECTIONS),
    },
)
