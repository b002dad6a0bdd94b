"""The expert cache, which keeps the experts that recent steps have used most."""

import heapq
import math
from collections.abc import Container, Mapping
from typing import Generic, TypeVar

Value = TypeVar("Value")
# An expert's layer, and its id in that layer.
ExpertKey = tuple[int, int]

# A use counts half as much after this many decoding steps.
_HALF_LIFE_STEPS = 64
# A step with more tokens than this is mostly a prompt, and counts as less than one step in proportion.
_MAX_DECODE_TOKENS = 64


class ExpertCache(Generic[Value]):
    """A cache that evicts the least frequently used expert, with uses that fade over time.

    LRU would fail here twice: a prompt touches every expert and would flush the cache, and so would one token if the
    cache is small. Instead an expert's use in a step is the share of the step's tokens that chose it, so a whole prompt
    weighs no more than one decoded token. An expert is admitted only in place of those that are used less.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.num_bytes = 0
        self._entries: dict[ExpertKey, tuple[Value, int]] = {}
        # A score is log2 of the sum of an expert's uses. Later uses are made larger, so that no score need be faded.
        self._scores: dict[ExpertKey, float] = {}
        self._half_lives = 0.0
        # Each cached expert, with the score that it had when it was pushed. Scores only rise.
        self._heap: list[tuple[float, ExpertKey]] = []

    def __contains__(self, key: ExpertKey) -> bool:
        return key in self._entries

    def get(self, key: ExpertKey) -> Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def record_step(self, layer: int, tokens_by_expert: Mapping[int, int], num_tokens: int) -> None:
        """Counts one step's uses of a layer's experts, cached or not."""
        weight = min(1, _MAX_DECODE_TOKENS / num_tokens)
        # The first layer sees every token of a step and sets the clock. The last sees only those that need logits.
        if layer == 0:
            self._half_lives += weight / _HALF_LIFE_STEPS
        now = self._half_lives
        for expert, count in tokens_by_expert.items():
            faded = 2 ** (self._scores.get((layer, expert), -math.inf) - now)
            self._scores[layer, expert] = now + math.log2(faded + weight * count / num_tokens)

    def offer(self, key: ExpertKey, value: Value, num_bytes: int, in_use: Container[ExpertKey]) -> None:
        """Admits an expert that has been used, if there is room or room can be made without evicting any `in_use`."""
        score = self._scores[key]
        victims: list[tuple[float, ExpertKey]] = []
        free_bytes = self.capacity_bytes - self.num_bytes
        while free_bytes < num_bytes and self._heap:
            victims.append(self._pop_least_used())
            victim_score, victim = victims[-1]
            if victim_score >= score or victim in in_use:
                break
            free_bytes += self._entries[victim][1]
        if free_bytes < num_bytes:
            for spared in victims:
                heapq.heappush(self._heap, spared)
            return
        for _, victim in victims:
            self.num_bytes -= self._entries.pop(victim)[1]
        self._entries[key] = value, num_bytes
        self.num_bytes += num_bytes
        heapq.heappush(self._heap, (score, key))

    def resize(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        while self.num_bytes > capacity_bytes:
            _, victim = self._pop_least_used()
            self.num_bytes -= self._entries.pop(victim)[1]

    def _pop_least_used(self) -> tuple[float, ExpertKey]:
        while True:
            pushed_score, key = self._heap[0]
            if pushed_score == self._scores[key]:
                return heapq.heappop(self._heap)
            heapq.heapreplace(self._heap, (self._scores[key], key))
