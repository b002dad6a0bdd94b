"""The paged KV cache as each token sees it, for the sparse ops, which read only some of a sequence's rows.

All that changes from step to step is in tensors, so a captured graph needs only to have them refilled.
"""

from typing import NamedTuple

from torch import Tensor


class BlockTables(NamedTuple):
    """A batch's block tables, end to end, with an entry for each token. The three tensors are int64.

    Token t sees the first `seq_lens[t]` positions of its sequence, of which its own is the last. A padding row sees
    none. Position p of its sequence is in block `block_ids[table_starts[t] + p // block_size]`.
    """

    seq_lens: Tensor
    table_starts: Tensor
    block_ids: Tensor
    block_size: int
    # No item of `seq_lens` is above this, even in a replay.
    max_seq_len: int

    def of(self, tokens: Tensor) -> "BlockTables":
        """Returns the block tables of only the batch's rows `tokens`."""
        return self._replace(seq_lens=self.seq_lens[tokens], table_starts=self.table_starts[tokens])


class PagedCache(NamedTuple):
    """A KV cache tensor with one head, together with the block tables that say which of its rows each token sees.

    With c = `compress_ratio`, `cache` is [num_blocks, 1, ⌈block_size / c⌉, head_dim], and has a row for each whole
    group of c positions. Row r belongs to its group's last position, p = (r + 1) × c − 1. It lies in p's block at
    offset p % block_size // c, and the tokens from p on can see it. Rows that a token does not see may hold NaN, and
    the block table's entries for them may be wrong.
    """

    cache: Tensor
    block_tables: BlockTables
    compress_ratio: int = 1
    # At most one of these two narrows what a token sees: to its last `window` rows, or to the rows from `indexer_topk`.
    window: int | None = None
    topk_indices: Tensor | None = None
