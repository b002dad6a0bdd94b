"""Choosing the absorbed or the expanded form of MLA for each chunk of a batch. `mla.py` describes the two forms."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Chunk
from text_generation_server.layers.configs import MLAConfig
from text_generation_server.layers.forward_batch import ForwardBatch


class AbsorbedChunks(NamedTuple):
    """The chunks of a batch that use the absorbed form."""

    # Their tokens' rows in the batch, or None if they are the whole batch.
    rows: Tensor | None
    metadata: AttentionMetadata


class ExpandedChunks(NamedTuple):
    """The chunks of a batch that use the expanded form."""

    # Their tokens' rows in the batch, or None if they are the whole batch.
    rows: Tensor | None
    # Describes the expanded keys and values, not the KV cache.
    metadata: AttentionMetadata
    # The KV cache's slots for each chunk's whole context, end to end.
    context_slots: Tensor


class MLAPlan(NamedTuple):
    """A batch, divided between the two forms of MLA. A form that no chunk uses is None."""

    absorbed: AbsorbedChunks | None
    expanded: ExpandedChunks | None


def plan_mla(batch: ForwardBatch, config: MLAConfig) -> MLAPlan:
    # Expanding holds `kv_b_proj`'s output and the keys for a whole context, so it has a budget. Absorbing needs none.
    elements_per_token = config.num_heads * (config.qk_nope_head_dim + config.v_head_dim + config.qk_head_dim)
    token_budget = batch.backend.max_expanded_kv_elements // elements_per_token

    absorbed: list[Chunk] = []
    expanded: list[Chunk] = []
    absorbed_rows: list[int] = []
    expanded_rows: list[int] = []
    first_row = 0
    for chunk in batch.chunks:
        rows = range(first_row, first_row + chunk.length)
        first_row = rows.stop
        # The expanded form is dense, so it applies only while the indexer's top-k would select every position.
        is_dense = config.indexer is None or chunk.end <= config.indexer.index_topk
        if is_dense and chunk.end <= token_budget and _is_cheaper_expanded(chunk, config):
            expanded.append(chunk)
            expanded_rows.extend(rows)
            token_budget -= chunk.end
        else:
            absorbed.append(chunk)
            absorbed_rows.extend(rows)

    if not expanded:
        return MLAPlan(_absorbed_chunks(batch, absorbed, rows=None), None)
    if not absorbed:
        return MLAPlan(None, _expanded_chunks(batch, expanded, rows=None))
    return MLAPlan(
        _absorbed_chunks(batch, absorbed, batch.upload(absorbed_rows)),
        _expanded_chunks(batch, expanded, batch.upload(expanded_rows)),
    )


def _is_cheaper_expanded(chunk: Chunk, config: MLAConfig) -> bool:
    """Compares the two forms' multiply-adds for one head."""
    if chunk.length == 1:
        return False
    kv_head_dim = config.qk_nope_head_dim + config.v_head_dim
    # For each query-key pair, the absorbed form reads the latent twice: as the key and as the value.
    num_pairs = chunk.length * chunk.start + chunk.length * (chunk.length + 1) // 2
    saved_in_attention = (2 * config.kv_lora_rank - kv_head_dim) * num_pairs
    # Both forms apply W_UK and W_UV once for each new token. The expanded form also does for each earlier one.
    spent_on_expansion = config.kv_lora_rank * kv_head_dim * chunk.start
    return saved_in_attention >= spent_on_expansion


def _absorbed_chunks(batch: ForwardBatch, chunks: Sequence[Chunk], rows: Tensor | None) -> AbsorbedChunks:
    return AbsorbedChunks(rows, batch.backend.build_attention_metadata(chunks))


def _expanded_chunks(batch: ForwardBatch, chunks: Sequence[Chunk], rows: Tensor | None) -> ExpandedChunks:
    # The expanded contexts lie end to end, so attention can read them as a paged cache with blocks of one token.
    relocated: list[Chunk] = []
    first_block = 0
    for chunk in chunks:
        relocated.append(chunk._replace(block_table=range(first_block, first_block + chunk.end)))
        first_block += chunk.end
    return ExpandedChunks(
        rows, context_slots=batch.context_slots(chunks), metadata=batch.backend.build_attention_metadata(relocated)
    )
