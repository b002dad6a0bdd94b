"""The experts that are being read and packed by a store's threads."""

import time
from collections.abc import Container
from concurrent.futures import Executor, Future

from text_generation_kernels.expert_store.cache import ExpertKey
from text_generation_kernels.moe import Expert, ExpertReader, MoEOps, PackedProjection, ProjectionReader


class ExpertLoads:
    """The experts in flight: those that have been asked for, and that their step has not finished with.

    Each projection is a task of its own, so that even one missed expert keeps several threads and the disk busy.
    """

    def __init__(self, ops: MoEOps, threads: Executor) -> None:
        self._ops = ops
        self._threads = threads
        self._loads: dict[ExpertKey, list[Future[PackedProjection]]] = {}
        # Loads that are no longer wanted, but that hold memory until they end.
        self._abandoned: list[list[Future[PackedProjection]]] = []
        self.wait_nanoseconds = 0

    def __len__(self) -> int:
        self._abandoned = [load for load in self._abandoned if not all(task.done() for task in load)]
        return len(self._loads) + len(self._abandoned)

    def __contains__(self, key: ExpertKey) -> bool:
        return key in self._loads

    def start(self, key: ExpertKey, reader: ExpertReader) -> None:
        self._loads[key] = [self._threads.submit(self._load_projection, read) for read in reader]

    def is_done(self, key: ExpertKey) -> bool:
        return key in self._loads and all(task.done() for task in self._loads[key])

    def wait_for(self, key: ExpertKey) -> Expert:
        """Returns an expert, which stays in flight until it is released. It raises whatever its reader raised."""
        started = time.perf_counter_ns()
        expert = Expert(*(task.result() for task in self._loads[key]))
        self.wait_nanoseconds += time.perf_counter_ns() - started
        return expert

    def release(self, key: ExpertKey) -> None:
        del self._loads[key]

    def abandon_all_but(self, wanted: Container[ExpertKey]) -> None:
        for key in [key for key in self._loads if key not in wanted]:
            self._abandoned.append(self._loads.pop(key))
            for task in self._abandoned[-1]:
                task.cancel()

    def _load_projection(self, read: ProjectionReader) -> PackedProjection:
        return self._ops.pack_projection(*read())
