"""Fused experts: transformers can save all of an MoE layer's experts in two tensors, each with three axes.

`gate_up_proj` is [experts, 2 × intermediate_size, hidden_size], and `down_proj` is [experts, hidden_size,
intermediate_size].
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from text_generation_server.checkpoint.safetensors_headers import Header, tensor_bytes

_FUSED_NAME = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<fused>gate_up_proj|down_proj)(?:\.weight)?(?P<scale_suffix>_scale(?:_inv)?)?"
)
_PROJECTIONS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


def split_experts(headers: Mapping[str, Header]) -> dict[str, Header]:
    """Replaces each fused tensor, of weights or of scales, with a header for each projection of each expert."""
    result: dict[str, Header] = {}
    for name, header in headers.items():
        result |= _split(name, header)
    return result


def _split(name: str, header: Header) -> dict[str, Header]:
    match = _FUSED_NAME.fullmatch(name) if len(header.shape) == 3 else None
    if not match:
        return {name: header}
    num_experts, num_fused_rows, num_columns = header.shape
    projections = _PROJECTIONS[match["fused"]]
    num_rows, remainder = divmod(num_fused_rows, len(projections))
    if remainder:
        return {name: header}

    suffix = "weight" + (match["scale_suffix"] or "")
    parts: dict[str, Header] = {}
    for expert in range(num_experts):
        for projection in projections:
            offset = header.offset + len(parts) * tensor_bytes(header.dtype, (num_rows, num_columns))
            part_header = replace(header, shape=(num_rows, num_columns), offset=offset)
            parts[f"{match['experts']}.{expert}.{projection}.{suffix}"] = part_header
    return parts
