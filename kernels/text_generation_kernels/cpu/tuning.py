"""Auto-tuning of the CPU kernels' prefetch strategy, which changes their speed and never their results."""

import statistics
import time
from collections.abc import Callable

from text_generation_kernels import _native

_DEFAULT_STRATEGY = 0
# A faster step than this has its weights in the CPU's cache, so prefetching makes no difference.
_MIN_STEP_SECONDS = 0.002
_TUNING_SECONDS = 0.75
_MIN_ROUNDS = 3
# A smaller speed-up over the default strategy may be noise.
_MIN_SPEEDUP = 1.03


def tune_prefetching(engine: _native.Engine, decode: Callable[[], object]) -> None:
    """Times `decode` with each prefetch strategy, and leaves `engine` with the fastest."""

    def time_step(strategy: int) -> float:
        engine.set_prefetch_strategy(strategy)
        start = time.perf_counter()
        decode()
        return time.perf_counter() - start

    if any(time_step(_DEFAULT_STRATEGY) < _MIN_STEP_SECONDS for _ in range(2)):
        return

    # The strategies take turns, and are compared within each round, because a shared machine's speed drifts.
    strategies = range(_native.Engine.NUM_PREFETCH_STRATEGIES)
    deadline = time.perf_counter() + _TUNING_SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append([time_step(strategy) for strategy in strategies])

    def speedup(strategy: int) -> float:
        return statistics.median(seconds[_DEFAULT_STRATEGY] / seconds[strategy] for seconds in rounds)

    fastest = max(strategies, key=speedup)
    engine.set_prefetch_strategy(fastest if speedup(fastest) > _MIN_SPEEDUP else _DEFAULT_STRATEGY)
