"""Choosing which of a layer's experts to read before its router has run."""

from collections.abc import Callable, Container

from torch import Tensor

from text_generation_kernels.moe import RouterGuess

# A wrong guess costs a whole read, and a right one only moves a read earlier. So most guesses must be right.
_MIN_PRECISION = 0.75
# The weight of the latest step in the running precision.
_SMOOTHING = 1 / 16


class LayerPrefetcher:
    """The guesses for one layer: the ids of hash routing, or else its router's choice for the previous layer's input.

    The residual stream changes little from one layer to the next, but how little depends on the model and the layer.
    So the router's guesses are always checked, and are acted on only while they are mostly right.
    """

    def __init__(self, guess: RouterGuess | None) -> None:
        self._guess = guess
        self._precision = 1.0
        self._guessed: list[int] = []
        self._known_ids: Tensor | None = None
        self._has_missed = True

    def expect(self, ids: Tensor) -> None:
        self._known_ids = ids

    def choose(self, x: Tensor | None, is_cached: Callable[[int], bool], limit: int) -> list[int]:
        """Returns up to `limit` experts to read, in the order of their use. `x` is the previous MoE layer's input."""
        if self._known_ids is not None:
            return _first_uncached(self._known_ids, is_cached, limit)
        # While every expert is cached, running the router twice would only cost time.
        if self._guess is None or x is None or not self._has_missed:
            return []
        self._guessed = _first_uncached(self._guess(x), is_cached, limit)
        return self._guessed if self._precision >= _MIN_PRECISION else []

    def record_step(self, needed: Container[int], has_missed: bool) -> None:
        if self._guessed:
            precision = sum(index in needed for index in self._guessed) / len(self._guessed)
            self._precision += _SMOOTHING * (precision - self._precision)
        self._guessed, self._known_ids, self._has_missed = [], None, has_missed


def _first_uncached(ids: Tensor, is_cached: Callable[[int], bool], limit: int) -> list[int]:
    return [index for index in sorted(set(ids.flatten().tolist())) if index >= 0 and not is_cached(index)][:limit]
