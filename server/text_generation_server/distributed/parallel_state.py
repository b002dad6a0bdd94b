"""The shards that share a model by tensor and expert parallelism."""

from dataclasses import dataclass

import torch
import torch.distributed
from torch import Tensor
from torch.nn import functional

from text_generation_server.system.errors import StartupError


@dataclass(frozen=True)
class Ranks:
    """The collectives use torch.distributed's default group, and do nothing when there is one rank."""

    rank: int = 0
    world_size: int = 1
    # Each host runs an equal number of consecutive ranks.
    num_hosts: int = 1
    # Each rank holds some of the routed experts whole, and not a share of every one's width.
    expert_parallel: bool = False

    @property
    def local_world_size(self) -> int:
        """The ranks that share this one's memory and cores."""
        return self.world_size // self.num_hosts

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_world_size

    def shard_range(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total`, cut at multiples of `unit` if every rank can then have some."""
        if total < self.world_size:
            raise StartupError(f"A dimension of {total} cannot be cut for {self.world_size} shards: lower --num-shard")
        unit = unit if total >= unit * self.world_size else 1
        start, stop = (total // unit * rank // self.world_size * unit for rank in (self.rank, self.rank + 1))
        return range(start, total if self.rank == self.world_size - 1 else stop)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place."""
        if self.world_size > 1:
            torch.distributed.all_reduce(x)
        return x

    def all_reduce_min(self, value: int) -> int:
        if self.world_size == 1:
            return value
        # A tensor, since the collectives for objects unpickle what comes over the network.
        least = torch.tensor([value], device=_collective_device())
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        return int(least)

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`. Every rank gives a tensor of its shape."""
        if self.world_size == 1:
            return x
        shared = x.to(_collective_device())
        torch.distributed.broadcast(shared, 0)
        return shared.to(x.device)

    def all_gather(self, x: Tensor, total: int) -> Tensor:
        """[rows, `total`], from each rank's [rows, `share(total)`]."""
        if self.world_size == 1:
            return x
        widths = [len(Ranks(rank, self.world_size).shard_range(total)) for rank in range(self.world_size)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        torch.distributed.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def _collective_device() -> torch.device | None:
    return torch.device("cpu") if torch.distributed.get_backend() == "gloo" else torch.accelerator.current_accelerator()
