"""How an expert store divides its memory between the cache and the experts that are being read."""

from typing import NamedTuple

# Freed memory is used again, but some lies in holes that are too small for the next expert.
_FRAGMENTATION = 1 / 32
# Experts of mixed sizes leave more holes than that. For each byte by which the arena outgrows the cache and the experts
# in flight, the cache gives up this many. Even holes of a quarter then stay within the allowance above.
_SHRINKAGE = 8
# The padding of very small experts would empty a very small cache, to save less than a part of one huge page.
_IGNORED_EXCESS_BYTES = 512 << 10
# Reads in flight get this share of the budget, within the next two limits.
_IN_FLIGHT_SHARE = 1 / 32
# Fewer would leave the disk or the cores idle, so a small budget gives up to half of itself for this many.
_WANTED_IN_FLIGHT = 4
_MAX_IN_FLIGHT = 64
_PROJECTIONS_PER_EXPERT = 3


class StoreBudget(NamedTuple):
    """The parts of a store's memory. Whatever the budget, one expert is in flight, on one thread."""

    cache_bytes: int
    # The most experts that are in memory, or on their way there, without being in the cache.
    max_in_flight: int
    num_threads: int
    in_flight_bytes: int

    def cache_capacity(self, arena_growth: int) -> int:
        """Returns how much the cache may hold, once the store has made the arena grow by `arena_growth` bytes."""
        excess = max(arena_growth - self.cache_bytes - self.in_flight_bytes - _IGNORED_EXCESS_BYTES, 0)
        return max(self.cache_bytes - _SHRINKAGE * excess, 0)

    @classmethod
    def divide(cls, total_bytes: int, expert_bytes: int, thread_bytes: int, max_threads: int) -> "StoreBudget":
        """`expert_bytes` is the size of the largest expert, and `thread_bytes` is what a thread needs to read one."""

        def with_in_flight(count: int) -> "StoreBudget":
            num_threads = min(max_threads, _PROJECTIONS_PER_EXPERT * count) if count > 1 else 1
            left = total_bytes - count * expert_bytes - num_threads * thread_bytes
            return cls(max(int(left * (1 - _FRAGMENTATION)), 0), count, num_threads, count * expert_bytes)

        count = min(max(int(total_bytes * _IN_FLIGHT_SHARE) // expert_bytes, _WANTED_IN_FLIGHT), _MAX_IN_FLIGHT)
        while count > 1 and with_in_flight(count).cache_bytes < total_bytes / 2:
            count -= 1
        return with_in_flight(count)
