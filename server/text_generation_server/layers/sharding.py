"""Dividing attention heads among the ranks of tensor parallelism."""

from typing import NamedTuple

from text_generation_kernels.layouts import Layout
from text_generation_server.distributed.parallel_state import Ranks


class TooManyRanksError(Exception):
    """An error for a layer that has fewer indivisible units, such as heads, than there are ranks."""

    def __init__(self, num_units: int, units: str) -> None:
        super().__init__(f"There are more ranks than the model's {num_units} {units}")
        self.num_units = num_units
        self.units = units


class HeadShard(NamedTuple):
    """The query heads that one rank computes, and the KV heads that they attend to."""

    heads: range
    kv_heads: range


def head_columns(heads: range, head_dim: int) -> range:
    """Returns the columns that `heads` occupy in an activation of shape [tokens, num_heads × head_dim]."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def split_heads(weight: Layout, num_heads: int) -> list[Layout]:
    """Cuts a weight whose outputs are those of `num_heads` equal matrices, end to end, into those matrices."""
    num_outputs, num_inputs = weight.shape
    size = num_outputs // num_heads
    return [weight.cut(range(start, start + size), range(num_inputs)) for start in range(0, num_outputs, size)]


def shard_heads(ranks: Ranks, num_heads: int, num_kv_heads: int) -> HeadShard:
    """Returns this rank's heads. Shards may be unequal, so any number of ranks up to `num_heads` works."""
    if ranks.world_size > num_heads:
        raise TooManyRanksError(num_heads, "attention heads")
    heads_per_kv_head = num_heads // num_kv_heads
    if ranks.world_size <= num_kv_heads:
        kv_heads = ranks.shard_range(num_kv_heads)
        return HeadShard(range(kv_heads.start * heads_per_kv_head, kv_heads.stop * heads_per_kv_head), kv_heads)

    # With fewer KV heads than ranks, each KV head is replicated on several ranks, which divide its query heads.
    kv_head_of_rank = [rank * num_kv_heads // ranks.world_size for rank in range(ranks.world_size)]
    kv_head = kv_head_of_rank[ranks.rank]
    replicas = Ranks(ranks.rank - kv_head_of_rank.index(kv_head), kv_head_of_rank.count(kv_head))
    offsets = replicas.shard_range(heads_per_kv_head)
    first_head = kv_head * heads_per_kv_head
    return HeadShard(range(first_head + offsets.start, first_head + offsets.stop), range(kv_head, kv_head + 1))
