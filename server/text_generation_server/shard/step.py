"""A step's input and output as plain data. They mirror the messages of proto/shard.proto, which has the full rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from text_generation_kernels.moe import ExpertCacheStats
from text_generation_server.shard.sampling.params import SamplingParams


class Admission(NamedTuple):
    """A sequence that is new to the shard, or that returns after preemption."""

    sequence_id: int
    # The prompt, then any tokens that were generated before a preemption.
    token_ids: Sequence[int]
    prompt_length: int
    sampling: SamplingParams = SamplingParams()
    # Another sequence of the same request, whose grammar this one shares.
    grammar_of: int | None = None


class ScheduledChunk(NamedTuple):
    """The scheduler's instruction to compute positions [start, start + length) of one sequence."""

    sequence_id: int
    start: int
    length: int
    # The block tables first lose their last `dropped_blocks` entries, and then gain the new blocks.
    new_blocks: Sequence[int] = ()
    new_sliding_window_blocks: Sequence[int] = ()
    dropped_blocks: int = 0
    sample: bool = False
    score_prompt: bool = False
    max_drafts: int = 0


# Whether a block is in the sliding-window pool, and its id in its pool.
BlockLocation = tuple[bool, int]


class KeyedBlock(NamedTuple):
    """A filled block of the KV cache, and the key of its contents."""

    key: bytes
    is_sliding_window: bool
    block_id: int
    table_index: int

    @property
    def location(self) -> BlockLocation:
        return self.is_sliding_window, self.block_id


class Store(NamedTuple):
    """The instruction to keep a block. One that the sequence has computed is new, and replaces any earlier copy."""

    sequence_id: int
    block: KeyedBlock
    is_new: bool


class Load(NamedTuple):
    """The instruction to fill blocks, in order, for a sequence that waits for them."""

    load_id: int
    sequence_id: int
    blocks: Sequence[KeyedBlock]


class KVTransfers(NamedTuple):
    """A step's work for the KV connector."""

    discarded: Sequence[bytes] = ()
    stores: Sequence[Store] = ()
    loads: Sequence[Load] = ()


class StepInput(NamedTuple):
    """One iteration of the router's scheduler, which vLLM calls the scheduler output. The lists apply in order."""

    released: Sequence[int] = ()
    admitted: Sequence[Admission] = ()
    chunks: Sequence[ScheduledChunk] = ()
    transfers: KVTransfers | None = None


class TopLogprob(NamedTuple):
    """One of the likeliest tokens at a position."""

    id: int
    logprob: float


class Token(NamedTuple):
    """A sampled or scored token. Its log-probabilities are filled in only if the request asks for them."""

    id: int
    logprob: float = 0.0
    top: Sequence[TopLogprob] = ()


@dataclass(slots=True)
class ChunkResult:
    """What a step produced for one scheduled chunk."""

    sequence_id: int
    prompt: list[Token] = field(default_factory=list)
    # The accepted draft tokens, and then one more token.
    sampled: list[Token] = field(default_factory=list)
    error: str | None = None
    # The grammar mask was not ready, so nothing was sampled and the router schedules the position again.
    mask_is_late: bool = False


class StepOutput(NamedTuple):
    """A rank's reply to one step."""

    step_id: int
    results: Sequence[ChunkResult] = ()
    compute_nanoseconds: int = 0
    expert_cache: ExpertCacheStats | None = None
    # It names a weights file that has changed while it was served. The step then has no results.
    checkpoint_error: str | None = None
