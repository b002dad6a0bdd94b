"""Blocks the grammar sandbox's lanes, so that a test can keep a grammar job waiting without sleeping."""

import contextlib
import threading

from text_generation_server.shard.structured_output.sandbox.lanes import Lane


@contextlib.contextmanager
def occupied(sandbox, lanes=tuple(Lane)):
    """Keeps every thread of these lanes busy during the `with` block, so that no job can start in them."""
    done = threading.Event()
    for lane in lanes:
        executor = sandbox.lanes[lane]
        for _ in range(executor._max_workers):
            executor.submit(done.wait)
    try:
        yield
    finally:
        done.set()
