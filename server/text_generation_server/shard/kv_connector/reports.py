"""The connector's reports to the router. They mirror the messages of proto/shard.proto."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Condition
from typing import Literal, NamedTuple

# No request waits for a removed key or for the totals, so those are sent at most this often.
_POLL_SECONDS = 0.25

BlockEvent = Literal["written", "read", "evicted", "dropped", "write_failed", "read_failed"]


class LoadResult(NamedTuple):
    """The end of a load, with the number of its leading blocks that were filled."""

    load_id: int
    num_loaded: int


@dataclass
class ConnectorStats:
    """The size of the rank's files, and its running totals in blocks."""

    stored_bytes: int = 0
    written: int = 0
    read: int = 0
    evicted: int = 0
    dropped: int = 0
    write_failed: int = 0
    read_failed: int = 0


class ConnectorReport(NamedTuple):
    """What has changed since the previous report."""

    added: Sequence[bytes]
    removed: Sequence[bytes]
    loads: Sequence[LoadResult]
    stats: ConnectorStats


class Reporter:
    """Gathers changes from any thread. They merge until they are sent, so a slow reader costs no memory."""

    def __init__(self) -> None:
        self._changed = Condition()
        # A key can be loaded while it has any copy: a file, a pending store, or both.
        self._num_copies = Counter[bytes]()
        self._added: set[bytes] = set()
        self._removed: set[bytes] = set()
        self._loads: list[LoadResult] = []
        self._stats = ConnectorStats()

    def add_copy(self, key: bytes) -> None:
        with self._changed:
            self._num_copies[key] += 1
            if self._num_copies[key] == 1:
                _record_change(key, self._added, self._removed)
                self._changed.notify_all()

    def remove_copy(self, key: bytes) -> None:
        with self._changed:
            self._num_copies[key] -= 1
            if not self._num_copies[key]:
                del self._num_copies[key]
                _record_change(key, self._removed, self._added)

    def finish_load(self, result: LoadResult) -> None:
        with self._changed:
            self._loads.append(result)
            self._changed.notify_all()

    def count(self, event: BlockEvent) -> None:
        with self._changed:
            setattr(self._stats, event, getattr(self._stats, event) + 1)

    def set_stored_bytes(self, num_bytes: int) -> None:
        with self._changed:
            self._stats.stored_bytes = num_bytes

    def reports(self, is_wanted: Callable[[], bool]) -> Iterator[ConnectorReport]:
        with self._changed:
            report = ConnectorReport(list(self._num_copies), [], [], self._take_changes().stats)
        yield report
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._added or self._loads, _POLL_SECONDS)
                # This is checked before the changes are taken, since they may belong to the next reader.
                if not is_wanted():
                    return
                previous, report = report, self._take_changes()
            if report != ConnectorReport([], [], [], previous.stats):
                yield report

    def _take_changes(self) -> ConnectorReport:
        report = ConnectorReport(list(self._added), list(self._removed), self._loads, replace(self._stats))
        self._added, self._removed, self._loads = set(), set(), []
        return report


def _record_change(key: bytes, changes: set[bytes], opposite_changes: set[bytes]) -> None:
    if key in opposite_changes:
        opposite_changes.remove(key)
    else:
        changes.add(key)
