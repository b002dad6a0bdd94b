"""The input batch: a step's tokens laid end to end, and what to do with each row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from text_generation_kernels.backend import Chunk
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.step import ChunkResult, ScheduledChunk


@dataclass(slots=True)
class OutputRow:
    """A row of the batch whose logits are computed. They predict the sequence's token at `position`."""

    sequence: SequenceState
    result: ChunkResult
    position: int
    # False if the logits are only checked for NaN.
    gives_token: bool = True
    # The row's input token, if that is a draft.
    draft_token: int | None = None

    @property
    def scores_prompt(self) -> bool:
        return self.position < self.sequence.prompt_length

    def is_accepted(self) -> bool:
        """True unless this row is a draft that differs from the token sampled before it, or that is not sampled yet."""
        return self.draft_token is None or self.sequence.tokens[self.position - 1 :] == [self.draft_token]


class AcceptedRows(NamedTuple):
    """The rows of one sequence that are valid after sampling: its scheduled chunk, then each accepted draft."""

    sequence: SequenceState
    chunks: Sequence[Chunk]
    # The rows are consecutive in the batch, from this one on.
    first_row: int
    has_sampled: bool


class _Entry(NamedTuple):
    """Where one sequence starts in the batch."""

    sequence: SequenceState
    result: ChunkResult
    first_chunk: int
    first_row: int


class InputBatch:
    """The inputs of one forward pass, and the results that the step fills in."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.token_ids: list[int] = []
        self.output_rows: list[OutputRow] = []
        # The index in `token_ids` of each of the output rows.
        self.output_indices: list[int] = []
        # There is one result for each scheduled chunk, in the scheduler's order.
        self.results: list[ChunkResult] = []
        self._entries: list[_Entry] = []

    def add(self, sequence: SequenceState, scheduled: ScheduledChunk, draft_tokens: Sequence[int]) -> None:
        """Adds a scheduled chunk and the drafts that follow it. A sequence that has failed only repeats its error."""
        result = ChunkResult(scheduled.sequence_id, error=sequence.error)
        self.results.append(result)
        if sequence.error:
            return
        self._entries.append(_Entry(sequence, result, len(self.chunks), len(self.token_ids)))

        # The router schedules ahead as if every draft were accepted, so its start may be past the last token.
        start = min(scheduled.start, len(sequence.tokens) - 1)
        chunk = Chunk(start, scheduled.length, sequence.block_table, sequence.sliding_window_block_table)
        end = chunk.end
        rows = []
        if scheduled.score_prompt:
            scored = range(start + 1, min(end, sequence.prompt_length))
            rows = [OutputRow(sequence, result, position) for position in scored]
        # The last row always has logits: it attends to all that the chunk cached, so a NaN there shows before the
        # prefix cache can pass it to another request.
        gives_token = scheduled.sample or (scheduled.score_prompt and end < sequence.prompt_length)
        rows.append(OutputRow(sequence, result, end, gives_token))
        self._add_chunk(chunk, sequence.tokens[start:end], rows)

        # Each draft is a chunk of its own, so that it takes decode's path through attention and rounds as decode does.
        for position, token in enumerate(draft_tokens, end):
            row = OutputRow(sequence, result, position + 1, draft_token=token)
            self._add_chunk(chunk._replace(start=position, length=1), [token], [row])

    def accepted_rows(self) -> list[AcceptedRows]:
        """Returns each sequence's accepted rows. Call this after sampling."""
        accepted = []
        for sequence, result, first_chunk, first_row in self._entries:
            # Every sampled token came from a chunk of its own: the scheduled one, or an accepted draft.
            num_chunks = max(len(result.sampled), 1)
            chunks = self.chunks[first_chunk : first_chunk + num_chunks]
            accepted.append(AcceptedRows(sequence, chunks, first_row, has_sampled=bool(result.sampled)))
        return accepted

    def _add_chunk(self, chunk: Chunk, token_ids: Sequence[int], rows: Sequence[OutputRow]) -> None:
        # The logits for position p come from the token at p - 1.
        offset = len(self.token_ids) - chunk.start - 1
        self.output_indices += [offset + row.position for row in rows]
        self.output_rows += rows
        self.chunks.append(chunk)
        self.token_ids += token_ids
