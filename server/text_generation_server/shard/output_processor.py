"""From a step's logits to its tokens: prompt log-probabilities, sampling under grammar masks, and verifying drafts.

A draft is accepted if it equals the token that the sampler picks at its position. So the sampler sees exactly what it
would see without speculative decoding, and the answer is the same.
"""

from collections.abc import Iterable, Sequence

from text_generation_server.shard.input_batch import OutputRow
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import Sampler, SamplerInput, SamplerTask
from text_generation_server.shard.step import Token
from text_generation_server.shard.structured_output.masks import MaskCollector, StructuredOutputManager
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError


class OutputProcessor:
    """Samples a batch's output rows, and appends the tokens to their sequences and results."""

    def __init__(self, sampler: Sampler, structured_output: StructuredOutputManager) -> None:
        self._sampler = sampler
        self._structured_output = structured_output

    def process(self, rows: Sequence[OutputRow], logits_slices: Iterable[Logits]) -> None:
        masks = self._structured_output.mask_collector()
        self._skip_late_masks(rows, masks)
        start = 0
        for logits in logits_slices:
            self._process_slice(rows[start : start + logits.num_rows], logits, masks)
            start += logits.num_rows

    def _skip_late_masks(self, rows: Sequence[OutputRow], masks: MaskCollector) -> None:
        """Waits briefly for the grammar masks. A sequence whose mask is late samples nothing in this step."""
        constrained = [
            (row, constraint)
            for row in rows
            if (constraint := self._structured_output.constraint_of(row.sequence))
            and row.gives_token
            and row.draft_token is None
            and not row.scores_prompt
        ]
        if not constrained:
            return
        is_whole_batch = len(constrained) == sum(row.draft_token is None for row in rows)
        masks.collect([constraint for _, constraint in constrained], is_whole_batch)
        for row, constraint in constrained:
            if not constraint.is_ready:
                row.result.mask_is_late = True
                row.gives_token = False

    def _process_slice(self, rows: Sequence[OutputRow], logits: Logits, masks: MaskCollector) -> None:
        """Calls the sampler in rounds, because a draft's row may have to wait for the token before it."""
        pending = dict(enumerate(rows))
        while pending:
            inputs = [found for index, row in pending.items() if (found := self._sampler_input(index, row, masks))]
            if not inputs:
                # Only rejected drafts are left.
                return
            for sampler_input, token in zip(inputs, self._sampler.sample(logits, inputs), strict=True):
                self._commit(pending.pop(sampler_input.row), token)

    def _sampler_input(self, index: int, row: OutputRow, masks: MaskCollector) -> SamplerInput | None:
        """Returns None if the row cannot be sampled yet."""
        sequence = row.sequence
        if not row.gives_token:
            return SamplerInput(index, sequence, row.position, SamplerTask.CHECK)
        if row.scores_prompt:
            return SamplerInput(index, sequence, row.position, SamplerTask.SCORE)

        constraint = self._structured_output.constraint_of(sequence)
        if not row.is_accepted():
            depends_on_earlier_tokens = constraint is not None or sequence.params.has_penalties
            if depends_on_earlier_tokens or not self._sampler.samples_unverified_drafts:
                return None
        allowed = None
        if constraint:
            masks.collect([constraint])
            if not constraint.is_ready:
                # A draft whose mask is late is dropped, as if it had been wrong.
                return None
            try:
                allowed = constraint.allowed_tokens()
            except GrammarError as error:
                _fail(row, f"the grammar failed: {error}")
        return SamplerInput(index, sequence, row.position, SamplerTask.SAMPLE, allowed)

    def _commit(self, row: OutputRow, token: Token | None) -> None:
        sequence = row.sequence
        if sequence.error or not row.is_accepted():
            return
        if token is None:
            _fail(row, "the model's logits are not finite")
        elif row.gives_token and row.scores_prompt:
            row.result.prompt.append(token)
        elif row.gives_token:
            if constraint := self._structured_output.constraint_of(sequence):
                constraint.advance(token.id)
            sequence.tokens.append(token.id)
            row.result.sampled.append(token)


def _fail(row: OutputRow, error: str) -> None:
    row.sequence.error = error
    row.result.error = error
