"""transformers' names for DeepSeek-V4's layers. `models/deepseek_v4_names.py` maps them back to the published ones."""

import re

# These are all applied, in order.
_RULES = {
    r"^embed$": "model.embed_tokens",
    r"^head$": "lm_head",
    r"^layers\.": "model.layers.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.indexer\.(compressor\.)?": ".compressor.indexer.",
    r"\.weights_proj$": ".scorer.weights_proj",
    r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
    r"\.w1$": ".gate_proj",
    r"\.w2$": ".down_proj",
    r"\.w3$": ".up_proj",
}


def transformers_name(layer: str) -> str:
    for pattern, replacement in _RULES.items():
        layer = re.sub(pattern, replacement, layer)
    return layer
