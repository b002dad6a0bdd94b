"""Runs the router's steps on the model."""

from dataclasses import dataclass, field

import numpy as np
import torch

from text_generation_kernels.backend import Span
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.passes import Floats, Passes
from text_generation_server.shard.sampling import Sampler, report


@dataclass
class _Sequence:
    """The shard's mirror of a sequence that the router has admitted."""

    tokens: list[int]
    prompt_length: int
    top_logprobs: int
    sampler: Sampler
    blocks: list[int] = field(default_factory=list)
    error: str | None = None


class Runner:
    """Every rank runs the same steps and sees the same logits, so all of them sample the same tokens."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._sequences: dict[int, _Sequence] = {}

    @torch.inference_mode()
    def step(self, request: pb.StepRequest) -> pb.StepReply:
        for sequence_id in request.released:
            self._sequences.pop(sequence_id, None)
        for admission in request.admitted:
            self._admit(admission)

        reply = pb.StepReply(step_id=request.step_id)
        spans, token_ids, rows = [], list[int](), []
        # For each of `rows`: whose it is, and the position of the token that it predicts, if that is wanted.
        outputs: list[tuple[_Sequence, pb.ChunkResult, int | None]] = []
        for chunk in request.chunks:
            sequence = self._sequences[chunk.sequence_id]
            result = reply.results.add(sequence_id=chunk.sequence_id, error=sequence.error)
            if sequence.error:
                continue
            sequence.blocks += chunk.new_blocks
            span = Span(chunk.start, chunk.length, sequence.blocks)
            scored = range(span.start + 1, min(span.end + 1, sequence.prompt_length)) if chunk.score_prompt else ()
            wanted = {*scored, span.end} if chunk.sample else set(scored)
            # The last row has seen all that the chunk cached, so it shows a NaN that others must not inherit.
            for position in sorted({*wanted, span.end}):
                rows.append(len(token_ids) + position - 1 - span.start)
                outputs.append((sequence, result, position if position in wanted else None))
            spans.append(span)
            token_ids += sequence.tokens[span.start : span.end]
        if spans:
            for output, logits in zip(outputs, self._passes.logits(spans, token_ids, rows), strict=True):
                _take(*output, logits)
        return reply

    def _admit(self, admission: pb.Admission) -> None:
        tokens, length = list(admission.token_ids), admission.prompt_length
        sampler = Sampler(admission.sampling, self._passes.vocab_size, tokens[:length], tokens[length:])
        self._sequences[admission.sequence_id] = _Sequence(tokens, length, admission.sampling.top_logprobs, sampler)


def _take(sequence: _Sequence, result: pb.ChunkResult, position: int | None, logits: Floats) -> None:
    """Scores the prompt's token at `position`, or samples one there."""
    if sequence.error or not np.isfinite(logits.max()):
        sequence.error = result.error = "the model's logits are not finite"
    elif position is None:
        return
    elif position < sequence.prompt_length:
        result.prompt.append(report(logits, sequence.tokens[position], sequence.top_logprobs))
    else:
        token = sequence.sampler.sample(logits, position)
        sequence.tokens.append(token.id)
        result.sampled.append(token)
