"""Runs the router's steps on the model."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from text_generation_kernels.backend import Span
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.constraints import Constraint, Constraints
from text_generation_server.shard.drafts import Draft, Drafter, worth_verifying
from text_generation_server.shard.lookup import Lookup
from text_generation_server.shard.matchers import GrammarError
from text_generation_server.shard.passes import Floats, Passes
from text_generation_server.shard.sampling import Sampler, report


@dataclass
class _Sequence:
    """The shard's mirror of a sequence that the router has admitted."""

    tokens: list[int]
    prompt_length: int
    top_logprobs: int
    sampler: Sampler
    drafter: Drafter
    constraint: Constraint | None
    blocks: list[int] = field(default_factory=list)
    error: str | None = None


class _Output(NamedTuple):
    """What to do with a row's logits, which predict the token at `position`."""

    sequence: _Sequence
    result: pb.ChunkResult
    position: int
    is_wanted: bool = True
    # The row's own token, if that was a guess.
    draft: int | None = None


@dataclass
class _Batch:
    """The inputs of one pass, and an output for each of the `rows` whose logits are computed."""

    spans: list[Span] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)

    def add(self, chunk: pb.Chunk, drafts: list[int], sequence: _Sequence, result: pb.ChunkResult) -> None:
        span = Span(min(chunk.start, len(sequence.tokens) - 1), chunk.length, sequence.blocks)
        scored = range(span.start + 1, min(span.end + 1, sequence.prompt_length)) if chunk.score_prompt else ()
        wanted = {*scored, span.end} if chunk.sample else set(scored)
        # The last row has seen all that the chunk cached, so it shows a NaN that others must not inherit.
        outputs = [_Output(sequence, result, position, position in wanted) for position in sorted({*wanted, span.end})]
        self._add_span(span, sequence.tokens[span.start : span.end], outputs)
        for position, draft in enumerate(drafts, span.end):
            # A span to itself takes decoding's path through attention, and so rounds as decoding would.
            output = _Output(sequence, result, position + 1, draft=draft)
            self._add_span(Span(position, 1, sequence.blocks), [draft], [output])

    def _add_span(self, span: Span, token_ids: list[int], outputs: list[_Output]) -> None:
        self.rows += [len(self.token_ids) + output.position - 1 - span.start for output in outputs]
        self.outputs += outputs
        self.spans.append(span)
        self.token_ids += token_ids


class Runner:
    """Every rank runs the same steps and sees the same logits, so all of them sample the same tokens."""

    def __init__(self, passes: Passes, constraints: Constraints) -> None:
        self._passes, self._constraints = passes, constraints
        self._sequences: dict[int, _Sequence] = {}

    def step(self, request: pb.StepRequest) -> pb.StepReply:
        for sequence_id in request.released:
            self._sequences.pop(sequence_id, None)
        for admission in request.admitted:
            self._admit(admission)

        reply, batch = pb.StepReply(step_id=request.step_id), _Batch()
        proposals = [self._propose(chunk) for chunk in request.chunks]
        for chunk, drafts in zip(request.chunks, worth_verifying(proposals), strict=True):
            sequence = self._sequences[chunk.sequence_id]
            result = reply.results.add(sequence_id=chunk.sequence_id, error=sequence.error)
            if not sequence.error:
                sequence.blocks[len(sequence.blocks) - chunk.dropped_blocks :] = chunk.new_blocks
                batch.add(chunk, drafts, sequence, result)
        if batch.spans:
            rows = self._passes.logits(batch.spans, batch.token_ids, batch.rows)
            for output, logits in zip(batch.outputs, rows, strict=True):
                _take(output, logits)
        return reply

    def _propose(self, chunk: pb.Chunk) -> list[Draft]:
        return self._sequences[chunk.sequence_id].drafter.propose(chunk.max_drafts) if chunk.max_drafts else []

    def _admit(self, admission: pb.Admission) -> None:
        tokens, length = list(admission.token_ids), admission.prompt_length
        sampler = Sampler(admission.sampling, self._passes.vocab_size, tokens[:length], tokens[length:])
        constraint = self._constraints.start(admission.sampling, tokens[length:])
        sequence = _Sequence(tokens, length, admission.sampling.top_logprobs, sampler, Lookup(tokens), constraint)
        self._sequences[admission.sequence_id] = sequence


def _take(output: _Output, logits: Floats) -> None:
    """Scores the prompt's token at the output's position, or samples one there."""
    sequence, result, position, is_wanted, draft = output
    # A draft stands only if it is what was just sampled, so the sampler sees what it would without drafts.
    if draft is not None and sequence.tokens[position - 1 :] != [draft]:
        return
    if sequence.error or not np.isfinite(logits.max()):
        sequence.error = result.error = "the model's logits are not finite"
    elif not is_wanted:
        return
    elif position < sequence.prompt_length:
        result.prompt.append(report(logits, sequence.tokens[position], sequence.top_logprobs))
    else:
        try:
            allowed = sequence.constraint.allowed() if sequence.constraint else None
        except GrammarError as error:
            sequence.error = result.error = f"the grammar failed: {error}"
            return
        token = sequence.sampler.sample(logits, position, allowed)
        if sequence.constraint:
            sequence.constraint.advance(token.id)
        sequence.tokens.append(token.id)
        result.sampled.append(token)
