"""Capturing CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch


class Graphs:
    """Graphs share one pool of memory, so a replay may overwrite what another graph returned."""

    def __init__(self) -> None:
        # A pool ends with its last graph.
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        """`run` must have been called before, as compiling a kernel or connecting NCCL cannot be captured."""
        # Collecting an abandoned graph would spoil the capture, or end the pool that it is about to use.
        with _without_collection():
            graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
            # NCCL's watchdog thread asks after its events meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                run()
        self._graphs.add(graph)
        # The first replay sends the graph to the device, which no request should wait for.
        graph.replay()
        return graph.replay


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
