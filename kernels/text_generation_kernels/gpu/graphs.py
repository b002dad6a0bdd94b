"""Capturing CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch


class Graphs:
    """Captures CUDA graphs into one memory pool. A replay may therefore overwrite another graph's outputs."""

    def __init__(self) -> None:
        # A pool is freed with its last graph, so the pool is always taken from a graph that is still alive.
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        """Captures `run`, and returns the function that replays it.

        `run` must have been called before, since compiling a kernel or connecting NCCL cannot be captured.
        """
        # Collecting an abandoned graph would spoil the capture, or free the pool that it is about to use.
        with _gc_disabled():
            graph = torch.cuda.CUDAGraph()
            pool = next((other.pool() for other in self._graphs), None)
            # NCCL's watchdog thread queries its events meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                run()
        self._graphs.add(graph)
        # The first replay uploads the graph to the device, which no request should wait for.
        graph.replay()
        return graph.replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
