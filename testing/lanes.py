"""Holding up the grammar workers' jobs, with no help from the clock."""

import contextlib
import threading

from text_generation_server.shard.structured_output.sandbox.lanes import Lane


@contextlib.contextmanager
def occupied(sandbox, lanes=tuple(Lane)):
    """No job starts in these lanes during the block."""
    done = threading.Event()
    for threads in map(sandbox.lanes.get, lanes):
        for _ in range(threads._max_workers):
            threads.submit(done.wait)
    try:
        yield
    finally:
        done.set()
