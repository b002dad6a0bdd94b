"""The interface of a proposer, which guesses the next tokens for speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from text_generation_kernels.backend import Chunk
from text_generation_server.shard.input_batch import InputBatch
from text_generation_server.shard.sequence import SequenceState


class Proposal(NamedTuple):
    """A request for up to `num_drafts` draft tokens of one sequence."""

    sequence: SequenceState
    num_drafts: int


class Proposer(ABC):
    """A source of draft tokens. Drafts never change an answer, but every rank must propose the same ones."""

    # True if `after_step` needs the model's hidden state at every row of the batch.
    needs_hidden_states: ClassVar[bool] = False

    @abstractmethod
    def add_sequence(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def remove_sequence(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def acceptance_probs(self, sequence: SequenceState, max_drafts: int) -> list[float]:
        """Returns P(the first i drafts are all accepted), for each number i of drafts that could be proposed."""

    @abstractmethod
    def propose(self, proposals: Sequence[Proposal]) -> list[list[int]]:
        """Returns each proposal's draft tokens. It is called after `acceptance_probs`, in the same step."""

    def after_step(self, batch: InputBatch, hidden_states: Tensor) -> None:
        """Lets the proposer see a forward pass. The speculator calls it once the tokens have been sampled."""
        return

    def capture_graphs(self, batch_sizes: Sequence[int]) -> None:
        """Captures the decode steps of the proposer's own model, if it has one."""
        return

    def dummy_run(self, chunks: Sequence[Chunk], hidden_states: Tensor) -> None:
        """Runs the proposer's own model, if it has one, as it would run after a warm-up step of `chunks`."""
        return
