"""The shard's copy of a running sequence."""

from dataclasses import dataclass, field

from text_generation_server.shard.sampling.params import SamplingParams
from text_generation_server.shard.step import ScheduledChunk


@dataclass(eq=False, slots=True)
class SequenceState:
    """One sequence's tokens and block tables. The router owns them, and each step sends what has changed.

    It hashes by identity, so that the sampler and the proposers can key their own state by it.
    """

    # The prompt and then the output. The shard appends the tokens that it samples.
    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    block_table: list[int] = field(default_factory=list)
    sliding_window_block_table: list[int] = field(default_factory=list)
    # Once a sequence has failed, its chunks that are already in flight fail too.
    error: str | None = None

    def update_block_tables(self, chunk: ScheduledChunk) -> None:
        num_kept = len(self.block_table) - chunk.dropped_blocks
        self.block_table[num_kept:] = chunk.new_blocks
        self.sliding_window_block_table[num_kept:] = chunk.new_sliding_window_blocks
