"""From the names that transformers gives DeepSeek-V4's tensors to the published ones.

On saving, transformers undoes its renaming in part or not at all, so each rule must also hold for a mixture.
"""

import re
from functools import cache

_PARTS = {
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
# These follow the parts, in order.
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


# V4-Flash has 100,000 names, and each survey asks for all of them.
@cache
def published_name(name: str) -> str:
    """Of a tensor or a layer."""
    name = ".".join(_PARTS.get(part, part) for part in name.removeprefix("model.").split("."))
    for pattern, replacement in _PATTERNS:
        name = pattern.sub(replacement, name)
    return name
