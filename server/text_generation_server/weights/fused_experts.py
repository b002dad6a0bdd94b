"""Experts as transformers holds them in memory, and can save them: a layer's all in two tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace

from text_generation_server.weights.tensors import Header, Part

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?(_scale(?:_inv)?)?")
_MATRICES = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


def split_experts(headers: Mapping[str, Header]) -> dict[str, Header]:
    """Lists each matrix of each expert, and its scales, as a tensor of its own."""
    split: dict[str, Header] = {}
    for name, header in headers.items():
        match = _FUSED.fullmatch(name) if len(header.shape) == 3 else None
        if not match or header.shape[1] % len(_MATRICES[match[2]]):
            split[name] = header
            continue
        matrices = _MATRICES[match[2]]
        rows = header.shape[1] // len(matrices)
        for expert in range(header.shape[0]):
            for place, matrix in enumerate(matrices):
                own = replace(header, shape=(rows, header.shape[2]), part=Part(name, expert, place * rows))
                split[f"{match[1]}.{expert}.{matrix}.weight{match[3] or ''}"] = own
    return split
