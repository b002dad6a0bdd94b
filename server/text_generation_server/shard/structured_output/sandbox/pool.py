"""The sandbox's two bounded caches: idle grammar workers, and the results of compiling grammars."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.structured_output.sandbox.processes import GrammarWorker

# The most that all idle workers together may have allocated.
MAX_IDLE_BYTES = 512_000_000
# Spare workers are the idle ones that no request owns. They are kept in case another request has the same grammar.
MAX_SPARE_BYTES = 64_000_000
MAX_SPARE_WORKERS = 4
# A result takes under a kilobyte.
_MAX_COMPILE_RESULTS = 4096


class GrammarWorkerPool:
    """The grammar workers that are between jobs. Any may be evicted, since a new one can replay a sequence's tokens."""

    def __init__(self) -> None:
        self._owned: dict[Hashable, GrammarWorker] = {}
        # The key is the grammar's digest, and the least recently used comes first.
        self._spare: dict[bytes, GrammarWorker] = {}
        self._lock = threading.Lock()

    def take(self, owner: Hashable, digest: bytes | None) -> GrammarWorker | None:
        """Removes and returns the owner's worker, or else a spare one for the grammar with that `digest`."""
        with self._lock:
            return self._owned.pop(owner, None) or (self._spare.pop(digest, None) if digest else None)

    def put_back(self, owner: Hashable, worker: GrammarWorker) -> None:
        with self._lock:
            self._owned[owner] = worker
            evicted = self._evict()
        for other in evicted:
            other.close()

    def release(self, owner: Hashable, digest: bytes) -> None:
        """Makes the owner's worker a spare one, or closes it if it has grown too large."""
        with self._lock:
            if (worker := self._owned.pop(owner, None)) is None:
                return
            is_kept = worker.allocated_bytes <= MAX_SPARE_BYTES
            evicted = [self._spare.pop(digest, None) if is_kept else worker]
            if is_kept:
                self._spare[digest] = worker
            evicted += self._evict()
        for other in filter(None, evicted):
            other.close()

    def _evict(self) -> list[GrammarWorker]:
        """Removes the oldest spare workers and the largest owned ones, until the pool is within its limits."""
        spare, owned = self._spare, self._owned
        evicted = []
        while len(spare) > MAX_SPARE_WORKERS or _total_bytes(spare.values()) > MAX_SPARE_BYTES:
            evicted.append(spare.pop(next(iter(spare))))
        while _total_bytes(owned.values()) > MAX_IDLE_BYTES - MAX_SPARE_BYTES:
            evicted.append(owned.pop(max(owned, key=lambda owner: owned[owner].allocated_bytes)))
        return evicted


def _total_bytes(workers: Iterable[GrammarWorker]) -> int:
    return sum(worker.allocated_bytes for worker in workers)


class CompileResultCache:
    """An LRU cache from a grammar's digest to the seconds that it took to compile, or to why it was refused."""

    def __init__(self) -> None:
        self._results: OrderedDict[bytes, float | str] = OrderedDict()
        self._lock = threading.Lock()

    def seconds_to_compile(self, digest: bytes) -> float | None:
        """Returns None if the grammar is new, and raises `GrammarError` if it was refused."""
        with self._lock:
            if digest not in self._results:
                return None
            self._results.move_to_end(digest)
            if isinstance(result := self._results[digest], str):
                raise GrammarError(result)
            return result

    def record(self, digest: bytes, result: float | str) -> None:
        """Keeps only the first result, so that a grammar near a limit cannot fail a request that it has let in."""
        with self._lock:
            self._results.setdefault(digest, result)
            if len(self._results) > _MAX_COMPILE_RESULTS:
                self._results.popitem(last=False)
