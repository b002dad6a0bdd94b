"""The sampler's interface, which has one implementation on the host and one on the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.step import Token

# One row of logits, or of the scores that are derived from them.
Scores = NDArray[np.float32]
# True for each token id that may be sampled.
TokenMask = NDArray[np.bool_]


class SamplerTask(Enum):
    """What is wanted from a row of logits."""

    # Sample the token at the position, with the log-probabilities that the request asks for.
    SAMPLE = auto()
    # Sample a draft token, which needs no log-probabilities.
    DRAFT = auto()
    # Report the log-probability of the prompt's token at the position.
    SCORE = auto()
    # Only check that the logits are finite. The token that is returned means nothing.
    CHECK = auto()


class SamplerInput(NamedTuple):
    """One row of a sampler's batch. Its logits predict the sequence's token at `position`."""

    row: int
    sequence: SequenceState
    position: int
    task: SamplerTask
    allowed: TokenMask | None = None


class Sampler(ABC):
    """Turns a batch of logits into tokens.

    A random draw depends only on the seed, the position and the row's logits. So a token does not depend on the rest
    of the batch, nor on which implementation samples it.
    """

    # True if a draft's row is sampled before the draft is accepted, which wastes work to save round trips.
    samples_unverified_drafts: ClassVar[bool]

    @abstractmethod
    def add_sequence(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def remove_sequence(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def sample(self, logits: Logits, inputs: Sequence[SamplerInput]) -> list[Token | None]:
        """Returns a token for each input, or None if its logits have a NaN or +inf, or are all -inf.

        Penalties count the tokens that a sequence has at the time of the call.
        """
