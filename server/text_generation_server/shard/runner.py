"""Runs the router's steps on the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, Span
from text_generation_server.layers.step import LayerCache, Step
from text_generation_server.models.decoder import Decoder
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.cache import BLOCK_SIZE
from text_generation_server.shard.sampling import Floats, Sampler, report

# Scoring a prompt needs logits for every position, so they are computed this many numbers at a time.
_MOST_LOGITS = 1 << 24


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

    def __init__(self, model: Decoder, backend: Backend, caches: Sequence[LayerCache]) -> None:
        self._model, self._backend, self._caches = model, backend, caches
        self._sequences: dict[int, _Sequence] = {}

    @torch.inference_mode()
    def step(self, request: pb.StepRequest) -> pb.StepReply:
        for sequence_id in request.released:
            self._sequences.pop(sequence_id, None)
        for admission in request.admitted:
            self._admit(admission)

        reply = pb.StepReply(step_id=request.step_id)
        spans, token_ids, rows = [], list[int](), []
        # For each of `rows`: whose it is, and the position of the token that it predicts.
        outputs: list[tuple[_Sequence, pb.ChunkResult, int]] = []
        for chunk in request.chunks:
            sequence = self._sequences[chunk.sequence_id]
            result = reply.results.add(sequence_id=chunk.sequence_id, error=sequence.error)
            if sequence.error:
                continue
            sequence.blocks += chunk.new_blocks
            span = Span(chunk.start, chunk.length, sequence.blocks)
            scored = range(span.start + 1, min(span.end + 1, sequence.prompt_length)) if chunk.score_prompt else ()
            for position in (*scored, span.end) if chunk.sample else scored:
                rows.append(len(token_ids) + position - 1 - span.start)
                outputs.append((sequence, result, position))
            spans.append(span)
            token_ids += sequence.tokens[span.start : span.end]
        if spans:
            hidden = self._model.forward(Step(self._backend, BLOCK_SIZE, spans, token_ids, rows), self._caches)
            for (sequence, result, position), logits in zip(outputs, self._logits(hidden), strict=True):
                _take(sequence, result, position, logits)
        return reply

    def _admit(self, admission: pb.Admission) -> None:
        tokens, length = list(admission.token_ids), admission.prompt_length
        sampler = Sampler(admission.sampling, self._model.vocabulary.size, tokens[:length], tokens[length:])
        self._sequences[admission.sequence_id] = _Sequence(tokens, length, admission.sampling.top_logprobs, sampler)

    def _logits(self, hidden: Tensor) -> Iterator[Floats]:
        count = max(1, _MOST_LOGITS // self._model.vocabulary.size)
        for first in range(0, hidden.shape[0], count):
            yield from self._model.vocabulary.logits(hidden[first : first + count]).float().cpu().numpy()


def _take(sequence: _Sequence, result: pb.ChunkResult, position: int, logits: Floats) -> None:
    """Scores the prompt's token at `position`, or samples one there."""
    if sequence.error or not np.isfinite(logits.max()):
        sequence.error = result.error = "the model's logits are not finite"
    elif position < sequence.prompt_length:
        result.prompt.append(report(logits, sequence.tokens[position], sequence.top_logprobs))
    else:
        token = sequence.sampler.sample(logits, position)
        sequence.tokens.append(token.id)
        result.sampled.append(token)
