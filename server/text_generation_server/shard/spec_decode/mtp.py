"""The MTP proposer, which drafts with a checkpoint's multi-token prediction layer, as in DeepSeek-V3.

At position p, the MTP layer takes the target model's hidden state at p and the token at p + 1, and predicts the token
at p + 2. So it runs after each of the target's forward passes, once the tokens are sampled, and its last row gives the
first draft. Each further draft takes one more pass, on the layer's own last hidden state and draft. Those passes wait
for the next step, which brings the KV cache blocks for their rows and shows how many drafts would pay.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from text_generation_kernels.backend import Chunk
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.shard.input_batch import InputBatch
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.base import Sampler, SamplerInput, SamplerTask
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.proposer import Proposal, Proposer

_INITIAL_ACCEPTANCE_RATE = 0.8
_LEARNING_RATE = 0.1
# A depth that is no longer drafted gives no evidence. Its rate creeps towards the previous depth's, until it is tried.
_FORGETTING_RATE = 0.01


class MtpRunner(ModelRunner):
    """The model runner for the MTP layer, whose one extra input is the target model's hidden states."""

    def _forward(self, batch: ForwardBatch, extra_inputs: Sequence[Tensor]) -> Tensor:
        assert self.model.draft_model
        (target_hidden_states,) = extra_inputs
        return self.model.draft_model.forward(batch, self.kv_cache.draft_layers, target_hidden_states)

    def _dummy_extra_inputs(self, num_tokens: int) -> Sequence[Tensor]:
        shape = num_tokens, self.model.hidden_size
        return [torch.zeros(shape, dtype=self.backend.activation_dtype, device=self.backend.device)]


class MtpDrafts:
    """One sequence's draft tokens, and its acceptance rate at each depth.

    The first draft is made in every step, verified or not, so no row is spent to find out that drafts work again.
    """

    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        # The drafts stand for the tokens from position `_start` on.
        self.tokens: list[int] = []
        self._start = len(sequence.tokens)
        # The MTP layer's hidden state from which the last draft was sampled.
        self.hidden_state = torch.empty(0)
        # P(the draft at a depth is right | the drafts before it were right).
        self._acceptance_rates = defaultdict[int, float](lambda: _INITIAL_ACCEPTANCE_RATE)

    @property
    def next_position(self) -> int:
        """The position of the next token to draft."""
        return self._start + len(self.tokens)

    def acceptance_probs(self, max_drafts: int) -> list[float]:
        if not self.tokens:
            return []
        return list(accumulate((self._acceptance_rates[depth] for depth in range(max_drafts)), mul))

    def restart(self) -> None:
        """Learns from the tokens that were sampled in the drafts' places, and starts again after those tokens."""
        outcomes = list(zip(self.tokens, self.sequence.tokens[self._start :], strict=False))
        self.tokens = []
        self._start = len(self.sequence.tokens)
        rates = self._acceptance_rates
        for depth, (draft, sampled) in enumerate(outcomes):
            rates[depth] += _LEARNING_RATE * (float(draft == sampled) - rates[depth])
            if draft != sampled:
                return
        if untried_depth := len(outcomes):
            rates[untried_depth] += _FORGETTING_RATE * (rates[untried_depth - 1] - rates[untried_depth])


class MtpProposer(Proposer):
    """Runs the MTP layer over its own part of the KV cache, and samples drafts from it."""

    needs_hidden_states = True

    def __init__(self, target: ModelRunner, sampler: Sampler) -> None:
        self._runner = MtpRunner(target.model, target.backend, target.kv_cache)
        self._sampler = sampler
        self._drafts: dict[SequenceState, MtpDrafts] = {}

    def add_sequence(self, sequence: SequenceState) -> None:
        self._drafts[sequence] = MtpDrafts(sequence)

    def remove_sequence(self, sequence: SequenceState) -> None:
        del self._drafts[sequence]

    def acceptance_probs(self, sequence: SequenceState, max_drafts: int) -> list[float]:
        return self._drafts[sequence].acceptance_probs(max_drafts)

    def propose(self, proposals: Sequence[Proposal]) -> list[list[int]]:
        """Makes the drafts after the first, with one forward pass for each depth."""
        wanted = [(self._drafts[sequence], num_drafts) for sequence, num_drafts in proposals]
        depth = 1
        # A sequence whose logits were not finite has fewer drafts than `depth`, and drops out.
        while active := [drafts for drafts, count in wanted if len(drafts.tokens) == depth and depth < count]:
            # `after_step` rewrites these rows from the target's hidden states, before their block can be shared.
            chunks = [Chunk(drafts.next_position - 2, 1, drafts.sequence.block_table) for drafts in active]
            token_ids = [drafts.tokens[-1] for drafts in active]
            hidden_states = torch.stack([drafts.hidden_state for drafts in active])
            self._draft(active, chunks, token_ids, range(len(active)), hidden_states)
            depth += 1
        return [drafts.tokens[:count] for drafts, count in wanted]

    def after_step(self, batch: InputBatch, hidden_states: Tensor) -> None:
        """Brings the MTP layer's KV cache level with the target's, and makes each sequence's first draft."""
        owners: list[MtpDrafts | None] = []
        chunks: list[Chunk] = []
        token_ids: list[int] = []
        target_rows: list[int] = []
        last_rows: list[int] = []
        for accepted in batch.accepted_rows():
            drafts = self._drafts[accepted.sequence]
            drafts.restart()
            owners.append(drafts if accepted.has_sampled else None)
            start, end = accepted.chunks[0].start, accepted.chunks[-1].end
            chunks += accepted.chunks
            token_ids += _next_tokens(accepted.sequence, start, end)
            target_rows += range(accepted.first_row, accepted.first_row + end - start)
            last_rows.append(len(token_ids) - 1)
        self._draft(owners, chunks, token_ids, last_rows, self._runner.gather_rows(hidden_states, target_rows))

    def capture_graphs(self, batch_sizes: Sequence[int]) -> None:
        self._runner.capture_graphs(batch_sizes)

    def dummy_run(self, chunks: Sequence[Chunk], hidden_states: Tensor) -> None:
        num_tokens = len(hidden_states)
        # The copy stands for the accepted rows, which a real step gathers.
        output = self._runner.execute(chunks, [0] * num_tokens, range(num_tokens), [hidden_states.clone()])
        next(iter(output.logits))

    def _draft(
        self,
        owners: Sequence[MtpDrafts | None],
        chunks: Sequence[Chunk],
        token_ids: Sequence[int],
        output_rows: Sequence[int],
        target_hidden_states: Tensor,
    ) -> None:
        """Runs the MTP layer, and adds a draft to each output row's owner, unless the row's logits are not finite.

        A draft is sampled with the same noise as the target's token at its position will be. Where the two
        distributions are close, the two tokens then usually agree.
        """
        output = self._runner.execute(chunks, token_ids, output_rows, [target_hidden_states])
        # The next replay overwrites the graph's outputs, so the hidden states are copied.
        for drafts, hidden_state in zip(owners, output.hidden_states.clone(), strict=True):
            if drafts:
                drafts.hidden_state = hidden_state
        start = 0
        for logits in output.logits:
            inputs = [
                SamplerInput(row, drafts.sequence, drafts.next_position, SamplerTask.DRAFT)
                for row, drafts in enumerate(owners[start : start + logits.num_rows])
                if drafts
            ]
            start += logits.num_rows
            if not inputs:
                continue
            for sampler_input, token in zip(inputs, self._sampler.sample(logits, inputs), strict=True):
                if token is not None:
                    self._drafts[sampler_input.sequence].tokens.append(token.id)


def _next_tokens(sequence: SequenceState, start: int, end: int) -> list[int]:
    """Returns the token that follows each position in [start, end)."""
    tokens = sequence.tokens[start + 1 : end + 1]
    if len(tokens) < end - start:
        # Nothing follows the last token, but its row must be written since the prefix cache may share its block.
        tokens.append(sequence.tokens[-1])
    return tokens
