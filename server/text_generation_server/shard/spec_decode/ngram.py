"""The n-gram proposer (prompt look-up): where a sequence repeats an earlier passage, it drafts what followed then."""

import math
from collections.abc import Sequence
from itertools import accumulate, count
from operator import mul

from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.proposer import Proposal, Proposer

# The lengths of the n-grams that are indexed, in the order in which they are tried.
_NGRAM_SIZES = (4, 2)
# A new match is extended backwards to this length at most, so that a token costs the same in any context.
_MAX_MEASURED_MATCH = 16
_INITIAL_MISS_ODDS = 4.0
_LEARNING_RATE = 0.4


class NgramProposer(Proposer):
    """Drafts from each sequence's own tokens, with no model."""

    def __init__(self) -> None:
        self._matchers: dict[SequenceState, NgramMatcher] = {}

    def add_sequence(self, sequence: SequenceState) -> None:
        self._matchers[sequence] = NgramMatcher(sequence.tokens)

    def remove_sequence(self, sequence: SequenceState) -> None:
        del self._matchers[sequence]

    def acceptance_probs(self, sequence: SequenceState, max_drafts: int) -> list[float]:
        return self._matchers[sequence].acceptance_probs(max_drafts)

    def propose(self, proposals: Sequence[Proposal]) -> list[list[int]]:
        return [self._matchers[sequence].drafts(num_drafts) for sequence, num_drafts in proposals]


class NgramMatcher:
    """Tracks an earlier passage that matches the end of `tokens`, a list that its owner appends to.

    P(a match of n tokens continues) = n / (n + d × d_n), with the miss odds d and d_n learned online by logistic
    regression. There is a d_n for each length because in a table or a list, matches break at the same length again and
    again. They learn from every token, drafted or not, so no row of a step is spent to find out whether drafts work.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        # Maps an n-gram to the position after its latest occurrence, among the first `_num_indexed` positions.
        self._index: dict[tuple[int, ...], int] = {}
        self._num_indexed = 0
        # The `_match_length` tokens before position `_match_end` equal those before position `_num_seen`.
        self._num_seen = len(tokens)
        self._match_end = 0
        self._match_length = 0
        self._miss_odds = _INITIAL_MISS_ODDS
        self._miss_odds_by_length: dict[int, float] = {}

    def acceptance_probs(self, max_drafts: int) -> list[float]:
        self._catch_up()
        if not self._match_length:
            return []
        lengths = range(self._match_length, self._match_length + max_drafts)
        return list(accumulate(map(self._continuation_prob, lengths), mul))

    def drafts(self, num_drafts: int) -> list[int]:
        # A passage that runs into the end of the sequence is a loop, so the drafts wrap around.
        period = self._num_seen - self._match_end
        return [self._tokens[self._match_end + offset % period] for offset in range(num_drafts)]

    def _continuation_prob(self, length: int) -> float:
        return length / (length + self._miss_odds * self._miss_odds_by_length.get(length, 1))

    def _learn(self, length: int, continued: bool) -> None:
        correction = math.exp(_LEARNING_RATE * (self._continuation_prob(length) - float(continued)))
        self._miss_odds *= correction
        self._miss_odds_by_length[length] = self._miss_odds_by_length.get(length, 1) * correction

    def _catch_up(self) -> None:
        """Follows the match through the tokens that are new, and looks for another if it has broken."""
        for token in self._tokens[self._num_seen :]:
            if not self._match_length:
                break
            continued = token == self._tokens[self._match_end]
            self._learn(self._match_length, continued)
            self._match_end += 1
            self._match_length = self._match_length + 1 if continued else 0
        self._num_seen = len(self._tokens)
        if not self._match_length:
            self._update_index()
            self._find_match()

    def _update_index(self) -> None:
        """Indexes the n-grams whose next token has become known."""
        for size in _NGRAM_SIZES:
            first = max(self._num_indexed, size)
            # Zipping shifted slices builds the n-grams in C, which matters for a long prompt.
            shifted = [self._tokens[first - back : -back] for back in range(size, 0, -1)]
            ngrams = zip(*shifted, strict=True)
            self._index.update(zip(ngrams, count(first)))
        self._num_indexed = self._num_seen

    def _find_match(self) -> None:
        tokens = self._tokens
        for size in _NGRAM_SIZES:
            if end := self._index.get(tuple(tokens[-size:])):
                length = size
                while length < min(end, _MAX_MEASURED_MATCH) and tokens[end - 1 - length] == tokens[-1 - length]:
                    length += 1
                self._match_end = end
                self._match_length = length
                return
