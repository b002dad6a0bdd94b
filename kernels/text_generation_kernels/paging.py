"""Caches as each token of a step sees them, for the ops that read only some of a sequence's rows.

All that changes from step to step is in tensors, so a recorded pass needs only to have them refilled.
"""

from typing import NamedTuple

from torch import Tensor


class BlockTables(NamedTuple):
    """Token t sees the first `ends[t]` positions of its sequence, its own being the last. A spare row sees none.

    Its sequence has position p in block `blocks[firsts[t] + p // block_size]`. The three tensors are int64.
    """

    seq_lens: Tensor
    table_starts: Tensor
    block_ids: Tensor
    block_size: int
    # No end is above this, even in a replay.
    max_seq_len: int

    def of(self, tokens: Tensor) -> "BlockTables":
        return self._replace(seq_lens=self.seq_lens[tokens], table_starts=self.table_starts[tokens])


class PagedCache(NamedTuple):
    """A cache, [blocks, 1, ⌈block size / stride⌉, width], with a row for each whole run of `stride` positions.

    Row r belongs to its run's last position, p = (r + 1) × stride − 1. It is in p's block, at
    p % block size // stride, and the tokens from p on can see it. Rows that a token does not see may hold NaN, and
    their blocks may be listed wrongly.
    """

    cache: Tensor
    block_tables: BlockTables
    compress_ratio: int = 1
    # At most one of these narrows what a token sees: to its last so many rows, or to those that `select_rows` gave.
    window: int | None = None
    topk_indices: Tensor | None = None
