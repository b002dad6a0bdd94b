"""The workers that are between jobs, and the verdicts on grammars. Both are caches, bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.structured_output.sandbox.processes import Worker

# What all resting workers together may have allocated.
MOST_BYTES = 512_000_000
# Of those, the ones that are kept in case another request has the same grammar.
MOST_SPARE_BYTES, MOST_SPARE_WORKERS = 64_000_000, 4
# Each takes under a kilobyte.
_MOST_VERDICTS = 4096


class WorkerPool:
    """Any worker may be closed at any time, since a new one can catch up with a sequence's tokens."""

    def __init__(self) -> None:
        self._owned: dict[Hashable, Worker] = {}
        # By the digest of their grammar, least recently used first.
        self._spare: dict[bytes, Worker] = {}
        self._lock = threading.Lock()

    def take(self, owner: Hashable, digest: bytes | None) -> Worker | None:
        """The owner's worker, or else a spare one for the grammar with that `digest`."""
        with self._lock:
            return self._owned.pop(owner, None) or (self._spare.pop(digest, None) if digest else None)

    def put_back(self, owner: Hashable, worker: Worker) -> None:
        with self._lock:
            self._owned[owner] = worker
            surplus = self._take_surplus()
        for other in surplus:
            other.close()

    def disown(self, owner: Hashable, digest: bytes) -> None:
        with self._lock:
            if (worker := self._owned.pop(owner, None)) is None:
                return
            is_kept = worker.grown_bytes <= MOST_SPARE_BYTES
            surplus = [self._spare.pop(digest, None) if is_kept else worker]
            if is_kept:
                self._spare[digest] = worker
            surplus += self._take_surplus()
        for other in filter(None, surplus):
            other.close()

    def _take_surplus(self) -> list[Worker]:
        surplus, spare, owned = [], self._spare, self._owned
        while (
            len(spare) > MOST_SPARE_WORKERS or sum(worker.grown_bytes for worker in spare.values()) > MOST_SPARE_BYTES
        ):
            surplus.append(spare.pop(next(iter(spare))))
        while sum(worker.grown_bytes for worker in owned.values()) > MOST_BYTES - MOST_SPARE_BYTES:
            surplus.append(owned.pop(max(owned, key=lambda owner: owned[owner].grown_bytes)))
        return surplus


class Verdicts:
    """For each grammar's digest, the seconds that it took to compile, or why it was refused."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[bytes, float | str] = OrderedDict()
        self._lock = threading.Lock()

    def seconds_to_compile(self, digest: bytes) -> float | None:
        """None if the grammar is new. Raises `GrammarError` if it was refused."""
        with self._lock:
            if digest not in self._verdicts:
                return None
            self._verdicts.move_to_end(digest)
            if isinstance(verdict := self._verdicts[digest], str):
                raise GrammarError(verdict)
            return verdict

    def record(self, digest: bytes, verdict: float | str) -> None:
        """The first verdict stands, so that a grammar near a limit cannot fail a request that it has let in."""
        with self._lock:
            self._verdicts.setdefault(digest, verdict)
            if len(self._verdicts) > _MOST_VERDICTS:
                self._verdicts.popitem(last=False)
