"""Several ranks that score one checkpoint after another, so that their processes start only once."""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import torch
import torch.distributed

from local_shard import LocalShard
from serving import TIMEOUT
from text_generation_server.distributed.parallel_state import Ranks


def logprobs_on_ranks(count, cases, expert_parallel=False):
    """The first rank's float32 log-probabilities for each of `cases`: a folder, a back end and token ids."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, get_context("spawn")) as pool:
        everyone = (Ranks(rank, count, expert_parallel=expert_parallel) for rank in range(count))
        ranks = [pool.submit(_score, rank, f"{scratch}/store", cases) for rank in everyone]
        first, *_ = (rank.result() for rank in ranks)
    return first


def _score(ranks, store, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=TIMEOUT), world_size=ranks.world_size, rank=ranks.rank
    )
    try:
        return [LocalShard(folder, backend, ranks=ranks).logprobs(ids) for folder, backend, ids in cases]
    finally:
        # Wakes any rank that is waiting for this one.
        torch.distributed.destroy_process_group()
