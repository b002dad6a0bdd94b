"""What the flags ask for, checked against each other."""

from dataclasses import dataclass
from functools import cached_property

from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import IpAddress, bind_address
from text_generation_server.launcher.choices import Backend, Truth
from text_generation_server.launcher.flags import Batching, Hardware, Main, Model, Operation, Requests, Sharding
from text_generation_server.launcher.gpus import may_have_gpu, visible_gpus
from text_generation_server.launcher.legacy import Ignored, Refused

_TGI_MASTER_PORT = 29500


@dataclass(frozen=True, kw_only=True)
class Settings(Main, Model, Batching, Requests, Hardware, Sharding, Operation, Ignored, Refused):
    def __post_init__(self) -> None:
        self.refuse_any()
        self._check_lengths()
        self._check_shards()
        if self.backend is Backend.CPU and self.device_type not in (None, "cpu"):
            raise StartupError(f"--backend cpu cannot run on --device {self.device}: use --backend reference")
        # An empty flag is most likely a variable that the shell found unset, and must not leave the server open.
        if self.key is not None and not (self.key and self.key.isascii() and self.key.isprintable()):
            raise StartupError("--api-key (API_KEY) is empty, or holds characters that no HTTP header can carry")

    @cached_property
    def host(self) -> IpAddress:
        return bind_address(self.hostname)

    @property
    def key(self) -> str | None:
        """A Secret that was made from a file ends in a line break, which no client can send."""
        return self.api_key and self.api_key.strip()

    @property
    def origins(self) -> list[str]:
        listed = (origin.strip() for value in self.cors_allow_origin or () for origin in value.split(","))
        return [origin for origin in listed if origin]

    @property
    def longest_prompt(self) -> int | None:
        return self.max_input_tokens or self.max_input_length

    @property
    def device_type(self) -> str | None:
        return self.device.partition(":")[0] if self.device else None

    @property
    def runs_on_cpu(self) -> bool:
        if self.device:
            return self.device_type == "cpu"
        return self.backend is Backend.CPU or not may_have_gpu()

    @cached_property
    def world_size(self) -> int:
        """The number of shards on all hosts."""
        if self.num_shard:
            return self.num_shard
        takes_all_gpus = self.sharded is not Truth.FALSE and self.backend is not Backend.CPU
        return self.nnodes * (max(visible_gpus(), 1) if takes_all_gpus and self.device in (None, "cuda") else 1)

    @property
    def local_ranks(self) -> range:
        share = self.world_size // self.nnodes
        return range(self.node_rank * share, (self.node_rank + 1) * share)

    @property
    def master(self) -> tuple[str, int | None]:
        """With no port, any free one will do."""
        return self.master_addr or "localhost", self.master_port or (_TGI_MASTER_PORT if self.nnodes > 1 else None)

    def _check_lengths(self) -> None:
        if self.max_input_tokens and self.max_input_length:
            raise StartupError("--max-input-length is the older name of --max-input-tokens: give only one of them")
        prompt, total, cache = self.longest_prompt, self.max_total_tokens, self.max_batch_total_tokens
        if prompt and total and prompt >= total:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-total-tokens ({total}), to leave room for an answer"
            )
        # Elsewhere the flag has no effect, and TGI's manifests hold stale values.
        if not self.runs_on_cpu:
            return
        if prompt and cache and prompt >= cache:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-batch-total-tokens ({cache}), the size of the cache"
            )
        if total and cache and total > cache:
            raise StartupError(
                f"--max-total-tokens ({total}) cannot exceed --max-batch-total-tokens ({cache}), the size of the cache"
            )

    def _check_shards(self) -> None:
        if self.sharded is Truth.TRUE and self.world_size == 1:
            raise StartupError("--sharded true needs at least 2 visible GPUs, or a --num-shard above 1")
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank ({self.node_rank}) counts from 0, and must be below --nnodes")
        if self.world_size % self.nnodes:
            raise StartupError(
                f"--num-shard ({self.world_size}) counts all hosts' shards, and must be a multiple of --nnodes"
            )
        if self.nnodes > 1 and not self.master_addr:
            raise StartupError("--nnodes needs --master-addr: the address at which the other hosts can reach host 0")
        if self.world_size > 1 and self.master[1] == self.port:
            raise StartupError(f"--port and --master-port are both {self.port}")
