"""Drafts by n-gram look-up: where a sequence repeats itself, it will likely go on as it did before."""

import math
from collections.abc import Sequence
from itertools import accumulate, count
from operator import mul

# The lengths of the n-grams that are indexed, in the order in which they are tried.
_ORDERS = (4, 2)
# A new match is measured back this far at most, so that a token costs the same in any context.
_LONGEST_MEASURED = 16
_FIRST_DOUBT = 4.0
_LEARNING_RATE = 0.4


class NgramProposer:
    """Follows an earlier passage that matches the end of `tokens`, a list that its owner appends to.

    A match of n tokens is taken to go on with odds of n to a doubt. That has a factor for the whole sequence and one
    for each n, since in a table or a list matches break at the same length again and again. Logistic regression fits
    them to every token, drafted or not, so it takes no row of a step to learn that drafts fail, or succeed again.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        # The position after each n-gram's latest occurrence, among the positions below `_indexed`.
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        # The `_matched` tokens before `_source` equal those before `_seen`.
        self._seen, self._source, self._matched = len(tokens), 0, 0
        self._doubt, self._doubt_at_length = _FIRST_DOUBT, dict[int, float]()

    def chances(self, most: int) -> list[float]:
        self._catch_up()
        lengths = range(self._matched, self._matched + most) if self._matched else ()
        return list(accumulate(map(self._chance, lengths), mul))

    def drafts(self, count: int) -> list[int]:
        # A passage that runs into the present is a loop, and goes round again.
        return [self._tokens[self._source + offset % (self._seen - self._source)] for offset in range(count)]

    def _chance(self, matched: int) -> float:
        return matched / (matched + self._doubt * self._doubt_at_length.get(matched, 1))

    def _learn(self, matched: int, went_on: bool) -> None:
        correction = math.exp(_LEARNING_RATE * (self._chance(matched) - went_on))
        self._doubt *= correction
        self._doubt_at_length[matched] = self._doubt_at_length.get(matched, 1) * correction

    def _catch_up(self) -> None:
        for token in self._tokens[self._seen :]:
            if self._matched:
                is_right = token == self._tokens[self._source]
                self._learn(self._matched, is_right)
                self._source += 1
                self._matched = self._matched + 1 if is_right else 0
        self._seen = len(self._tokens)
        if not self._matched:
            self._index()
            self._find_match()

    def _index(self) -> None:
        """Adds the n-grams whose next token has become known."""
        for order in _ORDERS:
            first = max(self._indexed, order)
            shifted = (self._tokens[first - back : -back] for back in range(order, 0, -1))
            self._followers.update(zip(zip(*shifted, strict=True), count(first)))
        self._indexed = self._seen

    def _find_match(self) -> None:
        tokens = self._tokens
        for order in _ORDERS:
            if source := self._followers.get(tuple(tokens[-order:])):
                longest = min(source, _LONGEST_MEASURED)
                differing = (back for back in range(order, longest) if tokens[source - 1 - back] != tokens[-1 - back])
                self._source, self._matched = source, next(differing, longest)
                return
