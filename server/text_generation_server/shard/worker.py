"""The worker, which runs the router's steps on one rank."""

from collections.abc import Sequence

from text_generation_server.shard.input_batch import InputBatch
from text_generation_server.shard.model_runner import ModelOutput, ModelRunner
from text_generation_server.shard.output_processor import OutputProcessor
from text_generation_server.shard.sampling.factory import make_sampler
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.speculator import Speculator, make_proposers
from text_generation_server.shard.step import Admission, ChunkResult, StepInput
from text_generation_server.shard.structured_output.masks import StructuredOutputManager


class Worker:
    """Runs each step in three parts: prepare, execute and finish.

    Every rank runs the same steps and sees the same logits, so all ranks sample the same tokens.
    """

    def __init__(self, model_runner: ModelRunner, structured_output: StructuredOutputManager) -> None:
        self.model_runner = model_runner
        self.structured_output = structured_output
        self.sampler = make_sampler(model_runner.backend, model_runner.vocab_size)
        self.speculator = Speculator(make_proposers(model_runner, self.sampler))
        self._output_processor = OutputProcessor(self.sampler, structured_output)
        self._sequences: dict[int, SequenceState] = {}

    def step(self, step: StepInput) -> list[ChunkResult]:
        batch = self.prepare(step)
        if batch.chunks:
            self.finish(batch, self.execute(batch))
        return batch.results

    def prepare(self, step: StepInput) -> InputBatch:
        """Applies the scheduler's changes, proposes draft tokens, and lays out the batch."""
        for sequence_id in step.released:
            self._release(sequence_id)
        for admission in step.admitted:
            self._admit(admission)

        sequences = [self._sequences[chunk.sequence_id] for chunk in step.chunks]
        max_drafts = []
        for sequence, chunk in zip(sequences, step.chunks, strict=True):
            sequence.update_block_tables(chunk)
            max_drafts.append(0 if sequence.error else chunk.max_drafts)
        drafts = self.speculator.propose(sequences, max_drafts)

        batch = InputBatch()
        for sequence, chunk, draft_tokens in zip(sequences, step.chunks, drafts, strict=True):
            batch.add(sequence, chunk, draft_tokens)
        return batch

    def execute(self, batch: InputBatch) -> ModelOutput:
        """Runs the forward pass. On a GPU this only launches it."""
        return self.model_runner.execute(
            batch.chunks, batch.token_ids, batch.output_indices, all_hidden_states=self.speculator.needs_hidden_states
        )

    def finish(self, batch: InputBatch, output: ModelOutput) -> None:
        """Samples the tokens into the batch's results, and lets the proposers see them."""
        self._output_processor.process(batch.output_rows, output.logits)
        self.speculator.after_step(batch, output.hidden_states)

    def capture_graphs(self, batch_sizes: Sequence[int]) -> None:
        self.model_runner.capture_graphs(batch_sizes)
        for proposer in self.speculator.proposers:
            proposer.capture_graphs(batch_sizes)

    def release_all(self) -> None:
        for sequence_id in list(self._sequences):
            self._release(sequence_id)

    def _admit(self, admission: Admission) -> None:
        sequence = SequenceState(list(admission.token_ids), admission.prompt_length, admission.sampling)
        sibling = None if admission.grammar_of is None else self._sequences[admission.grammar_of]
        self.sampler.add_sequence(sequence)
        self.speculator.add_sequence(sequence)
        self.structured_output.add_sequence(sequence, sibling)
        self._sequences[admission.sequence_id] = sequence

    def _release(self, sequence_id: int) -> None:
        # The protocol lets a step release an id that is not known.
        if sequence := self._sequences.pop(sequence_id, None):
            self.sampler.remove_sequence(sequence)
            self.speculator.remove_sequence(sequence)
            self.structured_output.remove_sequence(sequence)
