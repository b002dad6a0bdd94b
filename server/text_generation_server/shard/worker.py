"""Runs the router's steps on the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.backend import Chunk, Sample
from text_generation_kernels.sampling import SampleRequest
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.device import Questions, as_token
from text_generation_server.shard.sampling.host import Floats, Mask, Sampler, report
from text_generation_server.shard.spec_decode.mtp import Computed, MtpProposer, follow, look_further
from text_generation_server.shard.spec_decode.ngram import NgramProposer
from text_generation_server.shard.spec_decode.proposer import Drafter, worth_verifying
from text_generation_server.shard.structured_output.masks import Constraint, Constraints, MaskCollector
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError


@dataclass
class _Sequence:
    """The shard's mirror of a sequence that the router has admitted."""

    tokens: list[int]
    prompt_length: int
    top_logprobs: int
    # The second where the back end samples.
    sampler: Sampler | Questions
    constraint: Constraint | None
    lookup: Drafter
    # If the model has a predictor.
    forecast: MtpProposer | None = None
    blocks: list[int] = field(default_factory=list)
    recent_blocks: list[int] = field(default_factory=list)
    error: str | None = None

    def update_blocks(self, chunk: pb.Chunk) -> None:
        kept = len(self.blocks) - chunk.dropped_blocks
        self.blocks[kept:], self.recent_blocks[kept:] = chunk.new_blocks, chunk.new_sliding_window_blocks

    def drafters(self) -> list[Drafter]:
        return [self.forecast, self.lookup] if self.forecast else [self.lookup]


class _Output(NamedTuple):
    """What to do with a row's logits, which predict the token at `position`."""

    sequence: _Sequence
    result: pb.ChunkResult
    position: int
    is_wanted: bool = True
    # The row's own token, if that was a guess.
    draft: int | None = None

    def stands(self) -> bool:
        """A draft does only if it is what was just sampled, so the sampler sees what it would without drafts."""
        return self.draft is None or self.sequence.tokens[self.position - 1 :] == [self.draft]

    def counts(self, is_finite: bool) -> bool:
        """Whether the row is to give a token. One that stands but is not finite fails its sequence."""
        if not self.stands():
            return False
        if self.sequence.error or not is_finite:
            self.fail(self.sequence.error or "the model's logits are not finite")
            return False
        return self.is_wanted

    def samples_first(self) -> bool:
        """Whether this is the row that samples its chunk's first token, which depends on no draft."""
        return self.is_wanted and self.draft is None and self.position >= self.sequence.prompt_length

    def has_mask(self, masks: MaskCollector) -> bool:
        """For a row that stands. A draft whose mask is late is dropped, as if it had been wrong."""
        if constraint := self.sequence.constraint:
            masks.collect([constraint])
        return constraint is None or constraint.is_ready

    def allowed(self) -> Mask | None:
        """Fails the sequence if its grammar does."""
        try:
            return self.sequence.constraint.allowed() if self.sequence.constraint else None
        except GrammarError as error:
            self.fail(f"the grammar failed: {error}")
            return None

    def fail(self, error: str) -> None:
        self.sequence.error = self.result.error = error

    def give(self, token: pb.Token) -> None:
        sequence = self.sequence
        if self.position < sequence.prompt_length:
            self.result.prompt.append(token)
            return
        if sequence.constraint:
            sequence.constraint.advance(token.id)
        sequence.tokens.append(token.id)
        self.result.sampled.append(token)


@dataclass
class _Batch:
    """The inputs of one pass, and an output for each of the `rows` whose logits are computed."""

    spans: list[Chunk] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)
    # For a predictor: each chunk's forecast, its result, its first span and its first row.
    _followed: list[tuple[MtpProposer, pb.ChunkResult, int, int]] = field(default_factory=list)

    def add(self, chunk: pb.Chunk, drafts: list[int], sequence: _Sequence, result: pb.ChunkResult) -> None:
        if sequence.forecast:
            self._followed.append((sequence.forecast, result, len(self.spans), len(self.token_ids)))
        span = Chunk(min(chunk.start, len(sequence.tokens) - 1), chunk.length, sequence.blocks, sequence.recent_blocks)
        scored = range(span.start + 1, min(span.end + 1, sequence.prompt_length)) if chunk.score_prompt else ()
        wanted = {*scored, span.end} if chunk.sample else set(scored)
        # The last row has seen all that the chunk cached, so it shows a NaN that others must not inherit.
        outputs = [_Output(sequence, result, position, position in wanted) for position in sorted({*wanted, span.end})]
        self._add_span(span, sequence.tokens[span.start : span.end], outputs)
        for position, draft in enumerate(drafts, span.end):
            # A span to itself takes decoding's path through attention, and so rounds as decoding would.
            output = _Output(sequence, result, position + 1, draft=draft)
            self._add_span(span._replace(start=position, length=1), [draft], [output])

    def _add_span(self, span: Chunk, token_ids: list[int], outputs: list[_Output]) -> None:
        self.rows += [len(self.token_ids) + output.position - 1 - span.start for output in outputs]
        self.outputs += outputs
        self.spans.append(span)
        self.token_ids += token_ids

    def computed(self) -> list[Computed]:
        """Once the tokens are sampled. Each came from a span of its own."""
        return [
            Computed(forecast, self.spans[span : span + max(len(result.sampled), 1)], row, bool(result.sampled))
            for forecast, result, span, row in self._followed
        ]


class Worker:
    """Every rank runs the same steps and sees the same logits, so all of them sample the same tokens."""

    def __init__(self, passes: ModelRunner, constraints: Constraints) -> None:
        self._passes, self._constraints = passes, constraints
        self._sequences: dict[int, _Sequence] = {}

    def step(self, request: pb.StepRequest) -> pb.StepReply:
        for sequence_id in request.released:
            self._release(sequence_id)
        for admission in request.admitted:
            self._admit(admission)

        reply, batch = pb.StepReply(step_id=request.step_id), _Batch()
        chunks = [(chunk, self._sequences[chunk.sequence_id]) for chunk in request.chunks]
        for chunk, sequence in chunks:
            sequence.update_blocks(chunk)
        for (chunk, sequence), drafts in zip(chunks, self._draft(chunks), strict=True):
            result = reply.results.add(sequence_id=chunk.sequence_id, error=sequence.error)
            if not sequence.error:
                batch.add(chunk, drafts, sequence, result)
        if batch.spans:
            self._run(batch)
        return reply

    def close(self) -> None:
        for sequence_id in list(self._sequences):
            self._release(sequence_id)

    def _release(self, sequence_id: int) -> None:
        if (sequence := self._sequences.pop(sequence_id, None)) and sequence.constraint:
            sequence.constraint.close()

    def _draft(self, chunks: Sequence[tuple[pb.Chunk, _Sequence]]) -> list[list[int]]:
        limits = [0 if sequence.error else chunk.max_drafts for chunk, sequence in chunks]
        if not any(limits):
            return [[]] * len(chunks)
        orders = worth_verifying([sequence.drafters() for _, sequence in chunks], limits)
        look_further(self._passes, orders)
        return [drafter.drafts(length) for drafter, length in orders]

    def _run(self, batch: _Batch) -> None:
        sample, masks = self._passes.backend.sample, self._constraints.collector()
        done = self._passes.run(batch.spans, batch.token_ids, batch.rows)
        outputs = iter(_without_late_masks(batch.outputs, masks))
        if sample:
            for logits in done.logits:
                _take_on_device(list(islice(outputs, len(logits))), logits, sample, masks)
        else:
            for output, row in zip(outputs, done.rows_on_host(), strict=True):
                _take(output, row, masks)
        if self._passes.has_predictor:
            follow(self._passes, batch.computed(), done.states)

    def _admit(self, admission: pb.Admission) -> None:
        tokens, length = list(admission.token_ids), admission.prompt_length
        backend, vocab_size = self._passes.backend, self._passes.vocab_size
        sampler = (
            Questions(admission.sampling, vocab_size, length)
            if backend.sample
            else Sampler(admission.sampling, vocab_size, tokens[:length], tokens[length:], backend.host_sampling_ops)
        )
        sibling = self._sequences[admission.grammar_of].constraint if admission.HasField("grammar_of") else None
        constraint = self._constraints.start(admission.sampling, tokens[length:], sibling)
        sequence = _Sequence(
            tokens, length, admission.sampling.top_logprobs, sampler, constraint, NgramProposer(tokens)
        )
        if self._passes.has_predictor:
            sequence.forecast = MtpProposer(tokens, sequence.blocks, sampler)
        self._sequences[admission.sequence_id] = sequence


def _without_late_masks(outputs: list[_Output], masks: MaskCollector) -> list[_Output]:
    """The outputs, with none wanted that would have to wait for its grammar."""
    constrained = [
        (row, constraint)
        for row, output in enumerate(outputs)
        if (constraint := output.sequence.constraint) and output.samples_first()
    ]
    if not constrained:
        return outputs
    is_idle = len(constrained) == sum(output.draft is None for output in outputs)
    masks.collect([constraint for _, constraint in constrained], is_idle)
    outputs = outputs.copy()
    for row, constraint in constrained:
        if not constraint.is_ready:
            outputs[row].result.mask_is_late = True
            outputs[row] = outputs[row]._replace(is_wanted=False)
    return outputs


def _take(output: _Output, logits: Floats, masks: MaskCollector) -> None:
    """Scores the prompt's token at the output's position, or samples one there."""
    sequence, position = output.sequence, output.position
    assert isinstance(sequence.sampler, Sampler)
    if not output.counts(sequence.sampler.can_use(logits)):
        return
    if position < sequence.prompt_length:
        output.give(report(logits, sequence.tokens[position], sequence.top_logprobs))
        return
    if not output.has_mask(masks):
        return
    allowed = output.allowed()
    if not sequence.error:
        output.give(sequence.sampler.sample(logits, position, allowed))


def _take_on_device(outputs: Sequence[_Output], logits: Tensor, sample: Sample, masks: MaskCollector) -> None:
    """As `_take`, for all rows at once. Only a draft under penalties or a grammar waits for the token before it.

    The first questions are worked out while the device is still computing the logits.
    """
    waiting = dict(enumerate(outputs))
    while questions := [question for row, output in waiting.items() if (question := _question(row, output, masks))]:
        for question, answer in zip(questions, sample(logits, questions)(), strict=True):
            output = waiting.pop(question.row)
            if output.counts(answer is not None) and answer:
                output.give(as_token(answer))


def _question(row: int, output: _Output, masks: MaskCollector) -> SampleRequest | None:
    sequence, position = output.sequence, output.position
    assert isinstance(sequence.sampler, Questions)
    if not output.is_wanted:
        return SampleRequest(row)
    if position < sequence.prompt_length:
        return sequence.sampler.score(row, sequence.tokens[position])
    if (sequence.constraint or sequence.sampler.depends_on_tokens) and not (output.stands() and output.has_mask(masks)):
        return None
    return sequence.sampler.sample(row, position, sequence.tokens, output.allowed())
