"""Tiny checkpoints with random weights, under the tensor names and config keys of the published models.

Each `write_*` function takes a folder and overrides for config.json. The same arguments always give the same files.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# No setting has a trivial value that could hide a bug, and no size is a whole number of FP8 blocks.
COMMON = {
    "vocab_size": 301,
    "hidden_size": 168,
    "intermediate_size": 288,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
}
LLAMA = COMMON | {"model_type": "llama", "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 40}
DEEPSEEK = COMMON | {
    "model_type": "deepseek_v2",
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 160,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 72,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 2.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 6.0,
        "beta_slow": 1.5,
        "mscale": 1.2,
        "mscale_all_dim": 0.7,
    },
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 72,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
}
V3_ROUTING = {"model_type": "deepseek_v3", "topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
# With fewer indexer heads, ReLU leaves scores tied at zero, and transformers' top-k breaks ties in no fixed way.
INDEXER = {"index_n_heads": 64, "index_head_dim": 80}
V32 = V3_ROUTING | INDEXER | {"model_type": "deepseek_v32", "index_topk": 40}
V4 = (
    {name: value for name, value in COMMON.items() if name != "intermediate_size"}
    | INDEXER
    | {
        "model_type": "deepseek_v4",
        "hidden_size": 160,
        "num_hidden_layers": 4,
        "num_nextn_predict_layers": 1,
        "compress_ratios": [4, 0, 128, 4, 0],
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "head_dim": 96,
        "qk_rope_head_dim": 24,
        "q_lora_rank": 64,
        "o_groups": 3,
        "o_lora_rank": 32,
        "sliding_window": 37,
        "index_topk": 9,
        "hc_mult": 4,
        "hc_eps": 1e-3,
        "hc_sinkhorn_iters": 3,
        "num_hash_layers": 1,
        "moe_intermediate_size": 96,
        "n_routed_experts": 6,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 1.2,
        "compress_rope_theta": 40000.0,
        "rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "beta_fast": 6.0},
    }
)


def write_llama(folder, **overrides):
    config = LLAMA | overrides
    return _write_decoder(Path(folder), config, _llama_layer)


def write_deepseek(folder, **overrides):
    config = DEEPSEEK | overrides
    return _write_decoder(Path(folder), config, _deepseek_layer)


def write_deepseek_v32(folder, **overrides):
    return write_deepseek(folder, **V32 | overrides)


def write_accurate_mtp(folder, **overrides):
    """Writes a one-layer DeepSeek-V3 whose MTP layer proposes mostly correct draft tokens.

    A random MTP layer would nearly always be wrong. This one is a near copy of the model, so it computes about what
    the model would without the first token.
    """
    layers = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1, "first_k_dense_replace": 0}
    tensors = read_tensors(write_deepseek(folder, **V3_ROUTING | layers | overrides))
    tensors |= {name.replace("layers.0.", "layers.1."): x for name, x in tensors.items() if "layers.0." in name}

    # Every embedding gets the same RMS, so that a linear map can undo `enorm`.
    rms = 0.3
    embedding = tensors["model.embed_tokens.weight"]
    embedding *= rms / embedding.square().mean(1, keepdim=True).sqrt()
    # `eh_proj` restores the embedding, which is the first half of its input, and adds a little of the hidden state.
    eh_proj = tensors["model.layers.1.eh_proj.weight"]
    hidden_size = len(eh_proj)
    eh_proj *= 0.02
    eh_proj[:, :hidden_size] += (rms / tensors["model.layers.1.enorm.weight"]).diag()
    tensors["model.layers.1.shared_head.norm.weight"].lerp_(tensors["model.norm.weight"], 0.9)
    write_tensors(folder, tensors)
    return folder


def write_deepseek_v4(folder, **overrides):
    config = V4 | overrides
    hidden_size = config["hidden_size"]
    num_layers = config["num_hidden_layers"]
    shapes = _linear("embed", config["vocab_size"], hidden_size)
    shapes |= _linear("head", config["vocab_size"], hidden_size)
    shapes["norm.weight"] = (hidden_size,)
    shapes |= _hyper_connection("hc_head", config, num_logits=config["hc_mult"], num_scales=1)
    for index in range(num_layers + config["num_nextn_predict_layers"]):
        prefix = f"layers.{index}" if index < num_layers else f"mtp.{index - num_layers}"
        shapes |= {f"{prefix}.{name}": shape for name, shape in _v4_layer(config, index).items()}
    return _write_folder(Path(folder), config, shapes)


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write_tensors(folder, tensors):
    """Replaces a checkpoint's weights. They go in two files with an index, as a large model's do on the Hub."""
    # safetensors refuses tensors that share memory.
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _write_decoder(folder, config, layer_shapes):
    """Writes a model with transformers' tensor names. `layer_shapes(config, index)` gives a layer's shapes by name."""
    hidden_size = config["hidden_size"]
    num_layers = config["num_hidden_layers"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden_size), "model.norm.weight": (hidden_size,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden_size)
    for index in range(num_layers + config.get("num_nextn_predict_layers", 0)):
        layer = {"input_layernorm.weight": (hidden_size,), "post_attention_layernorm.weight": (hidden_size,)}
        layer |= layer_shapes(config, index)
        if index >= num_layers:
            layer |= _mtp(config)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return _write_folder(folder, config, shapes)


def _write_folder(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    random = torch.Generator().manual_seed(0)
    write_tensors(folder, {name: _random_tensor(name, shape, config, random) for name, shape in shapes.items()})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": 0, "eos_token_id": 1}))
    _write_tokenizer(folder, config["max_position_embeddings"])
    return folder


def _random_tensor(name, shape, config, random):
    if name.endswith("tid2eid"):
        # This is V4's hash-routing table, which lists distinct experts for each token id.
        vocab_size, top_k = shape
        return torch.rand(vocab_size, config["n_routed_experts"], generator=random).topk(top_k).indices
    noise = torch.randn(shape, generator=random)
    if name.endswith(("_base", "_scale", "attn_sink", "ape")):
        return noise
    if name.endswith("e_score_correction_bias"):
        # Negative biases catch a router that masks experts with a score of 0, since it would then choose them.
        return 0.2 * noise - 1
    if len(shape) == 1:
        # A norm's weights are near 1, and biases are near 0.
        mean = 1 if name.endswith("weight") else 0
        return (0.2 * noise + mean).bfloat16()
    # Larger embeddings and output heads give peaked logits, which keep greedy choices clear of ties.
    scale = 2 if "embed" in name or "head.weight" in name else 1
    return (noise * scale / shape[1] ** 0.5).bfloat16()


# The functions below return the shapes of one part of a model, by tensor name. The random weights are drawn in the
# order of those entries, so reordering them changes every checkpoint.


def _linear(name, num_outputs, num_inputs, bias=False):
    shapes = {f"{name}.weight": (num_outputs, num_inputs)}
    if bias:
        shapes[f"{name}.bias"] = (num_outputs,)
    return shapes


def _mlp(name, hidden_size, intermediate_size, bias=False):
    return (
        _linear(f"{name}.gate_proj", intermediate_size, hidden_size, bias)
        | _linear(f"{name}.up_proj", intermediate_size, hidden_size, bias)
        | _linear(f"{name}.down_proj", hidden_size, intermediate_size, bias)
    )


def _experts(num_experts, hidden_size, intermediate_size):
    shapes = _linear("mlp.gate", num_experts, hidden_size)
    for expert in range(num_experts):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden_size, intermediate_size)
    return shapes


def _llama_layer(config, index):
    hidden_size = config["hidden_size"]
    model_type = config["model_type"]
    q_size = config["num_attention_heads"] * config["head_dim"]
    kv_size = config["num_key_value_heads"] * config["head_dim"]
    output_bias = config.get("attention_bias")
    qkv_bias = output_bias or model_type == "qwen2"
    shapes = (
        _linear("self_attn.q_proj", q_size, hidden_size, qkv_bias)
        | _linear("self_attn.k_proj", kv_size, hidden_size, qkv_bias)
        | _linear("self_attn.v_proj", kv_size, hidden_size, qkv_bias)
        | _linear("self_attn.o_proj", hidden_size, q_size, output_bias)
    )
    if model_type.startswith("qwen3"):
        shapes["self_attn.q_norm.weight"] = (config["head_dim"],)
        shapes["self_attn.k_norm.weight"] = (config["head_dim"],)

    is_moe = (
        model_type == "qwen3_moe"
        and index not in config.get("mlp_only_layers", [])
        and (index + 1) % config["decoder_sparse_step"] == 0
    )
    if is_moe:
        return shapes | _experts(config["num_experts"], hidden_size, config["moe_intermediate_size"])
    return shapes | _mlp("mlp", hidden_size, config["intermediate_size"], config.get("mlp_bias"))


def _deepseek_layer(config, index):
    hidden_size = config["hidden_size"]
    shapes = _mla(config)
    if "index_topk" in config:
        index_head_dim = config["index_head_dim"]
        shapes |= _indexer("self_attn.indexer", config)
        shapes |= _linear("self_attn.indexer.wk", index_head_dim, hidden_size)
        shapes |= {f"self_attn.indexer.k_norm.{name}": (index_head_dim,) for name in ("weight", "bias")}

    is_moe = index >= config["first_k_dense_replace"] and index % config.get("moe_layer_freq", 1) == 0
    if not is_moe:
        return shapes | _mlp("mlp", hidden_size, config["intermediate_size"])
    num_experts = config["n_routed_experts"]
    intermediate_size = config["moe_intermediate_size"]
    shapes |= _experts(num_experts, hidden_size, intermediate_size)
    if config["topk_method"] == "noaux_tc":
        shapes["mlp.gate.e_score_correction_bias"] = (num_experts,)
    if config["n_shared_experts"]:
        shapes |= _mlp("mlp.shared_experts", hidden_size, intermediate_size * config["n_shared_experts"])
    return shapes


def _mla(config):
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    q_lora_rank = config["q_lora_rank"]
    kv_lora_rank = config["kv_lora_rank"]
    q_size = num_heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    kv_size = num_heads * (config["qk_nope_head_dim"] + config["v_head_dim"])
    bias = config.get("attention_bias")

    shapes = _linear("self_attn.q_b_proj" if q_lora_rank else "self_attn.q_proj", q_size, q_lora_rank or hidden_size)
    shapes |= _linear("self_attn.kv_a_proj_with_mqa", kv_lora_rank + config["qk_rope_head_dim"], hidden_size, bias)
    shapes["self_attn.kv_a_layernorm.weight"] = (kv_lora_rank,)
    shapes |= _linear("self_attn.kv_b_proj", kv_size, kv_lora_rank)
    shapes |= _linear("self_attn.o_proj", hidden_size, num_heads * config["v_head_dim"], bias)
    if q_lora_rank:
        shapes |= _linear("self_attn.q_a_proj", q_lora_rank, hidden_size, bias)
        shapes["self_attn.q_a_layernorm.weight"] = (q_lora_rank,)
    return shapes


def _mtp(config):
    hidden_size = config["hidden_size"]
    shapes = {f"{name}.weight": (hidden_size,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {f"{name}.weight": (config["vocab_size"], hidden_size) for name in ("embed_tokens", "shared_head.head")}
    return shapes | _linear("eh_proj", hidden_size, 2 * hidden_size)


def _indexer(name, config):
    num_heads = config["index_n_heads"]
    queries = _linear(f"{name}.wq_b", num_heads * config["index_head_dim"], config["q_lora_rank"])
    return queries | _linear(f"{name}.weights_proj", num_heads, config["hidden_size"])


def _hyper_connection(name, config, num_logits, num_scales):
    num_inputs = config["hc_mult"] * config["hidden_size"]
    return {f"{name}_fn": (num_logits, num_inputs), f"{name}_base": (num_logits,), f"{name}_scale": (num_scales,)}


def _compressor(name, hidden_size, head_dim, ratio):
    # At a compression ratio of 4 the windows overlap, so each token is projected for two of them.
    num_channels = 2 * head_dim if ratio == 4 else head_dim
    shapes = _linear(f"{name}.wkv", num_channels, hidden_size) | _linear(f"{name}.wgate", num_channels, hidden_size)
    return shapes | {f"{name}.ape": (ratio, num_channels), f"{name}.norm.weight": (head_dim,)}


def _v4_layer(config, index):
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    head_dim = config["head_dim"]
    q_lora_rank = config["q_lora_rank"]
    o_groups = config["o_groups"]
    shapes = (
        {"attn.q_norm.weight": (q_lora_rank,), "attn.kv_norm.weight": (head_dim,), "attn.attn_sink": (num_heads,)}
        | _linear("attn.wq_a", q_lora_rank, hidden_size)
        | _linear("attn.wq_b", num_heads * head_dim, q_lora_rank)
        | _linear("attn.wkv", head_dim, hidden_size)
        | _linear("attn.wo_a", o_groups * config["o_lora_rank"], num_heads * head_dim // o_groups)
        | _linear("attn.wo_b", hidden_size, o_groups * config["o_lora_rank"])
    )
    hc_mult = config["hc_mult"]
    for part in ("attn", "ffn"):
        shapes[f"{part}_norm.weight"] = (hidden_size,)
        shapes |= _hyper_connection(f"hc_{part}", config, num_logits=hc_mult * (hc_mult + 2), num_scales=3)

    ratio = config["compress_ratios"][index]
    if ratio:
        shapes |= _compressor("attn.compressor", hidden_size, head_dim, ratio)
    if ratio == 4:
        shapes |= _indexer("attn.indexer", config)
        shapes |= _compressor("attn.indexer.compressor", hidden_size, config["index_head_dim"], ratio)
    return shapes | _v4_moe(config, index)


def _v4_moe(config, index):
    hidden_size = config["hidden_size"]
    intermediate_size = config["moe_intermediate_size"]
    num_experts = config["n_routed_experts"]
    shapes = _linear("ffn.gate", num_experts, hidden_size)
    if index < config["num_hash_layers"]:
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (num_experts,)
    for name in ["ffn.shared_experts", *(f"ffn.experts.{expert}" for expert in range(num_experts))]:
        shapes |= _linear(f"{name}.w1", intermediate_size, hidden_size)
        shapes |= _linear(f"{name}.w3", intermediate_size, hidden_size)
        shapes |= _linear(f"{name}.w2", hidden_size, intermediate_size)
    return shapes


def _write_tokenizer(folder, max_length):
    """Writes a byte-level tokenizer with no merges. The model's last ids have no token, as in real checkpoints."""
    vocabulary = {token: id for id, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|eos|>",
        "model_max_length": max_length,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
