"""Which guesses at the next tokens are worth a row of the step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A step takes about as long as this many rows more than it has, as it reads the weights however few those are.
# On the low side, for a mixture of experts, where each row brings its own experts to read.
_FIXED_COST_IN_ROWS = 2


class Draft(NamedTuple):
    token: int
    # That it will be accepted, which takes all the drafts before it too.
    chance: float


class Drafter(Protocol):
    """Follows one sequence. Whatever it proposes, the answer is the same; every rank must propose the same."""

    def propose(self, most: int) -> list[Draft]: ...


def worth_verifying(proposals: Sequence[Sequence[Draft]]) -> list[list[int]]:
    """Cuts each sequence's proposal to the length that gives the step the most tokens for its time.

    The likeliest drafts are taken while they raise that rate. So the larger the batch, the surer they must be.
    """
    chosen: list[list[int]] = [[] for _ in proposals]
    expected_tokens, cost = float(len(proposals)), len(proposals) + _FIXED_COST_IN_ROWS
    candidates = [(draft, tokens) for proposal, tokens in zip(proposals, chosen, strict=True) for draft in proposal]
    for draft, tokens in sorted(candidates, key=lambda candidate: -candidate[0].chance):
        if draft.chance <= expected_tokens / cost:
            break
        tokens.append(draft.token)
        expected_tokens += draft.chance
        cost += 1
    return chosen
