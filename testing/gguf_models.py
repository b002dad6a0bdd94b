"""Tiny GGUF models with random weights, each beside a safetensors twin that holds the same weights in float32.

`write_gguf(folder, "deepseek2", types=["Q4_K", "IQ2_XXS"])` returns both. This file relies on the `gguf` package, so
that it is independent of the code under test. That package lacks only V3.2's and V4's names.
"""

import json
import re
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, MODEL_ARCH, GGMLQuantizationType, GGUFWriter, get_tensor_name_map

import tiny_models
from gguf_blocks import dequantize, random_blocks
from tiny_models import CHAT_TEMPLATE, SPECIAL_TOKENS, read_tensors, write_tensors

# Most inputs are whole blocks of 256, so any type fits. Two or three shards cut through those blocks.
_SIZES = {"hidden_size": 256, "num_hidden_layers": 2}
_LLAMA = _SIZES | {"intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
_MOE = {"moe_intermediate_size": 256, "n_routed_experts": 4, "num_experts_per_tok": 2}
# GGUF does not store `mscale`, which must therefore equal `mscale_all_dim`.
_DEEPSEEK = _SIZES | _MOE | {"intermediate_size": 256, "q_lora_rank": 256, "kv_lora_rank": 256}
_DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64, "n_group": 2, "topk_group": 1}
_DEEPSEEK |= {"rope_scaling": tiny_models.DEEPSEEK["rope_scaling"] | {"mscale": 0.7}}
_V4 = _MOE | {"hidden_size": 256, "num_hidden_layers": 3, "compress_ratios": [4, 0, 128, 0], "index_head_dim": 32}
_V4 |= {"head_dim": 128, "qk_rope_head_dim": 16, "num_nextn_predict_layers": 0}
# The writer of each architecture's safetensors, and its settings.
ARCHITECTURES = {
    "llama": (tiny_models.write_llama, _LLAMA),
    "qwen2": (tiny_models.write_llama, _LLAMA | {"model_type": "qwen2"}),
    "qwen3": (tiny_models.write_llama, _LLAMA | {"model_type": "qwen3", "head_dim": 64}),
    "qwen3moe": (tiny_models.write_llama, _LLAMA | tiny_models.QWEN3_MOE | {"moe_intermediate_size": 256}),
    "deepseek2": (tiny_models.write_deepseek, _DEEPSEEK),
    "deepseek32": (tiny_models.write_deepseek_v32, _DEEPSEEK | {"index_head_dim": 32}),
    "deepseek4": (tiny_models.write_deepseek_v4, _V4),
}

F8_E4M3 = 43
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "hash_layer_count": "num_hash_layers",
}
_ROPE_KEYS = {
    "type": "type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
# The names within a layer that the `gguf` package's table lacks. The first rule that matches applies.
_DECODER_RULES = {
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"self_attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"self_attn\.indexer\.wk": "indexer.attn_k",
    r"self_attn\.indexer\.k_norm": "indexer.k_norm",
    r"self_attn\.indexer\.weights_proj": "indexer.proj",
    r"(eh_proj|enorm|hnorm|embed_tokens)": r"nextn.\1",
    r"shared_head\.": "nextn.shared_head_",
}
# These are all applied, in order.
_V4_RULES = {
    r"^layers": "blk",
    r"^embed": "token_embd",
    r"^norm": "output_norm",
    r"^head": "output",
    r"^hc_head": "output_hc",
    r"(_fn|_base|_scale|ape|sink|tid2eid)$": r"\1.weight",
    r"(?:attn\.)?(attn|indexer)\.compressor\.w?": r"\1_compressor_",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"attn\.q_norm": "attn_q_a_norm",
    r"attn\.kv_norm": "attn_kv_a_norm",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.wo": "attn_output",
    r"attn\.w": "attn_",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate": "ffn_gate_inp",
    r"\.w1": ".gate",
    r"\.w2": ".down",
    r"\.w3": ".up",
    r"ffn\.shared_experts\.(\w+)": r"ffn_\1_shexp",
    r"ffn\.experts\.(\w+)": r"ffn_\1_exps",
}


class TinyGguf(NamedTuple):
    # The file, or the first part of a split.
    path: Path
    twin: Path


class StoredTensor(NamedTuple):
    type: str
    # A quantised type's last axis is a row's bytes.
    data: np.ndarray


def write_gguf(folder, architecture="llama", types="Q8_0", *, parts=1, metadata=None, edit=None, **options):
    """Writes `folder`/gguf/tiny.gguf, or a split of that many `parts`, and the twin `folder`/twin.

    Matrices take the `types` in turn, and fall back to Q8_0 or F16 if their rows are not whole blocks. `metadata`
    overrides keys, given with their prefix, and None removes one. `edit` may change the dict of `StoredTensor`s.
    `options` are `_Converter`'s, and the rest override config.json.
    """
    converter_options = {name: options.pop(name) for name in ("form", "fuse", "quantize_all") if name in options}
    write_twin, settings = ARCHITECTURES[architecture]
    twin = write_twin(Path(folder) / "twin", **settings | options)
    config = json.loads((twin / "config.json").read_text())
    converter = _Converter(architecture, config, [types] if isinstance(types, str) else types, **converter_options)
    weights = {name: x.float() if x.is_floating_point() else x for name, x in read_tensors(twin).items()}
    tensors = converter.convert(weights)
    write_tensors(twin, weights)
    if edit:
        edit(tensors)

    keys = {f"{architecture}.{key}": value for key, value in converter.keys().items()}
    keys |= _tokenizer_keys(twin, config["vocab_size"]) | (metadata or {})
    return TinyGguf(write_files(Path(folder) / "gguf" / "tiny.gguf", architecture, keys, tensors, parts), twin)


def write_files(path, architecture, keys, tensors, parts=1):
    """Writes the keys that are not None, and the `StoredTensor`s. Returns the file, or the first part of a split."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(path, architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, (type_name, data) in tensors.items():
        if type_name == "F8_E4M3":
            # The package does not know this type, and checks it only against an array of unsigned bytes.
            writer.add_tensor(name, data.view(np.int8), raw_dtype=F8_E4M3)
        else:
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


class _Converter:
    """Does what llama.cpp's converter does, but draws random blocks and changes the source's weights to match.

    `form` is MLA's: "new", "old" or "ik". `fuse` joins the experts' gate and up, and Q, K and V. `quantize_all` also
    quantises the routers, tables and vectors.
    """

    def __init__(self, architecture, config, types, form="new", fuse=False, quantize_all=False):
        self._architecture = architecture
        self._config = config
        self._types = cycle(types)
        self._form = form
        self._fuse = fuse
        self._quantize_all = quantize_all
        self._num_blocks = config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)
        table = MODEL_ARCH.DEEPSEEK2 if architecture.startswith("deepseek") else MODEL_ARCH.QWEN3MOE
        self._name_maps = [get_tensor_name_map(arch, self._num_blocks) for arch in (table, MODEL_ARCH.LLAMA)]
        self._tensors = {}

    def keys(self):
        config = self._config
        keys = {key: config.get(name) for key, name in _KEYS.items()}
        keys["block_count"] = self._num_blocks
        keys["expert_count"] = config.get("n_routed_experts", config.get("num_experts"))
        keys["expert_gating_func"] = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}.get(config.get("scoring_func"))
        if "swiglu_limit" in config:
            keys["swiglu_clamp_exp"] = [config["swiglu_limit"]] * self._num_blocks
        rope = config.get("rope_scaling") or {}
        if rope.get("type") in ("linear", "yarn"):
            keys |= {f"rope.scaling.{key}": rope.get(name) for key, name in _ROPE_KEYS.items()}
        if "mscale_all_dim" in rope:
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
        if "kv_lora_rank" in config:
            suffix = "_mla" if self._form == "new" else ""
            keys["attention.key_length"] = config["kv_lora_rank"] + config["qk_rope_head_dim"]
            keys["attention.value_length"] = config["kv_lora_rank"]
            keys["attention.head_count_kv"] = 1 if self._form == "new" else config["num_attention_heads"]
            keys[f"attention.key_length{suffix}"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
            keys[f"attention.value_length{suffix}"] = config["v_head_dim"]
        return keys

    def convert(self, weights):
        """Returns the `StoredTensor`s by name, and overwrites the values in `weights` with theirs."""
        # Each GGUF tensor is a list of views of the weights, which are its rows from top to bottom.
        stored = {}
        for name in sorted(weights, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(4), name)):
            stored.setdefault(self._gguf_name(name), []).append(weights[name])
        for name, views in stored.items():
            if self._architecture == "llama" and re.search(r"attn_[qk]\.", name):
                # Within a head, the halves are interleaved.
                views[0] = views[0].unflatten(0, (-1, 2, self._config["head_dim"] // 2)).transpose(1, 2)
        for name in list(stored):
            if self._fuse and "ffn_gate_exps" in name:
                pairs = zip(stored.pop(name), stored.pop(name.replace("gate", "up")), strict=True)
                stored[name.replace("gate", "gate_up")] = [view for pair in pairs for view in pair]
            elif self._fuse and "attn_v." in name:
                parts = [stored.pop(name.replace("attn_v", f"attn_{part}")) for part in "qkv"]
                stored[name.replace("attn_v", "attn_qkv")] = [view for (view,) in parts]

        num_experts = self._config.get("n_routed_experts", self._config.get("num_experts"))
        for name, views in stored.items():
            if "attn_kv_b" in name:
                self._add_kv_b(name, views[0])
            elif "_exps" in name:
                self._add(name, views, (num_experts, -1, views[0].shape[-1]))
            else:
                is_vector = name.endswith("bias") or views[0].dim() == 1
                self._add(name, views, (-1,) if is_vector else (-1, views[0].shape[-1]))
        if (self._config.get("rope_scaling") or {}).get("rope_type") == "llama3":
            self._tensors["rope_freqs.weight"] = StoredTensor("F32", _llama3_divisors(self._config))
        return self._tensors

    def _gguf_name(self, name):
        name = re.sub(r"experts\.\d+", "experts", name)
        if self._architecture == "deepseek4":
            for pattern, replacement in _V4_RULES.items():
                name = re.sub(pattern, replacement, name)
            return name
        for pattern, replacement in _DECODER_RULES.items():
            if match := re.match(rf"model\.layers\.(\d+)\.(?={pattern})", name):
                return f"blk.{match[1]}." + re.sub(pattern, replacement, name[match.end() :], count=1)
        return next(filter(None, (names.get_name(name, [".weight", ".bias"]) for names in self._name_maps)))

    def _add_kv_b(self, name, kv_b):
        config = self._config
        if self._form != "new":
            self._add(name, [kv_b], kv_b.shape)
        if self._form != "old":
            # Beside `attn_kv_b`, these get other values, so that it shows if they are used.
            heads = (kv_b if self._form == "new" else -kv_b).unflatten(0, (config["num_attention_heads"], -1))
            k_b, v_b = heads.split([config["qk_nope_head_dim"], config["v_head_dim"]], dim=1)
            for part, view in (("k_b", k_b.mT), ("v_b", v_b)):
                shape = view.shape if self._form == "new" else (-1, view.shape[-1])
                self._add(name.replace("kv_b", part), [view], shape)

    def _add(self, name, views, shape):
        values = torch.cat([view.flatten() for view in views]).view(shape)
        type_name = self._choose_type(name, values)
        data, values = _encode(type_name, values, seed=len(self._tensors))
        self._tensors[name] = StoredTensor(type_name, data)
        if type_name in ("NVFP4", "F8_E4M3"):
            scales = torch.linspace(0.7, 1.3, len(values) if "_exps" in name else 1)
            values = (values.view(len(scales), -1) * scales[:, None]).view(values.shape)
            for suffix in ("scale", "input_scale"):
                self._tensors[name.replace("weight", suffix)] = StoredTensor("F32", scales.numpy())
        for view, part in zip(views, values.flatten().split([view.numel() for view in views]), strict=True):
            view.copy_(part.view(view.shape))

    def _choose_type(self, name, values):
        if not values.is_floating_point():
            return "I32"
        is_table = values.dim() == 1 or re.search(r"_(ape|fn)\.", name)
        if (is_table or "ffn_gate_inp" in name) and not self._quantize_all:
            return "F32"
        wanted = next(self._types)
        # Only a linear layer can have a scale beside it.
        if is_table and wanted in ("NVFP4", "F8_E4M3"):
            wanted = "Q8_0"
        return next(type_name for type_name in (wanted, "Q8_0", "F16") if values.shape[-1] % _block(type_name) == 0)


def _block(type_name):
    return 1 if type_name == "F8_E4M3" else GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]


def _encode(type_name, values, seed):
    """Returns the data of a tensor that is like `values`, and the values that it holds."""
    if type_name in ("F32", "F16", "I32"):
        rounded = values.to({"F32": torch.float32, "F16": torch.float16, "I32": torch.int32}[type_name])
        return rounded.numpy(), rounded.to(values.dtype)
    if type_name in ("BF16", "F8_E4M3"):
        rounded = values.to(torch.bfloat16 if type_name == "BF16" else torch.float8_e4m3fn)
        return rounded.view(torch.uint8).numpy(), rounded.float()
    data = random_blocks(type_name, tuple(values.shape), seed, std=values.square().mean().sqrt().item())
    return data, torch.from_numpy(dequantize(type_name, data))


def _llama3_divisors(config):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**json.loads(json.dumps(config))), "cpu")
    plain = config["rope_theta"] ** -(torch.arange(0, config["head_dim"], 2) / config["head_dim"])
    return (plain / scaled).numpy()


def _tokenizer_keys(twin, vocab_size):
    """Describes the twin's tokenizer. A file needs a merge, so it gets one of two bytes that no UTF-8 text has."""
    vocabulary = json.loads((twin / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [*sorted(vocabulary, key=vocabulary.get), "þÿ"]
    token_types = [3 if token in SPECIAL_TOKENS else 1 for token in tokens] + [5] * (vocab_size - len(tokens))
    tokens += [f"[PAD{index}]" for index in range(len(tokens), vocab_size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": token_types,
        "tokenizer.ggml.merges": ["þ ÿ"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
