"""Tensor-parallel ranks as local processes or threads, for testing sharded models without a server."""

import os
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import get_context

import torch
import torch.distributed

from local_shard import LocalShard
from serving import TIMEOUT
from text_generation_server.distributed.parallel_state import Ranks


def logprobs_on_ranks(world_size, cases, expert_parallel=False):
    """Returns rank 0's float32 log-probabilities for each case, which is a (folder, back end, token ids) tuple.

    The processes are slow to start, so one call scores many cases.
    """
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(world_size, get_context("spawn")) as pool:
        futures = []
        for rank in range(world_size):
            ranks = Ranks(rank, world_size, expert_parallel=expert_parallel)
            futures.append(pool.submit(_score, ranks, f"{scratch}/store", cases))
        # Every result is read, so that an error on any rank is raised here.
        results = [future.result() for future in futures]
    return results[0]


def logprobs_on_threads(world_size, path, backend, ids, chunk=None, expert_parallel=False, **options):
    """Returns rank 0's float32 log-probabilities. Threads start at once, but do not test the real collectives."""
    barrier = threading.Barrier(world_size, timeout=TIMEOUT)
    slots = [None] * world_size

    def score(rank):
        ranks = _ThreadRanks(rank, world_size, expert_parallel=expert_parallel, meeting=barrier, slots=slots)
        try:
            return LocalShard(path, backend, ranks=ranks, **options).logprobs(ids, chunk)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(world_size) as pool:
        futures = [pool.submit(score, rank) for rank in range(world_size)]
    # The rank that failed first has the telling error.
    for future in sorted(futures, key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError)):
        future.result()
    return futures[0].result()


@dataclass(frozen=True, kw_only=True)
class _ThreadRanks(Ranks):
    meeting: threading.Barrier
    slots: list

    def _exchange(self, x):
        self.slots[self.rank] = x.clone()
        self.meeting.wait()
        values = list(self.slots)
        self.meeting.wait()
        return values

    def all_reduce(self, x):
        return x.copy_(sum(self._exchange(x)))

    def all_reduce_min(self, value):
        return int(min(self._exchange(torch.tensor(value))))

    def broadcast(self, x):
        return self._exchange(x)[0]

    def all_gather(self, x, total):
        return torch.cat(self._exchange(x), dim=1)


def _score(ranks, store_file, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{store_file}", timedelta(seconds=TIMEOUT), world_size=ranks.world_size, rank=ranks.rank
    )
    try:
        return [LocalShard(folder, backend, ranks=ranks).logprobs(ids) for folder, backend, ids in cases]
    finally:
        # This wakes any rank that is waiting for this one.
        torch.distributed.destroy_process_group()
