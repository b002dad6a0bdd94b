"""The speculator, which decides how many draft tokens a step verifies, and which proposer supplies them."""

from collections.abc import Sequence

from torch import Tensor

from text_generation_server.shard.input_batch import InputBatch
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.base import Sampler
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.mtp import MtpProposer
from text_generation_server.shard.spec_decode.ngram import NgramProposer
from text_generation_server.shard.spec_decode.proposer import Proposal, Proposer

# The cost model is: step time ∝ rows + 2. The constant stands for reading the weights, however few rows there are.
# It is on the low side because of MoE models, in which each row brings more experts to read.
_FIXED_COST_IN_ROWS = 2


def make_proposers(model_runner: ModelRunner, sampler: Sampler) -> list[Proposer]:
    if model_runner.model.draft_model:
        return [MtpProposer(model_runner, sampler), NgramProposer()]
    return [NgramProposer()]


class Speculator:
    """The worker's one entry to speculative decoding. In each step, a sequence drafts with its best proposer."""

    def __init__(self, proposers: Sequence[Proposer]) -> None:
        self.proposers = proposers
        self.needs_hidden_states = any(proposer.needs_hidden_states for proposer in proposers)

    def add_sequence(self, sequence: SequenceState) -> None:
        for proposer in self.proposers:
            proposer.add_sequence(sequence)

    def remove_sequence(self, sequence: SequenceState) -> None:
        for proposer in self.proposers:
            proposer.remove_sequence(sequence)

    def propose(self, sequences: Sequence[SequenceState], max_drafts: Sequence[int]) -> list[Sequence[int]]:
        """Returns each sequence's draft tokens, of which there are at most its `max_drafts`."""
        drafts: list[Sequence[int]] = [()] * len(sequences)
        if not any(max_drafts):
            return drafts
        best = [self._best_proposer(sequence, limit) for sequence, limit in zip(sequences, max_drafts, strict=True)]
        counts = choose_draft_counts([probs for _, probs in best])
        for proposer in self.proposers:
            indices = [index for index, (chosen, _) in enumerate(best) if chosen is proposer and counts[index]]
            proposals = [Proposal(sequences[index], counts[index]) for index in indices]
            for index, tokens in zip(indices, proposer.propose(proposals), strict=True):
                drafts[index] = tokens
        return drafts

    def after_step(self, batch: InputBatch, hidden_states: Tensor) -> None:
        for proposer in self.proposers:
            proposer.after_step(batch, hidden_states)

    def _best_proposer(self, sequence: SequenceState, max_drafts: int) -> tuple[Proposer | None, list[float]]:
        """Returns the proposer with the most expected accepted drafts, and its acceptance probabilities."""
        if not max_drafts:
            return None, []
        offers = [(proposer, proposer.acceptance_probs(sequence, max_drafts)) for proposer in self.proposers]
        return max(offers, key=lambda offer: sum(offer[1]))


def choose_draft_counts(acceptance_probs: Sequence[Sequence[float]]) -> list[int]:
    """Returns how many drafts each sequence should verify, to maximise the step's expected tokens ÷ its cost.

    Drafts are taken likeliest first, while they raise that ratio. So the larger the batch, the surer a draft must be.
    """
    counts = [0] * len(acceptance_probs)
    expected_tokens = float(len(counts))
    cost = len(counts) + _FIXED_COST_IN_ROWS
    candidates = [(prob, index) for index, probs in enumerate(acceptance_probs) for prob in probs]
    for prob, index in sorted(candidates, key=lambda candidate: -candidate[0]):
        if prob <= expected_tokens / cost:
            break
        counts[index] += 1
        expected_tokens += prob
        cost += 1
    return counts
