"""The mapping from transformers' names for DeepSeek-V4's tensors to the names that DeepSeek publishes.

When transformers saves a model, it undoes its renaming in part or not at all. So every rule must also be right for a
name that mixes the two conventions.
"""

import re
from functools import cache

# These rename one dot-separated component of a name.
_COMPONENTS = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "position_bias": "ape",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "e_score_correction_bias": "bias",
}
# These are applied in order, after the components have been renamed.
_PATTERNS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
        (r"\.compressor\.indexer\.(?:scorer\.)?(wq_b|weights_proj)\b", r".indexer.\1"),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"\.compressor\.w1\b", ".compressor.wgate"),
        (r"\.compressor\.kv_norm\b", ".compressor.norm"),
        (r"\.attn\.norm\b", ".attn.kv_norm"),
    ]
]


# DeepSeek-V4-Flash has about 100,000 names, and every dry run maps all of them.
@cache
def published_name(name: str) -> str:
    """Returns the published name of a tensor or a layer. A published name maps to itself."""
    name = ".".join(_COMPONENTS.get(component, component) for component in name.removeprefix("model.").split("."))
    for pattern, replacement in _PATTERNS:
        name = pattern.sub(replacement, name)
    return name
