"""This rank's place among the shards, and the collectives of tensor and expert parallelism."""

from dataclasses import dataclass

import torch
import torch.distributed
from torch import Tensor
from torch.nn import functional

from text_generation_server.system.errors import StartupError


@dataclass(frozen=True)
class Ranks:
    """The tensor-parallel group, as one rank sees it.

    The collectives use torch.distributed's default process group, and do nothing if there is only one rank.
    """

    rank: int = 0
    world_size: int = 1
    # Each host runs an equal number of consecutive ranks.
    num_hosts: int = 1
    # Under expert parallelism a rank holds some routed experts whole, and not a slice of every expert.
    expert_parallel: bool = False

    @property
    def local_world_size(self) -> int:
        """The number of ranks that share this host's memory and cores."""
        return self.world_size // self.num_hosts

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_world_size

    def shard_range(self, total: int, alignment: int = 1) -> range:
        """Returns this rank's part of `range(total)`, cut at multiples of `alignment` if every rank then has some."""
        if total < self.world_size:
            raise StartupError(f"A dimension of {total} cannot be cut for {self.world_size} shards: lower --num-shard")
        if total < alignment * self.world_size:
            alignment = 1
        num_units = total // alignment
        start = num_units * self.rank // self.world_size * alignment
        stop = num_units * (self.rank + 1) // self.world_size * alignment
        # The last rank also takes the remainder.
        return range(start, total if self.rank == self.world_size - 1 else stop)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place."""
        if self.world_size > 1:
            torch.distributed.all_reduce(x)
        return x

    def all_reduce_min(self, value: int) -> int:
        if self.world_size == 1:
            return value
        # The value travels as a tensor, since the collectives for objects unpickle what comes over the network.
        minimum = torch.tensor([value], device=_collective_device())
        torch.distributed.all_reduce(minimum, torch.distributed.ReduceOp.MIN)
        return int(minimum)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self.all_reduce_min(0)

    def broadcast(self, x: Tensor) -> Tensor:
        """Returns rank 0's `x`. Every rank passes a tensor of the same shape."""
        if self.world_size == 1:
            return x
        shared = x.to(_collective_device())
        torch.distributed.broadcast(shared, 0)
        return shared.to(x.device)

    def all_gather(self, x: Tensor, total: int) -> Tensor:
        """Joins the ranks' columns, each [rows, len(shard_range(total))], into [rows, total]."""
        if self.world_size == 1:
            return x
        widths = [len(Ranks(rank, self.world_size).shard_range(total)) for rank in range(self.world_size)]
        # The collective needs equal shapes, but the ranks' widths may differ.
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        torch.distributed.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def _collective_device() -> torch.device | None:
    return torch.device("cpu") if torch.distributed.get_backend() == "gloo" else torch.accelerator.current_accelerator()
