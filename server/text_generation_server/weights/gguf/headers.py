"""Finds the tensors of the published checkpoint inside those of a GGUF file, from its header alone.

The converter stacks a projection's experts in one tensor, may fuse projections, and reorders the rows of some.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from text_generation_server.checkpoint.gguf.config import BLOCK_TENSOR, architecture
from text_generation_server.checkpoint.gguf.config_rope import ROPE_FREQS
from text_generation_server.checkpoint.gguf.model import GgufModel, GgufTensor
from text_generation_server.checkpoint.gguf.types import UNQUANTIZED_TYPES
from text_generation_server.checkpoint.safetensors_headers import Header
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gguf.names import EXPERT, TensorNames

# Kimi-K2 has about 70,000 tensors when its experts are apart, and three times as many with scales.
_MAX_TENSORS = 1_000_000
# These hold a matrix for each head, or for each group of heads. They are read as one matrix.
_STACKED_HEADS = ("attn_k_b", "attn_v_b", "attn_output_a")
# These calibrate the quantisation of activations and of the KV cache, which is optional.
_CALIBRATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, kw_only=True)
class GgufSlice(Header):
    """A published tensor, as consecutive rows of a GGUF tensor whose leading axes are flattened.

    A vector's rows are its items. `dtype` is the stored type, except that a vector or a table in a quantised type is
    F32, because it is dequantised as it is read.
    """

    stored_name: str
    stored: GgufTensor
    first_row: int = 0
    # If set, each head of this many rows is stored with its two halves interleaved.
    interleaved_head_dim: int | None = None

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes * math.prod(self.shape) // max(math.prod(self.stored.shape), 1)


def published_headers(gguf: GgufModel, config: Mapping[str, Any], names: TensorNames) -> dict[str, GgufSlice]:
    """Returns a header for each tensor by its published name. `config` is the file's config.json."""
    has_interleaved_heads = architecture(gguf) == "llama"
    headers: dict[str, GgufSlice] = {}
    for stored_name, tensor in gguf.tensors.items():
        if _is_left_out(stored_name, gguf, config):
            continue
        whole = GgufSlice(tensor.file, tensor.type, tensor.shape or (1,), stored_name=stored_name, stored=tensor)
        for name, header in _unfuse(whole, config):
            published = names.published(name)
            if published is None:
                raise _error(whole, f"is not part of the architecture {architecture(gguf)}")
            if has_interleaved_heads and name.endswith(("_q.weight", "_q.bias", "_k.weight", "_k.bias")):
                header = replace(header, interleaved_head_dim=config["head_dim"])
            for part_name, part in _unstack(published, header, config):
                if part_name in headers:
                    raise _error(whole, f"repeats what {headers[part_name].stored_name} holds")
                headers[part_name] = part
            if len(headers) > _MAX_TENSORS:
                raise StartupError(f"{gguf.files[0]} has over {_MAX_TENSORS:,} tensors, counting each expert's")
    return headers


def _is_left_out(name: str, gguf: GgufModel, config: Mapping[str, Any]) -> bool:
    """Tells whether a tensor is known, and deliberately has no header."""
    if name.endswith(_CALIBRATION_SCALES):
        return True
    match = BLOCK_TENSOR.fullmatch(name)
    if not match:
        # Its values are in the config, unless the architecture has no such scaling.
        return name == ROPE_FREQS and architecture(gguf) in ("llama", "qwen2")
    block = int(match["block"])
    layer, _, _ = match["name"].rpartition(".")
    if config["model_type"] == "deepseek_v4":
        # The second is the routing bias of image tokens.
        is_mtp = block >= config["num_hidden_layers"] and f"blk.{block}.nextn.eh_proj.weight" in gguf.tensors
        return is_mtp or layer == "exp_probs_b_vl"
    # ik_llama.cpp stores MLA's up-projections in both forms. As in llama.cpp, the keys say which one counts.
    if all(f"blk.{block}.{form}.weight" in gguf.tensors for form in ("attn_kv_b", "attn_k_b", "attn_v_b")):
        is_new_form = bool(gguf.metadata.get(f"{architecture(gguf)}.attention.key_length_mla"))
        return layer in (["attn_kv_b"] if is_new_form else ["attn_k_b", "attn_v_b"])
    return False


def _unfuse(header: GgufSlice, config: Mapping[str, Any]) -> Iterator[tuple[str, GgufSlice]]:
    """Yields the projections that a tensor holds, under the names that they have in a file that does not fuse them."""
    block, _, layer = header.stored_name.rpartition(".")[0].rpartition(".")
    _, _, suffix = header.stored_name.rpartition(".")
    if layer == "ffn_gate_up_exps":
        sizes = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], config.get("moe_intermediate_size", 0))
        axis = 1
    elif layer == "attn_qkv" and "head_dim" in config:
        kv_size = config["num_key_value_heads"] * config["head_dim"]
        sizes = {"attn_q": config["num_attention_heads"] * config["head_dim"], "attn_k": kv_size, "attn_v": kv_size}
        axis = 0
    else:
        yield header.stored_name, header
        return

    if suffix not in ("weight", "bias"):
        # A scale applies to all the projections.
        yield from ((f"{block}.{part}.{suffix}", header) for part in sizes)
        return
    if header.shape[axis : axis + 1] != (sum(sizes.values()),):
        raise _error(header, f"has shape {list(header.shape)}, but the metadata implies {sum(sizes.values())} outputs")
    first_row = 0
    for part, size in sizes.items():
        shape = (*header.shape[:axis], size, *header.shape[axis + 1 :])
        yield f"{block}.{part}.{suffix}", replace(header, shape=shape, first_row=first_row)
        first_row += size


def _unstack(name: str, header: GgufSlice, config: Mapping[str, Any]) -> Iterator[tuple[str, GgufSlice]]:
    """Yields a header in the published shape, or one for each expert if the tensor holds experts."""
    is_matrix = name.endswith(".weight") and len(header.shape) > 1
    if not is_matrix and header.dtype not in UNQUANTIZED_TYPES:
        header = replace(header, dtype="F32")
    if EXPERT not in name:
        if len(header.shape) == 3 and header.stored_name.split(".")[-2] in _STACKED_HEADS:
            header = _flatten_heads(header, config)
        yield name, header
        return

    num_experts = config.get("n_routed_experts") or config.get("num_experts") or 0
    if header.shape[0] != num_experts or len(header.shape) != (3 if is_matrix else 1):
        raise _error(header, f"has shape {list(header.shape)}, but the metadata implies {num_experts} experts")
    shape, rows_per_expert = (header.shape[1:], header.stored.shape[1]) if is_matrix else ((1,), 1)
    for expert in range(num_experts):
        first_row = header.first_row + expert * rows_per_expert
        yield name.replace(EXPERT, str(expert)), replace(header, shape=shape, first_row=first_row)


def _flatten_heads(header: GgufSlice, config: Mapping[str, Any]) -> GgufSlice:
    num_matrices, num_rows, num_columns = header.shape
    expected = config.get("o_groups") or config["num_attention_heads"]
    if num_matrices != expected:
        raise _error(header, f"has shape {list(header.shape)}, but the metadata implies {expected} matrices")
    return replace(header, shape=(num_matrices * num_rows, num_columns))


def _error(header: GgufSlice, problem: str) -> StartupError:
    return StartupError(f"Tensor {header.stored_name} in {header.file} {problem}")
