"""Tiny random checkpoints in the published formats."""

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

# No value is trivial, and no width is a whole number of FP8 blocks.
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
# With fewer heads, ReLU leaves scores tied at zero, and transformers breaks ties in no fixed way.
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
    return _write(Path(folder), config, _llama_layer)


def write_deepseek(folder, **overrides):
    config = DEEPSEEK | overrides
    return _write(Path(folder), config, _deepseek_layer)


def write_deepseek_v32(folder, **overrides):
    return write_deepseek(folder, **V32 | overrides)


def write_good_drafter(folder, **overrides):
    """A V3 of one layer, whose MTP layer is mostly right: it nearly is the model, run without the first token."""
    layers = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1, "first_k_dense_replace": 0}
    tensors = read_tensors(write_deepseek(folder, **V3_ROUTING | layers | overrides))
    tensors |= {name.replace("layers.0.", "layers.1."): x for name, x in tensors.items() if "layers.0." in name}
    # Of one size, so that `eh_proj` can undo `enorm`. It lets a little of the hidden state through.
    embedding = tensors["model.embed_tokens.weight"]
    embedding *= 0.3 / embedding.square().mean(1, keepdim=True).sqrt()
    projection = tensors["model.layers.1.eh_proj.weight"].mul_(0.02)
    projection[:, : len(projection)] += (0.3 / tensors["model.layers.1.enorm.weight"]).diag()
    tensors["model.layers.1.shared_head.norm.weight"].lerp_(tensors["model.norm.weight"], 0.9)
    write_tensors(folder, tensors)
    return folder


def write_deepseek_v4(folder, **overrides):
    config = V4 | overrides
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = _linear("embed", config["vocab_size"], hidden) | _linear("head", config["vocab_size"], hidden)
    shapes |= {"norm.weight": (hidden,)} | _hyper_connection("hc_head", config, config["hc_mult"], 1)
    for index in range(layers + config["num_nextn_predict_layers"]):
        prefix = f"layers.{index}" if index < layers else f"mtp.{index - layers}"
        shapes |= {f"{prefix}.{name}": shape for name, shape in _v4_layer(config, index).items()}
    return _write_folder(Path(folder), config, shapes)


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write_tensors(folder, tensors):
    """Replaces the weights, in two files with an index, as the Hub has them."""
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _write(folder, config, layer_shapes):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer = norms | layer_shapes(config, index) | (_mtp(config) if index >= config["num_hidden_layers"] else {})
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
        return torch.rand(shape[0], config["n_routed_experts"], generator=random).topk(shape[1]).indices
    noise = torch.randn(shape, generator=random)
    if name.endswith(("_base", "_scale", "attn_sink", "ape")):
        return noise
    if name.endswith("e_score_correction_bias"):
        # Below zero, so that an excluded expert given the score 0 would be chosen.
        return 0.2 * noise - 1
    if len(shape) == 1:
        return (0.2 * noise + name.endswith("weight")).bfloat16()
    # Peaked logits keep greedy choices clear of ties.
    return (noise * (2 if "embed" in name or "head.weight" in name else 1) / shape[1] ** 0.5).bfloat16()


def _linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _mlp(name, hidden, width, bias=False):
    return (
        _linear(f"{name}.gate_proj", width, hidden, bias)
        | _linear(f"{name}.up_proj", width, hidden, bias)
        | _linear(f"{name}.down_proj", hidden, width, bias)
    )


def _llama_layer(config, index):
    hidden, kind, output_bias = config["hidden_size"], config["model_type"], config.get("attention_bias")
    bias = output_bias or kind == "qwen2"
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes = (
        _linear("self_attn.q_proj", queries, hidden, bias)
        | _linear("self_attn.k_proj", keys, hidden, bias)
        | _linear("self_attn.v_proj", keys, hidden, bias)
        | _linear("self_attn.o_proj", hidden, queries, output_bias)
    )
    if kind.startswith("qwen3"):
        shapes |= {f"self_attn.{part}_norm.weight": (config["head_dim"],) for part in "qk"}
    if kind != "qwen3_moe" or index in config.get("mlp_only_layers", []) or (index + 1) % config["decoder_sparse_step"]:
        return shapes | _mlp("mlp", hidden, config["intermediate_size"], config.get("mlp_bias"))
    return shapes | _experts(config["num_experts"], hidden, config["moe_intermediate_size"])


def _experts(count, hidden, width):
    shapes = _linear("mlp.gate", count, hidden)
    for expert in range(count):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden, width)
    return shapes


def _deepseek_layer(config, index):
    hidden, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    latent, rank = config["kv_lora_rank"], config["q_lora_rank"]
    shapes = (
        _linear("self_attn.q_b_proj" if rank else "self_attn.q_proj", heads * (nope + rope), rank or hidden)
        | _linear("self_attn.kv_a_proj_with_mqa", latent + rope, hidden, bias)
        | {"self_attn.kv_a_layernorm.weight": (latent,)}
        | _linear("self_attn.kv_b_proj", heads * (nope + value), latent)
        | _linear("self_attn.o_proj", hidden, heads * value, bias)
    )
    if rank:
        shapes |= _linear("self_attn.q_a_proj", rank, hidden, bias) | {"self_attn.q_a_layernorm.weight": (rank,)}
    if "index_topk" in config:
        width = config["index_head_dim"]
        shapes |= _indexer("self_attn.indexer", config) | _linear("self_attn.indexer.wk", width, hidden)
        shapes |= {f"self_attn.indexer.k_norm.{name}": (width,) for name in ("weight", "bias")}
    if index < config["first_k_dense_replace"] or index % config.get("moe_layer_freq", 1):
        return shapes | _mlp("mlp", hidden, config["intermediate_size"])
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    shapes |= _experts(experts, hidden, width)
    if config["topk_method"] == "noaux_tc":
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    if config["n_shared_experts"]:
        shapes |= _mlp("mlp.shared_experts", hidden, width * config["n_shared_experts"])
    return shapes


def _mtp(config):
    hidden = config["hidden_size"]
    shapes = {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {f"{name}.weight": (config["vocab_size"], hidden) for name in ("embed_tokens", "shared_head.head")}
    return shapes | _linear("eh_proj", hidden, 2 * hidden)


def _indexer(name, config):
    heads = config["index_n_heads"]
    queries = _linear(f"{name}.wq_b", heads * config["index_head_dim"], config["q_lora_rank"])
    return queries | _linear(f"{name}.weights_proj", heads, config["hidden_size"])


def _hyper_connection(name, config, logits, scales):
    inputs = config["hc_mult"] * config["hidden_size"]
    return {f"{name}_fn": (logits, inputs), f"{name}_base": (logits,), f"{name}_scale": (scales,)}


def _compressor(name, hidden, width, run):
    channels = width * (2 if run == 4 else 1)
    projections = _linear(f"{name}.wkv", channels, hidden) | _linear(f"{name}.wgate", channels, hidden)
    return projections | {f"{name}.ape": (run, channels), f"{name}.norm.weight": (width,)}


def _v4_layer(config, index):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups, run = config["q_lora_rank"], config["o_groups"], config["compress_ratios"][index]
    shapes = (
        {"attn.q_norm.weight": (rank,), "attn.kv_norm.weight": (width,), "attn.attn_sink": (heads,)}
        | _linear("attn.wq_a", rank, hidden)
        | _linear("attn.wq_b", heads * width, rank)
        | _linear("attn.wkv", width, hidden)
        | _linear("attn.wo_a", groups * config["o_lora_rank"], heads * width // groups)
        | _linear("attn.wo_b", hidden, groups * config["o_lora_rank"])
    )
    for part in ("attn", "ffn"):
        shapes[f"{part}_norm.weight"] = (hidden,)
        shapes |= _hyper_connection(f"hc_{part}", config, config["hc_mult"] * (config["hc_mult"] + 2), 3)
    if run:
        shapes |= _compressor("attn.compressor", hidden, width, run)
    if run == 4:
        shapes |= _indexer("attn.indexer", config)
        shapes |= _compressor("attn.indexer.compressor", hidden, config["index_head_dim"], run)

    experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    shapes |= _linear("ffn.gate", experts, hidden)
    if index < config["num_hash_layers"]:
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (experts,)
    for name in ["ffn.shared_experts", *(f"ffn.experts.{expert}" for expert in range(experts))]:
        shapes |= _linear(f"{name}.w1", inner, hidden) | _linear(f"{name}.w3", inner, hidden)
        shapes |= _linear(f"{name}.w2", hidden, inner)
    return shapes


def _write_tokenizer(folder, max_length):
    """A token for each byte and no merges. The model's last ids have no token, as in real checkpoints."""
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
