"""Which guesses at the next tokens are worth a row of the step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A step takes about as long as this many rows more than it has, as it reads the weights however few those are.
# On the low side, for a mixture of experts, where each row brings its own experts to read.
_FIXED_COST_IN_ROWS = 2


class Drafter(Protocol):
    """Follows one sequence. Whatever it drafts, the answer is the same; every rank must draft the same."""

    def chances(self, most: int) -> list[float]:
        """For each draft that it could make: that it will be accepted, which takes all the drafts before it too."""

    def drafts(self, count: int) -> list[int]:
        """Up to `count` of those whose `chances` it has just given."""


class Order(NamedTuple):
    """How many drafts to take, and from whom."""

    drafter: Drafter
    length: int


def worth_verifying(drafters: Sequence[Sequence[Drafter]], limits: Sequence[int]) -> list[Order]:
    """Given each sequence's drafters and its most drafts, what gives the step the most tokens for its time.

    A sequence's drafts all come from the drafter that promises most. The likeliest are taken while they raise the
    rate. So the larger the batch, the surer they must be.
    """
    offers = [_best_offer(*sequence) for sequence in zip(drafters, limits, strict=True)]
    counts = [0] * len(offers)
    expected_tokens, cost = float(len(offers)), len(offers) + _FIXED_COST_IN_ROWS
    candidates = [(chance, index) for index, (_, chances) in enumerate(offers) for chance in chances]
    for chance, index in sorted(candidates, key=lambda candidate: -candidate[0]):
        if chance <= expected_tokens / cost:
            break
        counts[index] += 1
        expected_tokens += chance
        cost += 1
    return [Order(drafter, count) for (drafter, _), count in zip(offers, counts, strict=True)]


def _best_offer(drafters: Sequence[Drafter], most: int) -> tuple[Drafter, list[float]]:
    offers = [(drafter, drafter.chances(most) if most else []) for drafter in drafters]
    return max(offers, key=lambda offer: sum(offer[1]))
