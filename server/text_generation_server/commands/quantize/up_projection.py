"""Rebuilds MLA's `kv_b_proj`, which newer GGUF files store as two matrices that no other engine reads.

`layers/mla_up_projection.py` describes `k_b_proj` and `v_b_proj`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Layout, Shape
from text_generation_server.model_loader.dry_run import MatrixInfo
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.tensors import Tensors

_KEYS, _VALUES, _JOINED = ".k_b_proj", ".v_b_proj", ".kv_b_proj"


def join_up_projections(matrices: Sequence[MatrixInfo]) -> list[MatrixInfo]:
    """Replaces each layer's `k_b_proj` and `v_b_proj` with the `kv_b_proj` that `JoiningLoader` reads."""
    by_prefix = {matrix.prefix: matrix for matrix in matrices}
    for keys in matrices:
        parent = keys.prefix.removesuffix(_KEYS)
        if keys.prefix.endswith(_KEYS) and parent + _VALUES in by_prefix:
            by_prefix[parent + _JOINED] = _join(parent, by_prefix.pop(keys.prefix), by_prefix.pop(parent + _VALUES))
    return list(by_prefix.values())


def _join(parent: str, keys: MatrixInfo, values: MatrixInfo) -> MatrixInfo:
    (num_key_rows, qk_nope_head_dim), (num_value_rows, kv_lora_rank) = keys.shape, values.shape
    num_heads = num_key_rows // kv_lora_rank
    # float32 holds the weights of any two types.
    name = keys.format.name if keys.format.name == values.format.name else "F32"
    aliases = keys.format.aliases or values.format.aliases
    return replace(
        values,
        prefix=parent + _JOINED,
        shape=(num_heads * qk_nope_head_dim + num_value_rows, kv_lora_rank),
        format=LayerFormat(name, aliases, keys.format.tensors + values.format.tensors),
        stored_bytes=keys.stored_bytes + values.stored_bytes,
    )


@dataclass(frozen=True)
class JoiningLoader(WeightsLoader):
    """A loader that reads what `source` does, and also a `kv_b_proj` that is stored as two matrices."""

    source: WeightsLoader

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        return self.source.describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        parent = prefix.removesuffix(_JOINED)
        keys = tensors.headers.get(f"{parent}{_KEYS}.weight")
        if keys is None:
            return self.source.read(tensors, prefix, shape, rows, columns)

        num_rows, kv_lora_rank = shape
        num_heads = keys.shape[0] // kv_lora_rank
        rows_per_head = num_rows // num_heads
        heads = range(rows.start // rows_per_head, (rows.stop - 1) // rows_per_head + 1)
        w_uk_t = self._read_heads(tensors, parent + _KEYS, heads, num_heads)
        w_uv = self._read_heads(tensors, parent + _VALUES, heads, num_heads)
        joined = Dense(torch.cat([w_uk_t.mT, w_uv], dim=1).flatten(0, 1))
        first_row = heads.start * rows_per_head
        return joined.cut(range(rows.start - first_row, rows.stop - first_row), columns)

    def _read_heads(self, tensors: Tensors, prefix: str, heads: range, num_heads: int) -> Tensor:
        """Returns float32 [heads, a head's outputs, inputs]."""
        num_rows, num_columns = tensors.header(f"{prefix}.weight").shape
        rows_per_head = num_rows // num_heads
        rows = range(heads.start * rows_per_head, heads.stop * rows_per_head)
        layout = self.source.read(tensors, prefix, (num_rows, num_columns), rows, range(num_columns))
        return layout.dequantize().float().reshape(len(heads), rows_per_head, num_columns)
